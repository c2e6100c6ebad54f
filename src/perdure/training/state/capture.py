"""The state at one boundary, as a tree.

Its "pairs" hold what was given: each object's state dict, and the dicts and lists in full. Beside them, "plain" and
"hidden" list what has changed since the loop began, in plain objects and behind state dicts. These nodes are added to
the codec's:

    slot        the content of an object that setup makes, which is filled in place
    attributes  the attributes of such an object that have changed, and those that are gone
    origin      such an object itself
    address     its `id`, as a dict's key
    ref         a value that is held in several places, and stands once in "shared"
    object      an object that the loop made, with its class's name
    named, method, weak    a class or a function, a bound method, and a weak reference
    used-up     an iterator that has no items left

A DTensor is the "tensor" node of this rank's part, with its layout as "shard".
"views", if it is there, lists the tensors of setup that the loop has put in the memory of others.
"""

import contextlib
import enum
import types
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from perdure.training import rng
from perdure.training.iterators import is_used_up
from perdure.training.state import codec, fsdp, names, objects, views
from perdure.training.state.codec import Encoder, Packed, Unsaveable, join
from perdure.training.state.copies import StateCopies, memory_key
from perdure.training.state.graph import Origin, Role
from perdure.training.state.objects import CONTAINERS, Kind, has_state_dict
from perdure.training.state.origins import Group, Origins, is_stateful

Node = dict[str, Any]

_MAKE_IT_EARLIER = "Create it before the loop, or keep its state_dict() instead."


class Capture(Encoder):
    def __init__(self, origins: Origins, modules: Container[str], reuse: Mapping[str, torch.Tensor] | None) -> None:
        """`modules` are those that setup imports, and so the only ones that the next attempt's classes can be from."""
        super().__init__(StateCopies(reuse))
        self._origins = origins
        self._modules = modules
        #: What has changed, and is left out because it cannot be saved.
        self.left_out: list[Unsaveable] = []
        #: A hash of each set, by its path. The order of a set's items cannot be saved.
        self.sets: dict[str, int] = {}
        #: Each object that has a node, by id. Holding it keeps its id and its memory from being used again.
        self._seen: dict[int, tuple[Any, Node]] = {}
        self._shared: dict[int, tuple[int, Node]] = {}
        self._stored: dict[object, tuple[str, torch.Tensor]] = {}
        self._found: dict[int, list[str] | None] = {}
        #: In a state dict, values are copies that `load_state_dict` may keep. Elsewhere they are the loop's objects.
        self._copying = self._in_state_dict = False
        self._in_changes = False

    def take(self, given: Mapping[str, Any]) -> Packed:
        tree = self.mapping(dict(given), "", 0)
        self._in_changes = True
        plain = [self.node(origin.value, origin.path, 0) for origin in self._origins.nested]
        hidden: list[Node] = []
        whole = []
        for group in self._origins.groups:
            is_plain = group.root.kind is Kind.OBJECT and not is_stateful(group.root)
            changes, is_whole = self._changes_in(group)
            (plain if is_plain else hidden).extend(changes)
            if is_whole and not is_plain:
                whole.append(group.root.path)
        for path in self._origins.with_other_hooks()[:1]:
            hint = "Register it before the loop, and switch it on with a flag."
            self.left_out.append(Unsaveable(path, "a tensor whose gradient hooks have changed in the loop", hint))
        for origin in self._origins.by_id.values() if self.meshes else ():
            if isinstance(origin.value, torch.nn.Module) and fsdp.holds_unreduced_gradients(origin.value):
                hint = "Turn set_requires_gradient_sync on for the last backward pass of each step."
                self.left_out.append(
                    Unsaveable(origin.path, "a module with gradients that FSDP2 has not reduced", hint)
                )
                break
        self._mark_views()
        shared = []
        for number, node in self._shared.values():
            shared.append(node.copy())
            node.clear()
            node.update(t="ref", number=number)
        devices = sorted({kept.device.type for _, kept in self._stored.values()})
        more: Node = {"plain": plain, "hidden": hidden, "whole": whole, "shared": shared, "devices": devices}
        if new_views := self._origins.new_views():
            more["views"] = new_views
        return self.packed(tree | more)

    def compound(self, value: Any, path: str, depth: int) -> Any:
        origin = self._origins.by_id.get(id(value))
        kind = origin.kind if origin else objects.kind_of(value)
        if not self._in_changes:
            refuse_loader(path, value)
        if origin is not None:
            return self._of_origin(origin, path, depth)
        if kind is Kind.VALUE or kind is Kind.TUPLE or (self._copying and _is_data(value)):
            return self._of_new(value, kind, path, depth)
        return self._once(value, lambda: self._of_new(value, kind, path, depth))

    def _once(self, value: Any, make: Callable[[], Any]) -> Node:
        """Its node the first time, and after that a reference to it."""
        if id(value) in self._seen:
            number, _ = self._shared.setdefault(id(value), (len(self._shared), self._seen[id(value)][1]))
            return {"t": "ref", "number": number}
        node: Node = {}
        self._seen[id(value)] = value, node
        made = make()
        node.update({"t": "list", "items": made} if type(made) is list else made)
        return node

    def _of_origin(self, origin: Origin, path: str, depth: int) -> Any:
        value = origin.value
        is_plain = origin.kind in (Kind.OBJECT, Kind.INERT, Kind.FOREIGN) and not is_stateful(origin)
        if not is_plain and (origin.role is Role.GIVEN or (not self._in_changes and is_stateful(origin))):
            return self._once(value, lambda: self._slot(value, origin.path, path, depth))
        if self._in_changes or not _is_data(value):
            return {"t": "origin", "origin": origin.path}
        # Its content stands here too, for readers and for the digest.
        copy = super().compound(value, path, depth)
        if self._in_state_dict or origin.role is Role.BORROWED:
            return copy
        return ({"t": "list", "items": copy} if type(copy) is list else copy) | {"is": origin.path}

    def _slot(self, value: Any, origin: str, path: str, depth: int) -> Node:
        return {"t": "slot", "origin": origin, **self._content(value, path, depth)}

    def _content(self, value: Any, path: str, depth: int) -> Node:
        """The "value" and the "extra" of a slot."""
        outer = self._copying, self._in_state_dict
        try:
            if isinstance(value, rng.KINDS) or has_state_dict(value):
                # An optimizer's state dict holds its own tensors, and its `load_state_dict` changes none of them.
                self._copying, self._in_state_dict = not isinstance(value, Optimizer), True
                content = self.node(objects.sealed_state(value), path, depth + 1)
            elif isinstance(value, torch.Tensor):
                content = self.tensor(value.detach(), path)
            elif isinstance(value, np.ndarray):
                content = self.array(value, path)
            else:
                content = super().compound(_items_of(value), path, depth + 1)
            self._copying = self._in_state_dict = True
            return {"value": content, "extra": self.node(objects.gradient_state(value), path, depth + 1)}
        finally:
            self._copying, self._in_state_dict = outer

    def _of_new(self, value: Any, kind: Kind, path: str, depth: int) -> Any:
        """The node of an object that the loop created."""
        if kind is Kind.TENSOR:
            node = self.tensor(value, path)
            if not self._copying and isinstance(value, torch.nn.Parameter):
                node["parameter"] = True
            if not self._copying and value.is_leaf and value.grad is not None:
                node["grad"] = self.tensor(value.grad, f"{path}/(gradient)")
            return node
        if isinstance(value, enum.Enum):
            return {
                "t": "named",
                "code": [*self._name(type(value), path)],
                "value": self.node(value.value, path, depth),
            }
        if _is_data(value) or kind in (Kind.VALUE, Kind.ARRAY) or type(value) in (tuple, torch.Size):
            return super().compound(value, path, depth)
        if kind is Kind.INERT:
            return self._of_code(value, path, depth)
        if not self._in_changes and (kind is Kind.SEALED or has_state_dict(value)):
            return self._of_new_stateful(value, kind, path, depth)
        return self._rebuilt(value, kind, path, depth)

    def _of_new_stateful(self, value: Any, kind: Kind, path: str, depth: int) -> Node:
        content, in_changes = self._content(value, path, depth), self._in_changes
        try:
            with self._undone_if_unsaveable():
                self._in_changes = True
                return self._rebuilt(value, kind, path, depth) | content
        except Unsaveable as problem:
            # It has taken the place of one of its kind, which can load its state instead.
            replaced = self._origins.by_path.get(path)
            if replaced is None or type(replaced.value) is not type(value):
                what = f"a {type(value).__name__} that was not there when the loop began"
                raise Unsaveable(path, what, _MAKE_IT_EARLIER) from None
            why = "" if problem.path == path else f" that contains {problem.what}"
            hint = (
                "A resume would load its state into the original object instead. Create both objects before the loop, "
                "and pass both to run.steps."
            )
            self.left_out.append(Unsaveable(path, f"a new {type(value).__name__}{why}", hint))
            return {"t": "slot", "origin": path, **content}
        finally:
            self._in_changes = in_changes

    def _rebuilt(self, value: Any, kind: Kind, path: str, depth: int) -> Node:
        cls = type(value)
        if isinstance(value, rng.KINDS):
            state = [rng.describe_generator(value), rng.get_state(value)]
            outer, self._copying = self._copying, True
            try:
                return {"t": "object", "class": self._name(cls, path), "generator": super().compound(state, path, 0)}
            finally:
                self._copying = outer
        # Libraries leave such iterators lying about, as Gymnasium's vector environments do.
        if self._in_changes and cls.__module__ == "builtins" and is_used_up(value):
            return {"t": "used-up"}
        is_native_tuple = kind is Kind.TUPLE and objects.native_base(cls) is not tuple
        if kind not in (Kind.OBJECT, Kind.TUPLE, *CONTAINERS) or is_native_tuple or hasattr(cls, "__del__"):
            return self.other(value, path)
        node = {"t": "object", "class": self._name(cls, path)}
        outer, self._copying = self._copying, False
        try:
            if kind is not Kind.OBJECT:
                node["content"] = super().compound(_as_native(value, kind), path, depth + 1)
            return node | {"attributes": self.mapping(objects.attributes_of(value), path, depth + 1)}
        finally:
            self._copying = outer

    def _of_code(self, value: Any, path: str, depth: int) -> Node:
        if type(value) is weakref.ref and value() is not None:
            return {"t": "weak", "of": self.node(value(), path, depth + 1)}
        if type(value) is types.MethodType and getattr(value.__self__, value.__name__, None) == value:
            return {"t": "method", "of": self.node(value.__self__, path, depth + 1), "method": value.__name__}
        if not callable(value):
            return self.other(value, path)
        return {"t": "named", "code": self._name(value, path)}

    def _name(self, code: Any, path: str) -> list[str]:
        if id(code) not in self._found:
            self._found[id(code)] = names.name_of(code)
        name = self._found[id(code)]
        if name is None or name[0] not in self._modules:
            what = f"a {code.__name__}, whose class" if isinstance(code, type) else f"a {type(code).__name__} that"
            raise Unsaveable(path, f"{what} was defined inside the loop", "Define or import it before the loop.")
        return name

    def items(self, values: Any, path: str, depth: int) -> list[Any]:
        if type(values) is set:
            self.sets[path] = hash(frozenset(values))
        return super().items(values, path, depth)

    def factory(self, function: Any, path: str) -> Any:
        return self.node(function, path, 0)

    def mapping(self, value: Any, path: str, depth: int) -> Node:
        node = super().mapping(value, path, depth)
        if self._in_changes:
            for pair in node["pairs"]:
                if type(pair[0]) is int and pair[0] in self._origins.by_id:
                    pair[0] = {"t": "address", "origin": self._origins.by_id[pair[0]].path}
        return node

    def key_path(self, path: str, key: Any, index: int) -> str:
        """An object's text or address differs between processes, and a tensor's text is slow to make."""
        if type(key) is str:
            return join(path, key)
        is_value = objects.kind_of(key) in (Kind.VALUE, Kind.TUPLE) and key not in self._origins.by_id
        return join(path, key if is_value else index)

    def keep(self, value: torch.Tensor, path: str) -> str:
        """What a state dict holds is not stored again for the attribute that it came from."""
        key = memory_key(value)
        if self._in_changes and key in self._stored:
            return self._stored[key][0]
        name = super().keep(value, path)
        self._stored.setdefault(key, (name, value))
        return name

    def _changes_in(self, group: Group) -> tuple[list[Node], bool]:
        """Return the group's changes, and whether all of them could be saved."""
        changes: list[Node] = []
        problems: list[Unsaveable] = []
        try:
            with self._undone_if_unsaveable():
                for origin in group.members:
                    try:
                        changes += self._changes_of(origin, group)
                    except Unsaveable as problem:
                        if group.has_own_methods:
                            raise
                        problems.append(problem)
        except Unsaveable:
            # Its own methods are then trusted with all of it. Its numbers show whether they were right to be.
            numbers = self._origins.changed_attributes(group.root)[0]
            numbers = {name: value for name, value in numbers.items() if type(value) in (int, float)}
            expected = {
                "t": "expected",
                "origin": group.root.path,
                "value": self.mapping(numbers, "", 0),
                "extra": None,
            }
            return [expected] if numbers else [], False
        self.left_out += problems
        return changes, not problems

    def _changes_of(self, origin: Origin, group: Group) -> list[Node]:
        value, path, origins = origin.value, origin.path, self._origins
        if origin.kind is Kind.FOREIGN:
            # Modules often hold such things, as a tokenizer or a compiled kernel, and seldom keep state in them.
            is_doubtful = isinstance(value, Iterator) or origin.role is Role.PLAIN or group.has_own_methods
            if is_doubtful if origin.fingerprint is None else origins.content_has_changed(origin):
                self.other(value, path)
            return []
        is_filled = origin.role is not Role.GIVEN and origins.content_has_changed(origin)
        changed, deleted = origins.changed_attributes(origin)
        if not (is_filled or changed or deleted):
            return []
        # One attribute without the others may be worse than none: a flag that says that a cache is ready, say.
        with self._undone_if_unsaveable():
            nodes = [self._slot(value, path, path, 0)] if is_filled else []
            if changed or deleted:
                nodes.append(self.attributes(origin, changed, deleted))
            return nodes

    def attributes(self, origin: Origin, changed: dict[str, Any], deleted: list[str]) -> Node:
        content = self.mapping(changed, origin.path, 0)
        return {"t": "attributes", "origin": origin.path, "value": content, "extra": deleted or None}

    @contextlib.contextmanager
    def _undone_if_unsaveable(self) -> Iterator[None]:
        tables: list[dict[Any, Any]] = [self.tensors, self._seen, self._shared, self._stored]
        sizes = [len(table) for table in tables]
        try:
            yield
        except Unsaveable:
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            raise

    def _mark_views(self) -> None:
        by_id = self._origins.by_id
        new = [
            value for value, node in self._seen.values() if node["t"] in ("tensor", "array") and id(value) not in by_id
        ]
        if new:
            old = [origin.value for origin in by_id.values() if origin.kind in (Kind.TENSOR, Kind.ARRAY)]
            for view, base, place in views.find_views(
                filter(views.is_dense_data, old), filter(views.is_dense_data, new)
            ):
                self._seen[id(view)][1]["view"] = {"of": self.node(base, "(view)", 0), "place": place}


def _is_data(value: object) -> bool:
    """Whether the codec knows its type."""
    return isinstance(value, torch.Tensor) or type(value) in codec.CONTAINER_TYPES


def _items_of(container: Any) -> Any:
    content = objects.content_of(container, objects.kind_of(container))
    return list(content) if isinstance(content, set) and type(container) is not set else content


def _as_native(container: Any, kind: Kind) -> Any:
    """The content of a subclass of a container, with what its base keeps beside the items."""
    if kind is Kind.TUPLE:
        return tuple(tuple.__iter__(container))
    base, content = objects.native_base(type(container)), objects.content_of(container, kind)
    if base is deque:
        return deque(content, container.maxlen)
    return base(container.default_factory, content) if hasattr(base, "default_factory") else content


def refuse_loader(path: str, value: object) -> None:
    if isinstance(value, DataLoader) and not has_state_dict(value):
        hint = "Use perdure.Stream(loader), which resumes in mid-epoch."
        raise Unsaveable(path, "a DataLoader", hint)
