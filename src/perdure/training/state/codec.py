"""Python values to a tagged JSON tree and named tensors, and back, without loss and without pickle.

JSON's own scalars and lists stand for themselves. Everything else is an object whose "t" names its type.
"""

import contextlib
import gc
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import filesize

from perdure.config.values import canonical
from perdure.errors import BadInput
from perdure.training.state import shards
from perdure.training.state.copies import Copies

MAX_DEPTH = 100

#: The safetensors name of each type that a file can hold. Complex numbers are stored as pairs of reals.
DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size, "deque": deque}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter, "default": defaultdict}
_FACTORIES: dict[str, type | None] = {"int": int, "float": float, "list": list, "dict": dict, "set": set, "none": None}
CONTAINER_TYPES = frozenset({list, set, deque, bytearray, np.ndarray, np.memmap, *_MAPPINGS.values()})
#: Nodes that only a loop's checkpoint has. See `capture`.
OBJECT_TAGS = frozenset({"slot", "origin", "address", "object", "named", "method", "weak"})
#: In the root of a tree that has DTensors.
SHARDED = "sharded"
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORY_TAGS: dict[Any, str] = {factory: tag for tag, factory in _FACTORIES.items()}


@dataclass(frozen=True)
class Packed:
    tree: Any
    #: Contiguous, on the CPU, and sharing no memory with the values that they were copied from.
    tensors: dict[str, torch.Tensor]
    #: Those that are known, by name. It also has those of tensors that are not at hand, such as another rank's.
    hashes: dict[str, str] = field(default_factory=dict, compare=False)


class Unsaveable(BadInput):
    def __init__(self, path: str, what: str, hint: str) -> None:
        super().__init__(f'The state at "{path}" is {what}, which cannot be saved. {hint}')
        self.path = path
        self.what = what
        self.hint = hint


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """While a large tree is built, the garbage collector would walk the whole heap again and again, for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def encode(value: Any) -> Packed:
    """Copy a value."""
    return Encoder().pack(value)


def is_saveable(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor, dense or sparse, or a DTensor of dense parts."""
    if type(tensor) not in _ORDINARY:
        return shards.is_dtensor(tensor) and is_saveable(part := shards.local(tensor)) and not part.is_sparse
    if tensor.is_meta or tensor.is_nested:
        return False
    dtype = tensor.dtype
    has_layout = (tensor.layout is torch.strided and not is_freed(tensor)) or tensor.is_sparse
    return has_layout and (dtype in DTYPES or (dtype.is_complex and dtype.to_real() in DTYPES))


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP takes the memory from under its unsharded parameters, and reading one then crashes the process."""
    is_dense = type(tensor) in _ORDINARY and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0


class Encoder:
    """Copies plain data. A subclass that knows about other objects overrides `compound`."""

    def __init__(self, copies: Copies | None = None) -> None:
        self.copies = copies or Copies()
        self.tensors: dict[str, torch.Tensor] = {}
        self.meshes = shards.Meshes()
        self._shards_at: Counter[str] = Counter()

    def pack(self, value: Any) -> Packed:
        return self.packed(self.node(value, "", 0))

    def packed(self, tree: Any) -> Packed:
        self.copies.finish()
        return Packed(tree | {SHARDED: True} if self.meshes and type(tree) is dict else tree, self.tensors)

    def node(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"t": "int", "text": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"t": "float", "hex": struct.pack(">d", value).hex()}
        if depth > MAX_DEPTH:
            raise Unsaveable(f"{path[:80]}...", f"nested more than {MAX_DEPTH} deep", "Does it contain itself?")
        return self.compound(value, path, depth)

    def compound(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self.tensor(value, path)
        if kind is list:
            return self.items(value, path, depth)
        if _TAGS.get(kind) in _SEQUENCES:
            items = self.items(value, path, depth)
            node = {"t": _TAGS[kind], "items": sorted(items, key=canonical) if kind in (set, frozenset) else items}
            return node | {"maxlen": value.maxlen} if kind is deque else node
        if _TAGS.get(kind) in _MAPPINGS:
            return self.mapping(value, path, depth)
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self.array(value, path)
        return self.other(value, path)

    def items(self, values: Any, path: str, depth: int) -> list[Any]:
        return [
            item if type(item) is int and 0 <= item < 2**63 else self.node(item, f"{path}/{index}", depth + 1)
            for index, item in enumerate(values)
        ]

    def mapping(self, value: Any, path: str, depth: int) -> dict[str, Any]:
        # Pairs, since JSON would turn an optimizer's integer keys into text, and it would load without its moments.
        pairs = [
            [self.node(key, path, depth + 1), self.node(item, self.key_path(path, key, index), depth + 1)]
            for index, (key, item) in enumerate(value.items())
        ]
        node = {"t": _TAGS[type(value)], "pairs": pairs}
        if type(value) is defaultdict:
            node["factory"] = _FACTORY_TAGS.get(value.default_factory) or self.factory(value.default_factory, path)
        if hasattr(value, "_metadata"):  # A module's state dict carries its layers' versions here.
            node["metadata"] = self.node(value._metadata, path, depth + 1)  # noqa: SLF001
        return node

    def key_path(self, path: str, key: Any, index: int) -> str:
        return join(path, key)

    def factory(self, function: Any, path: str) -> Any:
        raise Unsaveable(path, "a defaultdict with a custom default_factory", "Create it before the loop.")

    def tensor(self, value: torch.Tensor, path: str) -> dict[str, Any]:
        if not is_saveable(value):
            if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
                raise Unsaveable(path, "a lazy parameter without a shape", "Call the model once before the loop.")
            if is_freed(value):
                raise Unsaveable(path, "a tensor whose memory has been freed", "Keep a copy of it instead.")
            what = f"a {type(value).__name__} of {value.dtype} and {value.layout} on {value.device}"
            raise Unsaveable(path, what, "Keep it as an ordinary tensor.")
        if value.is_sparse:
            parts = {name: self.tensor(part, f"{path}/{name}") for name, part in sparse_parts(value).items()}
            return {"t": "sparse", "shape": list(value.shape), "coalesced": value.is_coalesced(), **parts}
        node: dict[str, Any] = {"t": "tensor"}
        requires_grad = value.requires_grad and value.is_leaf
        if shards.is_dtensor(value):
            node |= self._shard(value, path)
            value = shards.local(value)
        if not value.is_cpu:
            node["device"] = value.device.type
            if value.is_cuda and value.device.index != torch.cuda.current_device():
                node["index"] = value.device.index
        if requires_grad:
            node["requires_grad"] = True
        if not value.is_contiguous():
            # Kernels are chosen by memory order, and fused optimizers need their moments in their parameter's.
            order = sorted(range(value.dim()), key=lambda axis: -value.stride()[axis])
            if value.permute(order).is_contiguous():
                node["order"] = order
        if value.requires_grad:
            value = value.detach()
        if value.is_complex():
            node["complex"] = True
            value = torch.view_as_real(value.resolve_conj())
        node["name"] = self.keep(value, path)
        return node

    def _shard(self, value: Any, path: str) -> dict[str, Any]:
        """Its "key" is the same on all ranks, which its tensor's name need not be."""
        if (layout := shards.layout_of(value)) is None:
            what = f"a DTensor of shape {tuple(value.shape)} with the placements {value.placements}"
            raise Unsaveable(path, what, "Keep its full_tensor() or its to_local() instead.")
        self.meshes.add(value, layout)
        self._shards_at[path] += 1
        return {"shard": layout, "key": f"{path}#{self._shards_at[path]}"}

    def array(self, value: Any, path: str) -> dict[str, Any]:
        if value.dtype.hasobject:
            raise Unsaveable(path, "an array of Python objects", "Use a list, or an array of numbers.")
        node = {"dtype": self.node(np.lib.format.dtype_to_descr(value.dtype), path, 0)}
        if isinstance(value, np.generic):
            return {"t": "scalar", "hex": value.tobytes().hex(), **node}
        node |= {"shape": list(value.shape), "fortran": bool(np.isfortran(value))}
        flat = np.require(np.asarray(value).ravel("F" if node["fortran"] else "C"), requirements="W")
        return {"t": "array", "name": self.keep(_byte_tensor(flat), path), **node}

    def other(self, value: Any, path: str) -> dict[str, Any]:
        if type(value) in (bytes, bytearray):
            return {"t": type(value).__name__, "name": self.keep(_byte_tensor(np.frombuffer(value, "u1").copy()), path)}
        if type(value) is range:
            return {"t": "range", "bounds": [value.start, value.stop, value.step]}
        if type(value) is complex:
            return {"t": "complex", "hex": struct.pack(">dd", value.real, value.imag).hex()}
        for tag, kind in (("dtype", torch.dtype), ("device", torch.device), ("path", Path)):
            if isinstance(value, kind):
                return {"t": tag, "text": str(value)}
        hint = "Wrap it in an object whose state_dict and load_state_dict methods save and restore it."
        name = type(value).__qualname__
        raise Unsaveable(path, f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}", hint)

    def keep(self, value: torch.Tensor, path: str) -> str:
        name = path.encode(errors="backslashreplace").decode()
        while name in self.tensors or name in ("", "__metadata__"):
            name += f"#{len(self.tensors)}"
        try:
            self.tensors[name] = self.copies.copy(value, name)
        except MemoryError:
            what = f"a tensor or array of {filesize.decimal(value.nbytes)}, too large to copy into the free memory"
            raise Unsaveable(path, what, "Leave it unchanged in the loop, or give the run more memory.") from None
        return name


def sparse_parts(value: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"indices": value._indices(), "values": value._values()}  # noqa: SLF001


def _byte_tensor(flat: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(flat.view(np.uint8)) if flat.nbytes else torch.empty(0, dtype=torch.uint8, device="cpu")


def decode(packed: Packed, *, to_cpu: bool = False) -> Any:
    """New values that share no memory with `packed`."""
    return Decoder(packed, to_cpu=to_cpu).build(packed.tree)


class Decoder:
    """Gives plain data: each object becomes its state dict, or else a dict of its attributes."""

    def __init__(self, packed: Packed, *, to_cpu: bool = False) -> None:
        self.tensors = packed.tensors
        self.to_cpu = to_cpu
        #: The nodes of the values that are held in several places, and those values once they have been made.
        self.shared: list[Any] = packed.tree.get("shared", []) if isinstance(packed.tree, dict) else []
        self.made: dict[int | None, Any] = {}

    def build(self, node: Any) -> Any:
        if type(node) is list:
            return [self.build(item) if type(item) in (dict, list) else item for item in node]
        if type(node) is not dict:
            return node
        if node["t"] != "ref":
            return self.compound(node, None)
        number = node["number"]
        if number not in self.made:
            self.made[number] = self.compound(self.shared[number], number)
        return self.made[number]

    def compound(self, node: dict[str, Any], number: int | None) -> Any:
        """What can hold itself is put in `made` under its `number` before it is filled."""
        tag = node["t"]
        if tag == "tensor":
            return self.tensor(node)
        if tag in _MAPPINGS:
            return self.mapping(node, number)
        if tag in ("list", "deque"):
            self.made[number] = sequence = deque[Any]((), node["maxlen"]) if tag == "deque" else list[Any]()
            sequence.extend(self.build(node["items"]))
            return sequence
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.build(node["items"]))
        if tag == "sparse":
            parts = self.build(node["indices"]), self.build(node["values"]), node["shape"]
            return torch.sparse_coo_tensor(*parts, is_coalesced=node["coalesced"], check_invariants=False)
        if tag in OBJECT_TAGS:
            self.made[number] = None  # Plain data has no place for an object that holds itself.
            return self.build(next((node[key] for key in ("value", "content", "attributes") if key in node), None))
        raw = self.tensors[node["name"]].numpy().data if "name" in node else bytes.fromhex(node.get("hex", ""))
        if tag in ("array", "scalar"):
            dtype = np.lib.format.descr_to_dtype(self.build(node["dtype"]))
            order = "F" if node.get("fortran") else "C"
            array = np.ndarray(node.get("shape", ()), dtype, raw if len(raw) else None, order=order)  # type: ignore[arg-type]
            return array.copy("K") if tag == "array" else array[()]
        return _SIMPLE[tag](node, raw)

    def tensor(self, node: dict[str, Any]) -> torch.Tensor:
        tensor = self.part(node)
        return tensor.requires_grad_() if "requires_grad" in node else tensor

    def part(self, node: dict[str, Any]) -> torch.Tensor:
        """A new tensor. Of a DTensor it is only the part that this tree has."""
        stored = self.stored(node)
        device = "cpu" if self.to_cpu else _device(node)
        if "order" in node:
            return torch.empty_permuted(stored.shape, node["order"], dtype=stored.dtype, device=device).copy_(stored)
        return stored.to(device, copy=True)

    def stored(self, node: dict[str, Any]) -> torch.Tensor:
        """On the CPU, and not to be kept or changed."""
        stored = self.tensors[node["name"]]
        return torch.view_as_complex(stored.clone()) if node.get("complex") else stored

    def mapping(self, node: dict[str, Any], number: int | None) -> Any:
        self.made[number] = mapping = _MAPPINGS[node["t"]]()
        if (factory := node.get("factory")) is not None:
            mapping.default_factory = _FACTORIES[factory] if isinstance(factory, str) else self.build(factory)
        for key, value in node["pairs"]:
            mapping[self.build(key)] = self.build(value)
        if "metadata" in node:
            mapping._metadata = self.build(node["metadata"])  # noqa: SLF001
        return mapping


_SIMPLE: dict[str, Callable[[dict[str, Any], Any], Any]] = {
    "int": lambda node, raw: int(node["text"], 16),
    "float": lambda node, raw: struct.unpack(">d", raw)[0],
    "complex": lambda node, raw: complex(*struct.unpack(">dd", raw)),
    "range": lambda node, raw: range(*node["bounds"]),
    "bytes": lambda node, raw: bytes(raw),
    "bytearray": lambda node, raw: bytearray(raw),
    "dtype": lambda node, raw: getattr(torch, node["text"].removeprefix("torch.")),
    "device": lambda node, raw: torch.device(node["text"]),
    "path": lambda node, raw: Path(node["text"]),
}


def _device(node: dict[str, Any]) -> str:
    """Saved on a GPU and resumed without one, a tensor comes to the CPU. The change of device is flagged elsewhere."""
    device: str = node.get("device", "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{node['index']}" if "index" in node and node["index"] < torch.cuda.device_count() else device
