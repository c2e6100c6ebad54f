"""Statements that make a live value again. An object says how through `__reduce__`, as it does for `copy`."""

import copyreg
import json
import math
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

from perdure.campaign.carry.definitions import Uncarried
from perdure.campaign.carry.imports import home_of, is_importable
from perdure.campaign.carry.listing import Circular, Listing

#: Longer text and lists go in the data file.
_SHORT = 200
_JSON_SCALARS = frozenset({bool, int, float, str, type(None)})


class ValueWriter:
    def __init__(self, listing: Listing, definition: Callable[[Any], str | None]) -> None:
        """`definition` writes the functions and classes that cannot be imported, and gives None for all else."""
        self._listing = listing
        self._definition = definition
        self._begun: set[int] = set()

    def write(self, value: Any) -> str:
        """Gives an expression for it."""
        kind, listing = type(value), self._listing
        if kind in (str, bytes) and len(value) > _SHORT:
            if kind is bytes:
                return f"_data.read({listing.piece(value)})"
            return f"_data.json({listing.piece(json.dumps(value).encode())})"
        if kind is float and not math.isfinite(value):
            return f"_rebuild.named('builtins', 'float')('{value}')"
        if kind in _JSON_SCALARS or kind is bytes or value is ...:
            return ascii(value)
        if kind is tuple:
            return f"({''.join(f'{each}, ' for each in map(self.write, value))})"
        if id(value) in listing.made:
            return listing.made[id(value)][0]
        if id(value) in self._begun:
            if kind not in (list, dict):
                raise Circular
            return listing.assign(value, repr(kind()))  # It holds itself, so it is made first and filled afterwards.
        self._begun.add(id(value))
        try:
            return self._container(value) if kind in (list, dict) else self._object(value)
        finally:
            self._begun.discard(id(value))

    def _all(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.write, values))

    def _container(self, value: Any) -> str:
        listing, is_list = self._listing, type(value) is list
        items = value if is_list else value.values()
        is_flat = set(map(type, items)) <= _JSON_SCALARS and (is_list or set(map(type, value)) == {str})
        if is_flat and len(value) > _SHORT:
            text = f"_data.json({listing.piece(json.dumps(value).encode())})"
        elif is_list:
            text = f"[{self._all(value)}]"
        else:
            text = f"{{{', '.join(f'{self.write(key)}: {self.write(item)}' for key, item in list(value.items()))}}}"
        if id(value) not in listing.made:
            return listing.assign(value, text)
        name = listing.made[id(value)][0]
        listing.add(f"{name}.{'extend' if is_list else 'update'}({text})")
        return name

    def _object(self, value: Any) -> str:
        kind, listing = type(value), self._listing
        if isinstance(value, types.ModuleType):
            if not is_importable(value.__name__):
                raise Uncarried("a module that cannot be imported by its name", "Load it inside the function instead")
            return f"_rebuild.named({value.__name__!r})"
        if home := home_of(value):
            return f"_rebuild.named{home!r}"
        if name := self._definition(value):
            return name
        if kind in (set, frozenset):
            return listing.assign(value, f"{self.write(kind)}([{', '.join(sorted(map(self.write, value)))}])")
        if kind.__module__ == "torch.storage":
            return self._storage(value)
        return self._reduced(value)

    def _storage(self, value: Any) -> str:
        """Tensors that share their memory still do in the worker."""
        torch, storage = sys.modules["torch"], getattr(value, "_untyped_storage", value)
        if storage.device.type != "cpu":
            raise Uncarried(
                f"a tensor on {storage.device}", "Keep it on the CPU, and move it to run.device inside the function"
            )
        if id(storage) not in self._listing.made:
            raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data
            self._listing.assign(storage, f"_data.storage({self._listing.piece(raw if len(raw) else b'')})")
        name = self._listing.made[id(storage)][0]
        return name if storage is value else f"_rebuild.typed({name}, {self.write(value.dtype)})"

    def _reduced(self, value: Any) -> str:
        kind, listing = type(value), self._listing
        reduce = (_REDUCERS | copyreg.dispatch_table).get(kind)
        try:
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # Each library refuses with an error of its own.
            parts = None
        if not isinstance(parts, tuple):
            raise Uncarried(f"an object of type {kind.__qualname__}")
        make, arguments, state, items, pairs, set_state = parts + (None,) * (6 - len(parts))
        name = listing.assign(value, f"{self.write(make)}({self._all(arguments)})")
        if set_state is not None:
            listing.add(f"{self.write(set_state)}({name}, {self.write(state)})")
            state = None
        items, pairs = tuple(items or ()), tuple(pairs or ())
        if state is not None or items or pairs:
            listing.add(f"_rebuild.fill({name}, {self._all([state, items, pairs])})")
        return name


_REDUCERS: dict[type, Callable[[Any], Any]] = {
    classmethod: lambda value: (classmethod, (value.__func__,)),
    staticmethod: lambda value: (staticmethod, (value.__func__,)),
    property: lambda value: (property, (value.fget, value.fset, value.fdel)),
    typing.TypeVar: lambda value: (typing.TypeVar, (value.__name__,)),
}
