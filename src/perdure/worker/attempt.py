"""One attempt from its claim to its outcome."""

import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from perdure import disk, processes
from perdure.errors import NO_ROOM, BadInput, Damaged, Interrupted, out_of_room
from perdure.formatting import listing
from perdure.store import claims, files, layout
from perdure.store.history import History
from perdure.store.inbox import Command, Inbox, LostJournal, hold_step, is_held, journal_bytes, read_journal
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.reads import ATTEMPT_VARIABLE
from perdure.store.records import Cause, Handover, Heartbeat, Outcome, Start, State
from perdure.worker.command import CommandWork
from perdure.worker.devices import variables_for
from perdure.worker.heartbeat import HeartbeatThread
from perdure.worker.jobs import AttemptJob, EvaluateJob, Reply, TrainJob
from perdure.worker.output import flush_open_files, note, output_to
from perdure.worker.signals import ShutdownSignals
from perdure.worker.usercode import user_traceback
from perdure.worker.work import Failure, Reporter, Work, describe_error

T = TypeVar("T")


def run_attempt(job: TrainJob | EvaluateJob, *, inline: bool) -> Reply:
    with ShutdownSignals() as shutdown, processes.variables_set(_visible_devices(job, inline)):
        if isinstance(job, TrainJob) and job.node:
            from perdure.worker.node import serve_node

            return serve_node(job, shutdown)
        try:
            with contextlib.ExitStack() as afterwards:
                work = _work_for(job, shutdown, afterwards, inline)
                if (attempt := Attempt(job, work, shutdown, inline=inline)).claim():
                    attempt.begin()
                    attempt.end(lambda: attempt.do(work.do))
        except (OSError, BadInput, Damaged) as error:
            with contextlib.suppress(OSError):
                if isinstance(error, OSError | Damaged) and not disk.is_folder(job.run):
                    return Reply(signal=shutdown.number)  # The driver finds out where the run has gone.
            return Reply(error=str(error), out_of_room=out_of_room(error), signal=shutdown.number)
        shutdown.poll()
        return Reply(signal=None if shutdown.pausing else shutdown.number)


def _visible_devices(job: AttemptJob, inline: bool) -> dict[str, str]:
    """A run sees its own GPUs and no others. Hiding them all from the user's own process could not be undone."""
    if isinstance(job, EvaluateJob) and job.cuda_index is not None:
        # The order is for an evaluator that puts the index into CUDA_VISIBLE_DEVICES itself.
        numbered = variables_for(job.numbered_gpus) if job.numbered_gpus else {}
        return numbered | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    finds_its_own = isinstance(job, EvaluateJob) and job.cuda  # NVML may show no GPU where its library does.
    return variables_for(job.gpus) if job.gpus or not (inline or finds_its_own) else {}


def _work_for(
    job: TrainJob | EvaluateJob, shutdown: ShutdownSignals, afterwards: contextlib.ExitStack, inline: bool
) -> Work:
    """Each is imported when it is needed, since a command's worker has no need of torch."""
    if isinstance(job, EvaluateJob):
        if job.evaluation.command is not None:
            from perdure.worker.evaluate_command import EvaluateCommandWork

            return EvaluateCommandWork(job, shutdown)
        from perdure.worker.evaluate import EvaluateWork

        return EvaluateWork(job, shutdown)
    run = RunFolder(Path(job.run))
    spec = run.spec()
    if spec.identity.command is not None:
        return CommandWork(job, run, spec, shutdown, inline=inline)
    from perdure.worker.train import TrainWork

    return TrainWork(job, run, spec, shutdown, afterwards, inline=inline)


class Attempt:
    """Its life is `claim`, `begin`, `do` and `end`. A script's own code runs between the last two."""

    heartbeat_file = layout.HEARTBEAT

    def __init__(self, job: TrainJob | EvaluateJob, work: Reporter, shutdown: ShutdownSignals, *, inline: bool) -> None:
        self.run = RunFolder(Path(job.run))
        self.folder = self.run.attempt(job.number)
        self._job = job
        self._work = work
        self._shutdown = shutdown
        self._inline = inline
        self._inbox = Inbox(self.run)
        self._journal: list[Command] = []
        self._warnings: list[str] = []
        self._damage: Damaged | None = None
        self._running = contextlib.ExitStack()

    def claim(self) -> bool:
        # The claim fixes the step at which older attempts stop counting, so the checkpoint is opened before it. The
        # journal is read between the two, so that it covers the checkpoint even if the last owner is still at work.
        job, work, history, resumed = self._job, self._work, History(self.run), None
        try:
            resumed, self._warnings = work.open(history)
        except LostJournal:
            raise  # No attempt is claimed, since its copy of the journal would hide the loss.
        except Damaged as error:
            self._damage = error
        self._journal = read_journal(history)
        environment = work.environment()
        if self._shutdown.poll() or _has_moved_on(history, job) or is_held(self._inbox.commands(), history):
            return False
        start = Start(
            token=job.token,
            owner=processes.Process.current(),
            time=time.time(),
            resumed=resumed,
            environment=environment,
            warnings=self._warnings,
            journal=len(self._journal),
            last_rows=work.report().last_rows if resumed and isinstance(job, TrainJob) else {},
        )
        if claims.claim(self.run, job.number, start, journal_bytes(self._journal)) is None:
            return False
        self.run.mark_begun()
        return True

    def begin(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._output())
            stack.enter_context(processes.variables_set({ATTEMPT_VARIABLE: str(self.folder.path)}))
            about = self.run, self.folder, self._job.token, self._report, self._on_superseded, self.heartbeat_file
            self._heartbeat = stack.enter_context(HeartbeatThread(*about))
            self._running = stack.pop_all()
        for warning in self._warnings:
            note(f"perdure: warning: {warning}")

    def _output(self) -> contextlib.AbstractContextManager[None]:
        return output_to(self.folder / layout.LOG, inline=self._inline)

    def _on_superseded(self) -> None:
        self._shutdown.asked = True
        if not self._inline:
            note("perdure: another attempt has taken this run over")
            os._exit(1)

    def _report(self) -> Heartbeat:
        beat = self._work.report()
        if beat.steps is None and hold_step(self._inbox.commands()) == 0:
            self._shutdown.pause()
        return beat

    def do(self, work: Callable[[AttemptFolder, list[Command]], T]) -> T:
        if self._damage is not None:
            raise Failure(str(self._damage), Cause.DAMAGE)
        return work(self.folder, self._journal)

    def end(self, finish: Callable[[], Outcome]) -> Outcome:
        """Record the outcome that `finish` gives, or else that of what it raises."""
        job, work = self._job, self._work
        with self._running:
            try:
                outcome = _confirmed(finish(), job, self.run, self._inline)
            except BaseException as error:
                outcome = _unfinished(error, job, self.run, work, self._shutdown)
        if not claims.displaced(self.folder, job.token):
            beat = work.report()
            outcome = dataclasses.replace(
                outcome,
                seconds=self._heartbeat.seconds,
                step_seconds=beat.step_seconds,
                journal=beat.journal or len(self._journal),
                last_rows=beat.last_rows,
                findings=beat.findings,
            )
            self._record(outcome)
        return outcome

    def _record(self, outcome: Outcome) -> None:
        files.write_json(self.folder / layout.OUTCOME, outcome)
        self._work.close(outcome)


def _has_moved_on(history: History, job: AttemptJob) -> bool:
    if not history.attempts:
        return job.number != 1
    # An evaluation that was done has more to do once its window is wider.
    outcome = history.attempts[-1].outcome() if isinstance(job, TrainJob) else None
    return history.attempts[-1].number != job.number - 1 or (outcome is not None and outcome.state.finished)


def _confirmed(outcome: Outcome, job: AttemptJob, run: RunFolder, inline: bool) -> Outcome:
    if not inline:
        flush_open_files()
    required = job.require if isinstance(job, TrainJob) else []
    missing = [name for name in required if not disk.exists(run.output / name)]
    if missing and outcome.state is State.DONE:
        raise Failure(f'the run ended without an error, but did not write {listing(missing)}, which "require" lists')
    files.sync_tree(run.output)  # After a power cut, a run that is done must still have its files.
    return dataclasses.replace(outcome, required=required)


def _unfinished(
    error: BaseException, job: AttemptJob, run: RunFolder, work: Reporter, shutdown: ShutdownSignals
) -> Outcome:
    report = work.report()
    if type(error).__name__ == "BdbQuit" and sys.stdin and sys.stdin.isatty():
        shutdown.asked, shutdown.number = (
            True,
            signal.SIGINT,
        )  # Quitting the debugger is like Ctrl-C, and is not retried.
    hung = isinstance(error, Failure) and error.cause is Cause.HUNG
    state, (cause, message) = State.FAILED, describe_error(error)
    if not isinstance(error, Failure | Interrupted | KeyboardInterrupt):
        note(user_traceback(error))

    # A signal to a whole job also ends the function's own subprocesses, so an error that follows one is not its fault.
    if out_of_room(error) or not (isinstance(error, Interrupted) or files.has_room(run.path)):
        state, cause, message = State.INTERRUPTED, Cause.DISK, NO_ROOM
    elif isinstance(error, Interrupted) or (shutdown.poll() and not hung):
        asked = Cause.PAUSE if shutdown.pausing else Cause.SIGNAL
        state, cause, message = State.INTERRUPTED, error.cause if isinstance(error, Handover) else asked, ""
    what = {Cause.PAUSE: "paused", Cause.FORK: "replayed its parent", Cause.RUNG: "saved for the search"}
    word = what.get(cause, state) if state is State.INTERRUPTED else state
    unit = "step" if isinstance(job, TrainJob) else "episode"
    note(f"perdure: {word} at {unit} {report.step}" + (f": {message}" if message else ""))
    return Outcome(
        state=state,
        cause=cause,
        error=message[:4000] or None,
        step=report.step,
        steps=report.steps,
        warnings=report.warnings,
        room=work.bytes_needed() if cause is Cause.DISK else 0,
    )
