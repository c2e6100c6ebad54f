"""A script's process as a run: it begins at the first call to Perdure, and ends when Python exits."""

import atexit
import contextlib
import json
import multiprocessing
import os
import random
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch

from perdure import opened
from perdure.errors import BadInput, Diverged, Interrupted
from perdure.formatting import printable
from perdure.script.exits import ExitWatch, end_with
from perdure.script.finished import FinishedRun
from perdure.script.identity import Script, shown
from perdure.script.standalone import StandaloneRun
from perdure.script.work import CommandAttempt, ScriptWork
from perdure.store.history import History
from perdure.store.layout import RunFolder
from perdure.store.media import Entry
from perdure.store.records import Cause, Outcome, State
from perdure.training.checkpoint.resume import Checkpoint
from perdure.training.found.state import FoundState
from perdure.training.loop import Phase
from perdure.training.run import Run
from perdure.worker.attempt import Attempt
from perdure.worker.command import JOB_VARIABLE
from perdure.worker.jobs import TrainJob
from perdure.worker.output import note
from perdure.worker.signals import ShutdownSignals
from perdure.worker.work import Failure, describe_error


class ScriptProcess:
    _only: ClassVar["ScriptProcess | None"] = None

    @classmethod
    def get(cls) -> "ScriptProcess":
        cls._only = cls._only or cls()
        return cls._only

    def __init__(self) -> None:
        # It is taken out, since a script that this one starts is a run of its own.
        self._job = os.environ.pop(JOB_VARIABLE, None)
        self._script = None if self._job else Script.of_this_process()
        self._pid = os.getpid()
        self._exit = ExitWatch()
        self._standalone: StandaloneRun | None = None
        self._final: Checkpoint | None = None
        self._at_work: tuple[Attempt, ScriptWork, ShutdownSignals] | None = None
        self._run: Run[Any] | None = None
        #: The error that stopped the run, which the script may have caught.
        self._error: BaseException | None = None
        atexit.register(self._at_exit)

    @property
    def run(self) -> Run[Any]:
        if self._run is None:
            drawn = random.getstate()
            with self._remembered():
                self._run = self._open()
            random.setstate(drawn)
        return self._run

    @contextlib.contextmanager
    def _remembered(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._error = error
            raise

    def _open(self) -> Run[Any]:
        if self._error is not None:
            raise self._error
        if self._script is None:
            job = TrainJob.parse(json.loads(str(self._job)))
            opened.pass_over(RunFolder(Path(job.run)).campaign)
            run = self._begin(job, CommandAttempt)
            _refuse_ranks()
            return run
        _refuse_ranks()
        self._standalone = standalone = self._standalone or StandaloneRun(self._script)
        self._final = standalone.final()
        if self._final is None:
            return self._begin(standalone.job(), Attempt)
        return FinishedRun(standalone.spec, standalone.folder, self._final, standalone.record.warnings)

    def _begin(self, job: TrainJob, kind: type[Attempt]) -> Run[Any]:
        shutdown = ShutdownSignals(in_terminal=True)
        work = ScriptWork(job, shutdown, self._script.path if self._script else None)
        attempt = kind(job, work, shutdown, inline=True)
        shutdown.__enter__()
        if not attempt.claim():
            shutdown.__exit__()
            raise Interrupted if shutdown.asked else BadInput("Another process has just started training this run.")
        self._at_work, shutdown.on_signal = (attempt, work, shutdown), self._on_signal
        attempt.begin()
        run = attempt.do(work.start)
        if self._script is not None:
            begins = f"resuming from step {work.resume.step}" if work.resume else "starting"
            note(printable(f"perdure: {begins}, in {shown(attempt.run.path)}"))
            if job.number > 1 and not work.resume:
                note(
                    "perdure: the last start ended before its first checkpoint. To save more often, set PERDURE_EVERY "
                    "to a number of steps or a duration, such as 30s"
                )
        return run

    def run_for(self, state: FoundState) -> Run[Any]:
        """Once setup's data is known, which may show that the stored run is not this one after all."""
        run, standalone = self.run, self._standalone
        saved = self._final or (self._at_work[1].resume if self._at_work else None)
        if standalone is None or saved is None:
            return run
        with self._remembered():
            change = standalone.change_in_set_up(state, saved)
        if change is None:
            return run
        first_row, first_media = self._abandon()
        standalone.start_from_scratch(change)
        self.run.log(first_row)
        self.run.log_media(first_media)
        return self.run

    def _abandon(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        """Let go of a run that is about to be set aside. Returns what was logged before the loop."""
        at_work, run = self._at_work, self._run
        self._at_work = self._run = self._final = None
        if at_work is None:
            return (run.first_row, run.first_media) if isinstance(run, FinishedRun) else ({}, {})
        attempt, work, shutdown = at_work
        logged = work.first_row(), work.first_media()
        attempt.end(work.give_up)
        shutdown.__exit__()
        return logged

    def _on_signal(self, number: int, count: int) -> None:
        phase = self._at_work[1].phase if self._at_work else Phase.SETUP
        if phase is Phase.LOOP and count == 1 and number == signal.SIGINT:
            with contextlib.suppress(OSError):
                os.write(2, b"\nperdure: saving at the end of this step. Press Ctrl-C again to exit at once.\n")
        elif phase is Phase.ENDED and number == signal.SIGINT:
            raise KeyboardInterrupt  # The training is complete, so the script may do about it what it always did.
        elif phase is not Phase.LOOP or number == signal.SIGINT:
            self._error = Interrupted()
            raise self._error

    def _end(self, error: BaseException | None) -> Outcome | None:
        if self._at_work is None:
            return None
        attempt, work, shutdown = self._at_work
        shutdown.on_signal = lambda number, count: None
        return attempt.end(lambda: self._finish(work, error))

    def _finish(self, work: ScriptWork, error: BaseException | None) -> Outcome:
        try:
            return work.finish(error)
        except KeyboardInterrupt:
            raise Interrupted from None
        except Exception as failure:  # Python has shown the traceback of the script's own.
            cause, message = describe_error(failure)
            raise Failure(self._worded(message), cause) from failure

    def _worded(self, message: str) -> str:
        return printable(message.replace("--force", "PERDURE_FORCE=1") if self._script else message)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        error, shutdown = self._error or self._exit.error, self._at_work and self._at_work[2]
        try:
            outcome = self._end(error)
        except OSError as problem:
            outcome, error = None, Failure(f"the run's outcome could not be written: {problem}")
        if outcome is None:
            if isinstance(error, BadInput | Interrupted) or (
                isinstance(error, Failure) and error is not self._exit.error
            ):
                note(f"perdure: {self._worded(str(error) or 'interrupted')}")
                end_with(2 if isinstance(error, BadInput) else 1)
        elif outcome.state is State.INTERRUPTED:
            if self._standalone is not None and outcome.cause is not Cause.PAUSE:
                step = History(self._standalone.folder).resume_step()
                note(f"perdure: run the same command to continue from step {step}")
            end_with(128 + shutdown.number if shutdown and shutdown.number else 1)
        elif outcome.state is State.FAILED and (outcome.cause is Cause.CONFIG or self._exit.error is None):
            end_with(2 if outcome.cause is Cause.CONFIG else 1)
        elif outcome.state.finished and self._standalone is not None and not isinstance(error, Diverged):
            note(f"perdure: done at step {outcome.step}{self._standalone.exactness_remark()}")
        if self._standalone is not None and self._standalone.mirror is not None:
            self._standalone.mirror.finish()


def _refuse_ranks() -> None:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    ranks = torch.distributed.get_world_size() if distributed else os.environ.get("WORLD_SIZE", "1")
    if str(ranks) not in ("", "1"):
        raise BadInput(
            f"This script is one of {ranks} ranks, as under torchrun, but Perdure can save a script only if it trains "
            'in one process. Put the loop in a campaign\'s function, and set "processes" under [resources]: Perdure '
            "then starts the ranks."
        )
    if multiprocessing.parent_process() is not None:
        raise BadInput("A script's loop must run in the main process, but this process was started by multiprocessing.")
