"""A run's rows in blocks, for a reader that comes back for more."""

import json
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import xxhash

from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.metrics import MAX_LINE, Row, has_loop_rows, parse_row, reported_files, reported_rows

BLOCK_BYTES = 1 << 18
#: This many bytes before the read position are hashed, to detect that the file was replaced.
MARK_BYTES = 256


@dataclass
class RowTail:
    """Unlike `read_rows`, it leaves the last step in two rows if the code after the loop has logged."""

    #: The attempts that count; or for a run without a loop, the sizes and times of its files.
    shape: list[str] | None = None
    #: By attempt: how far its rows have been read, and a hash of the last bytes.
    places: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def bytes_read(self) -> int:
        return sum(offset for offset, _ in self.places.values())

    def begins_again(self, history: History) -> bool:
        """Whether the rows returned so far are out of date, as after a resume. All are then returned again."""
        shape, is_intact = [segment.start.token for segment in history.segments], True
        if has_loop_rows(history):
            places = ((history.run.attempt(n) / layout.METRICS, *place) for n, place in self.places.items())
            is_intact = all(_mark(path, offset) == mark for path, offset, mark in places)
        else:
            paths = filter(files.size_of, reported_files(history))
            shape = ["reported", *(f"{(about := path.stat()).st_size} {about.st_mtime_ns}" for path in paths)]
        if again := shape != self.shape or not is_intact:
            self.shape, self.places = shape, {}
        return again

    def new_rows(self, history: History) -> Iterator[list[Row]]:
        if has_loop_rows(history):
            for segment in history.segments:
                for rows in self._blocks(segment.attempt / layout.METRICS, segment.attempt.number):
                    yield rows if segment.last == math.inf else [row for row in rows if row["step"] <= segment.last]
        elif not self.places:
            self.places[0] = sum(map(files.size_of, reported_files(history))), 0
            yield [row for row in reported_rows(history) if abs(row["step"]) < 2**53]

    def _blocks(self, path: Path, attempt: int) -> Iterator[list[Row]]:
        offset = self.places.get(attempt, (0, 0))[0]
        if files.size_of(path) <= offset:
            return
        with path.open("rb") as file:
            file.seek(offset)
            # Half a line is left for the next time.
            while end := (block := file.read(BLOCK_BYTES) + file.readline(MAX_LINE)).rfind(b"\n") + 1:
                file.seek(offset := offset + end)
                self.places[attempt] = offset, _mark(path, offset)
                yield _parse_all(block[: end - 1])


def _mark(path: Path, offset: int) -> int:
    if files.size_of(path) < offset:
        return -1
    with path.open("rb") as file:
        file.seek(start := max(0, offset - MARK_BYTES))
        return xxhash.xxh32_intdigest(file.read(offset - start))


def _parse_all(lines: bytes) -> list[Row]:
    """In one call where they are all whole, which is three times as fast."""
    try:
        rows = _decode_lines(lines)
        if set(map(type, map(operator.itemgetter("step"), rows))) == {int}:
            return rows
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return list(filter(None, map(parse_row, lines.split(b"\n"))))


def _decode_lines(lines: bytes) -> list[Row]:
    try:
        return msgspec.json.Decoder().decode_lines(lines)
    except ValueError:  # It refuses NaN and infinity.
        return list(json.loads(b"[" + lines.replace(b"\n", b",") + b"]"))


def latest_values(history: History) -> Row:
    """What it has logged lately, from the end of its newest file alone."""
    paths = reported_files(history)
    looped = [segment for segment in history.segments if files.size_of(segment.attempt / layout.METRICS)]
    path = looped[-1].attempt / layout.METRICS if looped else next(filter(files.size_of, reversed(paths)), None)
    values: Row = {}
    for row in filter(None, map(parse_row, files.tail(path, 1 << 15).split(b"\n")[:-1] if path else ())):
        values |= row if not looped or row["step"] <= looped[-1].last else {}
    return values
