"""An attempt at a training function."""

import contextlib
import dataclasses
import os
import platform
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import perdure
from perdure.errors import Diverged, Interrupted
from perdure.spec.configs import ConfigType
from perdure.spec.goal import Goal
from perdure.spec.identity import complete
from perdure.spec.sources import CurrentCode, Sources
from perdure.store import files, forks, layout
from perdure.store.commands import Command, Inbox, Kind, read_journal
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.records import Heartbeat, Outcome, Spec, State
from perdure.training.checkpoints import Checkpoint, open_newest
from perdure.training.generators import imports_draw_nothing, seed_globals
from perdure.training.loop import Loop, LoopRules, Phase
from perdure.training.run import Run
from perdure.training.steering import Steering
from perdure.worker.jobs import AttemptJob
from perdure.worker.leave import LeaveSignals
from perdure.worker.probe import Probe
from perdure.worker.usercode import UserCode, config_class
from perdure.worker.work import last_reported, plain_results, size_of


def warm_up_imports(code: UserCode, preload: list[str]) -> None:
    # Data that a module draws at import must be the same in every attempt, and for every seed.
    seed_globals(0)
    code.preload(preload)


def load_function(code: UserCode, preload: list[str]) -> Callable[..., Any]:
    warm_up_imports(code, preload)
    seed_globals(0)
    return code.function()


class FunctionWork:
    def __init__(self, job: AttemptJob, run: RunFolder, spec: Spec, leave: LeaveSignals) -> None:
        self._job = job
        self._run = run
        self._spec = spec
        self._leave = leave
        self._device = torch.device("cuda" if job.gpus else "cpu")
        self._cuda = bool(job.gpus) and torch.cuda.is_available()
        self._resume: Checkpoint | None = None
        self._loop: Loop | None = None
        self._recorded: Sources | None = None

    def environment(self) -> dict[str, str]:
        cpu = f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
        return {
            "python": platform.python_version(),
            "perdure": perdure.__version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "device": f"cuda ({torch.cuda.get_device_name()})" if self._cuda else cpu,
            "threads": str(self._job.threads),
            "deterministic": str(self._job.deterministic).lower(),
        }

    def open(self, history: History) -> tuple[int, list[str]]:
        self._resume, warnings = open_newest(history, skip=self._step_to_redo(history))
        resumed, parent = self._resume.step if self._resume else 0, self._spec.parent
        at_fork = parent is not None and resumed == parent["step"]
        if parent and at_fork and forks.rows_digest(history, parent["rows_until"])[1] != parent["rows"]:
            warnings.append(
                "the replay of its parent logged other rows than the parent did: the code has changed, or is not exact"
            )
        return resumed, warnings

    def _step_to_redo(self, history: History) -> int | None:
        """A run that was stopped at its checkpoint does that step again, so that the loop's variables exist.

        It does one more step instead if that would mean all of its steps, or would replace them under other code.
        """
        stops = [command.step for command in Inbox(self._run).commands() if command.kind is Kind.STOP]
        if not stops or self._job.keep == 1:
            return None
        code = CurrentCode(Path(self._job.root), {})
        # Once the stop is journalled, its step is settled.
        settled = any(entry.kind is Kind.STOP and entry.step == stops[0] for entry in read_journal(history))
        return stops[0] if settled or not any(code.changes(sources) for sources in history.sources()) else None

    def do(self, attempt: AttemptFolder, journal: list[Command]) -> Outcome:
        job, identity = self._job, self._spec.identity
        assert identity.function is not None
        self._attempt = attempt
        with UserCode.of(Path(job.root), identity.function) as self._code, self._torch_settings():
            with self._interruptible():
                function = load_function(self._code, job.preload)
            self._loop = loop = self._make_loop(attempt, journal, ConfigType(config_class(function)))
            try:
                with self._interruptible():
                    results, divergence = self._call(function, loop)
                if loop.total is None and self._leave.poll():
                    raise Interrupted  # It saw the signal and returned, which is not the same as being done.
                digest = loop.finish()
            finally:
                with contextlib.suppress(OSError):
                    loop.log.flush()
                loop.close()
            self._record_sources()
        step, last, skipped = (loop.step, loop.log.exact.last, []) if digest else last_reported(History(self._run))
        return Outcome(
            state=State.DONE if divergence is None else State.DIVERGED,
            error=divergence,
            step=step,
            steps=loop.total,
            digest=digest,
            results=results,
            last=last,
            best=loop.snapshots.best,
            pins=loop.snapshots.pins,
            warnings=loop.warnings() + skipped,
        )

    def _make_loop(self, attempt: AttemptFolder, journal: list[Command], kind: ConfigType) -> Loop:
        job, identity, resume = self._job, self._spec.identity, self._resume
        if assumed := self._run.assumed():
            identity = dataclasses.replace(identity, config=complete(identity.config, assumed, kind.fields()[0], {})[0])
        steering = Steering(self._run, attempt, journal, kind, identity, resume.step if resume else 0, job.pause_after)
        goal = Goal.parse(self._spec.goal) if self._spec.goal else None
        rules = LoopRules(job.every, job.keep, goal, identity.patience, self._cuda)
        loop = Loop(self._run, attempt, rules, resume, steering, self._leave, self._record_sources)
        loop.observer = None if job.probe is None else Probe(attempt, **job.probe)
        self._resume = None  # So that its mapped file is let go once it has been restored.
        return loop

    def _call(self, function: Callable[..., Any], loop: Loop) -> tuple[dict[str, Any] | None, str | None]:
        """The results, and why it diverged if it did."""
        self._run.output.mkdir(exist_ok=True)
        run: Run[Any] = Run(self._spec.identity, self._device, self._run.output, loop)
        seed_globals(run.seed)
        try:
            with imports_draw_nothing():
                return plain_results(function(run)), None
        except Diverged as error:
            return None if error.results is None else plain_results(error.results), str(error)

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        def on_signal(number: int, count: int) -> None:
            # Before the loop there is nothing to save, and a function without one has no boundary to wait for.
            in_setup = self._loop is None or self._loop.phase is Phase.SETUP
            if (in_setup and count == 1) or (number == signal.SIGINT and count > 1):
                raise KeyboardInterrupt

        quiet, self._leave.on_signal = self._leave.on_signal, on_signal
        try:
            if self._leave.asked:
                raise Interrupted
            yield
        finally:
            self._leave.on_signal = quiet

    @contextlib.contextmanager
    def _torch_settings(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        deterministic = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.set_num_threads(self._job.threads)
        if self._job.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.benchmark = False
            # On the CPU, the few operations without a deterministic form are deterministic on one thread anyway.
            torch.use_deterministic_algorithms(True, warn_only=not self._cuda)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)

    def _record_sources(self) -> None:
        """Before anything that they made becomes durable. They grow when the function imports more."""
        sources = self._code.sources()
        if sources != self._recorded:
            files.write_json(self._attempt / layout.SOURCES, sources)
            self._recorded = sources

    def report(self) -> Heartbeat:
        loop = self._loop
        if loop is None:
            return Heartbeat()
        # Inside the loop, output alone is not progress: a step that retries something for ever may well print.
        output = 0 if loop.phase is Phase.LOOP else size_of(self._attempt / layout.LOG)
        return Heartbeat(
            progress=loop.completed + loop.logged + loop.phase.value + output,
            step=loop.log.loose_step if loop.total is None and not loop.completed else loop.completed,
            steps=loop.total,
            saved=loop.writer.saved,
            warnings=loop.warnings(),
        )

    def bytes_needed(self) -> int:
        return self._loop.bytes_needed() if self._loop else 0

    def close(self, *, finished: bool) -> None:
        if finished and self._loop is not None and self._job.keep == 1:
            self._loop.writer.prune(1)
