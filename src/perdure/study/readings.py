"""What a study knows of its runs. Each is read when it is first asked for, and again after it has been forgotten."""

import functools
from collections.abc import Callable, Iterable, Mapping

from perdure import disk
from perdure.config.fingerprints import CurrentCode
from perdure.config.goal import WORST, Goal
from perdure.errors import Damaged
from perdure.formatting import listing
from perdure.results.record import Entry, RunRecord, is_complete, last_logged, read_record, stored
from perdure.results.waiting import kept_step_of, parent_obstacle
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.metrics import row_at
from perdure.store.plan import Plan
from perdure.store.records import Cause, State


class Unjudgeable(Exception):
    """A run lacks the metric that it is judged by, so the other runs most likely will too."""


class Reading:
    def __init__(self, record: RunRecord, *, is_given_up: bool, first_attempts: int) -> None:
        self.record = record
        self.kept_step = kept_step_of(record)
        #: Whether nothing will try it again, until the next command.
        self.is_given_up = is_given_up
        self.is_over = is_given_up or is_complete(record)
        is_failed = record.state == State.FAILED or (record.evaluation or {}).get("state") == "failed"
        self.has_failed = is_failed and is_given_up
        #: It had failed before this command, and has not been tried again yet.
        self.is_old_failure = record.state == State.FAILED and record.attempts == first_attempts
        self.loss = functools.cache(self._loss)
        self.obstacle = functools.cache(functools.partial(parent_obstacle, record))

    def _loss(self, goal: Goal, rung: int | None) -> float | None:
        """At a rung, or else at its end. None while that is not known. A run that has ended early keeps its last."""
        record = self.record
        if self.has_failed and record.cause == Cause.RUNG:
            raise Unjudgeable(f"in {record.name}, {record.error}")
        if rung is not None and record.attempts and (value := self._logged(goal.metric, rung)) is not None:
            return WORST if record.steered else goal.loss(value)
        if record.state == State.DIVERGED or (self.has_failed and record.state == State.FAILED):
            return WORST
        if record.state != State.DONE or not self.is_over:
            return None
        if (value := record.value(goal.metric)) is not None or self.has_failed:
            return WORST if record.steered else goal.loss(value)
        if not is_complete(record):
            raise Unjudgeable(f"the window of {record.name} lacks snapshots. Pass --fill-missing")
        has = {*(record.results or {}), *last_logged(record), *(record.evaluation or {}).get("metrics", {})}
        raise Unjudgeable(
            f'{record.name} has ended without the goal, "{goal.metric}". Its metrics are: {listing(sorted(has), 10)}. '
            'Correct "goal", or log or return that metric. If a run has no value, use NaN, which counts as the worst'
        )

    def _logged(self, metric: str, rung: int) -> float | None:
        record, is_done = self.record, self.record.state == State.DONE
        if is_done and (record.steps or 0) < rung:
            has = f"{record.steps} steps. Lower" if record.steps else "no run.steps or perdure.loop to stop. Remove"
            raise Unjudgeable(f'"rungs" has step {rung}, but {record.name} has {has} the rungs')
        try:
            row = row_at(stored(record).history(), rung) or {}
        except Damaged:
            return None  # Its record says so.
        if metric not in row and (record.step > rung if is_done else self.kept_step >= rung):
            raise Unjudgeable(
                f'{record.name} did not log the goal, "{metric}", in step {rung}, which is a rung. Set "rungs" to '
                "steps that log the goal"
            )
        return float(row[metric]) if metric in row else None


class Readings:
    def __init__(self, folder: CampaignFolder, existing: Mapping[str, RunFolder], plan: Plan) -> None:
        """`existing` has the runs that the folder was seen to have, and `plan` says what a run needs to be complete."""
        self._folder = folder
        self._plan = plan
        self._folders = existing
        self._entries: dict[str, Entry] = {}
        self._readings: dict[str, Reading] = {}
        self._first_attempts: dict[str, int] = {}
        #: Whether the driver or Slurm job has stopped trying to train a run.
        self.is_given_up: Callable[[str], bool] = lambda id: False

    def add(self, entry: Entry) -> None:
        self._entries.setdefault(entry.id, entry)

    def __getitem__(self, id: str) -> Reading:
        if id not in self._readings:
            # In this order, or a failure that is about to be tried again could seem final.
            is_given_up, record = self.is_given_up(id), self._read(self._entries[id])
            first = self._first_attempts.setdefault(id, record.attempts)
            self._readings[id] = Reading(record, is_given_up=is_given_up, first_attempts=first)
        return self._readings[id]

    def _read(self, entry: Entry) -> RunRecord:
        folder = self._folders.get(entry.id) or self._folder.place(entry.name, entry.id)
        return read_record(entry, folder if disk.is_folder(folder.path) else None, CurrentCode(None, {}), self._plan)

    def forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._readings.pop(id, None)

    def incomplete(self) -> list[str]:
        """The ids of the runs that may still change."""
        return [id for id, reading in self._readings.items() if not is_complete(reading.record)]
