"""`perdure verify`: the promise of exactness, tried on the user's own code."""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.campaign.backends import require_one_node
from perdure.campaign.differences import Comparer, Mismatch, by_object
from perdure.campaign.session import Session
from perdure.config.file import CampaignFile, read_campaign
from perdure.config.grid import label
from perdure.config.inputs import Input
from perdure.config.settings import Resources, Settings
from perdure.config.values import Values, flatten
from perdure.engines.devices import has_a_gpu, slots_for
from perdure.engines.engine import Engine
from perdure.engines.local import FreshEngine
from perdure.errors import BadInput
from perdure.formatting import counted, listing
from perdure.results.index import RunIndex, locate, read_plan
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.tasks import train_job
from perdure.store import files, layout
from perdure.store.exactness import Finding, read_checked, read_evidence
from perdure.store.history import History
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.records import Outcome, Spec, State

NEVER = 2**62

_AFTER_A_SHORT_LOOP = (
    "\n\nThe loop was ended early, because of --steps, and the code after it failed. If that code needs the result of "
    "a later step, such as a first validation, raise --steps."
)
_UNTRACKED = (
    "This looks like untracked state: uninterrupted runs agree with each other, and only a resumed run differs. "
    "Something that changes during training is not saved: look for an optimizer, a scheduler, an iterator over the "
    "data, a random generator, a counter or a running total."
)
_FOUND = "Uninterrupted runs agree with each other. A resumed run differs, because of untracked state:"
_IN_FILES = (
    "Uninterrupted runs agree with each other. A resumed run repeats the steps since its checkpoint, so a file that "
    "those steps append to gets the same lines twice. Use run.log, or skip the file with --ignore."
)
_ONLY_AFTER_A_RESUME = "\nIt failed only after a resume, so it may depend on state that is not passed to run.steps."
_NONDETERMINISM = (
    "This looks like nondeterminism: the run differs from itself even without a kill. Look for a generator that is "
    "not seeded from run.seed, the clock (log times with run.log_system), threads, or a nondeterministic kernel. "
    "Use --ignore for a part that is not meant to be exact."
)


@dataclass(frozen=True)
class Verification:
    exact: bool
    text: str


class _Unfinished(Exception):
    """A training failed, so there is nothing to compare."""


def kill_points(steps: int) -> list[int]:
    """The steps to resume from. The last is the latest possible, since untracked state has drifted most by then."""
    return sorted({step for step in (steps // 3, 2 * steps // 3, steps - 1) if 1 <= step < steps})


def verify(
    path: Path, run: str | None, steps: int | None, overrides: Values, ignore: Sequence[str] = ()
) -> Verification:
    file, run = (_as_campaign(path, run), None) if path.suffix == ".py" else (read_campaign(path), run)
    if steps is not None and steps < 2:
        raise BadInput(f"--steps must be at least 2, so that the run can be killed between two steps. It is {steps}.")
    require_one_node(file, "Verify a smaller copy of the campaign")
    gpus = slots_for(file, 1)[0]
    folder = CampaignFolder.of_file(file.path)
    with (
        Progress(bars=False) as progress,
        Session.open(file, folder, progress, overrides=overrides) as session,
        tempfile.TemporaryDirectory(prefix="perdure-verify-", ignore_cleanup_errors=True) as scratch,
        contextlib.closing(session.engine),  # Closed before its temporary folder is deleted.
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
        if (origin := specs[chosen].parent) is not None:
            raise file.error(
                f"{specs[chosen].name} is a fork. Verify {specs[origin['id']].name} instead, which runs the same code."
            )
        trainings = _Trainings(
            file, specs[chosen], CampaignFolder(Path(scratch)), gpus, steps, session.inputs, session.signals, progress
        )
        try:
            return _compare(trainings, session.engine, fresh, ignore)
        except _Unfinished as error:
            return Verification(False, str(error))


def _as_campaign(script: Path, run: str | None) -> CampaignFile:
    """A script as a command, with the arguments of one of its runs. It starts in this folder, as it would by hand."""
    folder = locate(script)
    plan = read_plan(folder)
    record = RunIndex(folder, plan)[run or plan.variants[0].runs[0].id] if plan and plan.variants else None
    if record is None and run is not None:
        raise BadInput(f"{script} has no run yet. Start it with the arguments to verify, and stop it after a step.")
    arguments = script_arguments(record.config, record.seed) if record else []
    words = [sys.executable, str(script), *arguments]
    settings = Settings(
        command=[f"{{word{number}}}" for number in range(len(words))],
        config={f"word{number}": word for number, word in enumerate(words)},
        resources=Resources(gpus=1) if has_a_gpu() else Resources(),
    )
    return CampaignFile(Path.cwd() / script.name, str(script), "", "", settings)


def script_arguments(config: Values, seed: int) -> list[str]:
    """As they were typed, from the config of a script that was started by itself."""
    return [re.sub(r"\{(\{seed\})\}|\{seed\}", lambda match: match[1] or str(seed), each) for each in config["args"]]


def _compare(trainings: "_Trainings", usual: Engine, fresh: Engine, ignore: Sequence[str]) -> Verification:
    name = trainings.spec.name
    uninterrupted, outcome = trainings.train("without interruption", usual, [])
    if outcome.digest is None:
        raise trainings.file.error(
            "it does not loop over run.steps or perdure.loop, so it has no exact resume, and there is nothing to "
            "verify."
        )
    points = kill_points(outcome.step)
    if not points:
        raise trainings.file.error(
            f"{name} ends after {counted(outcome.step, 'step')}, which is too few to kill it between two steps."
        )
    killed, _ = trainings.train("with kills", fresh, points)
    timed = read_checked(uninterrupted.attempts[0]).timed
    comparer, findings = Comparer(uninterrupted, [*ignore, *timed]), _findings(uninterrupted, killed)
    difference = comparer.first_difference(killed)
    if difference is None:
        verdict = (
            f"{name} is exact: killed and resumed from steps {listing(points)}, it has the same state at each of "
            f"{outcome.step:,} steps, and the same metrics, results and files."
        )
        verdict += f" Not compared: {listing(ignore)}." if ignore else ""
        risks = [finding for finding in findings if not finding.differs]
        return Verification(True, verdict + _listed("These did no harm here, but may in another resume:", risks))
    if difference.step <= points[0]:
        return Verification(False, f"{_describe(name, difference, [])}\n{_NONDETERMINISM}")
    again, _ = trainings.train("without interruption again, to find the cause", fresh, [])
    if (unrepeatable := comparer.first_difference(again)) is not None:
        return Verification(False, f"{_describe(name, unrepeatable, [])}\n{_NONDETERMINISM}")
    cause = _listed(_FOUND, findings) or "\n" + (_IN_FILES if difference.kind == "files" else _UNTRACKED)
    return Verification(False, _describe(name, difference, points) + cause)


def _findings(*trainings: History) -> list[Finding]:
    """The findings of these trainings, except differing rows, which the comparison reports better."""
    found = dict.fromkeys(finding for history in trainings for finding in read_evidence(history).findings)
    return [finding for finding in found if not finding.of_rows]


def _listed(heading: str, findings: list[Finding]) -> str:
    return "".join([f"\n{heading}", *(f"\n- {finding.text}." for finding in findings)]) if findings else ""


def _describe(name: str, difference: Mismatch, points: list[int]) -> str:
    resumed = [f", after a resume from step {point}" for point in points if point < difference.step][-1:]
    where = f"{name} is not exact. It first differs at step {difference.step}{''.join(resumed)}"
    names = by_object(difference.names) if difference.kind == "state" else difference.names
    return f"{where}, in its {difference.kind}: {listing(names, 8)}."


@dataclass
class _Trainings:
    file: CampaignFile
    spec: Spec
    scratch: CampaignFolder
    gpus: list[str]
    limit: int | None
    inputs: dict[str, Input]
    signals: DriverSignals
    progress: Progress

    def train(self, how: str, engine: Engine, points: list[int]) -> tuple[History, Outcome]:
        """Each training happens at the same path, in case the function puts its folder in its results."""
        self.progress.say(f"Training {self.spec.name} {how}")
        run = self.scratch.create(self.spec)
        probes: list[dict[str, Any]] = [{"save_at": point, "kill_at": point + 1} for point in points]
        for number, probe in enumerate([*probes, {}], 1):
            job = train_job(self.file, run, number, os.urandom(8).hex(), self.gpus)
            job = dataclasses.replace(job, every=NEVER, inputs=self.inputs, probe=probe | {"limit": self.limit})
            engine.start("verify", dataclasses.replace(job, campaign=str(CampaignFolder.of_file(self.file.path).path)))
            while not engine.wait(0.2):
                self.signals.check()
            self.signals.check()
            # A command's worker outlives the kill, and records it.
            if (outcome := run.attempt(number).outcome()) is not None and outcome.state is not State.INTERRUPTED:
                break
        if outcome is None or not outcome.state.finished:
            tail = files.tail(run.attempt(number) / layout.LOG, 3000).decode(errors="replace").rstrip()
            hint = (
                _ONLY_AFTER_A_RESUME + _listed("Perdure's checks found:", _findings(History(run))) if number > 1 else ""
            )
            if number == 1 and outcome is not None and outcome.step == self.limit:
                hint = _AFTER_A_SHORT_LOOP
            raise _Unfinished(f"{self.spec.name} failed when trained {how}, in attempt {number}:\n\n{tail}{hint}")
        return History(RunFolder(self.scratch.set_aside(run))), outcome
