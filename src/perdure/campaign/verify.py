"""`perdure verify`: the promise of exactness, tried on the user's own code."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.campaign.session import Session
from perdure.config.file import CampaignFile, read_campaign
from perdure.config.grid import label
from perdure.config.values import Values, canonical, flatten
from perdure.engines.devices import slots_for
from perdure.engines.engine import Engine
from perdure.engines.local import FreshEngine
from perdure.errors import BadInput
from perdure.formatting import counted, listing
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.tasks import train_job
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, CampaignFolder, RunFolder
from perdure.store.metrics import Row, read_lines, read_rows
from perdure.store.records import Outcome, Spec

NEVER = 2**62

_UNTRACKED = (
    "This looks like untracked state: trained straight, the run repeats itself, and it differs only after a resume. "
    "Something that one step leaves for the next is not given to run.steps: look for an optimizer, a scheduler, an "
    "iterator over the data, a random generator, a counter or a running total."
)
_ONLY_AFTER_A_RESUME = "\nIt failed only after a resume, so it may depend on state that run.steps is not given."
_NONDETERMINISM = (
    "This looks like nondeterminism: the run differs from itself even without a kill. Look for a generator that is "
    "not seeded from run.seed, the clock (log times with run.log_system), threads, or a nondeterministic kernel."
)


@dataclass(frozen=True)
class Mismatch:
    step: int
    #: Paths in the state, or names of metrics or results.
    names: list[str]
    kind: str


@dataclass(frozen=True)
class Verification:
    exact: bool
    text: str


class _Unfinished(Exception):
    """A training failed, so there is nothing to compare."""


def kill_points(steps: int) -> list[int]:
    """The steps to resume from. The last is the latest possible, since untracked state has drifted most by then."""
    return sorted({step for step in (steps // 3, 2 * steps // 3, steps - 1) if 1 <= step < steps})


def verify(path: Path, run: str | None, steps: int | None, overrides: Values) -> Verification:
    file = read_campaign(path)
    if file.settings.train is None:
        raise file.error("a command is completed once, not exactly, so there is nothing to verify.")
    if steps is not None and steps < 2:
        raise BadInput(f"--steps must be at least 2, to leave room for a kill; not {steps}.")
    gpus = slots_for(file, 1)[0]
    folder = CampaignFolder.of_file(file.path)
    with (
        Progress(bars=False) as progress,
        Session.open(file, folder, progress, overrides=overrides) as session,
        tempfile.TemporaryDirectory(prefix="perdure-verify-", ignore_cleanup_errors=True) as scratch,
        contextlib.closing(session.engine),  # Before its scratch space goes.
        contextlib.closing(FreshEngine(file.settings.resources.threads)) as fresh,
    ):
        specs = session.specs()
        labels = {label(path, value) for path, value in flatten(overrides)}
        plain = {
            ",".join(part for part in spec.name.split(",") if part not in labels): id for id, spec in specs.items()
        }
        chosen = next(iter(specs)) if run is None else plain.get(run) or session.runs()[run].id
        if chosen not in specs:
            raise file.error(f'"{run}" is not in the plan, or --set has changed which runs there are.')
        trainings = _Trainings(
            file, specs[chosen], CampaignFolder(Path(scratch)), gpus, steps, session.signals, progress
        )
        try:
            return _compare(trainings, session.engine, fresh)
        except _Unfinished as error:
            return Verification(False, str(error))


def _compare(trainings: "_Trainings", usual: Engine, fresh: Engine) -> Verification:
    name = trainings.spec.name
    straight, outcome = trainings.train("straight", usual, [])
    if outcome.digest is None:
        raise trainings.file.error("the function does not loop over run.steps, so it is completed once, not exactly.")
    points = kill_points(outcome.step)
    if not points:
        raise trainings.file.error(
            f"{name} ends after {counted(outcome.step, 'step')}, which leaves no room for a kill."
        )
    killed, _ = trainings.train("with kills", fresh, points)
    difference = first_difference(straight, killed)
    if difference is None:
        return Verification(
            True,
            f"{name} is exact: killed and resumed from steps {listing(points)}, it has the same state at each of "
            f"{outcome.step:,} steps, and the same metrics and results.",
        )
    if difference.step <= points[0]:
        return Verification(False, f"{_describe(name, difference, [])}\n{_NONDETERMINISM}")
    again, _ = trainings.train("straight again, to find the cause", fresh, [])
    if (unrepeatable := first_difference(straight, again)) is not None:
        return Verification(False, f"{_describe(name, unrepeatable, [])}\n{_NONDETERMINISM}")
    return Verification(False, f"{_describe(name, difference, points)}\n{_UNTRACKED}")


def _describe(name: str, difference: Mismatch, points: list[int]) -> str:
    resumed = [f", after a resume from step {point}" for point in points if point < difference.step][-1:]
    where = f"{name} is not exact. It first differs at step {difference.step}{''.join(resumed)}"
    return f"{where}, in its {difference.kind}: {listing(difference.names, 8)}."


@dataclass
class _Trainings:
    file: CampaignFile
    spec: Spec
    scratch: CampaignFolder
    gpus: list[str]
    limit: int | None
    signals: DriverSignals
    progress: Progress

    def train(self, how: str, engine: Engine, points: list[int]) -> tuple[History, Outcome]:
        """Each training happens at the same path, in case the function puts its folder in its results."""
        self.progress.say(f"Training {self.spec.name} {how}")
        run = self.scratch.create(self.spec)
        probes: list[dict[str, Any]] = [{"save_at": point, "kill_at": point + 1} for point in points]
        for number, probe in enumerate([*probes, {}], 1):
            job = train_job(self.file, run, number, os.urandom(8).hex(), self.gpus)
            engine.start("verify", dataclasses.replace(job, every=NEVER, probe=probe | {"limit": self.limit}))
            while not engine.wait(0.2):
                self.signals.check()
            self.signals.check()
            if (outcome := run.attempt(number).outcome()) is not None:
                break
        if outcome is None or not outcome.state.finished:
            tail = files.tail(run.attempt(number) / layout.LOG, 3000).decode(errors="replace").rstrip()
            hint = _ONLY_AFTER_A_RESUME if number > 1 else ""
            raise _Unfinished(f"{self.spec.name} failed when trained {how}, in attempt {number}:\n\n{tail}{hint}")
        return History(RunFolder(self.scratch.set_aside(run))), outcome


def first_difference(straight: History, other: History) -> Mismatch | None:
    """`straight` has one attempt. At one step, state is reported before metrics, and those before results."""
    found = [_in_state(straight.attempts[0], attempt) for attempt in other.attempts]
    found += [_in_metrics(straight, other), _at_the_end(_outcome(straight), _outcome(other))]
    return min(filter(None, found), key=lambda difference: difference.step, default=None)


def _outcome(history: History) -> Outcome:
    outcome = history.attempts[-1].outcome()
    assert outcome is not None
    return outcome


def _states(attempt: AttemptFolder) -> Iterator[tuple[int, dict[str, str | None]]]:
    hashes: dict[str, str | None] = {}
    for row in read_lines(attempt / layout.TRACE):
        hashes.update(row["changed"])
        yield row["step"], hashes


def _in_state(straight: AttemptFolder, other: AttemptFolder) -> Mismatch | None:
    reference = _states(straight)
    for step, hashes in _states(other):
        expected = next((found for at, found in reference if at == step), None)
        if expected is None:
            return None  # It went on for longer, which its outcome shows.
        if names := [name for name in expected | hashes if expected.get(name) != hashes.get(name)]:
            return Mismatch(step, names, "state")
    return None


def _in_metrics(straight: History, other: History) -> Mismatch | None:
    absent: Row = {}
    for ours, theirs in itertools.zip_longest(read_rows(straight), read_rows(other), fillvalue=absent):
        if names := _differing(ours, theirs):
            step = min(row["step"] for row in (ours, theirs) if row)
            return Mismatch(step, [name for name in names if name != "step"] or names, "metrics")
    return None


def _at_the_end(ours: Outcome, theirs: Outcome) -> Mismatch | None:
    step = min(ours.step, theirs.step)
    if (ours.state, ours.step) != (theirs.state, theirs.step):
        return Mismatch(step, [f"{end.state} at step {end.step}" for end in (ours, theirs)], "ending")
    if ours.digest != theirs.digest:
        return Mismatch(step, ["the final state"], "state")
    names = _differing(ours.results or {}, theirs.results or {})
    return Mismatch(step, names, "results") if names else None


def _differing(ours: dict[str, object], theirs: dict[str, object]) -> list[str]:
    """By their spelling, so that NaN equals NaN."""
    return [name for name in ours | theirs if canonical(ours.get(name)) != canonical(theirs.get(name))]
