"""A study as a driver's source of tasks."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Collection, Iterator

from perdure import disk
from perdure.config.goal import Goal
from perdure.errors import out_of_room
from perdure.formatting import number
from perdure.results.index import read_plan
from perdure.results.record import is_complete, stored
from perdure.results.waiting import kept_step
from perdure.scheduler.progress import Progress
from perdure.scheduler.tasks import RunOptions, Task, TrainTask
from perdure.store import files, forks, layout
from perdure.store.history import History
from perdure.store.layout import RunFolder
from perdure.store.records import Rung, State
from perdure.study.planner import write_plan
from perdure.study.study import Study
from perdure.worker.jobs import TrainJob

#: The least time between looks at all the unfinished runs, and the share of the time that those may take.
SURVEY_SECONDS, SURVEY_SHARE = 1.0, 0.05


class StudyTask(TrainTask):
    def __init__(self, options: RunOptions, study: Study, id: str, run: RunFolder | None) -> None:
        super().__init__(options, study.planner.spec(id), run)
        self._study = study
        #: The attempt that it has last begun, and what that has been told of its rungs.
        self._told: tuple[int, list[Rung]] = 0, []

    def must_wait(self, history: History) -> bool:
        return not self._study.may_go_on(self.key, kept_step(history))

    def create(self) -> None:
        if self.spec.parent is None:
            super().create()
            return
        parent_id, step = self.spec.parent["id"], self.spec.identity.forked_at
        parent = stored(self._study.readings[parent_id].record).history()
        spec = forks.with_origin(self.spec, parent, parent_id)
        self.folder = self._study.folder.create(spec, functools.partial(forks.inherit, parent, step))

    def job(self, number: int, token: str, gpus: list[str]) -> TrainJob:
        self._told = number, self._study.rungs_for(self.key)
        steps = sorted(self._study.planner.branch_steps.get(self.key, ()))
        return dataclasses.replace(super().job(number, token, gpus), rungs=self._told[1], branch_steps=steps)

    def tell_rungs(self) -> None:
        """Tell a running worker about new results, which may let it pass a rung without saving and restarting."""
        number, told = self._told
        attempt = self.folder.attempt(number)
        if told and (rungs := self._study.rungs_for(self.key)) != told and disk.is_folder(attempt.path):
            self._told = number, rungs
            with contextlib.suppress(OSError):
                files.write_json(attempt / layout.RUNGS, {rung.step: rung for rung in rungs}, durable=False)


class StudySource:
    """It keeps the tasks that have to wait, and gives them back when they may continue."""

    def __init__(
        self, study: Study, options: RunOptions, progress: Progress, known: Collection[str], *, adds: bool, stores: bool
    ) -> None:
        """It `adds` tasks for the selected runs beyond those that are `known`, and `stores` the plan as it grows."""
        self.study = study
        self._options = options
        self._progress = progress
        self._known = set(known)
        self.adds = adds
        self._stores = stores
        self._tasks: dict[str, StudyTask] = {}
        self.held: dict[str, Task] = {}
        self.pruned: set[str] = set()
        self._settled: set[str] = set()
        self._changed: set[str] = set()
        self._expected = 0
        self._survey_at = time.monotonic() + self._survey_seconds()
        study.readings.is_given_up = self.is_given_up

    def _survey_seconds(self) -> float:
        return SURVEY_SECONDS

    def is_given_up(self, id: str) -> bool:
        return id in self._settled

    def task(self, id: str, run: RunFolder | None) -> StudyTask:
        self._tasks[id] = StudyTask(self._options, self.study, id, run)
        return self._tasks[id]

    def hold(self, task: Task) -> None:
        self.held[task.key] = task
        self._changed.add(task.key)

    def settle(self, key: str) -> None:
        self._settled.add(key)
        self._changed.add(key)

    def more(self, at_work: Collection[str]) -> tuple[list[Task], list[Task]]:
        changed, self._changed = self._changed | set(at_work), set()
        if time.monotonic() >= self._survey_at:
            self._changed = changed
            self.survey()
        else:
            self._advance(changed)
        for key in self._tasks.keys() & at_work:
            self._tasks[key].tell_rungs()
        return list(self._released()), self._new() if self.adds else []

    def _advance(self, changed: Collection[str]) -> None:
        self.study.advance(changed)
        with _unless_full():  # Decisions follow from results, so they can be recorded later.
            self.study.record()

    def survey(self) -> None:
        """Look at the runs that others may have trained, and store the plan."""
        study, began = self.study, time.monotonic()
        self._advance({*self._changed, *(id for id in study.readings.incomplete() if not study.is_pruned(id))})
        self._changed = set()
        on_disk = read_plan(study.folder) if self._stores else None
        # Otherwise another command has run an edited file since.
        if self._stores and (on_disk is None or on_disk.file_digest == study.file.digest):
            with _unless_full():
                write_plan(study.folder, study.whole())
        self._survey_at = (now := time.monotonic()) + max(self._survey_seconds(), (now - began) / SURVEY_SHARE)

    def _released(self) -> Iterator[Task]:
        study = self.study
        for id, task in list(self.held.items()):
            if id not in study.uses:
                continue
            if study.is_pruned(id):
                self.pruned.add(id)
                self._report_pruned(self.held.pop(id))
            elif is_complete((reading := study.readings[id]).record) or study.may_go_on(id, reading.kept_step):
                del self.held[id]
                yield task

    def _report_pruned(self, task: Task) -> None:
        search, trial = self.study.uses[task.key].trials[0]
        goal = Goal.parse(search.variant.stage.goal or "")
        score = goal.value(trial.standing.losses[-1])
        scored = "" if score is None else f"  {goal.metric} {number(score)}"
        self._progress.settled(State.PRUNED, task.name, f"at step {search.next_rung(trial)}{scored}")

    def _new(self) -> list[Task]:
        study, ids = self.study, self.study.selected - self._known
        self._known |= ids
        tasks: list[Task] = [
            self.task(id, stored(study.readings[id].record).folder)
            for id in (study.planner.runs if ids else ())
            if id in ids
        ]
        for task in tasks:
            task.take_baseline()
        expected = study.runs_to_come()
        self._progress.add(len(tasks) + expected - self._expected)
        self._expected = expected
        return tasks


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not out_of_room(error):
            raise
