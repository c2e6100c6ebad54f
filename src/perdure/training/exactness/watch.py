"""How objects were when the loop began, to tell later which of them have changed in value."""

import functools
import io
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from perdure.training import rng
from perdure.training.data import Batches, dataset_of
from perdure.training.exactness.frames import UserModules
from perdure.training.state import objects, shards, views
from perdure.training.state.fingerprints import BULK_ITEMS, bulk_fingerprint, fingerprint, same
from perdure.training.state.graph import Graph, Ignored, Origin, Role
from perdure.training.state.objects import ATOMS, CONTAINERS, Kind
from perdure.training.state.origins import Origins
from perdure.training.stream.endless import Stream, source_of
from perdure.training.stream.source import Source
from perdure.training.update import Updater

#: Of larger tensors and arrays only a sample is hashed. A GPU's have to be copied first, so the limit is lower there.
HASHED_BYTES = 1 << 26
HASHED_GPU_BYTES = 1 << 16
SAMPLE = 4096


class Watch(Graph):
    """Each object belongs to the first root that leads to it, so a change is reported once."""

    def __init__(self, saved: Origins, ignored: Ignored, users: UserModules, on_code: Callable[[Any], None]) -> None:
        """`on_code` is given each function and class that the walk comes upon."""
        super().__init__(ignored)
        self._saved = saved
        self._users = users
        self._on_code = on_code
        self._owners: dict[Origin, Origin] = {}
        self._views: set[int] = set()
        #: Those of the streams that are saved.
        self._sources: list[Source] = []
        #: Objects whose state is out of sight and surely changes with use, such as iterators, by their root.
        self.opaque: dict[Origin, Origin] = {}
        #: What Perdure's own objects lead to, each with its path. They are to be watched as roots.
        self.behind: list[tuple[Any, str]] = []

    def add_root(self, value: Any, name: str) -> Origin | None:
        """None if it is saved, has no content, or is watched already."""
        kind = objects.kind_of(value)
        self.see(value, name, kind)
        if id(value) in self.by_id or self._is_saved(value) or kind in (Kind.VALUE, Kind.TUPLE, Kind.INERT):
            return None
        root = self.add(value, name, kind, Role.PLAIN)
        self._owners[root] = root
        return root

    def see(self, value: Any, path: str, kind: Kind) -> None:
        if kind is Kind.INERT:
            self._on_code(value)
        elif type(value) is Batches:
            self.behind.append((dataset_of(value), f"{path}/dataset"))
        elif type(value) is Stream:
            source = source_of(value)
            self._sources += [source] if self._saved.covers(value) else []
            self.behind += [(part, f"{path}/{inner}") for part, inner in source.data()]
            for code in source.state.code:
                self._on_code(code)
        elif type(value) is Updater:
            self.behind.append((value.optimizer, f"{path}/optimizer"))
        elif kind is not Kind.VALUE:
            self._on_code(type(value))

    def _is_saved(self, value: object) -> bool:
        return self._saved.covers(value) or any(source.saves(value) for source in self._sources)

    def explore_root(self, root: Origin) -> None:
        members = self.explore(root)
        self._owners |= dict.fromkeys(members, root)
        if opaque := next(filter(self._is_opaque, members), None):
            self.opaque[root] = opaque
        if data := [origin.value for origin in members if views.is_dense_data(origin.value)]:
            found = views.find_views(self._saved_data, data)
            self._views |= {id(view) for view, base, _ in found if self._saved.covers(base)}

    @functools.cached_property
    def _saved_data(self) -> list[Any]:
        return [origin.value for origin in self._saved.by_id.values() if views.is_dense_data(origin.value)]

    def admit(self, value: Any, path: str, kind: Kind, parent: Origin) -> Origin | None:
        self.see(value, path, kind)
        is_inside_library = kind is Kind.FOREIGN and parent.kind is Kind.OBJECT and not self._is_users(parent.value)
        if kind is Kind.INERT or is_inside_library or self._is_saved(value):
            return None
        return (
            None if self._is_passed_over(parent, path.rpartition("/")[2]) else super().admit(value, path, kind, parent)
        )

    def _is_users(self, value: object) -> bool:
        return type(value).__module__ in self._users

    def _is_passed_over(self, holder: Origin, attribute: str) -> bool:
        """Attributes that change without being carried."""
        cls = type(holder.value)
        if holder.kind is not Kind.OBJECT:
            return False
        if isinstance(getattr(cls, attribute, None), functools.cached_property):
            return True
        if attribute == "training":  # Loops set the mode before they use it.
            return isinstance(holder.value, torch.nn.Module)
        if attribute == "epoch":
            return hasattr(cls, "set_epoch")
        if isinstance(holder.value, torch.optim.Optimizer) and attribute.startswith("_"):
            return not self._is_users(holder.value)
        return "cache" in attribute and not self._is_users(holder.value)

    def _is_opaque(self, origin: Origin) -> bool:
        value = origin.value
        if origin.kind is not Kind.FOREIGN or origin.fingerprint is not None:
            return False
        # A dataset that holds an open file seeks before it reads.
        is_iterator = isinstance(value, Iterator) and not (origin.parent and isinstance(value, io.IOBase))
        return is_iterator or hasattr(type(value), "step")

    def content(self, container: Any, kind: Kind) -> Any:
        """Of a long container of objects, its length and an even sample."""
        content = objects.content_of(container, kind)
        if len(content) < 2 * BULK_ITEMS or kind is Kind.SET:
            return content
        stride = len(content) // BULK_ITEMS
        if kind is Kind.MAPPING:
            sample: Any = dict(itertools.islice(content.items(), 0, None, stride)) | {"(length)": len(content)}
        else:
            sample = [*content[::stride], len(content)]
        return sample if bulk_fingerprint(sample) is None else content

    def fingerprint(self, origin: Origin) -> object:
        return _fingerprint(origin.value, origin.kind)

    def change_in(self, root: Origin, value: Any) -> Origin | None:
        """The first object below the root that differs from its counterpart below `value`."""
        waiting, seen = deque([(root, value)]), {(root, id(value))}
        while waiting:
            origin, value = waiting.popleft()
            pairs = self._pairs(origin, value)
            if pairs is None:
                return origin
            for old, new in pairs:
                inner = self.by_id.get(id(old))
                if inner is None or (old is new and self._owners.get(inner) is not root):
                    if not same(old, new) and not (_is_inert(old) and _is_inert(new) and not callable(new)):
                        return origin
                elif (inner, id(new)) not in seen:
                    seen.add((inner, id(new)))
                    waiting.append((inner, new))
        return None

    def drawn_from_in(self, root: Origin) -> Origin | None:
        """A random generator below the root that has changed. Resetting an environment leaves that as it is."""
        inside = (origin for origin, owner in self._owners.items() if owner is root and origin is not root)
        generators = (origin for origin in inside if isinstance(origin.value, rng.KINDS))
        return next((origin for origin in generators if self.content_has_changed(origin)), None)

    def _pairs(self, origin: Origin, value: Any) -> list[tuple[Any, Any]] | None:
        """What it held, each with what `value` holds in that place. None if the two differ in themselves."""
        if type(value) is not type(origin.value) or (value is not origin.value and self._is_saved(value)):
            return None
        old: dict[Any, Any] = {}
        new: dict[Any, Any] = {}
        if origin.kind in CONTAINERS:
            content = self.content(value, origin.kind)
            if origin.content is None:
                return [] if bulk_fingerprint(content) == origin.fingerprint else None
            if origin.kind is Kind.SET:
                return [] if content == origin.content else None
            old, new = _numbered(origin.content), _numbered(content)
        elif origin.kind is not Kind.OBJECT:
            if origin.fingerprint is None or id(value) in self._views:
                return [] if value is origin.value else None
            return [] if _fingerprint(value, origin.kind) == origin.fingerprint else None
        old |= self._attributes(origin, origin.attributes)
        new |= self._attributes(origin, objects.attributes_of(value))
        if old.keys() != new.keys():
            return None
        return [pair for key in old for pair in _through_tuples(old[key], new[key])]

    def _attributes(self, origin: Origin, attributes: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in attributes.items()
            if f"{origin.path}/{name}" not in self.ignored and not self._is_passed_over(origin, str(name))
        }

    def changed_attribute(self, origin: Origin) -> str | None:
        old = self._attributes(origin, origin.attributes)
        new = self._attributes(origin, objects.attributes_of(origin.value))
        return next((name for name in old | new if not same(old.get(name, self), new.get(name, self))), None)


def _is_inert(value: object) -> bool:
    return objects.kind_of(value) is Kind.INERT


def _numbered(content: Any) -> dict[Any, Any]:
    items = itertools.chain.from_iterable(content.items()) if isinstance(content, dict) else content
    return dict(enumerate(items))


def _through_tuples(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(old, tuple) and type(old) is type(new) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _through_tuples(*pair)
    elif old is not new or type(old) not in ATOMS:
        yield old, new


def _fingerprint(value: Any, kind: Kind) -> object:
    if not views.is_dense_data(value):
        return fingerprint(value, kind)
    value = shards.local(value)
    on_gpu = kind is Kind.TENSOR and not value.is_cpu
    if value.nbytes <= (HASHED_GPU_BYTES if on_gpu else HASHED_BYTES):
        return fingerprint(value, kind)
    count = math.prod(value.shape)
    # A buffer is filled from its beginning.
    flat = np.concatenate([np.arange(min(SAMPLE, count)), np.linspace(0, count - 1, SAMPLE).astype(np.int64)])
    places = np.unravel_index(flat, tuple(value.shape))
    if kind is Kind.ARRAY:
        return value.shape, fingerprint(np.asarray(value[places]), kind)
    writes = 0 if value.is_inference() else value._version  # noqa: SLF001
    return value.shape, writes, fingerprint(value.detach()[tuple(map(torch.from_numpy, places))], kind)
