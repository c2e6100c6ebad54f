"""An attempt at a training function."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from perdure.config.fingerprints import Sources
from perdure.config.schema import ConfigType
from perdure.errors import Diverged, Interrupted
from perdure.store import files, layout
from perdure.store.exactness import Finding
from perdure.store.inbox import Command
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.records import Cause, Heartbeat, Outcome, Spec, State
from perdure.training.checkpoint.reshard import describe_change
from perdure.training.current import training
from perdure.training.loop import Loop, Phase
from perdure.training.rng import imports_draw_nothing, seed_globals
from perdure.worker.distributed import RankGroup
from perdure.worker.inputs import InputWatch
from perdure.worker.jobs import TrainJob
from perdure.worker.loop_work import LoopWork
from perdure.worker.provenance.recorder import Recorder
from perdure.worker.signals import ShutdownSignals
from perdure.worker.torch_setup import TorchSetup, load_function
from perdure.worker.usercode import UserCode, config_class
from perdure.worker.work import Failure, plain_results


class TrainWork(LoopWork):
    def __init__(
        self,
        job: TrainJob,
        run: RunFolder,
        spec: Spec,
        shutdown: ShutdownSignals,
        afterwards: contextlib.ExitStack,
        *,
        inline: bool,
    ) -> None:
        super().__init__(job, run, spec, shutdown)
        self._afterwards = afterwards
        self._inline = inline
        self._torch = TorchSetup(job, 0 if job.processes > 1 else None)
        self._group: RankGroup | None = None

    def environment(self) -> dict[str, str]:
        own = self._torch.environment()
        return (self._group.environment(own) if self._group else own) | {"processes": str(1 + len(self._links))}

    def _get_ready(self) -> list[str]:
        """Forms its group. Returns a warning if it has fallen back to one process, with which the run then stays."""
        wanted, fallback = self._job.processes, self._job.fallback
        saved_by = self._resume.ranks if self._resume else wanted
        may_reshard = self._job.reshard and saved_by != wanted
        if saved_by != wanted and not may_reshard and not (fallback and 1 in (saved_by, wanted)):
            raise Failure(
                f'the checkpoint was saved with "processes" = {saved_by}, and [resources] now has {wanted}. Set it '
                "back, or train from scratch with --force. To continue from the same state without being exact, set "
                '"reshard = true" under [resources].',
                Cause.CONFIG,
            )
        if wanted > 1 and saved_by == 1 and not may_reshard:
            return [
                (
                    f"the run continues in one process instead of {wanted}, because its checkpoint was saved by one "
                    "process"
                )
            ]
        warnings = self._form_group(wanted, fallback=fallback) if wanted > 1 else []
        if self._resume and may_reshard and (ranks := 1 + len(self._links)) != saved_by:
            self._found.append(Finding(describe_change(self._resume, ranks, self._resume.step)))
        return warnings

    def _form_group(self, wanted: int, *, fallback: bool) -> list[str]:
        group = RankGroup(self._job, self._torch.device, inline=self._inline)
        self._afterwards.callback(group.close)
        try:
            self._group, self._links = group, group.form(self._shutdown.poll)
        except Failure as error:
            group.close()
            if not fallback:
                raise Failure(f"the run's {wanted} processes could not form a process group: {error}") from None
            return [
                (f"the run fell back to one process, since {wanted} processes could not form a process group: {error}")[
                    :1000
                ]
            ]
        return []

    def _together(self) -> contextlib.AbstractContextManager[None]:
        if self._group is None:
            return contextlib.nullcontext()
        return self._group.watched(None if self._inline else self._abort)

    def _abort(self, why: BaseException) -> NoReturn:
        """From another thread, while this rank is stuck or busy and another has ended."""
        beat = self._attempt.heartbeat() or Heartbeat()
        if isinstance(why, Interrupted):
            outcome = Outcome.after(beat, State.INTERRUPTED, Cause.SIGNAL)
        elif isinstance(why, Failure):
            outcome = Outcome.after(beat, State.FAILED, why.cause, str(why))
        else:
            outcome = Outcome.after(beat, State.DIVERGED, error=str(why))
        try:
            files.write_json(self._attempt / layout.OUTCOME, outcome)
        finally:
            os._exit(1)

    def do(self, attempt: AttemptFolder, journal: list[Command]) -> Outcome:
        job, identity = self._job, self._spec.identity
        assert identity.function is not None
        self._take_up(attempt)
        self._inputs = InputWatch(job, identity.inputs)
        self._recorder, self._device = Recorder(job, self._run, identity.inputs), self._torch.environment()["device"]
        self._first_start = min((start.time for start in self._history.starts[:1]), default=time.time())
        with UserCode.of(Path(job.root), identity.function, job.pythonpath) as self._code, self._torch.settings():
            self._code.own_folders = (str(self._run.path), str(self._run.campaign / layout.SOURCE))
            with self._interruptible(), self._together():
                for link in self._links:
                    link.send("claimed")
                function = load_function(self._code, job.preload, identity.function)
            self._record_provenance(durable=False)
            loop = self._make_loop(journal, ConfigType(config_class(function)), cuda=self._torch.cuda)
            try:
                with self._interruptible():
                    results, divergence = self._call(function, loop)
                if loop.total is None and self._shutdown.poll():
                    raise Interrupted  # It saw the signal and returned, which is not the same as being done.
                self._check_inputs(self._inputs.check)
                digest, divergence = self._finish(loop, divergence)
            finally:
                with contextlib.suppress(OSError):
                    loop.saver.log.flush()
                loop.close()
                if self._group is not None:
                    self._group.stop()
            self._record_sources()
        return self._outcome(loop, digest, results, divergence)

    def _call(self, function: Callable[..., Any], loop: Loop) -> tuple[dict[str, Any] | None, str | None]:
        """The results, and why it diverged if it did."""
        run = self._make_run(loop, self._torch.device)
        seed_globals(run.seed)
        try:
            with (
                imports_draw_nothing(lambda: self._spec.seeds_late_imports and loop.phase is Phase.LOOP),
                self._together(),
                training(run),
            ):
                loop.start_followers()
                return plain_results(function(run)), None
        except Diverged as error:
            return None if error.results is None else plain_results(error.results), str(error)

    def _finish(self, loop: Loop, divergence: str | None) -> tuple[str | None, str | None]:
        """The digest, and why it diverged. The other ranks may be anywhere then, so only rank 0's state is kept."""
        if divergence is None:
            try:
                with self._together():
                    return loop.finish(), None
            except Diverged as error:
                divergence = str(error)
        return loop.finish(alone=True), divergence

    def _interruptible(self) -> contextlib.AbstractContextManager[None]:
        # Before the loop there is nothing to save, and a function without one has no boundary to wait for.
        return self._shutdown.raising(lambda: self._loop is None or self._loop.phase is Phase.SETUP)

    def _before_commit(self) -> None:
        self._check_inputs(self._inputs.check_if_due)
        super()._before_commit()

    def _check_inputs(self, check: Callable[[], None]) -> None:
        try:
            check()
        except Failure:
            self._record_sources()  # They say so if a checkpoint may have been made from the new content.
            raise

    def _sources(self) -> Sources:
        return self._code.sources() | self._inputs.sources

    def _record_provenance(self, *, durable: bool = True) -> None:
        assert self._recorder is not None
        self._recorder.add_code(self._code.contents)
        self._recorder.add_reads(self._code.read, self._code.written, self._first_start)
        self._recorder.write(self._device, durable=durable)
