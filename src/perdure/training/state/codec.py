"""Python values to a tagged JSON tree and named tensors, and back, without loss and without pickle.

JSON's own scalars and lists stand for themselves. Everything else is an object whose "t" names its type.
"""

import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from perdure.config.values import canonical
from perdure.errors import BadInput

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
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size, "deque": deque}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter, "default": defaultdict}
_FACTORIES: dict[str, type | None] = {"int": int, "float": float, "list": list, "dict": dict, "set": set, "none": None}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORY_TAGS: dict[Any, str] = {factory: tag for tag, factory in _FACTORIES.items()}


@dataclass(frozen=True)
class Packed:
    tree: Any
    #: Contiguous, on the CPU, and sharing no memory with the values that they were copied from.
    tensors: dict[str, torch.Tensor]


@dataclass(frozen=True)
class Slot:
    """The content of an object that is restored in place. `origin` says which object that is."""

    origin: str
    value: Any
    extra: Any = None


def unsaveable(path: str, what: str, hint: str) -> BadInput:
    return BadInput(f'The state at "{path}" is {what}, which cannot be saved. {hint}')


def join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def encode(
    value: Any, *, adapt: Callable[[Any, str], Any] | None = None, reuse: Mapping[str, torch.Tensor] | None = None
) -> Packed:
    """Copy a value. `adapt` may replace any part of it; the tensors of `reuse` are overwritten where they fit."""
    encoder = _Encoder(adapt, reuse or {})
    return Packed(encoder.node(value, "", 0), encoder.tensors)


class _Encoder:
    def __init__(self, adapt: Callable[[Any, str], Any] | None, reuse: Mapping[str, torch.Tensor]) -> None:
        self.adapt = adapt
        self.reuse = reuse
        self.tensors: dict[str, torch.Tensor] = {}

    def node(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"t": "int", "text": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"t": "float", "hex": struct.pack(">d", value).hex()}
        if depth > MAX_DEPTH:
            raise unsaveable(f"{path[:80]}...", f"nested more than {MAX_DEPTH} deep", "Does it contain itself?")
        if self.adapt is not None:
            value = self.adapt(value, path)
            kind = type(value)
        if kind is Slot:
            content, extra = self.node(value.value, path, depth + 1), self.node(value.extra, path, depth + 1)
            return {"t": "slot", "origin": value.origin, "value": content, "extra": extra}
        if kind is list:
            return self.items(value, path, depth)
        if _TAGS.get(kind) in _SEQUENCES:
            items = self.items(value, path, depth)
            node = {"t": _TAGS[kind], "items": sorted(items, key=canonical) if kind in (set, frozenset) else items}
            return node | {"maxlen": value.maxlen} if kind is deque else node
        if _TAGS.get(kind) in _MAPPINGS:
            return self.mapping(value, path, depth)
        if isinstance(value, torch.Tensor):
            return self.tensor(value, path)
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
        pairs = [[self.node(k, path, depth + 1), self.node(v, join(path, k), depth + 1)] for k, v in value.items()]
        node = {"t": _TAGS[type(value)], "pairs": pairs}
        if type(value) is defaultdict:
            if value.default_factory not in _FACTORY_TAGS:
                raise unsaveable(path, "a defaultdict with a function of its own", "Make it before the loop.")
            node["factory"] = _FACTORY_TAGS[value.default_factory]
        if hasattr(value, "_metadata"):  # A module's state dict carries its layers' versions here.
            node["metadata"] = self.node(value._metadata, path, depth + 1)  # noqa: SLF001
        return node

    def tensor(self, value: torch.Tensor, path: str) -> dict[str, Any]:
        if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            raise unsaveable(path, "a lazy parameter without a shape", "Call the model once before run.steps.")
        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not (value.is_meta or value.is_nested)
        if plain and value.is_sparse:
            parts = {name: self.tensor(part, f"{path}/{name}") for name, part in _sparse_parts(value).items()}
            return {"t": "sparse", "shape": list(value.shape), "coalesced": value.is_coalesced(), **parts}
        stored_as = value.dtype.to_real() if value.is_complex() else value.dtype
        if not plain or value.layout != torch.strided or stored_as not in DTYPES:
            what = f"a {type(value).__name__} of {value.dtype} and {value.layout} on {value.device}"
            raise unsaveable(path, what, "Keep it as an ordinary tensor.")
        node: dict[str, Any] = {"t": "tensor"}
        if not value.is_cpu:
            node["device"] = value.device.type
        if value.requires_grad and value.is_leaf:
            node["requires_grad"] = True
        if not value.is_contiguous():
            # Kernels are chosen by memory order, and fused optimizers need their moments in their parameter's.
            order = sorted(range(value.dim()), key=lambda axis: -value.stride()[axis])
            if value.permute(order).is_contiguous():
                node["order"] = order
        value = value.detach()
        if value.is_complex():
            node["complex"] = True
            value = torch.view_as_real(value.resolve_conj())
        node["name"] = self.keep(value, path)
        return node

    def array(self, value: Any, path: str) -> dict[str, Any]:
        if value.dtype.hasobject:
            raise unsaveable(path, "an array of Python objects", "Use a list, or an array of numbers.")
        node = {"dtype": self.node(np.lib.format.dtype_to_descr(value.dtype), path, 0)}
        if isinstance(value, np.generic):
            return {"t": "scalar", "hex": value.tobytes().hex(), **node}
        node |= {"shape": list(value.shape), "fortran": bool(np.isfortran(value))}
        flat = np.require(np.asarray(value).ravel("F" if node["fortran"] else "C"), requirements="W")
        return {"t": "array", "name": self.keep(_byte_tensor(flat), path), **node}

    def other(self, value: Any, path: str) -> dict[str, Any]:
        if type(value) in (bytes, bytearray):
            return {"t": type(value).__name__, "name": self.keep(_byte_tensor(np.frombuffer(value, "u1").copy()), path)}
        if type(value) is complex:
            return {"t": "complex", "hex": struct.pack(">dd", value.real, value.imag).hex()}
        for tag, kind in (("dtype", torch.dtype), ("device", torch.device), ("path", Path)):
            if isinstance(value, kind):
                return {"t": tag, "text": str(value)}
        hint = "Give its class state_dict and load_state_dict, or keep its values in a dict."
        raise unsaveable(path, f"a {type(value).__qualname__}", hint)

    def keep(self, value: torch.Tensor, path: str) -> str:
        name = path.encode(errors="backslashreplace").decode()
        while name in self.tensors or name in ("", "__metadata__"):
            name += f"#{len(self.tensors)}"
        buffer = self.reuse.get(name)
        if buffer is None or buffer.shape != value.shape or buffer.dtype != value.dtype:
            with torch.inference_mode(False):
                buffer = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        self.tensors[name] = buffer.copy_(value)
        return name


def _sparse_parts(value: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"indices": value._indices(), "values": value._values()}  # noqa: SLF001


def _byte_tensor(flat: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(flat.view(np.uint8)) if flat.nbytes else torch.empty(0, dtype=torch.uint8, device="cpu")


def decode(packed: Packed, *, fill: Callable[[Slot], Any] | None = None, to_cpu: bool = False) -> Any:
    """New values that share no memory with `packed`. Each `Slot` becomes what `fill` returns, or else its content."""

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag = node["t"]
        if tag == "slot":
            slot = Slot(node["origin"], build(node["value"]), build(node["extra"]))
            return slot.value if fill is None else fill(slot)
        if tag == "deque":
            return deque(build(node["items"]), node["maxlen"])
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](build(node["items"]))
        if tag in _MAPPINGS:
            mapping = defaultdict(_FACTORIES[node["factory"]]) if tag == "default" else _MAPPINGS[tag]()
            for key, value in node["pairs"]:
                mapping[build(key)] = build(value)
            if "metadata" in node:
                mapping._metadata = build(node["metadata"])  # type: ignore[union-attr]  # noqa: SLF001
            return mapping
        if tag == "tensor":
            return _tensor(node, packed.tensors[node["name"]], to_cpu)
        if tag == "sparse":
            parts = build(node["indices"]), build(node["values"]), node["shape"]
            return torch.sparse_coo_tensor(*parts, is_coalesced=node["coalesced"], check_invariants=False)
        raw = packed.tensors[node["name"]].numpy().data if "name" in node else bytes.fromhex(node.get("hex", ""))
        if tag in ("array", "scalar"):
            dtype, order = np.lib.format.descr_to_dtype(build(node["dtype"])), "F" if node.get("fortran") else "C"
            array = np.ndarray(node.get("shape", ()), dtype, raw if len(raw) else None, order=order)  # type: ignore[arg-type]
            return array.copy("K") if tag == "array" else array[()]
        return _SIMPLE[tag](node, raw)

    return build(packed.tree)


_SIMPLE: dict[str, Callable[[dict[str, Any], Any], Any]] = {
    "int": lambda node, raw: int(node["text"], 16),
    "float": lambda node, raw: struct.unpack(">d", raw)[0],
    "complex": lambda node, raw: complex(*struct.unpack(">dd", raw)),
    "bytes": lambda node, raw: bytes(raw),
    "bytearray": lambda node, raw: bytearray(raw),
    "dtype": lambda node, raw: getattr(torch, node["text"].removeprefix("torch.")),
    "device": lambda node, raw: torch.device(node["text"]),
    "path": lambda node, raw: Path(node["text"]),
}


def _tensor(node: dict[str, Any], stored: torch.Tensor, to_cpu: bool) -> torch.Tensor:
    if node.get("complex"):
        stored = torch.view_as_complex(stored.clone())
    # Saved on a GPU and resumed without one, it comes to the CPU; the change of device is flagged elsewhere.
    device = node.get("device", "cpu")
    if to_cpu or (device == "cuda" and not torch.cuda.is_available()):
        device = "cpu"
    order = node.get("order", range(stored.dim()))
    tensor = torch.empty_permuted(stored.shape, list(order), dtype=stored.dtype, device=device).copy_(stored)
    return tensor.requires_grad_(node.get("requires_grad", False))
