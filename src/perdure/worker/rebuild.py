"""What the modules that `campaign.carry` writes call when a worker imports them. Stored modules use these names."""

import enum
import importlib
import inspect
import json
import operator
import os
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import xxhash

from perdure.config.fields import fields_of, is_config_class
from perdure.errors import BadInput

DATA_FILE = "data.bin"
_SCALARS = (bool, int, float, str, type(None))

cell = types.CellType


def pack(pieces: Mapping[str, memoryview]) -> list[bytes | memoryview]:
    """The data file: a line of JSON with each piece's digest and size, and then the pieces."""
    return [json.dumps({digest: len(piece) for digest, piece in pieces.items()}).encode() + b"\n", *pieces.values()]


class Data:
    """The large values of a module, by their digests."""

    def __init__(self, beside: str) -> None:
        self._path = os.path.join(os.path.dirname(beside), DATA_FILE)
        self._places: dict[str, tuple[int, int]] = {}
        with open(self._path, "rb") as file:
            sizes, start = json.loads(file.readline()), file.tell()
        for digest, size in sizes.items():
            self._places[digest] = start, size
            start += size

    def read(self, digest: str) -> bytes:
        start, size = self._places.get(digest, (0, 0))
        with open(self._path, "rb") as file:
            file.seek(start)
            piece = file.read(size)
        if xxhash.xxh3_128_hexdigest(piece) != digest:
            raise BadInput(f"{self._path} is damaged, or has just been replaced. Call run_campaign again.")
        return piece

    def json(self, digest: str) -> Any:
        return json.loads(self.read(digest))

    def storage(self, digest: str) -> Any:
        import torch

        piece = self.read(digest)
        raw = torch.empty(len(piece), dtype=torch.uint8, device="cpu")
        if piece:
            raw.numpy().data[:] = piece
        return raw.untyped_storage()


def typed(storage: Any, dtype: Any) -> Any:
    """As a tensor's `__reduce__` gives its storage."""
    return named("torch.storage", "TypedStorage")(wrap_storage=storage, dtype=dtype, _internal=True)


def named(module: str, name: str = "") -> Any:
    found = importlib.import_module(module)
    return operator.attrgetter(name)(found) if name else found


def share(first: str, second: str) -> None:
    """Give the second module all that the first has made, so that both mean the same classes and objects."""
    vars(named(second)).update({name: value for name, value in vars(named(first)).items() if name[:2] != "__"})


def define(scope: Callable[..., Any], module: str | None, /, **cells: types.CellType) -> Any:
    """Run the inner function of `scope` with these cells as its variables, and with the globals of `module`."""
    inner = scope(**cells)
    closure = tuple(cells[name] for name in inner.__code__.co_freevars)
    namespace = inner.__globals__ if module is None else vars(named(module))
    return types.FunctionType(inner.__code__, namespace, closure=closure)()


def fill(made: Any, state: Any, items: Iterable[Any] = (), pairs: Iterable[tuple[Any, Any]] = ()) -> None:
    """With the later parts of what `__reduce__` gave."""
    for item in items:
        made.append(item)
    for key, value in pairs:
        made[key] = value
    if state is not None and hasattr(made, "__setstate__"):
        made.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(made).update(attributes)
        for name, value in slots.items():
            object.__setattr__(made, name, value)


def outline(defined: Any) -> dict[str, str]:
    """What a class or a decorated function took from the moment of its definition."""
    return {what: _spelled(value) for what, value in _outline(defined, "")}


def _outline(defined: Any, where: str) -> Iterator[tuple[str, Any]]:
    if isinstance(defined, type):
        yield f"{where}bases", defined.__bases__
        yield f"{where}fields", list(vars(defined).get("__annotations__", ()))
        fields = getattr(defined, "__pydantic_fields__", None) or getattr(defined, "__dataclass_fields__", {})
        yield from ((where + name, field.default) for name, field in fields.items())
        yield from ((where + name, member.value) for name, member in getattr(defined, "__members__", {}).items())
        for name, member in vars(defined).items():
            if is_method_of(defined, getattr(member, "__func__", member)):
                yield from _outline(member, f"{where}{name}'s ")
        return
    layers = []
    while defined is not None:
        layers.append(type(defined))
        if isinstance(defined, types.FunctionType):
            yield f"{where}defaults", [*(defined.__defaults__ or ()), *(defined.__kwdefaults__ or {}).values()]
        defined = getattr(defined, "__wrapped__", None)
    yield f"{where}decorators", layers


def is_method_of(kind: type, member: Any) -> bool:
    """Whether it was written in the class's body, and not added afterwards."""
    code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
    return code is not None and code.co_qualname.split(".")[-2:-1] == [kind.__name__]


def _spelled(value: Any, room: int = 5) -> str:
    """The same in any process. Other objects than plain data go by the name of their class."""
    if type(value) in _SCALARS or isinstance(value, enum.Enum | PurePath):
        return repr(value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__name__
    if is_config_class(type(value)):
        value = {field.key: getattr(value, field.attribute, None) for field in fields_of(type(value))}
    if room and type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return f"[{', '.join(_spelled(item, room - 1) for item in items)}]"
    return type(value).__name__


def check(defined: Any, expected: dict[str, str]) -> None:
    """Its statement has been run again here, and must have made what the caller has."""
    found = outline(defined)
    for what in expected:
        if found.get(what) != expected[what]:
            raise BadInput(
                f"{defined.__name__} cannot be sent to a worker: it has {what} = {expected[what]}, but its definition "
                f"now gives {found.get(what)}. Run its definition again, after setting the values that it reads."
            )
