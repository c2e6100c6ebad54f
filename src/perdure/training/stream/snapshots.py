"""What has changed in a source since the stream was made: its generators, counters, shuffled lists and so on.

Only attributes are used. The state dict of a loader or a sampler is meant for resuming in mid-epoch, and loading one
at an epoch's beginning would skip that epoch.
"""

import copy
import functools
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.torch
import torch

from perdure.errors import BadInput
from perdure.training import rng
from perdure.training.iterators import is_used_up
from perdure.training.state import names, objects
from perdure.training.state.codec import Decoder, Encoder, Packed, Unsaveable, join
from perdure.training.state.fingerprints import same
from perdure.training.state.objects import ATOMS, CONTAINERS, Kind
from perdure.training.stream.parts import Part, attributes_of, find_parts, is_opaque_iterator

#: Each change, by "path:attribute", or by "path:" for an object's content.
Snapshot = dict[str, bytes]
#: One change that is larger is not saved.
MAX_BYTES = 1 << 26

_ABSENT: Any = object()
_TOO_LARGE = f"larger than {MAX_BYTES >> 20} MB"


class SourceState:
    def __init__(self, source: Any, *, seeks: bool) -> None:
        """`seeks` means that the source is read by index, so the position in an open file does not matter."""
        self._seeks = seeks
        self.parts, self.code = find_parts(source)
        self.by_id = {id(part.value): part for part in self.parts.values()}
        #: Of the last snapshot: what it could not hold, by path, and the paths of the iterators that are in use.
        self.left_out: dict[str, str] = {}
        self._iterators: list[str] = []
        self._too_large: set[str] = set()
        for part in self.parts.values():
            if not part.is_sampled:
                _keep_copy(part)

    def values(self) -> Iterator[Any]:
        return (part.value for part in self.parts.values())

    def is_iterator(self, value: object) -> bool:
        return is_opaque_iterator(value) and not (self._seeks and isinstance(value, io.IOBase))

    @property
    def is_whole(self) -> bool:
        return not (self.left_out or self._iterators)

    @functools.cached_property
    def samples(self) -> list[Any]:
        """The items of the long lists. Another order of them is saved as their numbers."""
        lists = (part for part in self.parts.values() if part.kind is Kind.SEQUENCE and part.is_sampled)
        return [item for part in lists for item in part.content]

    @functools.cached_property
    def sample_numbers(self) -> dict[int, int]:
        return {id(item): number for number, item in enumerate(self.samples)}

    def take(self) -> Snapshot:
        return self._take(self.parts.values())

    def find_iterators(self) -> list[str]:
        self._take(part for part in self.parts.values() if part.kind not in (Kind.TENSOR, Kind.ARRAY, Kind.SEALED))
        return self._iterators

    def _take(self, parts: Iterable[Part]) -> Snapshot:
        snapshot: Snapshot = {}
        self.left_out, self._iterators = {}, []
        for part in parts:
            if part.kind is Kind.FOREIGN:
                if self.is_iterator(part.value) and not is_used_up(part.value):
                    self._iterators.append(part.path)
            elif changes := _changes_in(part):
                if part.sample_of is not None and part.kind is not Kind.SEALED:
                    self.left_out[part.sample_of] = "a long container whose items change"
                else:
                    snapshot |= self._saved(part, changes)
        return snapshot

    def _saved(self, part: Part, changes: dict[str, Any]) -> Snapshot:
        saved, opened = {}, None
        for name, value in changes.items():
            path = join(part.path, name).rstrip("/")
            writer = _Writer(self, None if name else part.value)
            try:
                if path in self._too_large:
                    raise Unsaveable(path, _TOO_LARGE, "")
                data = writer.to_bytes(value)
            except Unsaveable as problem:
                if problem.what == _TOO_LARGE:
                    self._too_large.add(path)
                if name and part.attributes.get(name) is None and problem.what != _TOO_LARGE and _is_handle(value):
                    opened = path, problem.what
                else:
                    self.left_out[path] = problem.what
            else:
                if not writer.iterators:
                    saved[f"{part.path}:{name}"] = data
            if not all(map(is_used_up, writer.iterators)):
                self._iterators.append(path)
        if opened and saved:
            # The next process opens it again. But it would not, if it were given a flag that says that it is open.
            self.left_out |= {key.replace(":", "/").lstrip("/"): f"kept beside {opened[1]}" for key in saved}
            return {}
        return saved

    def put(self, snapshot: Snapshot) -> None:
        """What is as it should be is not touched, since an iteration under way may point to it."""
        if missing := [key for key in snapshot if key.rpartition(":")[0] not in self.parts]:
            name = missing[0].rpartition(":")[0].replace("/", ".")
            raise BadInput(f'the source of the Stream had "{name}" when it was saved, and no longer has it')
        now = self.take()
        for key in now | snapshot:
            if now.get(key) != snapshot.get(key):
                path, _, name = key.rpartition(":")
                part = self.parts[path]
                if not name:
                    self._fill(part, snapshot.get(key), is_unchanged=key not in now)
                    continue
                value = self.unpack(snapshot[key]) if key in snapshot else part.attributes.get(name, _ABSENT)
                if value is _ABSENT:
                    objects.delete_attribute(part.value, name)
                else:
                    objects.set_attribute(part.value, name, value)

    def _fill(self, part: Part, data: bytes | None, *, is_unchanged: bool) -> None:
        if is_unchanged:
            _keep_copy(part)
        content = part.content if data is None else self.unpack(data)
        if content is None:
            return
        if part.kind is Kind.SEALED:
            rng.set_state(part.value, content)
        elif part.kind in CONTAINERS:
            objects.refill(part.value, content)
        else:
            part.value[...] = content

    def pack(self, value: Any) -> bytes:
        """Of a state dict, whose values are copied even if the source holds them too."""
        return _Writer(None, None).to_bytes(value)

    def unpack(self, data: bytes) -> Any:
        tree, _, tensors = data.partition(b"\0")
        packed = Packed(json.loads(tree), safetensors.torch.load(tensors) if tensors else {})
        return _Reader(self, packed).build(packed.tree)


def _keep_copy(part: Part) -> None:
    if part.hash is not None and part.content is None:
        part.content = part.value.detach().clone() if part.kind is Kind.TENSOR else copy.copy(part.value)


def _changes_in(part: Part) -> dict[str, Any]:
    """By attribute, and under "" its content."""
    changes: dict[str, Any] = {}
    if part.content_has_changed():
        if part.kind in CONTAINERS:
            changes[""] = objects.content_of(part.value, part.kind)
        else:
            changes[""] = rng.get_state(part.value) if part.kind is Kind.SEALED else part.value
    if part.kind is Kind.OBJECT or part.kind in CONTAINERS:
        old, new = part.attributes, attributes_of(part.value)
        for name in old | new:
            was, value = old.get(name, _ABSENT), new.get(name, _ABSENT)
            if (
                was is not value
                and not same(was, value)
                and (objects.kind_of(value) is not Kind.INERT or callable(value))
            ):
                changes[name] = value
    return dict(sorted(changes.items())) if len(changes) > 1 else changes


def _is_handle(value: object) -> bool:
    """Whether it can be a file, a database or a tool that the source opens at its first use, and that draws nothing."""
    if objects.kind_of(value) not in (Kind.OBJECT, Kind.FOREIGN) or objects.comes_from(type(value), ["pandas", "PIL"]):
        return isinstance(value, np.memmap)
    return not any(part.kind is Kind.SEALED for part in find_parts(value)[0].values())


class _Writer(Encoder):
    def __init__(self, state: SourceState | None, filled: Any) -> None:
        """The objects of `state` are referred to by their paths, except for `filled`."""
        super().__init__()
        self._state = state
        self._filled = filled
        self._room = MAX_BYTES
        self._inside: set[int] = set()
        self.iterators: list[Any] = []

    def to_bytes(self, value: Any) -> bytes:
        tree = json.dumps(self.node(value, "", 0)).encode()
        return tree + b"\0" + (safetensors.torch.save(self.tensors) if self.tensors else b"")

    def compound(self, value: Any, path: str, depth: int) -> Any:
        if value is _ABSENT:
            return {"t": "absent"}
        if self._state is not None:
            if id(value) in self._state.by_id and value is not self._filled:
                return {"t": "part", "path": self._state.by_id[id(value)].path}
            if type(value) is list and value and type(value[0]) not in ATOMS:
                numbers = list(map(self._state.sample_numbers.get, map(id, value)))
                if None not in numbers:
                    return {"t": "samples", "numbers": self.array(np.array(numbers, np.int64), path)}
            if self._state.is_iterator(value):
                self.iterators.append(value)
                return None
        self._use(8 * len(value) if isinstance(value, list | tuple | dict | set) else 8)
        if isinstance(value, rng.KINDS):
            state = self.node([rng.describe_generator(value), rng.get_state(value)], path, depth + 1)
            return {"t": "generator", "class": _name(type(value)), "state": state}
        if isinstance(value, np.memmap):
            return self.other(value, path)
        kind = objects.kind_of(value)
        if kind is Kind.INERT and callable(value):
            return {"t": "code", "name": _name(value)}
        if kind is not Kind.OBJECT or hasattr(value, "__del__") or id(value) in self._inside:
            return super().compound(value, path, depth)
        self._inside.add(id(value))
        attributes = self.mapping(objects.attributes_of(value), path, depth + 1)
        self._inside.remove(id(value))
        return {"t": "made", "class": _name(type(value)), "attributes": attributes}

    def keep(self, value: torch.Tensor, path: str) -> str:
        self._use(value.nbytes)
        return super().keep(value, str(len(self.tensors)))

    def _use(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise Unsaveable("", _TOO_LARGE, "")


def _name(code: Any) -> list[str]:
    if (name := names.name_of(code)) is None:
        raise Unsaveable("", f"a {getattr(code, '__name__', type(code).__name__)} that cannot be found by its name", "")
    return name


class _Reader(Decoder):
    def __init__(self, state: SourceState, packed: Packed) -> None:
        super().__init__(packed)
        self._state = state

    def compound(self, node: dict[str, Any], number: int | None) -> Any:
        match node["t"]:
            case "absent":
                return _ABSENT
            case "part":
                return self._state.parts[node["path"]].value
            case "samples":
                return [self._state.samples[each] for each in self.build(node["numbers"]).tolist()]
            case "code":
                return _found(node["name"])
            case "generator" if issubclass(kind := _found(node["class"]), rng.KINDS):
                description, state = self.build(node["state"])
                rng.set_state(generator := rng.make_generator(kind, description), state)
                return generator
            case "made" if not hasattr(kind := _found(node["class"]), "__del__"):
                made = objects.native_base(kind).__new__(kind)
                for name, value in self.build(node["attributes"]).items():
                    objects.set_attribute(made, name, value)
                return made
        return super().compound(node, number)


def _found(name: list[str]) -> Any:
    if (code := names.find(name)) is None:
        raise BadInput(f"the source of the Stream needs {'.'.join(name)}. Define or import it before the loop")
    return code
