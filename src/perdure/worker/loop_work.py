"""What an attempt does around a `Loop`, whether a function or a script has it."""

import abc
import dataclasses
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from perdure import disk
from perdure.config.fingerprints import CurrentCode, Sources
from perdure.config.goal import Goal
from perdure.config.identity import complete
from perdure.config.schema import ConfigType
from perdure.config.window import check_size
from perdure.errors import Interrupted
from perdure.formatting import listing
from perdure.store import claims, files, forks, frozen, layout, replays
from perdure.store.exactness import Finding
from perdure.store.history import History
from perdure.store.inbox import Command, Inbox, Kind, read_journal
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.provenance import read_provenance
from perdure.store.reads import read_by
from perdure.store.records import Cause, Heartbeat, Outcome, Spec, State
from perdure.training.checkpoint.ranks import Followers
from perdure.training.checkpoint.resume import Checkpoint, open_newest
from perdure.training.checkpoint.saver import Saver, SaveSettings
from perdure.training.checkpoint.window import prune_window
from perdure.training.checkpoint.writer import CheckpointWriter
from perdure.training.distributed import Link
from perdure.training.exactness.checks import Earlier, ExactnessChecks
from perdure.training.exactness.findings import Findings
from perdure.training.loop import Loop, Phase
from perdure.training.run import Run
from perdure.training.steering import Steering
from perdure.worker.jobs import TrainJob
from perdure.worker.output import note
from perdure.worker.parents import find_parent
from perdure.worker.provenance.packages import changes_since
from perdure.worker.provenance.recorder import Recorder
from perdure.worker.rungs import Rungs
from perdure.worker.signals import ShutdownSignals
from perdure.worker.verify import Halt, Probe
from perdure.worker.work import Failure, last_reported


class LoopWork(abc.ABC):
    def __init__(self, job: TrainJob, run: RunFolder, spec: Spec, shutdown: ShutdownSignals) -> None:
        self._job = job
        self._run = run
        self._spec = spec
        self._shutdown = shutdown
        self._links: list[Link] = []
        #: Found before the claim, and recorded after it.
        self._refusal: Failure | Interrupted | None = None
        self._replay = replays.read_replay(run)
        self._resume: Checkpoint | None = None
        self._earlier: Earlier | None = None
        #: Risks to exactness that were found before the user's code was called.
        self._found: list[Finding] = []
        self._loop: Loop | None = None
        self._recorded: Sources | None = None
        self._reads: Sources = {}
        self._recorder: Recorder | None = None

    @abc.abstractmethod
    def environment(self) -> dict[str, str]: ...

    @abc.abstractmethod
    def _sources(self) -> Sources: ...

    @abc.abstractmethod
    def _record_provenance(self, *, durable: bool = True) -> None: ...

    def _get_ready(self) -> list[str]:
        """Once the checkpoint is open. Returns warnings, or raises `Failure`."""
        return []

    def open(self, history: History) -> tuple[int, list[str]]:
        self._history = history
        self._resume, warnings = open_resume(history, self._job, self._spec)
        resumed, parent = self._resume.step if self._resume else 0, self._spec.parent
        at_fork = parent is not None and resumed == parent["step"] and "rows" in parent
        if parent and at_fork and forks.rows_digest(history, parent["rows_until"])[1] != parent["rows"]:
            text = "the replay of the fork's parent logged different metrics than the parent did: "
            text += "the code or the data has changed, or the parent is not exact"
            self._found.append(Finding(text, differs=True))
        try:
            warnings += self._get_ready()
        except (Failure, Interrupted) as refusal:
            self._refusal = refusal
        if resumed and self._refusal is None:
            saved_by = next(segment for segment in history.segments if resumed <= segment.last)
            edits = CurrentCode(Path(self._job.root), {}).changes(saved_by.attempt.sources())
            self._earlier = Earlier(saved_by.attempt, edited=bool(edits))
            program = saved_by.attempt.program()
            before = saved_by.start.environment | (program.environment if program else {})
            made = read_provenance(saved_by.attempt)
            packages = changes_since(made, self._job.root) if made else {}
            self._found += _changes_of_machine(before, self.environment(), packages, resumed)
        return resumed, warnings + [finding.text for finding in self._found]

    def _take_up(self, attempt: AttemptFolder) -> None:
        self._attempt = attempt
        if self._refusal is not None:
            raise self._refusal

    def _make_loop(self, journal: list[Command], kind: ConfigType, *, cuda: bool) -> Loop:
        job, attempt, identity, resume = self._job, self._attempt, self._spec.identity, self._resume
        if assumed := self._run.assumed():
            identity = dataclasses.replace(identity, config=complete(identity.config, assumed, kind.fields()[0], {})[0])
        steering = Steering(self._run, attempt, journal, kind, identity, resume.step if resume else 0, job.pause_after)
        goal = Goal.parse(self._spec.goal) if self._spec.goal else None
        settings = SaveSettings(
            job.every, job.keep, goal, identity.patience, cuda, self._window, frozenset(job.branch_steps)
        )
        saver = Saver(self._history, attempt, settings, Followers(self._links), self._before_commit)
        findings = Findings(attempt, lambda text: note(f"perdure: {text}"))
        for finding in self._found:
            findings.keep(finding)
        exactness = ExactnessChecks(findings, steering, saver, self._earlier)
        self._loop = loop = Loop(saver, resume, steering, exactness, self._shutdown)
        if job.probe is not None:
            loop.observer = Probe(attempt, **job.probe)
        elif job.halt_at is not None:
            loop.observer = Halt(job.halt_at)
        loop.gate = Rungs(attempt, job.rungs) if job.rungs else None
        self._resume = None  # So that its mapped file is let go once it has been restored.
        return loop

    def _make_run(self, loop: Loop, device: torch.device) -> Run[Any]:
        self._run.output.mkdir(exist_ok=True)
        return Run(self._spec.identity, device, self._run.output, loop, find_parent(self._job, self._spec))

    def _outcome(
        self, loop: Loop, digest: str | None, results: dict[str, Any] | None, divergence: str | None
    ) -> Outcome:
        if self._replay is not None and (digest != self._replay.digest or divergence is not None):
            raise Failure(
                "the replay did not reach the run's final digest, so its snapshots are not used. The code, the data "
                "or the machine has changed, or the run is not exact. Use perdure verify to check",
                Cause.CONFIG,
            )
        step, last, skipped = (
            (loop.step, loop.saver.log.exact.last, []) if digest else last_reported(History(self._run))
        )
        if loop.total is None and (warning := loop.saver.log.numbering.warning):
            skipped.append(warning)
        if loop.total is None and loop.saver.log.media.numbering.warning:
            skipped.append(
                "the function restarted, and Perdure assumed that its new media follow the old ones. Pass step= to "
                "run.log_media to number them yourself"
            )
        if self._job.pause_after is not None and loop.total is None:
            skipped.append(
                "--pause-after had no effect, since the function does not loop over run.steps or perdure.loop"
            )
        return Outcome(
            state=State.DONE if divergence is None else State.DIVERGED,
            error=divergence,
            step=step,
            steps=loop.total,
            digest=digest,
            results=results,
            last=last,
            best=loop.saver.snapshots.best,
            pins=loop.saver.snapshots.pins,
            warnings=self._warnings(loop) + skipped,
        )

    def _warnings(self, loop: Loop) -> list[str]:
        return loop.warnings() + (self._recorder.warnings if self._recorder else [])

    def _window(self, total: int) -> Collection[int]:
        if self._replay is not None:
            return set(self._replay.steps)
        steps = check_size(self._job.evaluation.steps(total)) if self._job.evaluation else ()
        # While a fork replays its parent, `total` is the parent's.
        return steps if self._loop and self._loop.steering.replay_until == math.inf else ()

    def _before_commit(self) -> None:
        if claims.displaced(self._attempt, self._job.token):
            raise Interrupted
        self._record_sources()

    def _record_sources(self) -> None:
        """Before anything that they made becomes durable. They grow when the function imports more."""
        self._reads = read_by(self._attempt, Path(self._job.root)) | self._reads
        sources = self._sources() | self._reads
        self._record_provenance()
        if sources != self._recorded:
            files.write_json(self._attempt / layout.SOURCES, sources)
            self._recorded = sources

    def report(self) -> Heartbeat:
        loop = self._loop
        if loop is None:
            return Heartbeat(last_rows=self._resume.about.get("last_rows", {}) if self._resume else {})
        # Inside the loop, output alone is not progress: a step that retries something for ever may well print.
        output = 0 if loop.phase is Phase.LOOP else files.size_of(self._attempt / layout.LOG)
        return Heartbeat(
            progress=loop.completed + loop.saver.log.calls + loop.phase.value + output,
            step=loop.saver.log.numbering.step if loop.total is None and not loop.completed else loop.completed,
            steps=loop.total,
            saved=loop.saver.writer.saved,
            warnings=self._warnings(loop),
            step_seconds=loop.step_seconds,
            journal=loop.steering.journal_length,
            last_rows=loop.saver.log.last_loose_row if loop.total is None else loop.saver.last_rows,
            findings=loop.exactness.findings.written,
        )

    def bytes_needed(self) -> int:
        return self._loop.saver.bytes_needed() if self._loop else 0

    def close(self, outcome: Outcome) -> None:
        clean_up(self._run, self._job, outcome)


def clean_up(run: RunFolder, job: TrainJob, outcome: Outcome) -> None:
    """Once the outcome is durable."""
    if disk.exists(run.replay_file) and (outcome.state.finished or outcome.cause is Cause.CONFIG):
        replays.clean_up(run, trusted=outcome.state.finished)
    elif outcome.digest is not None and job.keep == 1:
        CheckpointWriter(History(run), run.attempt(job.number), 1, lambda: None, job.branch_steps).prune(1)
    if outcome.state.finished:
        prune_window(run)
        frozen.prune(run)


def _changes_of_machine(
    before: dict[str, str], now: dict[str, str], packages: dict[str, tuple[str, str]], resumed: int
) -> list[Finding]:
    pairs = {name: (before[name], value) for name, value in now.items() if before.get(name, value) != value}
    pairs |= {name: pair for name, pair in packages.items() if name not in now}
    changes = listing(f"{name} {old} -> {new}" for name, (old, new) in pairs.items())
    flag = (
        f"resumed at step {resumed} in a different environment ({changes}), so the result may differ from an "
        "uninterrupted run"
    )
    return [Finding(flag)] if pairs else []


def open_resume(history: History, job: TrainJob, spec: Spec) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint to resume from, if there is one, and warnings. Raises `Damaged`."""
    resume, warnings = open_newest(history, skip=_step_to_redo(history, job))
    if resume is not None and resume.step > spec.identity.forked_at:
        read_journal(history, at_least=resume.about.get("journal", 0))
    return resume, warnings


def _step_to_redo(history: History, job: TrainJob) -> int | None:
    """A run that was stopped at its checkpoint does that step again, so that the loop's variables exist.

    It does one more step instead if that would mean all of its steps, or would replace them under other code.
    """
    stops = [command.step for command in Inbox(history.run).commands() if command.kind is Kind.STOP]
    if not stops or job.keep == 1:
        return None
    code = CurrentCode(Path(job.root), {})
    # Once the stop is journalled, its step is settled.
    settled = any(entry.kind is Kind.STOP and entry.step == stops[0] for entry in read_journal(history))
    return stops[0] if settled or not any(code.changes(sources) for sources in history.sources()) else None
