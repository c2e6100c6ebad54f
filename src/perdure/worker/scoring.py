"""Checking and recording an evaluator's scores, whether it is a function or a command."""

import json
import math
import numbers
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from perdure.config.identity import content_digest
from perdure.errors import BadInput
from perdure.formatting import counted
from perdure.store import files, layout
from perdure.store.evaluations import Numbers, Score, ScoreWriter, stamp_of
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, WindowFile
from perdure.store.records import Cause, Heartbeat, Outcome, State
from perdure.worker.jobs import EvaluateJob
from perdure.worker.signals import ShutdownSignals
from perdure.worker.work import Failure

MAX_METRICS = 1_000
MAX_NAME = 256
#: For one snapshot. It keeps a score within the longest line that is read back.
MAX_NUMBERS = 500_000
MAX_DEPTH = 8


class Scoring:
    """The snapshots to do, and the count of episodes so far. Each kind of evaluator adds `environment` and `do`."""

    def __init__(self, job: EvaluateJob, shutdown: ShutdownSignals) -> None:
        self._job = job
        self._shutdown = shutdown
        self.todo = [WindowFile(Path(path), step, digest) for step, path, digest in job.snapshots]
        self.done: set[int] = set()
        self.warnings: list[str] = []
        #: Episodes that a command says it has played, but has not reported yet.
        self.unreported = 0
        self._identities: dict[int, tuple[str, list[int] | None]] = {}
        self._attempt: AttemptFolder | None = None
        self._writer: ScoreWriter | None = None

    def open(self, history: History) -> tuple[int, list[str]]:
        return self._job.completed, []

    def begin(self, attempt: AttemptFolder) -> None:
        self._attempt, self._writer = attempt, ScoreWriter(attempt)

    def identify(self, file: WindowFile) -> None:
        """Before it is evaluated, so that a file that is replaced meanwhile is not given the old one's score."""
        try:
            stamp = None if file.digest else stamp_of(file.path)
            self._identities[file.step] = file.digest or content_digest(file.path), stamp
        except OSError as error:
            raise Failure(f"{file.path} cannot be read: {error.strerror}", Cause.CONFIG) from None

    def record(self, file: WindowFile, values: Numbers) -> None:
        assert self._writer is not None
        digest, stamp = self._identities.pop(file.step)
        self._writer.append(Score(step=file.step, digest=digest, values=values, stamp=stamp))
        self.done.add(file.step)

    def report(self) -> Heartbeat:
        episodes = self._job.evaluation.episodes
        saved, total = (self._job.completed + count * episodes for count in (len(self.done), len(self.todo)))
        step = min(saved + self.unreported, total)
        output = files.size_of(self._attempt / layout.LOG) if self._attempt else 0
        progress = step + output + len(self._identities)
        return Heartbeat(progress=progress, step=step, steps=total, saved=saved, warnings=list(self.warnings))

    def outcome(self) -> Outcome:
        beat = self.report()
        return Outcome(state=State.DONE, step=beat.saved, steps=beat.steps, warnings=self.warnings)

    def bytes_needed(self) -> int:
        return 0

    def close(self, outcome: Outcome) -> None:
        if self._writer is not None:
            self._writer.close()


def numbers_of(returned: Any, episodes: int) -> Numbers:
    """From a function's dict for all episodes, or its dict for each."""
    if isinstance(returned, Mapping):
        return _columns([_record(returned, strict=True)])
    if isinstance(returned, Iterator):
        returned = [record for record, _ in zip(returned, range(episodes + 1), strict=False)]
    if not isinstance(returned, list | tuple) or not all(isinstance(record, Mapping) for record in returned):
        kind = "None" if returned is None else f"a {type(returned).__name__}"
        raise BadInput(f'it returned {kind}. Return a dict such as {{"return": 1.5}}, or one dict for each episode')
    if len(returned) != episodes:
        raise BadInput(f"it returned {counted(len(returned), 'record')} for {counted(episodes, 'episode')}")
    return _columns([_record(record, strict=True) for record in returned])


def numbers_in(record: Mapping[str, Any], numeric: Collection[str]) -> Numbers:
    """From a command's record, which may also hold names, paths and lists, but not under the `numeric` names."""
    for name, value in record.items():
        if name in numeric and not isinstance(value, int | float):
            raise BadInput(f'it returned {json.dumps(value):.40} for "{name}", which other records give a number')
    return _columns([_record(record, strict=False)])


def _columns(records: list[dict[str, float]]) -> Numbers:
    names = list(dict.fromkeys(name for record in records for name in record))
    if not all(records):
        raise BadInput("it returned a record without any number")
    if len(names) > MAX_METRICS or len(names) * len(records) > MAX_NUMBERS:
        raise BadInput(f"it returned over {MAX_METRICS:,} metrics or {MAX_NUMBERS:,} numbers, which are the limits")
    return {name: [record.get(name) for record in records] for name in names}


def _record(record: Mapping[Any, Any], *, strict: bool, prefix: str = "", depth: int = 0) -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in record.items():
        name = f"{prefix}{key}"
        if not 0 < len(name) <= MAX_NAME or depth > MAX_DEPTH:
            raise BadInput(f"a metric's name must have 1 to {MAX_NAME} characters, and nest at most {MAX_DEPTH} deep")
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()
        if isinstance(value, Mapping):
            found |= _record(value, strict=strict, prefix=f"{name}/", depth=depth + 1)
        elif isinstance(value, numbers.Real):
            if not abs(cast(float, value)) < 1e308:
                raise BadInput(f'it returned {"NaN" if value != value else "infinity"} for "{name}"')
            found[name] = float(value)
        elif strict:
            raise BadInput(f'it returned a {type(value).__name__} for "{name}", which should be one number')
    return found
