"""How much of the Hub's quota is taken by files that a campaign has replaced, and the pace that keeps that bounded.

A file counts for as long as a branch's history has it, and for up to 36 hours after that history is squashed. So
squashing alone bounds nothing of use: a run that saves 1.3 GB every five minutes would still hold 570 GB.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from perdure.errors import Damaged
from perdure.formatting import counted, duration
from perdure.store import files
from perdure.store.records import Record

GB = 1e9
#: For private repositories.
FREE_QUOTA = 100 * GB
FREED_AFTER = 36 * 3600.0
#: This share of the limit may be used at any pace.
BURST = 0.1
#: A branch is squashed once its history holds this share of the limit, or all of them together hold half of it.
WORTH_SQUASHING = 0.01


@dataclass(kw_only=True)
class _Replaced(Record):
    """In bytes. Times are those of the wall clock."""

    #: By run: what the history of its branch holds, and what its last upload replaced.
    in_history: dict[str, int] = field(default_factory=dict)
    by_last_upload: dict[str, int] = field(default_factory=dict)
    #: The time of each squash, and what it has dropped. Oldest first.
    squashed: list[tuple[float, int]] = field(default_factory=list)
    #: When an upload last replaced anything, and how much.
    latest: tuple[float, int] = (0.0, 0)


class Quota:
    def __init__(self, file: Path, limit: float, clock: Callable[[], float] = time.time) -> None:
        self._file = file
        self._limit = limit
        self._clock = clock
        #: When this process made its first upload, and what it has replaced since.
        self._first_upload: float | None = None
        self._replaced_since = 0
        #: The sizes, by checksum, of the files of the first checkpoint that this process has sent.
        self._first_checkpoint: Mapping[str, int] | None = None

    def _read(self) -> _Replaced:
        """Reads the file every time, since another driver's mirror may write it. A lost file resets the count."""
        found, now = _Replaced(), self._clock()
        with contextlib.suppress(Damaged):
            found = _Replaced.read(self._file) or found
        found.squashed = [(min(at, now), size) for at, size in found.squashed if now - at < FREED_AFTER]
        return found

    def count_upload(self, id: str, replaced: int) -> None:
        if self._first_upload is None:
            self._first_upload = self._clock()
        else:
            self._replaced_since += replaced
        if replaced:
            found = self._read()
            found.in_history[id] = found.in_history.get(id, 0) + replaced
            found.by_last_upload[id], found.latest = replaced, (self._clock(), replaced)
            files.write_json(self._file, found)

    def count_squash(self, id: str) -> None:
        found = self._read()
        found.squashed.append((self._clock(), found.in_history.pop(id, 0)))
        files.write_json(self._file, found)

    def should_squash(self, id: str) -> bool:
        held = self._read().in_history
        return id in held and (held[id] >= WORTH_SQUASHING * self._limit or sum(held.values()) >= self._limit / 2)

    def _pace(self, found: _Replaced) -> float:
        """The rate, in bytes per second, at which files can be replaced indefinitely."""
        return max(0.0, (1 - BURST) * self._limit - sum(found.in_history.values())) / FREED_AFTER

    def delay(self, id: str) -> float:
        """The seconds until this run may be sent again, which may be infinite. It will replace as much as last time."""
        found, now = self._read(), self._clock()
        (at, replaced), pace = found.latest, self._pace(found)
        total = sum(found.in_history.values()) + sum(size for _, size in found.squashed)
        total += found.by_last_upload.get(id, 0)
        if total <= BURST * self._limit:
            return 0.0
        until = min(at, now) + replaced / pace if pace else math.inf
        for squashed_at, freed in found.squashed:
            if total > self._limit:
                total, until = total - freed, max(until, squashed_at + FREED_AFTER)
        return math.inf if total > self._limit else max(0.0, until - now)

    def projection(self, id: str) -> str | None:
        """A warning for a run whose uploads are delayed: the projected use of quota, and the next upload."""
        if self._first_upload is None or not (delay := self.delay(id)):
            return None
        rate = self._replaced_since / max(1.0, self._clock() - self._first_upload)
        if rate <= self._pace(self._read()):
            return None
        when = "only when the run stops" if delay == math.inf else f"in {duration(delay)}, or when the run stops"
        return (
            f"new checkpoints replace {_gigabytes(3600 * rate)} an hour. The Hub takes 36 hours to free "
            f"replaced files, so they would use {_gigabytes(FREED_AFTER * rate)} of your quota. To stay within "
            f"history_gb = {self._limit / GB:g} under [mirror], runs that are training are uploaded less often. "
            f"The next upload is {when}"
        )

    def forecast(self, checkpoint: Mapping[str, int], runs: int, keep: int) -> str | None:
        """A warning, if what stays on the branches takes half of a free account. `checkpoint` has sizes by checksum."""
        if self._first_checkpoint is None:
            self._first_checkpoint = checkpoint
            return None
        # Frozen weights are the same files in each, and are stored once.
        shared = sum(size for checksum, size in checkpoint.items() if checksum in self._first_checkpoint)
        total = shared + runs * keep * (sum(checkpoint.values()) - shared)
        if total <= FREE_QUOTA / 2:
            return None
        return (
            f"{counted(runs, 'run')} with keep = {keep} under [mirror] will use about {_gigabytes(total)}, and "
            f"replaced checkpoints up to {_gigabytes(self._limit)} more. A free account has {_gigabytes(FREE_QUOTA)}"
        )


def _gigabytes(size: float) -> str:
    return f"{size / GB:,.0f} GB" if size >= 10 * GB else f"{size / GB:.2g} GB"
