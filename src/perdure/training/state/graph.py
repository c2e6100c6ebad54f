"""A walk over the objects that some values lead to, which remembers how each one was when the loop began."""

import enum
import operator
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from perdure.store.exactness import is_ignored
from perdure.training.state import codec, objects
from perdure.training.state.fingerprints import bulk_fingerprint, fingerprint, same
from perdure.training.state.objects import ATOMS, CONTAINERS, Kind

#: How many objects one walk follows.
MAX_OBJECTS = 1_000_000

_NO_ATTRIBUTES: dict[str, Any] = {}


class Role(enum.Enum):
    """How an object is saved."""

    #: Given to `run.steps`, directly or inside dicts, lists and tuples. It is saved in full.
    GIVEN = enum.auto()
    #: Part of a plain object. It is saved once it has changed.
    PLAIN = enum.auto()
    #: Part of an object that has a state dict. It is saved once it has changed, and is no part of the digest.
    HIDDEN = enum.auto()
    #: Someone else's, such as the parameters that an optimizer points to. It is never saved.
    BORROWED = enum.auto()


@dataclass(slots=True, eq=False)
class Origin:
    """An object that exists when the loop begins. The next attempt's setup makes the same one at the same path."""

    value: Any
    path: str
    kind: Kind
    role: Role
    parent: "Origin | None" = None
    #: A container's items when the loop began, unless it has a fingerprint.
    content: Any = None
    fingerprint: object = None
    attributes: dict[str, Any] = field(default_factory=lambda: _NO_ATTRIBUTES)


class Ignored:
    """The names and attributes that the user has asked to be left alone, as in "cache" or "model.last_output"."""

    def __init__(self, names: Collection[str] = ()) -> None:
        self._names = list(names)

    def __contains__(self, path: str) -> bool:
        return bool(self._names) and is_ignored(path, self._names)


class Graph:
    def __init__(self, ignored: Ignored) -> None:
        self.ignored = ignored
        self.by_id: dict[int, Origin] = {}
        self.by_path: dict[str, Origin] = {}
        #: The path at which the walk ran into its limit, if it did.
        self.cut_at: str | None = None

    def add(self, value: Any, path: str, kind: Kind, role: Role, parent: Origin | None = None) -> Origin:
        while path in self.by_path:
            path += "'"
        self.by_id[id(value)] = self.by_path[path] = origin = Origin(value, path, kind, role, parent)
        return origin

    def admit(self, value: Any, path: str, kind: Kind, parent: Origin) -> Origin | None:
        """Called for each new object. Returns its origin if the walk is to go into it."""
        return self.add(value, path, kind, parent.role, parent)

    def explore(self, start: Origin) -> list[Origin]:
        """It and all that is first reached through it. The walk is breadth first, so each has its shortest path."""
        found, queue = [], deque([start])
        while queue:
            found.append(origin := queue.popleft())
            for path, value in self._remember(origin):
                if len(self.by_id) >= MAX_OBJECTS:
                    self.cut_at = self.cut_at or start.path or path.partition("/")[0]
                    break
                if id(value) not in self.by_id and path not in self.ignored:
                    child = self.admit(value, path, objects.kind_of(value), origin)
                    if child is not None:
                        queue.append(child)
        return found

    def _remember(self, origin: Origin) -> list[tuple[str, Any]]:
        """Note how it is now, and return what it holds."""
        value, kind = origin.value, origin.kind
        parts: list[tuple[str, Any]] = []
        if kind in CONTAINERS and origin.role is not Role.GIVEN:
            content = self.content(value, kind)
            origin.fingerprint = bulk_fingerprint(content)
            if origin.fingerprint is None:
                origin.content = content
                # A set's order differs between processes when it holds objects, so they can have no path there.
                if content and kind is not Kind.SET:
                    _collect(content, _prefix_of(origin), parts)
        elif kind in (Kind.TENSOR, Kind.ARRAY, Kind.SEALED, Kind.FOREIGN):
            origin.fingerprint = self.fingerprint(origin)
        if kind in (Kind.OBJECT, Kind.TENSOR, *CONTAINERS) and (attributes := objects.attributes_of(value)):
            origin.attributes = attributes
            _collect(attributes, origin.path, parts)
        return parts

    def content(self, container: Any, kind: Kind) -> Any:
        return objects.content_of(container, kind)

    def fingerprint(self, origin: Origin) -> object:
        return fingerprint(origin.value, origin.kind)

    def content_has_changed(self, origin: Origin) -> bool:
        """Whether its data differs, or a container holds other objects. What those hold is their own matter."""
        kind, old = origin.kind, origin.content
        if kind not in CONTAINERS:
            return origin.fingerprint is not None and self.fingerprint(origin) != origin.fingerprint
        if old is not None and not old:
            return len(origin.value) > 0
        new = self.content(origin.value, kind)
        if old is None:
            return bulk_fingerprint(new) != origin.fingerprint
        if kind is Kind.SET or len(old) != len(new):
            return len(old) != len(new) or bool(old != new)
        return not _all_same(old, new) or (kind is Kind.MAPPING and not _all_same(old.values(), new.values()))

    def changed_attributes(self, origin: Origin) -> tuple[dict[str, Any], list[str]]:
        """Those that are new or bound to something else, and the names of those that are gone."""
        if origin.kind not in (Kind.OBJECT, Kind.TENSOR, *CONTAINERS):
            return {}, []
        old, new = origin.attributes, objects.attributes_of(origin.value)
        if not (old or new) or (old.keys() == new.keys() and all(map(operator.is_, old.values(), new.values()))):
            return {}, []
        names = [name for name in old | new if codec.join(origin.path, name) not in self.ignored]
        changed = {
            name: new[name] for name in names if name in new and not (name in old and same(old[name], new[name]))
        }
        return dict(sorted(changed.items(), key=lambda item: str(item[0]))), [name for name in names if name not in new]


def _all_same(old: Collection[Any], new: Collection[Any]) -> bool:
    return all(map(operator.is_, old, new)) or all(map(same, old, new))


def _prefix_of(container: Origin) -> str:
    """A module's layers, parameters and buffers go by the names that users know."""
    parent = container.parent
    is_table = container.path.endswith(objects.MODULE_TABLES)
    return parent.path if is_table and parent and isinstance(parent.value, torch.nn.Module) else container.path


def _collect(content: Any, prefix: str, parts: list[tuple[str, Any]]) -> None:
    for index, (key, item) in enumerate(content.items() if isinstance(content, dict) else enumerate(content)):
        if type(item) not in ATOMS:
            # Any other key may differ between processes, as an object's address does.
            parts += leaves(item, codec.join(prefix, key if type(key) is str else index))


def leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The value itself, or the objects that it holds if it is a tuple."""
    kind = objects.kind_of(value)
    if kind is Kind.TUPLE and depth < codec.MAX_DEPTH:
        for index, item in enumerate(tuple.__iter__(value)):
            if type(item) not in ATOMS:
                yield from leaves(item, f"{path}/{index}", depth + 1)
    elif kind not in (Kind.VALUE, Kind.TUPLE):
        yield path, value
