"""Hashes of packed state: one for each part, so that a difference has a name, and one for the whole."""

import ctypes
import functools
import marshal
from collections.abc import Collection, Iterator
from typing import Any

import torch
import xxhash

from perdure.config.values import canonical
from perdure.training.state.codec import Packed, encode, join
from perdure.training.state.objects import FROZEN, TRAINED

#: Up to this size, copying a tensor's bytes is quicker than making a view of them.
_SMALL_BYTES = 1 << 14
#: Keys that format 1 did not have. Leaving them out keeps its digests, which replays must reach.
_NOT_IN_DIGEST = ("is", "view", "grad", "parameter", "index", "key")
#: What format 1 has instead of these words.
_SPELLED_OUT = {
    word: encode({"(frozen)": frozen, "(gradients)": {}}).tree for word, frozen in ((FROZEN, [""]), (TRAINED, []))
}


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's memory, without a copy."""
    if tensor.nbytes == 0:
        return memoryview(bytearray())
    # Through NumPy this takes several times as long, which counts with thousands of small tensors.
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.tensor = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def tensor_hash(tensor: torch.Tensor) -> str:
    heading = _heading(tensor.dtype, tensor.shape)
    if (size := tensor.nbytes) <= _SMALL_BYTES:
        return xxhash.xxh3_128_hexdigest(heading + ctypes.string_at(tensor.data_ptr(), size))
    digest, data = xxhash.xxh3_128(heading), raw_bytes(tensor)
    for start in range(0, size, 1 << 22):  # In pieces, so that the training thread is never kept waiting.
        digest.update(data[start : start + (1 << 22)])
    return digest.hexdigest()


@functools.lru_cache(1024)
def _heading(dtype: torch.dtype, shape: torch.Size) -> bytes:
    return f"{dtype}{list(shape)}".encode()


def hash_of(packed: Packed, name: str) -> str:
    if name not in packed.hashes:
        packed.hashes[name] = tensor_hash(packed.tensors[name])
    return packed.hashes[name]


def all_hashes(packed: Packed) -> dict[str, str]:
    for name in packed.tensors:
        hash_of(packed, name)
    return packed.hashes


class _Parts:
    """Walks a tree, and yields the path and node of each tensor and of each plain value."""

    def __init__(self, sections: Collection[str]) -> None:
        self._sections = sections
        self._inside: set[int] = set()
        #: Once the tree is known to hold objects or a cycle, each shared node is walked once, and is in here.
        self._walked: set[int] | None = None

    def walk(self, node: Any, path: str, shared: list[Any]) -> Iterator[tuple[str, Any]]:
        tag = node["t"] if type(node) is dict else None
        if tag == "tensor":
            yield path, node
        elif tag == "ref":
            yield from self._follow(shared[node["number"]], path, shared)
        elif tag in ("slot", "attributes", "expected") or (tag == "object" and "value" in node):
            yield from self.walk(node["value"], path, shared)
            if (extra := node["extra"]) is not None:
                yield from self.walk(_SPELLED_OUT[extra] if type(extra) is str else extra, path, shared)
        elif tag == "object":
            self._walked = self._walked or set()
            for key in ("generator", "content", "attributes"):
                if key in node:
                    yield from self.walk(node[key], path, shared)
        elif tag in ("method", "weak"):
            yield from self.walk(node["of"], path, shared)
        elif tag == "sparse":
            yield from self.walk(node["indices"], join(path, "indices"), shared)
            yield from self.walk(node["values"], join(path, "values"), shared)
        elif tag is not None and node.get("pairs"):
            yield from self._pairs(node, path, node.get("shared", shared))
        else:
            items = node if type(node) is list else node.get("items", []) if tag else []
            if any(type(item) in (dict, list) for item in items):
                for index, item in enumerate(items):
                    yield from self.walk(item, join(path, index), shared)
            else:
                yield path, items if tag == "list" else node

    def _pairs(self, node: Any, path: str, shared: list[Any]) -> Iterator[tuple[str, Any]]:
        for key, value in node["pairs"]:
            name = key if type(key) is str else key["origin"] if _is_origin(key) else canonical(key)
            yield from self.walk(value, join(path, name), shared)
        for change in (change for section in self._sections for change in node.get(section, [])):
            origin = (shared[change["number"]] if change["t"] == "ref" else change)["origin"]
            yield from self.walk(change, join(path, origin), shared)

    def _follow(self, node: Any, path: str, shared: list[Any]) -> Iterator[tuple[str, Any]]:
        if id(node) in self._inside:
            self._walked = self._walked or set()
        if id(node) in self._inside or id(node) in (self._walked or ()):
            yield path, {"t": "ref"}
            return
        self._inside.add(id(node))
        if self._walked is not None:
            self._walked.add(id(node))
        yield from self.walk(node, path, shared)
        self._inside.remove(id(node))


def _is_origin(node: Any) -> bool:
    return type(node) is dict and node["t"] in ("origin", "address")


def parts(packed: Packed, *, hidden: bool = False) -> Iterator[tuple[str, Any]]:
    """`hidden` adds the attributes that state dicts leave out."""
    return _Parts(["plain", "hidden"] if hidden else ["plain"]).walk(packed.tree, "", [])


def part_hash(packed: Packed, node: Any, without: Collection[str] = ()) -> str:
    """The keys in `without` are left out of the node."""
    if type(node) is dict:
        node = {key: value for key, value in node.items() if key not in _NOT_IN_DIGEST and key not in without}
        if "name" in node:
            node["name"] = hash_of(packed, node["name"])
    return xxhash.xxh3_128_hexdigest(canonical(node).encode())


def part_hashes(packed: Packed, *, hidden: bool = False, without: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """The path and hash of each part. Unless `hidden`, without those that `perdure.loop` marks, such as times."""
    uncompared = set() if hidden or type(packed.tree) is not dict else set(packed.tree.get("uncompared", ()))
    for path, node in parts(packed, hidden=hidden):
        if path not in uncompared:
            yield path, part_hash(packed, node, without)


def state_digest(packed: Packed) -> str:
    """Blind to the order of keys, which loading an optimizer may change."""
    return xxhash.xxh3_128_hexdigest(canonical(sorted(part_hashes(packed))).encode())


def missing_parts(saved: Packed, restored: Packed) -> list[str]:
    """The paths of the parts of `saved` that `restored` does not have the same, on whichever device."""
    if marshal.dumps(saved.tree, 2) == marshal.dumps(restored.tree, 2) and all(
        hash_of(saved, name) == hash_of(restored, name) for name in restored.tensors
    ):
        return []
    found = set(part_hashes(restored, hidden=True, without=["device"]))
    lost = (part for part in part_hashes(saved, hidden=True, without=["device"]) if part not in found)
    return list(dict.fromkeys(path for path, _ in lost))
