"""Hashes that tell whether something has changed since the loop began."""

import contextlib
import io
import marshal
import math
import pickle
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from perdure.training.state import codec, objects, shards
from perdure.training.state.digest import state_digest, tensor_hash
from perdure.training.state.objects import Kind

#: A container of plain data with this many items is hashed whole, and not followed item by item.
BULK_ITEMS = 1000
#: Data that has to be copied to be hashed is taken in pieces of at most this size.
COPIED_BYTES = 1 << 26
#: How much of a foreign object's pickle is hashed.
MAX_FOREIGN_BYTES = 1 << 26


def same(old: Any, new: Any) -> bool:
    """Whether both are the same object, or the same immutable value down to the sign of a zero."""
    if old is new:
        return True
    kind = type(old)
    if kind is not type(new):
        return False
    if kind is float:
        return bool(old == new and math.copysign(1, old) == math.copysign(1, new)) or (old != old and new != new)
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(old, np.generic):
        return bool(old.tobytes() == new.tobytes())
    return (kind is types.MethodType or objects.kind_of(old) is Kind.VALUE) and bool(old == new)


def fingerprint(value: Any, kind: Kind) -> object:
    """Of a tensor, an array, or a sealed or foreign object. None if there is no way to see its content."""
    if kind is Kind.TENSOR:
        return _of_tensor(shards.local(value)) if codec.is_saveable(value) else None
    if kind is Kind.ARRAY:
        return _of_array(value)
    if kind is Kind.SEALED:
        return state_digest(codec.encode(objects.sealed_state(value)))
    return _of_foreign(value)


def bulk_fingerprint(content: Any) -> object:
    """None unless it is long, and holds nothing but numbers, text and containers of them."""
    if len(content) < BULK_ITEMS or isinstance(content, set):
        return None
    try:
        # Later versions of the format depend on which objects are shared.
        data = marshal.dumps(content, 2)
    except ValueError:
        return None
    return xxhash.xxh3_128_digest(data)


def _of_tensor(tensor: torch.Tensor) -> object:
    if tensor.is_sparse:
        return tensor.shape, *map(_of_tensor, codec.sparse_parts(tensor).values())
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor_hash(tensor)
    if tensor.nbytes > COPIED_BYTES and tensor.numel() > 1:
        axis = max(range(tensor.dim()), key=tensor.size)
        return tuple(map(_of_tensor, tensor.detach().chunk(2, axis)))
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return tensor_hash(dense)


def _of_array(array: np.ndarray) -> object:
    if isinstance(array, np.memmap) and not array.flags.writeable:
        return array.shape  # It cannot change, and it may be far larger than memory.
    if array.nbytes > COPIED_BYTES and array.size > 1 and not array.flags.c_contiguous:
        return tuple(map(_of_array, np.array_split(array, 2, int(np.argmax(array.shape)))))
    data = array.tobytes() if array.dtype.hasobject else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return array.shape, array.dtype, xxhash.xxh3_128_digest(data)


class _EnoughHashed(Exception):
    pass


class _HashingFile:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.hash = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: Any) -> None:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.hash.update(data)
        self.size += len(data)
        if self.size > self._limit:
            raise _EnoughHashed


def pickle_hash(value: Any, limit: float = math.inf, kind: type[pickle.Pickler] = pickle.Pickler) -> bytes | None:
    """Of about the first `limit` bytes of its pickle, or None if it cannot be pickled. Nothing is ever unpickled."""
    pickler = kind(file := _HashingFile(limit), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Otherwise the bytes depend on which objects are shared.
    try:
        with contextlib.suppress(_EnoughHashed):
            pickler.dump(value)
    except Exception:  # A class's own __reduce__ or __getstate__ may raise anything.
        return None
    return file.hash.digest()


def _of_foreign(value: Any) -> object:
    """A class's support for pickle is the one common way to see inside it."""
    if isinstance(value, Iterator | io.IOBase) or objects.comes_from(type(value), objects.OTHER_PROCESSES):
        return None
    return pickle_hash(value, MAX_FOREIGN_BYTES)
