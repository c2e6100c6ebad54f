"""Putting a checkpoint's tree back into the objects that setup has made. See `capture` for its nodes."""

import contextlib
import enum
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from perdure.errors import BadInput
from perdure.training import rng
from perdure.training.state import names, objects, shards, views
from perdure.training.state.codec import Decoder, Packed
from perdure.training.state.graph import Origin, Role
from perdure.training.state.objects import CONTAINERS, Kind, has_state_dict
from perdure.training.state.origins import Group, Origins, is_in_state_dict

Node = dict[str, Any]

_MISFITS = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


class Misfit(BadInput):
    def __init__(self, detail: str) -> None:
        super().__init__(
            f"The checkpoint does not fit the code: {detail}. Undo the change, or train from scratch with --force."
        )


@dataclass(frozen=True)
class _Change:
    """The content of an object that setup makes, or else some of its attributes."""

    is_content: bool
    target: Any
    value: Any
    extra: Any

    def apply(self) -> None:
        if self.is_content:
            _fill(self.target, self.value, self.extra)
            return
        for name, item in self.value.items():
            objects.set_attribute(self.target, name, item)
        for name in self.extra or ():
            objects.delete_attribute(self.target, name)


class Restore(Decoder):
    def __init__(self, packed: Packed, origins: Origins, meshes: shards.Meshes | None = None) -> None:
        super().__init__(packed)
        self._meshes = meshes or shards.Meshes()
        #: By the id of a tensor's node: the tensor of setup that is to take its numbers.
        self._homes: dict[int, torch.Tensor] = {}
        self._tree: Node = packed.tree
        self._origins = origins
        self._decoded: dict[int, _Change] = {}

    def run(self, *, on_same_devices: bool) -> None:
        """A change that cannot be put back is left out. The comparison that follows a restore then finds it."""
        hidden = [node for node in self._tree.get("hidden", []) if node["t"] != "expected"]
        # Torch loads a state dict only into a module or an optimizer that already has its layers and groups.
        self._apply([node for node in hidden if self._is_inside(node, torch.nn.Module | Optimizer)])
        for _, node in self._tree["pairs"]:
            self.build(node)
        nested = {origin.path for origin in self._origins.nested}
        changes = []
        for node in self._tree.get("plain", []):
            if node["t"] == "ref" or (node["t"] == "slot" and node["origin"] in nested):
                self.build(node)
            else:
                changes.append(node)
        # Torch has moved an optimizer's state to its parameters' devices, and on other devices that must stand.
        if on_same_devices:
            whole = set(self._tree.get("whole", []))
            saved = {(id(change.target), change.is_content): change.value for change in self._changes(hidden)}
            for group in self._origins.groups:
                if group.root.path in whole:
                    self._undo_replacements(group, saved)
            self._apply(hidden)
        self._apply(changes)
        for path, base, place in self._tree.get("views", []):
            with contextlib.suppress(*_MISFITS):
                view = self._target(path)
                view.data = views.make_view(self._target(base), view, place).detach()

    def _is_inside(self, node: Node, kinds: Any) -> bool:
        origin = self._origins.by_path.get(node["origin"])
        while origin is not None and not isinstance(origin.value, kinds):
            origin = origin.parent
        return origin is not None

    def _changes(self, nodes: list[Node]) -> Iterator[_Change]:
        """Each is decoded once, so that what it holds is the same object however often it is applied."""
        for node in nodes:
            if id(node) not in self._decoded:
                with contextlib.suppress(*_MISFITS):
                    parts = self._target(node["origin"]), self.build(node["value"]), self.build(node["extra"])
                    self._decoded[id(node)] = _Change(node["t"] == "slot", *parts)
            if id(node) in self._decoded:
                yield self._decoded[id(node)]

    def _apply(self, nodes: list[Node]) -> None:
        for change in self._changes(nodes):
            with contextlib.suppress(*_MISFITS):
                change.apply()

    def _undo_replacements(self, group: Group, changes: dict[tuple[int, bool], Any]) -> None:
        """`load_state_dict` often puts a copy in an object's place, and whatever else points to it is left behind.

        `changes` has the checkpoint's content and attributes of each object in which the loop had changed them.
        """
        for origin in group.members:
            saved = origin.attributes | changes.get((id(origin.value), False), {})
            for name, loaded in self._origins.changed_attributes(origin)[0].items():
                if self._takes_over(origin.attributes.get(name), loaded, saved.get(name)):
                    objects.set_attribute(origin.value, name, origin.attributes[name])
            if origin.kind in (Kind.MAPPING, Kind.SEQUENCE) and origin.content:
                self._undo_replaced_items(origin, changes.get((id(origin.value), True), origin.content))

    def _undo_replaced_items(self, origin: Origin, saved: Any) -> None:
        old, new = origin.content, objects.content_of(origin.value, origin.kind)
        keys: Any = range(min(len(old), len(new), len(saved)))
        keys = [key for key in old if key in new and key in saved] if origin.kind is Kind.MAPPING else keys
        if replaced := [key for key in keys if self._takes_over(old[key], new[key], saved[key])]:
            for key in replaced:
                new[key] = old[key]
            objects.refill(origin.value, new)

    def _takes_over(self, old: Any, loaded: Any, saved: Any) -> bool:
        """If `old` had kept its place, it gets the loaded content: a fork's setup may have given it another."""
        if old is loaded or old is not saved or not self._is_restored(old):
            return False
        kind = objects.kind_of(old)
        if kind is objects.kind_of(loaded):
            with contextlib.suppress(*_MISFITS):
                if kind in CONTAINERS:
                    had, content = objects.content_of(old, kind), objects.content_of(loaded, kind)
                    if kind is Kind.MAPPING and had.keys() == content.keys():
                        content = had | content  # In the old order. An optimizer loads "params" as a group's last key.
                    objects.refill(old, content)
                elif kind in (Kind.TENSOR, Kind.ARRAY) and (old.shape, old.dtype) == (loaded.shape, loaded.dtype):
                    _fill(old, loaded, None)
        return True

    def _is_restored(self, value: object) -> bool:
        """Whether it gets its content from the checkpoint without the help of `load_state_dict`."""
        origin = self._origins.by_id.get(id(value))
        if origin is None or origin.role is Role.BORROWED:
            return False
        return origin.kind not in (Kind.INERT, Kind.FOREIGN) and not is_in_state_dict(origin)

    def _target(self, path: str) -> Any:
        if path not in self._origins.by_path:
            raise Misfit(f'it contains "{path}", which is not in the loop\'s state')
        return self._origins.by_path[path].value

    def compound(self, node: Node, number: int | None) -> Any:
        tag = node["t"]
        if tag == "slot":
            return self._slot(node, number)
        if tag == "origin" or node.get("is") in self._origins.by_path:
            return self._target(node.get("is") or node["origin"])
        if tag == "address":
            return id(self._target(node["origin"]))
        if tag == "object":
            return self._object(node, number)
        if tag == "named":
            code = _found(node["code"])
            return code(self.build(node["value"])) if "value" in node and issubclass(code, enum.Enum) else code
        if tag == "method":
            return getattr(self.build(node["of"]), node["method"])
        if tag == "used-up":
            return iter(())
        if tag == "weak":
            return weakref.ref(self.build(node["of"]))
        value = super().compound(node, number)
        if "view" in node:
            value = self._view(value, **node["view"])
        if "parameter" in node:
            value = torch.nn.Parameter(value.detach(), value.requires_grad)
        if "grad" in node:
            value.grad = self.build(node["grad"])
        return value

    def tensor(self, node: Node) -> torch.Tensor:
        """A model's weights go straight into its own memory, so that a resume needs no second copy on the device."""
        home, stored = self._homes.pop(id(node), None), self.stored(node)
        if home is not None and _fits(home, stored, node):
            with torch.inference_mode(home.is_inference()):
                shards.local(home).detach().copy_(stored)
            return home
        return super().tensor(node)

    def part(self, node: Node) -> torch.Tensor:
        try:
            return self._meshes.wrap(super().part(node), node["shard"]) if "shard" in node else super().part(node)
        except KeyError:
            name, ranks = node["key"].rpartition("#")[0], node["shard"]["mesh"]["ranks"]
            raise Misfit(
                f'"{name}" was sharded over a mesh of the ranks {ranks}, which the setup no longer uses'
            ) from None

    def _find_homes(self, target: Any, saved: Any) -> None:
        """Whoever has written a `load_state_dict` may do anything with what it is given, so that gets copies."""
        if isinstance(target, torch.Tensor):
            self._homes[id(saved)] = target.detach()
        elif getattr(type(target), "load_state_dict", None) is torch.nn.Module.load_state_dict:
            own = target.state_dict()
            for key, node in saved.get("pairs", []) if isinstance(saved, dict) else []:
                if type(key) is str and isinstance(own.get(key), torch.Tensor) and not key.endswith("_extra_state"):
                    self._homes[id(node)] = own[key]

    def _view(self, copy: Any, of: Node, place: list[int]) -> Any:
        try:
            return views.make_view(self.build(of), copy, place)
        except (RuntimeError, TypeError, ValueError):
            return copy  # Setup has made another base, which the comparison after the restore reports.

    def _slot(self, node: Node, number: int | None) -> Any:
        self.made[number] = target = self._target(node["origin"])
        self._find_homes(target, node["value"])
        value, extra = self.build(node["value"]), self.build(node["extra"])
        try:
            _fill(target, value, extra)
        except (KeyError, RuntimeError, ValueError) as error:
            raise Misfit(f'"{node["origin"]}" cannot load it ({" ".join(str(error).split())[:500]})') from error
        return target

    def _object(self, node: Node, number: int | None) -> Any:
        """No constructor is called, and no `__setstate__`."""
        cls = _found(node["class"])
        if "generator" in node and issubclass(cls, rng.KINDS):
            description, state = self.build(node["generator"])
            rng.set_state(generator := rng.make_generator(cls, description), state)
            return generator
        if hasattr(cls, "__del__"):
            raise Misfit(f"it contains a {cls.__name__}, which cannot be rebuilt")
        base = objects.native_base(cls)
        if base is tuple:
            made = tuple.__new__(cls, self.build(node["content"]))
        else:
            self.made[number] = made = base.__new__(cls)
            if "content" in node:
                _fill_new(made, self.build(node["content"]))
        for name, value in self.build(node["attributes"]).items():
            objects.set_attribute(made, name, value)
        return made


def _fits(home: torch.Tensor, stored: torch.Tensor, node: Node) -> bool:
    if not views.is_dense_data(home) or node.get("shard") != (
        shards.layout_of(home) if shards.is_dtensor(home) else None
    ):
        return False
    part = shards.local(home)
    return (part.shape, part.dtype) == (stored.shape, stored.dtype) and 0 not in part.stride()


def _found(name: list[str]) -> Any:
    if (code := names.find(name)) is None:
        raise Misfit(f"it needs {'.'.join(name)}, which is not defined when the loop begins")
    return code


def _fill_new(container: Any, content: Any) -> None:
    if isinstance(container, deque):
        deque.__init__(container, (), content.maxlen)
    if hasattr(content, "default_factory"):
        container.default_factory = content.default_factory
    objects.refill(container, content)


def _fill(target: Any, value: Any, extra: Any) -> None:
    if isinstance(target, rng.KINDS):
        rng.set_state(target, value)
    elif has_state_dict(target):
        target.load_state_dict(value)
    elif isinstance(target, torch.Tensor):
        if (target.shape, target.dtype) == (value.shape, value.dtype):
            with torch.inference_mode(target.is_inference()):
                target.detach().copy_(value)
        else:
            target.grad, target.data = None, value
    elif isinstance(target, np.ndarray):
        if target.flags.writeable:
            target[...] = value
    else:
        objects.refill(target, value)
    if extra is not None:
        objects.set_gradient_state(target, extra)
