"""All that a loop's variables lead to when it begins. Unlike what is given to `run.steps`, most of it is data."""

import contextlib
import math
import pickle
from collections.abc import Collection, Mapping, Sized
from typing import Any

import torch
import xxhash

from perdure.training import rng
from perdure.training.state import objects
from perdure.training.state.fingerprints import bulk_fingerprint, fingerprint, pickle_hash
from perdure.training.state.graph import Ignored, Origin, Role
from perdure.training.state.objects import Kind
from perdure.training.state.origins import Origins

#: The path of the object whose attributes are the variables, so that each of theirs is its own name.
VARIABLES = ""
#: A list or a dict of more objects than this is data, which is hashed as a whole, and saved whole once it has changed.
LONG = 20_000
#: Of a longer one, what at most this many evenly spaced items hold is hashed. That it has the same items is still seen.
SAMPLED_ITEMS = 100_000


class FoundOrigins(Origins):
    def __init__(self, given: Mapping[str, Any], ignored: Ignored, in_streams: Collection[int]) -> None:
        """`in_streams` are the ids of the objects that a Stream alone may restore."""
        self._in_streams = in_streams
        #: A hash of the sample of each long container.
        self.samples: dict[Origin, object] = {}
        #: Until the loop's own code has run again, nothing has to be hashed again.
        self.is_fresh = True
        super().__init__(given, ignored)

    def admit(self, value: Any, path: str, kind: Kind, parent: Origin) -> Origin | None:
        return None if id(value) in self._in_streams else super().admit(value, path, kind, parent)

    def _remember(self, origin: Origin) -> list[tuple[str, Any]]:
        value, kind = origin.value, origin.kind
        is_long = kind in (Kind.SEQUENCE, Kind.MAPPING) and type(value) in (list, dict) and len(value) > LONG
        if is_long and origin.role is not Role.GIVEN:
            origin.fingerprint = bulk_fingerprint(value)
            if origin.fingerprint is not None:
                return []
            if (sample := _hash_of_sample(value)) is not None:
                origin.content, self.samples[origin] = value.copy(), sample
                return []
        return super()._remember(origin)

    def fingerprint(self, origin: Origin) -> object:
        found = super().fingerprint(origin)
        if found is None and origin.kind is Kind.TENSOR:
            # It cannot be saved, which matters only if it is written to.
            with contextlib.suppress(RuntimeError, ValueError):
                return origin.value._version  # noqa: SLF001
        return found

    def content_has_changed(self, origin: Origin) -> bool:
        if isinstance(origin.value, rng.KINDS):
            return True  # One that is not seeded begins elsewhere in each attempt.
        if self.is_fresh:
            return False
        if origin in self.samples and self.samples[origin] != _hash_of_sample(origin.value):
            return True
        return super().content_has_changed(origin)

    def changed_attributes(self, origin: Origin) -> tuple[dict[str, Any], list[str]]:
        """Without the files, writers and progress bars that the loop has opened."""
        changed, deleted = super().changed_attributes(origin)
        if changed:
            changed = {name: value for name, value in changed.items() if not self._is_left_alone(value)}
        return changed, deleted

    def _is_left_alone(self, value: object) -> bool:
        return objects.kind_of(value) is Kind.INERT and not callable(value) and id(value) not in self.by_id


class _Hasher(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A tensor's own pickle has its address, and all of the storage that it is a view of.
        return (str, (fingerprint(value, Kind.TENSOR),)) if isinstance(value, torch.Tensor) else NotImplemented


def stride_of(container: Sized) -> int:
    return math.ceil(len(container) / SAMPLED_ITEMS) or 1


def _hash_of_sample(container: list[Any] | dict[Any, Any]) -> object:
    """Of what evenly spaced items hold. None if that cannot be seen."""
    items = list(container.items()) if isinstance(container, dict) else container
    found = pickle_hash(items[:: stride_of(items)], kind=_Hasher)
    return None if found is None else (len(items), xxhash.xxh3_64_hexdigest(found))
