"""The stream itself: one epoch after another, and the state from which a resume finds its place."""

import copy
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from perdure.errors import BadInput
from perdure.training.stream.epoch import END, Epoch, Reader
from perdure.training.stream.replay import replay
from perdure.training.stream.source import Source

#: It is given what is wrong, the path in the source that this concerns, and whether the run is known to differ.
Listener = Callable[[str, str, bool], None]

_OTHER_BATCHES = (
    "returned different batches when the resume read it again. Seed everything random in it, keep its data unchanged, "
    "and change its settings only between epochs"
)
_LATE_EPOCH = (
    "an epoch of an iterable dataset ended inside next(), so your code could not call set_epoch before the next epoch "
    "started. For a new order in each epoch, use perdure.Stream(loader, set_epoch=dataset.set_epoch)."
)


class Stream:
    """An endless iterator over your existing loader that resumes in the middle of an epoch.

    Take each batch with `next(stream)`. You get the same batches, and the random generators end up in the same state,
    as if you looped over `source` again and again. Pass the stream to `run.steps`, and not its loader or sampler.

    - `source`: a `DataLoader` with any sampler and any number of loader workers, an `IterableDataset`, a streaming
      dataset from the `datasets` library, a `StatefulDataLoader`, or anything else that can be looped over repeatedly.
    - `set_epoch`: a function to call just before each epoch with the epoch's number, from 0, as in
      `set_epoch=sampler.set_epoch`. Without it the stream calls no `set_epoch` method, just like a plain loop.

    Raises `BadInput` if `source` cannot be looped over, or is a `DataLoader` with `in_order=False` and several workers.
    """

    def __init__(self, source: Iterable[Any], *, set_epoch: Callable[[int], object] | None = None) -> None:
        self._source = Source(source, set_epoch)
        self._finished = 0
        #: What a resume has to go through again: the epoch under way, after any that have left something for it.
        self._epochs: list[Epoch] = []
        #: Whether the source has yet to be brought to where `_epochs` ends, and whether that may leave batches unread.
        self._is_behind = self._may_skip = False
        self._listener: Listener | None = None
        self._said: set[str] = set()
        #: That of the epoch under way. Collected as part of a cycle, a loader's iterator would lose its queues first,
        #: and then wait 5 s for each worker. So the finalizer holds it, outside any cycle.
        self._reader: list[Reader] = []
        weakref.finalize(self, self._reader.clear).atexit = False

    @property
    def epoch(self) -> int:
        """How many epochs have been completed.

        With iterable data, an epoch counts only after the stream has asked for another batch and found none.
        """
        last = self._epochs[-1] if self._epochs else None
        return self._finished + (last is not None and not last.has_ended and last.taken == last.length)

    def rest_of_epoch(self) -> Iterator[Any]:
        """Yield the remaining batches of the current epoch. Use it in a loop whose step is a whole epoch.

        After a `break`, the next call continues in the same epoch.
        """
        epoch = self.epoch
        while self._finished <= epoch:
            if (batch := self._fetch()) is not END:
                yield batch

    def __iter__(self) -> Self:
        """Return the stream itself. It is endless, so `for batch in stream` never ends."""
        return self

    def __next__(self) -> Any:
        """Return the next batch, starting a new epoch when needed. Raises `BadInput` if an epoch has no batches."""
        while (batch := self._fetch()) is END:
            if self._source.is_told_epochs_late:
                self._say(_LATE_EPOCH)
        return batch

    def _fetch(self) -> Any:
        if self._is_behind:
            self._catch_up()
        batch = self._reader[0].fetch() if self._reader else self._begin_epoch()
        if batch is END:
            self._end_epoch()
        return batch

    def _begin_epoch(self) -> Any:
        self._source.set_epoch(self._finished)
        reader = Reader(self._source, Epoch.beginning(self._finished, self._snapshot()))
        try:
            batch = reader.fetch()
        finally:
            if reader.epoch.taken:
                self._reader.append(reader)
                self._epochs.append(reader.epoch)
        if batch is END:
            raise BadInput(self._source.why_empty(self._finished))
        reader.epoch.length = self._source.length()
        return batch

    def _end_epoch(self) -> None:
        self._reader.pop().epoch.has_ended = True
        self._finished += 1
        if (memory := self._source.memory()) is None:
            self._epochs.clear()
        else:
            self._say(memory)

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            print(f"perdure.Stream: {note}", file=sys.stderr, flush=True)

    def _catch_up(self) -> None:
        reader, is_same = replay(self._source, self._epochs, may_skip=self._may_skip)
        if not is_same:
            self._report(_OTHER_BATCHES, "", differs=True)
        self._reader[:] = [] if self._epochs[-1].has_ended else [reader]
        self._is_behind = False

    def _snapshot(self) -> dict[str, bytes]:
        snapshot = self._source.state.take()
        for path, what in self._source.state.left_out.items():
            fix = (
                "Keep changing values in numbers, lists and small arrays. If it is only a cache, add its name to "
                "ignore="
            )
            self._report(
                f"has changed, but a resume would not restore it, because it is {what}. {fix}", path, differs=False
            )
        return snapshot

    def _report(self, problem: str, path: str, *, differs: bool) -> None:
        if self._listener is not None:
            self._listener(problem, path, differs)
        elif differs:
            raise BadInput(f"The source of this Stream {problem}.")
        elif path not in self._said:
            self._said.add(path)
            warnings.warn(f'"{path.replace("/", ".")}" in the source of this Stream {problem}.', stacklevel=4)

    def state_dict(self) -> dict[str, Any]:
        """Return the stream's position and the changes in its source. Perdure calls this when it saves a checkpoint."""
        now = self._snapshot()
        return {
            "finished": self._finished,
            "epochs": [copy.deepcopy(vars(epoch)) for epoch in self._epochs],
            "source": now,
            # These two are for the check that follows a restore. Within an epoch, the batches are compared instead.
            "changes": len(now),
            "own": {} if self._epochs else self._source.own_states(),
            "may_skip": self._may_skip if self._is_behind else self._source.state.is_whole,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the position in `state`.

        The source is not read until the next batch is requested, when the rest of the loop's state has been restored.
        """
        epochs = [Epoch(**copy.deepcopy(each)) for each in state["epochs"]]
        self._reader.clear()
        self._source.stop_workers()
        self._source.state.put(state["source"])
        self._finished, self._epochs = state["finished"], epochs
        self._is_behind, self._may_skip = bool(epochs), state["may_skip"]


def source_of(stream: Stream) -> Source:
    return stream._source  # noqa: SLF001


def listen(stream: Stream, listener: Listener) -> None:
    """Without a listener, a risk is a Python warning and a known difference is an error."""
    stream._listener = listener  # noqa: SLF001
