"""One run of another trainer, and its window."""

from dataclasses import dataclass, field
from pathlib import Path

from perdure.config.identity import content_digest
from perdure.config.values import Values
from perdure.store.evaluations import Score, Window, read_scores, stamp_of, tally
from perdure.store.layout import RunFolder, WindowFile

MAX_JOBS = 10_000


@dataclass(frozen=True)
class ExternalJob:
    name: str
    planned: list[int]
    #: Absolute paths, for those of the planned steps that exist.
    checkpoints: dict[int, Path]
    #: Its YAML, as plain data.
    config: Values | None = None
    #: For the status file.
    about: dict[str, str] = field(default_factory=dict)
    #: Why it has no checkpoint at all. Its whole window is then missing.
    empty: str | None = None
    #: Why its window cannot be determined. Its task then fails.
    problem: str | None = None


@dataclass(frozen=True)
class Found:
    jobs: list[ExternalJob]
    #: The state of each job that did not finish, by its name.
    unfinished: dict[str, str] = field(default_factory=dict)


class ExternalWindow:
    def __init__(self, job: ExternalJob, folder: RunFolder, episodes: int) -> None:
        self.job = job
        self.folder = folder
        self._episodes = episodes
        self._digests: dict[tuple[Path, str], str] = {}

    def read(self) -> Window:
        paths = self.job.checkpoints
        return Window(
            folder=self.folder,
            episodes=self._episodes,
            planned=self.job.planned,
            problem=self.job.problem,
            saved={step: WindowFile(path, step, None) for step, path in paths.items()},
            **tally(filter(self._still_holds, read_scores(self.folder))),
        )

    def _still_holds(self, score: Score) -> bool:
        """Whether the file is the one that was scored. It is read only if it may have been touched."""
        if (path := self.job.checkpoints.get(score.step)) is None:
            return False
        try:
            stamp = stamp_of(path)
            if stamp is not None and stamp == score.stamp:
                return True
            if (key := (path, str(stamp))) not in self._digests:
                self._digests[key] = content_digest(path)
        except OSError:
            return False
        return self._digests[key] == score.digest
