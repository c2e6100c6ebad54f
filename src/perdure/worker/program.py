"""An attempt at a `command`."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

from perdure import processes
from perdure.errors import Interrupted
from perdure.spec import command
from perdure.store import files, layout
from perdure.store.commands import Command
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.metrics import last_reported_step
from perdure.store.records import Cause, Heartbeat, Outcome, Spec, State
from perdure.worker.jobs import AttemptJob
from perdure.worker.leave import LeaveSignals
from perdure.worker.work import MAX_RESULTS_BYTES, Failure, last_reported, plain_results, size_of

RESULTS = "results.json"
#: How long the programs under a wrapper script get to save, once the script itself has left.
STRAGGLER_SECONDS = 30


class ProgramWork:
    def __init__(self, job: AttemptJob, run: RunFolder, spec: Spec, leave: LeaveSignals, *, inline: bool) -> None:
        self._job = job
        self._run = run
        self._identity = spec.identity
        self._leave = leave
        self._inline = inline
        self._attempt: AttemptFolder | None = None
        self._hung = False

    def environment(self) -> dict[str, str]:
        return {"device": "cuda" if self._job.gpus else "cpu", "threads": str(self._job.threads)}

    def open(self, history: History) -> tuple[int, list[str]]:
        return 0, []

    def do(self, attempt: AttemptFolder, journal: list[Command]) -> Outcome:
        self._attempt = attempt
        identity, output, root = self._identity, self._run.output, Path(self._job.root)
        assert identity.command is not None
        output.mkdir(exist_ok=True)
        config_file = attempt / layout.COMMAND_CONFIG
        files.write_json(config_file, identity.config)
        files.write_json(attempt / layout.SOURCES, command.scripts(identity.command, root))
        values = command.placeholders(
            identity.config, identity.seed, identity.fold, identity.folds, str(output), str(config_file)
        )
        variables = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        variables |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if self._job.deterministic else {}
        variables |= os.environ | command.environment(identity, output, config_file)
        memory_kills = processes.memory_kills()
        status = self._wait_for(command.substitute(identity.command, values), root, variables)
        if self._hung:
            raise Failure("it made no progress within the timeout", Cause.HUNG)
        # A shell gives 128 plus the signal that ended its last command.
        killed = status in (-processes.KILL_SIGNAL, 128 + processes.KILL_SIGNAL)
        if killed and processes.memory_kills() > memory_kills:
            raise Failure("killed for memory", Cause.MEMORY)
        # Many programs save and exit 0 when they are told to leave, and that does not make them done.
        if self._leave.poll() or -status in (processes.KILL_SIGNAL, *processes.LEAVE_SIGNALS):
            raise Interrupted
        if status:
            raise Failure(f"the command {processes.describe_exit(status)}")
        step, last, skipped = last_reported(History(self._run))
        results = plain_results(_read_results(output / RESULTS))
        return Outcome(state=State.DONE, step=step, last=last, results=results, warnings=skipped)

    def _wait_for(self, arguments: list[str], root: Path, variables: dict[str, str]) -> int:
        if self._leave.poll():
            raise Interrupted
        try:
            child = subprocess.Popen(arguments, cwd=root, env=variables)
        except OSError as error:
            raise Failure(f"{arguments[0]} cannot be started: {error.strerror}", Cause.CONFIG) from None
        family: list[int] = []

        def pass_on(number: int, count: int) -> None:
            if count == 1:
                family.extend(processes.descendants(child.pid))
                child.terminate()
            elif number == signal.SIGINT:
                child.kill()

        def dump(number: int, frame: object) -> None:
            # Python prints its stacks when it is aborted.
            self._hung = True
            for pid in [*reversed(processes.descendants(child.pid)), child.pid]:
                processes.send(pid, signal.SIGABRT)

        self._leave.on_signal = pass_on
        if self._leave.asked:
            child.terminate()
        if processes.DUMP_SIGNAL is not None and not self._inline:
            signal.signal(processes.DUMP_SIGNAL, dump)
        status = child.wait()
        # A wrapper script dies of the signal without passing it on.
        for pid in filter(processes.is_running, family):
            processes.send(pid, signal.SIGTERM)
        deadline = time.monotonic() + STRAGGLER_SECONDS
        while any(map(processes.is_running, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
        if self._hung:
            time.sleep(0.5)  # For the stacks of programs that outlived a wrapper.
        return status

    def report(self) -> Heartbeat:
        metrics = self._run.output / layout.METRICS
        output = size_of(self._attempt / layout.LOG) if self._attempt else 0
        return Heartbeat(progress=output + size_of(metrics), step=last_reported_step(metrics))

    def bytes_needed(self) -> int:
        return 0

    def close(self, *, finished: bool) -> None:
        """A command leaves nothing of Perdure's to prune."""


def _read_results(path: Path) -> object:
    if size_of(path) > MAX_RESULTS_BYTES:
        raise Failure(f"{RESULTS} is over 1 MB, which is the limit", Cause.CONFIG)
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise Failure(f"the command exited 0, but its {RESULTS} is not JSON: {error}") from None
