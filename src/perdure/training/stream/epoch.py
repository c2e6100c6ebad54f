"""One loop over the source, and the record from which it can be repeated."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from perdure.training import device_generators
from perdure.training.rng import CpuGenerators
from perdure.training.state.codec import Unsaveable
from perdure.training.stream import draws
from perdure.training.stream.hashes import batch_hash
from perdure.training.stream.source import Source, wrap_indices

#: In place of a batch, once the epoch has no more.
END: Any = object()
#: The fewest batches between two bookmarks. A resume from the source's own state is checked on at least as many.
BOOKMARK_EVERY = 128
#: A large state gets fewer bookmarks, so that no more than this is copied for each batch.
BOOKMARK_BYTES = 512


@dataclass
class Epoch:
    number: int = 0
    #: The global generators and the source's own objects, just before it began.
    generators: dict[str, Any] = field(default_factory=dict)
    source: dict[str, bytes] = field(default_factory=dict)
    taken: int = 0
    length: int | None = None
    has_ended: bool = False
    #: Of all the batches so far. Of an indexed source, it covers the first batch and the indices of the rest.
    hash: int = 0
    #: The numbers, from 0, of the batches that raised an exception.
    failed: list[int] = field(default_factory=list)
    trails: draws.Trails = field(default_factory=dict)
    #: The last two. Each has the `taken`, `hash`, `generators` and `source` of then, and the source's `own` state.
    bookmarks: list[dict[str, Any]] = field(default_factory=list)
    bookmark_at: int = 0

    @classmethod
    def beginning(cls, number: int, source: dict[str, bytes]) -> Self:
        return cls(number, CpuGenerators().state_dict(), source, bookmark_at=BOOKMARK_EVERY)


class Reader:
    """Fetches batches, and keeps `epoch` up to date."""

    def __init__(self, source: Source, epoch: Epoch) -> None:
        self.epoch = epoch
        #: In a replay, it brings the global generators to where they were for each batch.
        self.guide: draws.Guide | None = None
        self._source = source
        self._iterator: Iterator[Any] | None = None
        self._next_indices: Callable[[], Any] | None = None

    def open(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._source.iterable)
        self._iterator = iterator
        if self._source.is_indexed:
            self._next_indices = wrap_indices(iterator, self._take_indices)
        return iterator

    def fetch(self) -> Any:
        epoch, source = self.epoch, self._source
        try:
            if self._iterator is None:
                batch = self._fetch_first()
            elif source.is_indexed:
                batch = next(self._iterator)
            else:
                batch = self._watched(self._iterator.__next__)
        except StopIteration:
            return END
        except Exception:
            if self._iterator is not None:  # The loop may continue with the next batch.
                epoch.failed.append(epoch.taken)
                epoch.taken += 1
            raise
        if not (source.is_indexed and epoch.taken):
            # Reading from a GPU waits for it, so that is done for batches 1, 2, 4, 8 ... alone.
            epoch.hash = batch_hash(batch, epoch.hash, waits=not epoch.taken & (epoch.taken + 1))
        epoch.taken += 1
        if source.stateful is not None and epoch.taken == epoch.bookmark_at:
            self._add_bookmark()
        return batch

    def skip(self) -> Any:
        """Like `fetch`, but where the source is indexed it loads nothing after the first batch."""
        if self._next_indices is None:
            return self.fetch()
        try:
            self._next_indices()
        except StopIteration:
            return END
        self.epoch.taken += 1
        return None

    def _fetch_first(self) -> Any:
        before = device_generators.started()
        with self._source.starting_workers():
            batch = next(self.open())
        for kind, states in before.items():
            if not device_generators.are_equal(states, device_generators.read(kind)):
                self.epoch.generators = self.epoch.generators | {kind: states}
        return batch

    def _take_indices(self, take: Callable[[], Any]) -> Any:
        indices = self._watched(take) if self.epoch.taken else take()
        self.epoch.hash = batch_hash(indices, self.epoch.hash, waits=False)
        return indices

    def _watched(self, take: Callable[[], Any]) -> Any:
        if not self._source.may_draw:
            return take()
        if self.guide is not None:
            self.guide.go_to(self.epoch.taken)
            return take()
        before = draws.places()
        try:
            return take()
        finally:
            draws.note(self.epoch.trails, self.epoch.taken, before)

    def _add_bookmark(self) -> None:
        epoch, source = self.epoch, self._source
        with contextlib.suppress(Unsaveable), draws.generators_kept():
            bookmark: dict[str, Any] = {
                "taken": epoch.taken,
                "hash": epoch.hash,
                "generators": CpuGenerators().state_dict(),
            }
            bookmark |= {"source": source.state.take(), "own": source.state.pack(source.stateful.state_dict())}
            epoch.bookmarks = [*epoch.bookmarks[-1:], bookmark]
            size = sum(map(len, [bookmark["own"], *bookmark["source"].values()])) + 100 * len(source.state.parts)
            epoch.bookmark_at += max(BOOKMARK_EVERY, size // BOOKMARK_BYTES)
