"""An attempt at evaluating another trainer's checkpoints with a command."""

from pathlib import Path

from perdure.config import command, yamlfile
from perdure.errors import BadInput, Interrupted, counted, listing
from perdure.evaluation.exchange import Exchange
from perdure.evaluation.numbers import numbers_in
from perdure.store import files, layout
from perdure.store.files import last_line
from perdure.store.inbox import Command
from perdure.store.layout import AttemptFolder
from perdure.store.records import Cause, Outcome
from perdure.worker.child import run_child
from perdure.worker.jobs import EvaluateJob
from perdure.worker.scoring import Scoring
from perdure.worker.signals import LeaveSignals
from perdure.worker.work import Failure


class EvaluatorCommandWork(Scoring):
    def __init__(self, job: EvaluateJob, leave: LeaveSignals) -> None:
        super().__init__(job, leave)
        self._summaries: list[tuple[Path, int]] = []
        #: By its progress file: the checkpoints that it has passed, and the episodes into the next.
        self._passed = self._into = 0

    def environment(self) -> dict[str, str]:
        return {"device": "cuda" if self._job.cuda else "cpu", "threads": str(self._job.threads)}

    def do(self, attempt: AttemptFolder, journal: list[Command]) -> Outcome:
        job, evaluation = self._job, self._job.evaluation
        assert evaluation.command is not None
        self.begin(attempt)
        files.write_json(attempt / layout.SOURCES, command.scripts(evaluation.command, Path(job.root)))
        for file in self.todo:
            if self._leave.poll():
                raise Interrupted
            self.identify(file)
        exchange = Exchange(attempt, self.todo)
        config = yamlfile.load(Path(job.config_file)) if job.config_file else {}
        arguments = exchange.prepare(job.name, config, evaluation.episodes, evaluation.seed, cuda=job.cuda)
        try:
            run_child([*evaluation.command, *arguments], job, {}, self._leave, meanwhile=lambda: self._look(exchange))
        except (Failure, Interrupted) as error:
            self._collect(exchange, ended=False)
            if isinstance(error, Failure) and error.cause is Cause.ERROR and (line := last_line(attempt / layout.LOG)):
                raise Failure(f"{error}: {line}") from None
            raise
        if problems := self._collect(exchange, ended=True):
            raise Failure(f"the evaluator, {problems[0]}", Cause.CONFIG)
        if not exchange.summaries():
            raise Failure(f"the evaluator exited 0, but wrote no {exchange.output}/*/summary.json", Cause.CONFIG)
        if absent := [file.step for file in self.todo if file.step not in self.done]:
            lack = f"has no record for {counted(len(absent), 'checkpoint')}: {listing(absent, 10)}"
            raise Failure(f"the evaluator exited 0, but its summary {lack}", Cause.CONFIG)
        return self.outcome()

    def _look(self, exchange: Exchange) -> None:
        episodes = self._job.evaluation.episodes
        if (summaries := [(path, files.size_of(path)) for path in exchange.summaries()]) != self._summaries:
            self._summaries = summaries
            self._collect(exchange, ended=False)
        if (into := exchange.episodes_into_checkpoint()) is not None:
            self._passed, self._into = self._passed + (into < self._into), into
        behind = (self._passed - len(self.done)) * episodes + min(self._into, episodes)
        self.unreported = max(behind, self._into % episodes)

    def _collect(self, exchange: Exchange, *, ended: bool) -> list[str]:
        """Keep each good record that is new, and say what is wrong with the others."""
        problems = []
        try:
            records = list(exchange.records(ended=ended))
        except BadInput as error:  # While it runs, the summary may be half written.
            return [f"at its end: {error}"]
        # Many libraries write NaN as null.
        numeric = {name for _, record in records for name, value in record.items() if type(value) in (int, float)}
        for file, record in records:
            if file.step not in self.done:
                try:
                    self.record(file, numbers_in(record, numeric))
                except BadInput as error:
                    problems.append(f"at step {file.step}: {error}")
        self.unreported = 0
        return problems
