"""One run as users read it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from perdure import disk
from perdure.config.fingerprints import CurrentCode
from perdure.config.identity import Era
from perdure.config.values import Values
from perdure.config.window import Evaluation
from perdure.errors import BadInput, Damaged
from perdure.formatting import listing
from perdure.results.stale import changes_in, changes_of_order, evaluation_is_stale, unaccepted
from perdure.store import provenance
from perdure.store.evaluations import Window, episode_rows, read_window
from perdure.store.exactness import Exactness
from perdure.store.history import History
from perdure.store.inbox import Command
from perdure.store.layout import SPEC, RunFolder
from perdure.store.media import read_media
from perdure.store.metrics import Row, read_rows
from perdure.store.plan import Plan
from perdure.store.records import Cause, Outcome, Spec, Start, State
from perdure.store.replays import replay_error
from perdure.store.status import Status, read_status

if TYPE_CHECKING:
    import torch

_HELD = "it is also paused, so it will not be retried until you resume it"


@dataclass(frozen=True)
class StoredRun:
    """The files behind a `RunRecord`, which are no part of the public API."""

    #: None before the run has begun.
    folder: RunFolder | None
    #: None too if it is damaged, unless the plan has the run.
    spec: Spec | None
    outcome: Outcome | None
    window: Window | None
    #: What has changed since it was trained, each with its present fingerprint; and which of those make it stale.
    changes: dict[str, str]
    unaccepted: list[str]
    #: The warnings about its files.
    losses: list[str]
    has_lost_spec: bool
    step_seconds: float | None
    is_held: bool
    starts: list[Start]

    def history(self) -> History:
        assert self.folder is not None
        return History(self.folder)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """One run of a campaign, as it was when it was read from disk. You get one from a `Campaign`.

    Its fields have the same names as the keys of `perdure status --json`.
    """

    #: A hash of the run's settings.
    id: str
    #: The run's name, such as `"wide,lr=0.001,seed=0"`.
    name: str
    #: The name of the run's experiment.
    experiment: str
    #: The run's seed.
    seed: int
    #: The number of the run's fold, from 0. `None` if the campaign has no folds.
    fold: int | None
    #: The config that the run started with, as a dict. Steering does not change it.
    config: Values = field(repr=False)
    #: `pending`, `queued`, `running`, `paused`, `interrupted`, `done`, `diverged`, `pruned` or `failed`.
    state: str
    #: The step that the run has reached. For an interrupted run, the step that it will resume from.
    step: int
    #: The length of the run's loop. `None` if that is not known.
    steps: int | None
    #: The time that the run has taken, over all its attempts.
    seconds: float
    #: The worker's process id, while the run is training on this host.
    pid: int | None = field(repr=False)
    #: How many times the run has been started.
    attempts: int = field(repr=False)
    #: The absolute paths of the run's checkpoints, oldest first.
    checkpoints: list[Path] = field(repr=False)
    #: The dict that the training function returned, once the run has finished.
    results: dict[str, Any] | None
    #: The `step` and `score` of the best value of the goal, once the run has finished.
    best: dict[str, Any] | None = field(repr=False)
    #: A hash of the run's final state, once the run has finished.
    digest: str | None = field(repr=False)
    #: Whether the code or data that trained the run has changed since.
    stale: bool = field(repr=False)
    #: Whether the run was steered, or was ended early with `stop`.
    steered: bool = field(repr=False)
    #: The error message of the run's last attempt, if that ended early.
    error: str | None = field(repr=False)
    #: Why the last attempt failed or was interrupted, in one word such as `error`, `memory` or `signal`.
    cause: str | None = field(repr=False)
    #: Warnings about lost or damaged files, a resume in a changed environment, or likely mistakes in the loop.
    warnings: list[str] = field(repr=False)
    #: The commands sent to the run. Each has `command`, `step`, `values`, `by`, `time`, `waiting` and `refused`.
    changes: list[dict[str, Any]] = field(repr=False)
    #: The parent's `id`, and the `step` of the fork. With `after`, `step` is `None`. `None` if the run has no parent.
    parent: dict[str, Any] | None = field(repr=False)
    #: The steps of the final window, in the lists `planned`, `evaluated` and `missing`.
    window: dict[str, list[int]] = field(repr=False)
    #: The evaluation's `state`, `error`, `stale`, `episodes`, `metrics` and `sparse`. `None` without a final window.
    evaluation: dict[str, Any] | None = field(repr=False)
    #: The `id`, `state` and `reason` of the run's Slurm job, while it has one.
    job: dict[str, str] | None = field(default=None, repr=False)
    #: With a Hub mirror: the `step` of the run's newest checkpoint there, and whether the Hub is `behind`.
    hub: dict[str, Any] | None = field(default=None, repr=False)
    #: Whether the run equals an uninterrupted one: `promised`, `confirmed`, `at risk`, `differs` or `not promised`.
    exactness: str = field(default=Exactness.PROMISED.value, repr=False)
    #: For each resume: `attempt`, `step`, how many repeated rows `matched`, and any `differs_at` and `metrics`.
    resumes: list[dict[str, Any]] = field(default_factory=list, repr=False)
    #: In a search, the number of the run's trial, from 0.
    trial: int | None = field(default=None, repr=False)
    #: Whether this is a confirmation run of that trial.
    confirms: bool = field(default=False, repr=False)
    #: If the run is waiting for other runs, a description of what it waits for.
    waits_for: str | None = field(default=None, repr=False)
    #: The output folder, which the training function sees as `run.folder`. `None` before the first attempt.
    folder: Path | None = field(repr=False)
    _stored: StoredRun = field(repr=False, compare=False)

    @property
    def provenance(self) -> dict[str, Any] | None:
        """What trained the run's newest attempt, as a dict. `None` before the run has begun.

        The keys are `attempt`, `commit`, `dirty`, `remote`, `python`, `packages`, `hardware`, `command`, and `files`,
        which lists the stored source files. `earlier` has the same for each earlier attempt whose steps are part of the
        run.
        """
        with contextlib.suppress(Damaged):
            return provenance.summary(self._stored.history()) if self._stored.folder else None
        return None

    def value(self, metric: str) -> float | None:
        """Return the run's final value of a metric. Reports rank runs by this value.

        - `metric`: the metric's name, such as `"val/accuracy"`.

        The value is the result of that name if the training function returned one. Otherwise it is the metric's mean
        over the final window, or else the last value that the run logged.

        Returns `None` if the run is not done or has no such metric. It also returns `None`, and not a logged value, if
        the value would come from a final window that is incomplete.
        """
        if self.state != State.DONE:
            return None
        evaluated = self.evaluation["metrics"] if self.evaluation else {}
        # Before its first score, it is not known whether the window has this metric.
        return value_and_source(self, metric, of_window=metric in evaluated or not (evaluated or is_complete(self)))[0]

    def rows(self, *, system: bool = False) -> Iterator[Row]:
        """Yield the same dicts as `metrics`, one at a time, without loading them all into memory."""
        return read_rows(self._stored.history(), system=system) if self._stored.folder else iter(())

    def metrics(self, *, system: bool = False) -> list[Row]:
        """Return the logged metrics as a list of dicts, each with `step` and the values logged in that step.

        - `system`: return the values logged with `run.log_system` instead.

        Each step appears once, even if it was trained again after a resume.
        """
        return list(self.rows(system=system))

    def media(self) -> list[dict[str, Any]]:
        """Return the images, texts and histograms that were logged with `log_media`, as dicts in order of step.

        Each dict has `step`, `name` and `kind`. The kind `"image"` also has the `path` of a PNG file, `"text"` has
        `text`, and `"histogram"` has `edges` and `counts`.
        """
        media = read_media(self._stored.history()) if self._stored.folder else []
        return [{key: value for key, value in vars(medium).items() if value is not None} for medium in media]

    def episodes(self) -> list[Row]:
        """Return the evaluator's scores for the final window, as a list of dicts in order of step.

        Each dict has the snapshot's `step`, the number of the `episode`, and the values that the evaluator returned.
        `episode` is `None` if the evaluator returned one value for all of a snapshot's episodes.
        """
        window = self._stored.window
        return list(episode_rows(window.folder, window.digests, window.episodes)) if window else []

    def weights(
        self, which: Literal["last", "best"] = "last", *, pin: str | None = None, state: str = "model"
    ) -> "dict[str, torch.Tensor]":
        """Load the run's weights, as a state dict on the CPU.

        - `which`: `"last"` for the newest checkpoint, or `"best"` for the step with the best value of the goal.
        - `pin`: the name of a pinned snapshot to load instead.
        - `state`: which object to load, by the name that it has in `run.steps`, such as `"ema"`.

        Raises `BadInput` if the run has no such weights.
        """
        from perdure.training.checkpoint.snapshots import read_weights, stored_file  # Only this needs torch.

        if which not in ("last", "best"):
            raise BadInput(f'The weights are "last" or "best", not {which!r}.')
        if self._stored.folder is None:
            raise BadInput(f"{self.name} has not begun, so it has no weights. Train it with perdure run.")
        return read_weights(stored_file(self._stored.history(), self.name, best=which == "best", pin=pin), state)


# These are functions because every attribute of a `RunRecord` is public, and would have to be kept for ever.


def stored(run: RunRecord) -> StoredRun:
    return run._stored  # noqa: SLF001


def is_finished(run: RunRecord) -> bool:
    return State(run.state).finished


def is_complete(run: RunRecord, *, allow_missing: bool = False) -> bool:
    """Finished, with its whole window evaluated. `allow_missing` forgives snapshots that were never saved."""
    enough = ("done", "partial") if allow_missing else ("done",)
    return is_finished(run) and (run.evaluation is None or run.evaluation["state"] in enough)


def is_own_fork(run: RunRecord) -> bool:
    spec = stored(run).spec
    return spec is not None and spec.is_own_fork


def as_json(run: RunRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(run).items() if name[0] != "_"} | {"provenance": run.provenance}


def last_logged(run: RunRecord) -> dict[str, float]:
    outcome = stored(run).outcome
    return outcome.last if outcome else {}


def value_and_source(
    run: RunRecord, metric: str, *, of_window: bool, partial: bool = False
) -> tuple[float | None, str]:
    """A done run's value and where it comes from; or None, and the reason."""
    outcome = stored(run).outcome
    assert outcome is not None
    if metric in (run.results or {}):
        value, source = outcome.value(metric), "result"
    elif not of_window or run.evaluation is None:
        value, source = outcome.value(metric), "last"
    elif not is_complete(run) and not (partial and run.evaluation["metrics"]):
        return None, "incomplete window"
    else:
        value = run.evaluation["metrics"].get(metric, {}).get("mean")
        source = "window" if is_complete(run) else "partial window"
    return value, "no such value" if value is None else source


@dataclass(frozen=True)
class Entry:
    """What a run is, whether or not it has begun."""

    id: str
    name: str
    experiment: str
    seed: int
    fold: int | None
    config: Values


def read_record(entry: Entry, run: RunFolder | None, code: CurrentCode, plan: Plan | None) -> RunRecord:
    status, spec, window, evaluated, has_lost_spec = Status(), None, None, None, False
    changes: dict[str, str] = {}
    losses = []
    try:
        if run is not None:
            try:
                spec = run.spec()
            except Damaged:
                spec, has_lost_spec = plan.specs().get(entry.id) if plan else None, True
                losses.append(f"its {SPEC} is lost" + (", and perdure run writes it again" if spec else ""))
            history = History(run)
            status = _checked(read_status(history), run, plan.require if plan else [])
            changes = changes_in(history.sources(), code)
            changes |= changes_of_order(spec.identity.config, entry.config) if spec else {}
            if plan is not None and plan.evaluation is not None and status.state is not State.DIVERGED:
                window, evaluated = _read_evaluation(history, status, plan.evaluation, code)
    except Damaged as error:
        status = Status(state=State.FAILED, outcome=Outcome(state=State.FAILED, error=str(error)))
    outdated, losses = unaccepted(run, changes) if run else [], losses + status.losses
    outcome, parent = status.outcome, spec.parent if spec else None
    after = spec and spec.identity.after
    inherited = _inherited(spec.identity.lineage or []) if spec else []
    return RunRecord(
        **vars(entry),
        state=status.state.value,
        step=status.step,
        steps=status.steps,
        seconds=round(status.seconds, 3),
        pid=status.pid,
        attempts=status.attempts,
        checkpoints=[file.path for file in status.checkpoints],
        results=outcome.results if outcome else None,
        best={key: outcome.best[key] for key in ("step", "score")} if outcome and outcome.best else None,
        digest=outcome.digest if outcome else None,
        stale=bool(outdated),
        steered=bool(inherited) or status.lost_journal or any(command.steers for command in status.commands),
        error=outcome.error if outcome else None,
        cause=outcome.cause.value if outcome and outcome.cause else None,
        warnings=status.warnings + losses + [_HELD] * (status.is_held and status.state is State.FAILED),
        changes=inherited + [_change(command, command.id in status.waiting) for command in status.commands],
        parent={"id": parent["id"], "step": parent["step"]}
        if parent
        else {"id": after, "step": None}
        if after
        else None,
        window={"planned": window.planned, "evaluated": list(window.means), "missing": window.missing}
        if window
        else {"planned": [], "evaluated": [], "missing": []},
        evaluation=evaluated,
        exactness=_exactness(spec, status).value,
        resumes=status.evidence.resumes,
        folder=run.output if run else None,
        _stored=StoredRun(
            run,
            spec,
            outcome,
            window,
            changes,
            outdated,
            losses,
            has_lost_spec,
            status.step_seconds,
            status.is_held,
            status.starts,
        ),
    )


def _checked(status: Status, run: RunFolder, require: list[str]) -> Status:
    """Since the run ended, its files may have been deleted, and a name may have been added to `require`."""
    if status.state is not State.DONE or status.outcome is None:
        return status
    gone = [name for name in require if not disk.exists(run.output / name)]
    losses = [f"{name} is gone from its folder" for name in gone if name in status.outcome.required]
    if status.outcome.digest and not any(checkpoint.final for checkpoint in status.checkpoints):
        losses.append("its final checkpoint is gone")
    if not (missing := [name for name in gone if name not in status.outcome.required]):
        return dataclasses.replace(status, losses=status.losses + losses) if losses else status
    error = f'it did not write {listing(missing)}, which "require" now lists. Pass --force to train it from scratch'
    outcome = dataclasses.replace(status.outcome, state=State.FAILED, cause=Cause.CONFIG, error=error)
    return dataclasses.replace(status, state=State.FAILED, outcome=outcome)


def _exactness(spec: Spec | None, status: Status) -> Exactness:
    may_lack_one = status.state.finished or (spec is not None and spec.identity.command is not None)
    has_no_loop = may_lack_one and status.steps is None and not status.checkpoints
    return Exactness.NOT_PROMISED if has_no_loop else status.evidence.exactness


def _read_evaluation(
    history: History, status: Status, evaluation: Evaluation, code: CurrentCode
) -> tuple[Window, dict[str, Any]]:
    window = read_window(history, status, evaluation)
    state, error = window.state() if status.state is State.DONE else ("pending", None)
    error = error or (replay_error(history.run) if window.unsaved else None)
    about = {"state": state, "error": error, "stale": evaluation_is_stale(window, code)}
    return window, about | {"episodes": window.accounts(), "metrics": window.metrics(), "sparse": window.sparse()}


def _inherited(lineage: list[Era]) -> list[dict[str, Any]]:
    steps = [{"command": "steer", "step": step, "values": values} for era in lineage for step, values in era["changes"]]
    return [step | {"by": "(inherited)", "time": None, "waiting": False, "refused": None} for step in steps]


def _change(command: Command, waiting: bool) -> dict[str, Any]:
    when = datetime.fromtimestamp(command.time, UTC).isoformat(timespec="seconds")
    change = {"command": command.kind.value, "step": command.step or None, "values": command.values, "by": command.by}
    return change | {"time": when, "waiting": waiting, "refused": command.refused}
