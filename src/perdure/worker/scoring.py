"""What an attempt at an evaluation does, whether its evaluator is a function or a command."""

from pathlib import Path

from perdure.config.identity import content_digest
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, WindowFile
from perdure.store.records import Cause, Heartbeat, Outcome, State
from perdure.store.scores import Numbers, Score, ScoreWriter, stamp_of
from perdure.worker.jobs import EvaluateJob
from perdure.worker.signals import LeaveSignals
from perdure.worker.work import Failure


class Scoring:
    """The snapshots to do, and the count of episodes so far. Each kind of evaluator adds `environment` and `do`."""

    def __init__(self, job: EvaluateJob, leave: LeaveSignals) -> None:
        self._job = job
        self._leave = leave
        self.todo = [WindowFile(Path(path), step, digest) for step, path, digest in job.snapshots]
        self.done: set[int] = set()
        self.warnings: list[str] = []
        #: Episodes that a command says it has played, but has not reported yet.
        self.unreported = 0
        self._identities: dict[int, tuple[str, list[int] | None]] = {}
        self._attempt: AttemptFolder | None = None
        self._writer: ScoreWriter | None = None

    def open(self, history: History) -> tuple[int, list[str]]:
        return self._job.completed, []

    def begin(self, attempt: AttemptFolder) -> None:
        self._attempt, self._writer = attempt, ScoreWriter(attempt)

    def identify(self, file: WindowFile) -> None:
        """Before it is evaluated, so that a file that is replaced meanwhile is not given the old one's score."""
        try:
            stamp = None if file.digest else stamp_of(file.path)
            self._identities[file.step] = file.digest or content_digest(file.path), stamp
        except OSError as error:
            raise Failure(f"{file.path} cannot be read: {error.strerror}", Cause.CONFIG) from None

    def record(self, file: WindowFile, values: Numbers) -> None:
        assert self._writer is not None
        digest, stamp = self._identities.pop(file.step)
        self._writer.append(Score(step=file.step, digest=digest, values=values, stamp=stamp))
        self.done.add(file.step)

    def report(self) -> Heartbeat:
        episodes = self._job.evaluation.episodes
        saved, total = (self._job.completed + count * episodes for count in (len(self.done), len(self.todo)))
        step = min(saved + self.unreported, total)
        output = files.size_of(self._attempt / layout.LOG) if self._attempt else 0
        progress = step + output + len(self._identities)
        return Heartbeat(progress=progress, step=step, steps=total, saved=saved, warnings=list(self.warnings))

    def outcome(self) -> Outcome:
        beat = self.report()
        return Outcome(state=State.DONE, step=beat.saved, steps=beat.steps, warnings=self.warnings)

    def bytes_needed(self) -> int:
        return 0

    def close(self, outcome: Outcome) -> None:
        if self._writer is not None:
            self._writer.close()
