"""An attempt at a `command`: running the user's program to its end, and passing signals on to it."""

import contextlib
import dataclasses
import errno
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from perdure import disk, processes
from perdure.config import command
from perdure.config.fingerprints import with_edits
from perdure.config.scripts import scripts
from perdure.errors import NO_ROOM, Interrupted
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.inbox import Command
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.metrics import last_reported_step
from perdure.store.reads import read_by
from perdure.store.records import Cause, Handover, Heartbeat, Outcome, Spec, State
from perdure.worker.devices import device_type
from perdure.worker.inputs import InputWatch
from perdure.worker.jobs import AttemptJob, TrainJob
from perdure.worker.kernels import refusal_in
from perdure.worker.parents import find_parent
from perdure.worker.provenance.hardware import device_models
from perdure.worker.provenance.recorder import Recorder
from perdure.worker.signals import ShutdownSignals
from perdure.worker.work import MAX_RESULTS_BYTES, Failure, last_reported, plain_results

RESULTS = "results.json"
#: Through it, a program that calls `perdure.loop` finds its attempt.
JOB_VARIABLE = "_PERDURE_JOB"

#: How long the programs under a wrapper script get to save, once the script itself has exited.
STRAGGLER_SECONDS = 30
LOOK_SECONDS = 0.2


class CommandWork:
    def __init__(self, job: TrainJob, run: RunFolder, spec: Spec, shutdown: ShutdownSignals, *, inline: bool) -> None:
        self._job = job
        self._run = run
        self._spec = spec
        self._shutdown = shutdown
        self._inline = inline
        self._attempt: AttemptFolder | None = None
        self._resumed = Heartbeat()

    def environment(self) -> dict[str, str]:
        return {"device": device_type(self._job.gpus), "threads": str(self._job.threads)}

    def open(self, history: History) -> tuple[int, list[str]]:
        if not history.resumable() and not history.has_saved():
            return 0, []
        from perdure.worker.loop_work import open_resume  # Only a program that uses `perdure.loop` needs torch here.

        resume, warnings = open_resume(history, self._job, self._spec)
        if resume is not None:
            self._resumed = Heartbeat(step=resume.step, last_rows=resume.about.get("last_rows", {}))
        return self._resumed.step, warnings

    def do(self, attempt: AttemptFolder, journal: list[Command]) -> Outcome:
        self._attempt = attempt
        identity, output, root = self._spec.identity, self._run.output, Path(self._job.root)
        output.mkdir(exist_ok=True)
        config_file = attempt / layout.COMMAND_CONFIG
        # While a fork replays an ancestor, the program gets that ancestor's arguments.
        eras = (era for era in identity.lineage or [] if era["until"] > self._resumed.step)
        identity = dataclasses.replace(identity, config=next((era["config"] for era in eras), identity.config))
        assert identity.command is not None
        files.write_json(config_file, identity.config)
        inputs, parent = InputWatch(self._job, identity.inputs), find_parent(self._job, self._spec)
        values = command.of_origin(str(parent.output) if parent else None, identity.last_fork(self._resumed.step))
        values |= command.placeholders(
            identity.config, identity.seed, identity.fold, identity.folds, str(output), str(config_file)
        )
        arguments, variables = (
            command.substitute(identity.command, values),
            command.environment(identity, output, config_file),
        )
        # What lies in the run's own folder is no code of the user's.
        own = [str(folder.output) for folder in (self._run, parent) if folder]
        named = [each for each in arguments if not any(folder in each for folder in own)] or arguments
        files.write_json(attempt / layout.SOURCES, first := (code := scripts(named, root)) | inputs.sources)
        recorder = Recorder(self._job, self._run)
        recorder.add_scripts(code)
        recorder.write(device_models(self._job.gpus), trains_here=False)
        told = self._run_program(arguments, variables, attempt)
        inputs.check()
        sources = with_edits(first, scripts(named, root) | inputs.sources) | read_by(attempt, root)
        if program := attempt.program():  # Its inputs are part of its id.
            declared = [root / Path(name).expanduser() for name in identity.inputs]
            read = {name: each for name, each in program.sources.items() if not _is_among(root / name, declared)}
            sources = read | sources
        if sources != first:
            files.write_json(attempt / layout.SOURCES, sources)
        results = plain_results(_read_results(output / RESULTS))
        if told is not None:
            results = results if told.results is None else told.results
            return dataclasses.replace(told, results=results, warnings=told.warnings + recorder.warnings)
        if self._resumed.step:
            raise Failure("the run has a checkpoint, but the command ended without reaching perdure.loop", Cause.CONFIG)
        step, last, skipped = last_reported(History(self._run))
        for wanted, name in ((self._job.pause_after, "--pause-after"), (identity.patience, '"patience"')):
            skipped += [f"{name} had no effect, since the command does not use perdure.loop"] * bool(wanted)
        return Outcome(state=State.DONE, step=step, last=last, results=results, warnings=skipped + recorder.warnings)

    def _run_program(self, arguments: list[str], variables: dict[str, str], attempt: AttemptFolder) -> Outcome | None:
        """Run it, and return its loop's finished outcome, if any. That outcome takes priority over the exit status."""
        job = json.dumps(
            dataclasses.replace(self._job, inputs={}, require=[], typed=[], campaign_file=None, campaign_text=""),
            default=vars,
        )
        failure = None
        try:
            run_child(arguments, self._job, variables | {JOB_VARIABLE: job}, self._shutdown, dumps=not self._inline)
        except Failure as error:
            failure = error
        program = attempt.program()
        told = program.outcome if program else None
        if told and not told.state.finished and not (failure and failure.cause is not Cause.ERROR):
            if told.cause is Cause.DISK:
                raise OSError(errno.ENOSPC, NO_ROOM)
            cause = told.cause or Cause.ERROR
            raise (
                Handover(cause)
                if told.state is State.INTERRUPTED
                else Failure(told.error or "the command failed", cause)
            )
        if failure and not (told and told.state is State.DIVERGED):
            raise failure
        if not told and disk.exists(attempt / layout.PROGRAM_HEARTBEAT):
            raise Failure("the command exited 0, but the program that called Perdure ended before its run was done")
        return told

    def report(self) -> Heartbeat:
        if (attempt := self._attempt) is None:
            return self._resumed
        if (program := attempt.program()) and (told := program.outcome):
            names = "step", "steps", "warnings", "step_seconds", "journal", "last_rows", "findings"
            beat = attempt.heartbeat(of_program=True) or self._resumed
            progress = files.size_of(attempt / layout.LOG)
            return dataclasses.replace(beat, progress=progress, **{name: getattr(told, name) for name in names})
        if (own := attempt.heartbeat(of_program=True)) is not None:
            return own
        metrics = self._run.output / layout.METRICS
        progress = files.size_of(attempt / layout.LOG) + files.size_of(metrics)
        return dataclasses.replace(
            self._resumed, progress=progress, step=self._resumed.step or last_reported_step(metrics)
        )

    def bytes_needed(self) -> int:
        program = self._attempt and self._attempt.program()
        return program.outcome.room if program and program.outcome else 0

    def close(self, outcome: Outcome) -> None:
        if outcome.steps is not None and (self._job.keep == 1 or self._job.evaluation or self._run.is_replay):
            from perdure.worker.loop_work import clean_up

            clean_up(self._run, self._job, outcome)


def _is_among(path: Path, places: list[Path]) -> bool:
    return any(path.resolve().is_relative_to(place.resolve()) for place in places)


def _read_results(path: Path) -> object:
    if files.size_of(path) > MAX_RESULTS_BYTES:
        raise Failure(f"{RESULTS} is over 1 MB, which is the limit", Cause.CONFIG)
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise Failure(f"the command exited 0, but its {RESULTS} is not JSON: {error}") from None


def run_child(
    arguments: list[str],
    job: AttemptJob,
    variables: dict[str, str],
    shutdown: ShutdownSignals,
    *,
    meanwhile: Callable[[], None] | None = None,
    dumps: bool = True,
    tell: Callable[[int, int | None], None] = lambda pid, status: None,
) -> None:
    """Returns only if it exited 0 by its own choice. `dumps` lets a timeout ask for its stacks.

    `tell` gets its pid when it has started, and its exit status too when it has ended.
    """
    usual = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    usual |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if job.deterministic else {}
    memory_kills = processes.memory_kills()
    if shutdown.poll():
        raise Interrupted
    try:
        child = subprocess.Popen(arguments, cwd=job.root, env=usual | os.environ | variables)
    except OSError as error:
        raise Failure(f"{arguments[0]} cannot be started: {error.strerror}", Cause.CONFIG) from None
    tell(child.pid, None)
    try:
        status = _wait_for(child, shutdown, meanwhile, dumps)
    finally:
        tell(child.pid, child.returncode)
    # A shell gives 128 plus the signal that ended its last command.
    killed = status in (-processes.KILL_SIGNAL, 128 + processes.KILL_SIGNAL)
    if killed and processes.memory_kills() > memory_kills:
        raise Failure("killed because memory ran out", Cause.MEMORY)
    # Many programs save and exit 0 when they are told to stop, and that does not make them done.
    if shutdown.poll() or -status in (processes.KILL_SIGNAL, *processes.SHUTDOWN_SIGNALS):
        raise Interrupted
    if status:
        log = RunFolder(Path(job.run)).attempt(job.number) / layout.LOG
        if refusal := refusal_in(files.tail(log, 4096).decode(errors="replace").strip().rpartition("\n")[2]):
            raise Failure(refusal, Cause.CONFIG)
        raise Failure(f"the command {processes.describe_exit(status)}")


def _wait_for(
    child: "subprocess.Popen[bytes]", shutdown: ShutdownSignals, meanwhile: Callable[[], None] | None, dumps: bool
) -> int:
    family: list[int] = []
    hung = False

    def pass_on(number: int, count: int) -> None:
        if count == 1:
            family.extend(processes.descendants(child.pid))
            child.terminate()
        elif number == signal.SIGINT:
            child.kill()

    def dump(number: int, frame: object) -> None:
        # Python prints its stacks when it is aborted.
        nonlocal hung
        hung = True
        for pid in [*reversed(processes.descendants(child.pid)), child.pid]:
            processes.send(pid, signal.SIGABRT)

    shutdown.on_signal = pass_on
    if shutdown.asked:
        child.terminate()
    if processes.DUMP_SIGNAL is not None and dumps:
        signal.signal(processes.DUMP_SIGNAL, dump)
    while meanwhile is not None and child.poll() is None:
        meanwhile()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(LOOK_SECONDS)
    status = child.wait()
    # A wrapper script dies of the signal without passing it on.
    for pid in filter(processes.is_running, family):
        processes.send(pid, signal.SIGTERM)
    deadline = time.monotonic() + STRAGGLER_SECONDS
    while any(map(processes.is_running, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if hung:
        time.sleep(0.5)  # For the stacks of programs that outlived a wrapper.
        raise Failure("the command made no progress within the timeout", Cause.HUNG)
    return status
