"""The objects that a source leads to, and how each was when the stream was made."""

import contextlib
import functools
import math
import operator
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from perdure.training import rng
from perdure.training.code import names_in
from perdure.training.state import objects
from perdure.training.state.codec import join
from perdure.training.state.fingerprints import same
from perdure.training.state.graph import leaves
from perdure.training.state.objects import ATOMS, CONTAINERS, Kind
from perdure.training.stream.hashes import data_hash

#: Outside a sampler, tensors and arrays are looked at whole up to this size in all, and after that the small ones.
DATA_BYTES = 1 << 21
SMALL_BYTES = 1 << 12
#: Outside a sampler, a longer container is data, and only a sample of its items is looked into.
DATA_ITEMS = 256
SAMPLED_ITEMS = 32

#: Of torch's loader, torchdata's and accelerate's.
_LOADERS_OWN = (
    "_iterator",
    "_IterableDataset_len_called",
    "_initial_iter_for_state_dict",
    "next_iter_state",
    "gradient_state",
)
_DATASETS_OWN = ("_state_dict", "_original_state_dict", "_interleaved", "_pool")
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


@dataclass(slots=True)
class Part:
    value: Any
    path: str
    kind: Kind
    #: The path of the long container whose items it stands for, if it is one of a sample.
    sample_of: str | None
    attributes: dict[str, Any]
    #: A container's items, or a copy of a tensor or an array.
    content: Any = None
    hash: object = None
    #: Whether a change in it may go unseen.
    is_sampled: bool = False

    def hash_now(self) -> object:
        return data_hash(self.value, 0 if self.is_sampled else math.inf) if is_dense(self.value) else None

    def content_has_changed(self) -> bool:
        if self.kind not in CONTAINERS:
            return self.kind is Kind.SEALED or (self.hash is not None and self.hash_now() != self.hash)
        old, new = self.content, objects.content_of(self.value, self.kind)
        if self.kind is Kind.SET or len(old) != len(new):
            return len(old) != len(new) or bool(old != new)
        pairs = [(old, new), (old.values(), new.values())] if self.kind is Kind.MAPPING else [(old, new)]
        return not all(all(map(operator.is_, *pair)) or all(map(same, *pair)) for pair in pairs)


def is_dense(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable or not isinstance(value, np.memmap)
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes, without the libraries' bookkeeping for the current iteration, which is recreated."""
    attributes = objects.attributes_of(value)
    if isinstance(value, DataLoader):
        return {name: each for name, each in attributes.items() if name not in _LOADERS_OWN}
    if attributes and type(value).__module__.startswith("datasets."):
        return {name: each for name, each in attributes.items() if name not in _DATASETS_OWN and "cache" not in name}
    return attributes


def is_opaque_iterator(value: object) -> bool:
    """Whether it has a position that its attributes do not give: an iterator, a file, or a loader written in C."""
    if isinstance(value, _BaseDataLoaderIter):
        return True
    if objects.kind_of(value) not in (Kind.FOREIGN, Kind.SEALED):
        return False
    is_container = hasattr(type(value), "__getitem__") or hasattr(type(value), "__contains__")
    return isinstance(value, Iterator) or (isinstance(value, Iterable) and not is_container)


def find_parts(source: Any) -> tuple[dict[str, Part], list[Any]]:
    """Return the parts by path, and the functions and classes. Samplers come last, as they refer to the dataset."""
    parts: dict[str, Part] = {}
    code: list[Any] = []
    seen, room = set(map(id, _GLOBAL_GENERATORS)), DATA_BYTES
    waiting: tuple[deque[tuple[str, Any, str | None]], ...] = deque([("", source, None)]), deque()
    while any(waiting):
        is_in_sampler = not waiting[0]
        path, value, sample_of = waiting[is_in_sampler].popleft()
        if id(value) in seen or _is_trained(value):
            continue
        seen.add(id(value))
        kind = objects.kind_of(value)
        if kind in (Kind.INERT, Kind.TUPLE):
            code += [value] if kind is Kind.INERT else []
            held = list(_held_by_code(value) if kind is Kind.INERT else enumerate(_sample(value)))
        else:
            while path in parts:
                path += "'"
            parts[path] = part = _remember(value, path, sample_of, math.inf if is_in_sampler else room)
            if part.hash is not None and not (part.is_sampled or is_in_sampler):
                room = max(room - value.nbytes, SMALL_BYTES)
            held = [*part.attributes.items(), *([("(class)", type(value))] if part.kind is Kind.OBJECT else [])]
            if kind in (Kind.MAPPING, Kind.SEQUENCE):
                items = list(part.content.values()) if kind is Kind.MAPPING else part.content
                keys = list(part.content) if kind is Kind.MAPPING else range(len(items))
                step = len(items) // SAMPLED_ITEMS if part.is_sampled else 1
                sample_of = path if sample_of is None and part.is_sampled else sample_of
                held += [(keys[at] if type(keys[at]) is str else at, items[at]) for at in range(0, len(items), step)]
        for name, item in held:
            if type(item) not in ATOMS:
                queue = waiting[is_in_sampler or name in ("sampler", "batch_sampler")]
                found = [(join(path, name), item)] if isinstance(item, tuple) else leaves(item, join(path, name))
                queue += [(at, each, sample_of) for at, each in found]
    return parts, code


def _sample(items: Any) -> Any:
    items = tuple(tuple.__iter__(items))
    return items if len(items) <= DATA_ITEMS else items[:: len(items) // SAMPLED_ITEMS]


def _remember(value: Any, path: str, sample_of: str | None, room: float) -> Part:
    """`room` is the size up to which a tensor or an array is looked at whole."""
    kind = objects.kind_of(value)
    if is_opaque_iterator(value) or (kind is Kind.SEALED and not isinstance(value, rng.KINDS)):
        kind = Kind.FOREIGN
    part = Part(value, path, kind, sample_of, attributes_of(value) if kind in (Kind.OBJECT, *CONTAINERS) else {})
    if kind in CONTAINERS:
        part.content = objects.content_of(value, kind)
        if room < math.inf and len(part.content) > DATA_ITEMS:
            first = next(iter(part.content.values() if kind is Kind.MAPPING else part.content))
            part.is_sampled = not isinstance(first, (Dataset, DataLoader, *rng.KINDS))
    elif kind in (Kind.TENSOR, Kind.ARRAY):
        part.is_sampled = not is_dense(value) or value.nbytes > room
        part.hash = part.hash_now()
    return part


def _is_trained(value: object) -> bool:
    """A model that a source points to is the loop's state, and not the source's."""
    if isinstance(value, torch.nn.Module):
        return next(value.parameters(), None) is not None
    return isinstance(value, torch.nn.Parameter | torch.optim.Optimizer)


def _held_by_code(code: Any) -> Iterator[tuple[str, Any]]:
    """A method's object, a partial's arguments, and the generators that a function or a class's methods name."""
    if isinstance(code, types.MethodType):
        yield "self", code.__self__
    elif isinstance(code, functools.partial):
        yield from {"function": code.func, "arguments": code.args, **code.keywords}.items()
    elif isinstance(code, type):
        methods = (pair for base in code.__mro__ for pair in vars(base).items())
        for name, method in methods:
            if isinstance(method, types.FunctionType):
                yield from ((join(name, key), each) for key, each in _held_by_code(method))
    elif isinstance(code, types.FunctionType):
        named = {name: code.__globals__.get(name) for name in names_in(code.__code__)}
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                named[name] = cell.cell_contents
        yield from ((name, each) for name, each in named.items() if issubclass(type(each), rng.KINDS))
