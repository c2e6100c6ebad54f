"""The kinds of task in a campaign's queue. A run is trained, then replayed if it lacks snapshots, then evaluated."""

import abc
import dataclasses
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perdure import disk
from perdure.config.file import CampaignFile
from perdure.config.goal import Goal
from perdure.config.inputs import Input
from perdure.config.window import Evaluation
from perdure.errors import Damaged
from perdure.formatting import duration, number
from perdure.store import files, replays
from perdure.store.evaluations import Window, read_window
from perdure.store.history import History
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.records import Outcome, Spec, State
from perdure.store.replays import Replay
from perdure.store.status import read_status
from perdure.worker.jobs import EvaluateJob, Job, TrainJob


class Task(abc.ABC):
    """Something that is done by attempts in one folder."""

    #: What its heartbeat counts.
    unit = "step"
    #: Attempts that its folder is made with.
    inherited = 0
    hint = "Pass --force to set the run aside and train it from scratch."

    def __init__(self, key: str, name: str, folder: RunFolder) -> None:
        #: Shared with the tasks that follow it, which never run beside it.
        self.key = key
        self.name = name
        self.folder = folder
        #: The attempts that had ended when this driver began. Their failures do not count against its retries.
        self.baseline = 0
        #: The failed attempt whose back-off has been served.
        self.retried = 0
        self.not_before = 0.0
        #: Attempts or Slurm jobs in a row that ended without getting any further.
        self.stalls = 0
        #: The last sign of life from another driver's worker, and when it was first seen.
        self.heard: tuple[object, float] = (None, 0.0)

    @abc.abstractmethod
    def create(self) -> None:
        """Make its folder."""

    @abc.abstractmethod
    def job(self, number: int, token: str, gpus: list[str]) -> Job: ...

    @abc.abstractmethod
    def describe(self, outcome: Outcome) -> tuple[str, str]:
        """A word for how it has settled, and the details."""

    def read_history(self) -> History:
        return History(self.folder)

    def then(self, outcome: Outcome) -> "Task | None":
        return None

    def has_work(self) -> bool:
        return True

    def must_wait(self, history: History) -> bool:
        """Whether the task must wait for the results of other runs."""
        return False

    def is_finished(self, number: int, outcome: Outcome) -> bool:
        return outcome.state.finished

    def saved(self, history: History) -> int:
        """How much work is saved, so that the next attempt need not repeat it."""
        return history.resume_step()

    def count_stall(self, *, progressed: bool) -> None:
        self.stalls = 0 if progressed else self.stalls + 1

    def take_baseline(self) -> None:
        attempts = self.folder.attempts()
        if attempts:
            self.baseline = attempts[-1].number - (attempts[-1].outcome() is None)


@dataclass(frozen=True)
class RunOptions:
    """What one command asks of all its runs."""

    file: CampaignFile
    folder: CampaignFolder
    evaluation: Evaluation | None
    fill_missing: bool = False
    pause_after: int | None = None
    inputs: dict[str, Input] = dataclasses.field(default_factory=dict)

    @property
    def metric(self) -> str | None:
        return self.file.settings.goal and Goal.parse(self.file.settings.goal).metric

    def scored(self, spec: Spec, value_of: Callable[[str], float | None]) -> str:
        """The goal and its value, for the end of a run's line."""
        metric = Goal.parse(spec.goal).metric if spec.goal else self.metric
        score = value_of(metric) if metric else None
        if score is None:
            return f'  no value for the goal, "{metric}"' if metric and self.evaluation is None else ""
        return f"  {metric} {number(score)}"


class TrainTask(Task):
    def __init__(self, options: RunOptions, spec: Spec, run: RunFolder | None) -> None:
        super().__init__(spec.id, spec.name, run or options.folder.place(spec.name, spec.id))
        self._options = options
        self.spec = spec
        self._has_begun = False

    def create(self) -> None:
        self.folder = self._options.folder.create(self.spec)

    def read_history(self) -> History:
        campaign, spec = self._options.folder, self.spec
        if not disk.is_folder(self.folder.path):
            if self._has_begun and not campaign.was_set_aside(spec.id):
                raise Damaged(f"its folder, {self.folder.path}, has been moved or deleted while it was being trained")
            self.folder = campaign.place(spec.name, spec.id)  # Another command may have made it under another name.
        return super().read_history()

    def job(self, number: int, token: str, gpus: list[str]) -> TrainJob:
        options, self._has_begun = self._options, True
        job = train_job(options.file, self.folder, number, token, gpus)
        return dataclasses.replace(
            job, evaluation=options.evaluation, pause_after=options.pause_after, inputs=options.inputs
        )

    def describe(self, outcome: Outcome) -> tuple[str, str]:
        scored = self._options.scored(self.spec, outcome.value) if outcome.state is State.DONE else ""
        return outcome.state, (outcome.error or duration(outcome.seconds)) + scored

    def then(self, outcome: Outcome) -> Task | None:
        done = outcome.state is State.DONE
        return window_task(self._options, self.key, self.name, self.folder) if done else None


def window_task(options: RunOptions, id: str, name: str, run: RunFolder, *, may_replay: bool = True) -> Task | None:
    """The next task for the window of a run that is done, if there is any."""
    evaluation = options.evaluation
    if evaluation is None:
        return None

    def look() -> Window:
        history = History(run)
        return read_window(history, read_status(history), evaluation)

    try:
        window, outcome, forked_at = look(), run.latest_outcome(), run.spec().identity.forked_at
        if may_replay and window.unsaved and outcome and outcome.digest:
            # Neither an early end nor a fork's window could be known when those steps were trained.
            unforeseen = outcome.step != outcome.steps or window.unsaved[0] <= forked_at
            if unforeseen or options.fill_missing:
                return ReplayTask(options, id, name, run, Replay(steps=window.unsaved, digest=outcome.digest))
    except Damaged:
        return None  # The run's own record says so.
    if not window.todo:
        return None
    settings = job_settings(options.file) | {
        "evaluation": evaluation,
        "trained": str(run.path),
        "inputs": options.inputs,
    }
    return EvalTask(id, name, window.folder, look, settings, options.metric)


class ReplayTask(Task):
    inherited = 1

    def __init__(self, options: RunOptions, id: str, name: str, run: RunFolder, replay: Replay) -> None:
        super().__init__(id, f"{name} (replay)", replays.place(run, replay))
        self._options = options
        self._name = name
        self._run = run
        self._replay = replay

    def create(self) -> None:
        replays.create(self._run, self.folder, self._replay)

    def job(self, number: int, token: str, gpus: list[str]) -> Job:
        job = train_job(self._options.file, self.folder, number, token, gpus)
        return dataclasses.replace(job, require=[], inputs=self._options.inputs)

    def describe(self, outcome: Outcome) -> tuple[str, str]:
        return outcome.state, outcome.error or f"{duration(outcome.seconds)}  the replay reached the run's final digest"

    def then(self, outcome: Outcome) -> Task | None:
        return window_task(self._options, self.key, self._name, self._run, may_replay=False)


class EvalTask(Task):
    """One process for all the snapshots of one run, whoever trained it."""

    unit = "episode"
    hint = "Run perdure eval --force to evaluate it again."

    def __init__(
        self,
        key: str,
        name: str,
        folder: RunFolder,
        look: Callable[[], Window],
        settings: dict[str, Any],
        metric: str | None = None,
    ) -> None:
        """`settings` are the fields of its jobs that stay the same."""
        super().__init__(key, f"{name} (window)", folder)
        self._name = name
        self._look = look
        self._settings = settings
        self._metric = metric
        self._begun = 0

    def create(self) -> None:
        about = self._settings["evaluation"].identity()
        self.folder.create(lambda prepared: files.write_json(prepared.evaluator_file, about))

    def job(self, number: int, token: str, gpus: list[str]) -> Job:
        window, self._begun = self._look(), number
        return EvaluateJob(
            **self._settings,
            name=self._name,
            run=str(self.folder.path),
            number=number,
            token=token,
            gpus=gpus,
            snapshots=[[file.step, str(file.path), file.digest] for file in window.todo],
            completed=window.accounts()["completed"],
        )

    def has_work(self) -> bool:
        """An attempt may end badly after its last score. There is then nothing to try again."""
        return bool(self._look().todo)

    def is_finished(self, number: int, outcome: Outcome) -> bool:
        """An earlier attempt may have been done with a narrower window."""
        return outcome.state.finished and number == self._begun

    def saved(self, history: History) -> int:
        return self._look().accounts()["completed"]

    def describe(self, outcome: Outcome) -> tuple[str, str]:
        window = self._look()
        accounts, metrics = window.accounts(), window.metrics()
        name = self._metric if self._metric in metrics else next(iter(metrics), None)
        detail = outcome.error or (f"{name} {number(metrics[name]['mean'])}" if name else "")
        return outcome.state, f"{accounts['completed']:,}/{accounts['planned']:,} episodes  {detail}"


def job_settings(file: CampaignFile) -> dict[str, Any]:
    """What training and evaluation share."""
    settings, resources = file.settings, file.settings.resources
    return {
        "root": str(file.root),
        "preload": settings.preload,
        "pythonpath": settings.pythonpath,
        "threads": resources.threads,
        "deterministic": resources.deterministic,
        "typed": sys.orig_argv,
        "campaign_file": os.path.relpath(file.path, file.root),
        "campaign_text": file.text,
    }


def train_job(file: CampaignFile, run: RunFolder, number: int, token: str, gpus: list[str]) -> TrainJob:
    settings = file.settings
    return TrainJob(
        **job_settings(file),
        run=str(run.path),
        number=number,
        token=token,
        gpus=gpus,
        every=settings.checkpoints.every,
        keep=settings.checkpoints.keep,
        require=settings.require,
        processes=settings.resources.processes,
        nodes=settings.resources.nodes,
        takeover=settings.takeover,
        fallback=settings.resources.fallback,
        reshard=settings.resources.reshard,
    )
