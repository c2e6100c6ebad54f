"""What an evaluator made of each snapshot: one durable line each, in the attempt that did it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from perdure.config.fingerprints import Sources
from perdure.store import files, layout
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.metrics import Row, RowWriter, read_lines
from perdure.store.records import Record

#: By metric: a value for each episode, None where it gave none; or one value for them all.
Numbers = dict[str, list[float | None]]


@dataclass(frozen=True, kw_only=True)
class Score(Record):
    step: int
    digest: str
    values: Numbers
    #: The `stamp_of` another trainer's file, which saves reading it again.
    stamp: list[int] | None = None

    def means(self) -> dict[str, float]:
        return {name: mean([v for v in values if v is not None]) for name, values in self.values.items()}

    def shares(self) -> dict[str, float]:
        """Of its episodes, those that have each metric."""
        return {name: 1 - values.count(None) / len(values) for name, values in self.values.items()}


def mean(values: list[float]) -> float:
    try:
        return math.fsum(values) / len(values)
    except OverflowError:
        return sum(value / len(values) for value in values)


def stamp_of(path: Path) -> list[int] | None:
    """None for a folder, whose time says nothing of its files."""
    status = path.stat()
    return None if path.is_dir() else [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class ScoreWriter:
    def __init__(self, attempt: AttemptFolder) -> None:
        files.write_file(attempt / layout.SCORES, [])  # So that its name is durable too.
        self._rows = RowWriter(attempt / layout.SCORES)

    def append(self, score: Score) -> None:
        self._rows.append([vars(score)])
        self._rows.sync()

    def close(self) -> None:
        self._rows.close()


def read_scores(evaluation: RunFolder) -> Iterator[Score]:
    """Oldest first. A line that a kill tore is no score, and its snapshot is evaluated again."""
    for attempt in evaluation.attempts():
        for row in read_lines(attempt / layout.SCORES):
            if isinstance(row.get("digest"), str) and isinstance(row.get("values"), dict):
                yield Score.parse(row)


def episode_rows(evaluation: RunFolder, digests: dict[int, str]) -> Iterator[Row]:
    """In order of step. `episode` is None in a row that stands for all of them."""
    scores = {score.step: score for score in read_scores(evaluation) if digests.get(score.step) == score.digest}
    episodes = (files.read_json(evaluation.evaluator_file) or {}).get("episodes")
    for step, score in sorted(scores.items()):
        rows = list(zip(*score.values.values(), strict=True))
        for episode, row in enumerate(rows):
            place = {"step": step, "episode": episode if len(rows) == episodes else None}
            yield place | {name: v for name, v in zip(score.values, row, strict=True) if v is not None} | place


def evaluator_sources(evaluation: RunFolder) -> list[Sources]:
    """The code of each attempt that made a score."""
    scored = [attempt for attempt in evaluation.attempts() if files.size_of(attempt / layout.SCORES)]
    return [attempt.sources() for attempt in scored]
