"""The kinds of task in a campaign's queue. A run is trained, then replayed if it lacks snapshots, then evaluated."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perdure.campaign.session import job_settings, train_job
from perdure.config.file import CampaignFile
from perdure.config.goal import Goal
from perdure.config.window import Evaluation
from perdure.errors import Damaged
from perdure.formatting import duration, number
from perdure.scheduler.tasks import Begin, Next, Retry, Rules, Settled, Task
from perdure.store import files, replays
from perdure.store.evaluations import Window, read_window
from perdure.store.history import History
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.records import Outcome, Spec, State
from perdure.store.replays import Replay
from perdure.store.status import read_status
from perdure.worker.jobs import EvaluateJob, Job


@dataclass(frozen=True)
class Orders:
    """What one command asks of all its runs."""

    file: CampaignFile
    folder: CampaignFolder
    evaluation: Evaluation | None
    fill_missing: bool = False
    pause_after: int | None = None

    @property
    def metric(self) -> str | None:
        return self.file.settings.goal and Goal.parse(self.file.settings.goal).metric


class Training(Task):
    def __init__(self, orders: Orders, spec: Spec, run: RunFolder | None) -> None:
        super().__init__(spec.id, spec.name, run or orders.folder.place(spec))
        self._orders = orders
        self._spec = spec

    def create(self) -> None:
        self._orders.folder.create(self._spec)

    def job(self, number: int, token: str, gpus: list[str]) -> Job:
        job = train_job(self._orders.file, self.folder, number, token, gpus)
        return dataclasses.replace(job, evaluation=self._orders.evaluation, pause_after=self._orders.pause_after)

    def describe(self, outcome: Outcome) -> tuple[str, str]:
        metric = self._orders.metric
        score = outcome.value(metric) if metric and outcome.state is State.DONE else None
        scored = "" if score is None else f"  {metric} {number(score)}"
        return outcome.state, (outcome.error or duration(outcome.seconds)) + scored

    def then(self, outcome: Outcome) -> Task | None:
        done = outcome.state is State.DONE
        return judging(self._orders, self.key, self.name, self.folder) if done else None


def judging(orders: Orders, id: str, name: str, run: RunFolder, *, may_replay: bool = True) -> Task | None:
    """The next task for the window of a run that is done, if there is any."""
    evaluation = orders.evaluation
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
            if unforeseen or orders.fill_missing:
                return Replaying(orders, id, name, run, Replay(steps=window.unsaved, digest=outcome.digest))
    except Damaged:
        return None  # The run's own record says so.
    if not window.todo:
        return None
    settings = job_settings(orders.file) | {"evaluation": evaluation, "trained": str(run.path)}
    return Evaluating(id, name, window.folder, look, settings, orders.metric)


class Replaying(Task):
    inherited = 1

    def __init__(self, orders: Orders, id: str, name: str, run: RunFolder, replay: Replay) -> None:
        super().__init__(id, f"{name} (replay)", replays.place(run, replay))
        self._orders = orders
        self._name = name
        self._run = run
        self._replay = replay

    def create(self) -> None:
        replays.create(self._run, self.folder, self._replay)

    def job(self, number: int, token: str, gpus: list[str]) -> Job:
        return dataclasses.replace(train_job(self._orders.file, self.folder, number, token, gpus), require=[])

    def describe(self, outcome: Outcome) -> tuple[str, str]:
        return outcome.state, outcome.error or f"{duration(outcome.seconds)}  it reached the run's final digest"

    def then(self, outcome: Outcome) -> Task | None:
        return judging(self._orders, self.key, self._name, self._run, may_replay=False)


class Evaluating(Task):
    """One process for all the snapshots of one run, whoever trained it."""

    unit = "episode"
    mend = "perdure eval --force evaluates anew."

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

    def next(self, rules: Rules) -> Next:
        """An attempt may end badly after its last score. It is then not tried again, with nothing to evaluate."""
        step = super().next(rules)
        if isinstance(step, Begin | Retry) and not self._look().todo:
            return Settled(step.outcome if isinstance(step, Retry) else Outcome(state=State.DONE))
        return step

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
