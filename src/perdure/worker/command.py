"""An attempt at a `command`."""

import json
from pathlib import Path

from perdure.config import command
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.inbox import Command
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.metrics import last_reported_step
from perdure.store.records import Cause, Heartbeat, Outcome, Spec, State
from perdure.worker.child import run_child
from perdure.worker.jobs import TrainJob
from perdure.worker.signals import LeaveSignals
from perdure.worker.work import MAX_RESULTS_BYTES, Failure, last_reported, plain_results

RESULTS = "results.json"


class ProgramWork:
    def __init__(self, job: TrainJob, run: RunFolder, spec: Spec, leave: LeaveSignals, *, inline: bool) -> None:
        self._job = job
        self._run = run
        self._identity = spec.identity
        self._leave = leave
        self._inline = inline
        self._attempt: AttemptFolder | None = None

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
        arguments, variables = (
            command.substitute(identity.command, values),
            command.environment(identity, output, config_file),
        )
        run_child(arguments, self._job, variables, self._leave, dumps=not self._inline)
        step, last, skipped = last_reported(History(self._run))
        results = plain_results(_read_results(output / RESULTS))
        return Outcome(state=State.DONE, step=step, last=last, results=results, warnings=skipped)

    def report(self) -> Heartbeat:
        metrics = self._run.output / layout.METRICS
        output = files.size_of(self._attempt / layout.LOG) if self._attempt else 0
        return Heartbeat(progress=output + files.size_of(metrics), step=last_reported_step(metrics))

    def bytes_needed(self) -> int:
        return 0

    def close(self, outcome: Outcome) -> None:
        """A command leaves nothing of Perdure's to prune."""


def _read_results(path: Path) -> object:
    if files.size_of(path) > MAX_RESULTS_BYTES:
        raise Failure(f"{RESULTS} is over 1 MB, which is the limit", Cause.CONFIG)
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise Failure(f"the command exited 0, but its {RESULTS} is not JSON: {error}") from None
