"""A run's rows in blocks, for a reader that comes back for more."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.metrics import Row, has_loop_rows, parse_row, reported_files, reported_rows

BLOCK_BYTES = 1 << 20


class RowTail:
    """Unlike `read_rows`, it leaves the last step in two rows if the code after the loop has logged."""

    def __init__(self) -> None:
        self._seen: object = None
        self._offsets: dict[Path, int] = {}

    def begins_again(self, history: History) -> bool:
        """Whether the rows given so far no longer hold, as after a resume. They are then all given anew."""
        shape: object = [segment.start.token for segment in history.segments]
        if not has_loop_rows(history):
            shape = [files.size_of(path) for path in reported_files(history)]
        if again := shape != self._seen:
            self._seen, self._offsets = shape, {}
        return again

    def new_rows(self, history: History) -> Iterator[list[Row]]:
        if has_loop_rows(history):
            for segment in history.segments:
                yield from self._blocks(segment.attempt / layout.METRICS, segment.last)
        elif not self._offsets:
            self._offsets[history.run.output] = 0
            yield [row for row in reported_rows(history) if abs(row["step"]) < 2**53]

    def _blocks(self, path: Path, last: float) -> Iterator[list[Row]]:
        if files.size_of(path) <= self._offsets.get(path, 0):
            return
        with path.open("rb") as file:
            file.seek(self._offsets.get(path, 0))
            while lines := [line for line in file.readlines(BLOCK_BYTES) if line.endswith(b"\n")]:
                self._offsets[path] = self._offsets.get(path, 0) + sum(map(len, lines))
                file.seek(self._offsets[path])  # Half a line is left for the next time.
                rows = _parse_all(lines)
                yield rows if last == math.inf else [row for row in rows if row["step"] <= last]


def _parse_all(lines: list[bytes]) -> list[Row]:
    """In one call where they are all whole, which is three times as fast."""
    try:
        rows: list[Row] = json.loads(b"[" + b",".join(lines) + b"]")
        if all(type(row["step"]) is int for row in rows):
            return rows
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return list(filter(None, map(parse_row, lines)))
