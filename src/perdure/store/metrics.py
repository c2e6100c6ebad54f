"""Metric rows on disk: appended by one attempt, and read back with each step once."""

import bisect
import contextlib
import functools
import json
import math
import operator
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from perdure import disk
from perdure.formatting import counted
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.records import Heartbeat, Outcome

Row = dict[str, Any]

MAX_LINE = 1 << 24


class RowWriter:
    """Appends to one file, which it makes at the first row."""

    def __init__(self, path: Path, have_done: Callable[[Callable[[], None]], None] = operator.call) -> None:
        """`have_done` runs each write. If it defers them, the caller must wait for them before `sync` and `close`."""
        self._path = path
        self._have_done = have_done
        self._descriptor: int | None = None

    def append(self, rows: Iterable[Row]) -> None:
        text = "".join([json.dumps(row) + "\n" for row in rows])
        if text:
            self._have_done(functools.partial(self._write, text.encode()))

    def _write(self, lines: bytes) -> None:
        if self._descriptor is None:
            self._descriptor = files.open_for_append(self._path)
        files.write_all(self._descriptor, lines)

    def sync(self) -> None:
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def read_rows(history: History, *, system: bool = False) -> Iterator[Row]:
    """In order of step."""
    for loss in lost_rows(history):
        warnings.warn(f"{history.run.path.name}: {loss}", stacklevel=2)
    if system:
        return _loop_rows(history, layout.SYSTEM_METRICS)
    if has_loop_rows(history):
        return _loop_rows(history, layout.METRICS)
    return iter(reported_rows(history))


def lost_rows(history: History) -> Iterator[str]:
    """A sentence for each file that ends before the last row that is known to have been written to it."""
    segments = history.segments
    if not segments:
        return
    outcome = segments[-1].attempt.outcome()
    latest = outcome or segments[-1].attempt.heartbeat() or Heartbeat()
    for segment, record in zip(segments, [*(later.start for later in segments[1:]), latest], strict=True):
        attempt, first = segment.attempt, segment.first
        if segment is segments[0] and first:
            yield f"the rows up to step {first} are gone, with the attempts that logged them"
        for name, step in record.last_rows.items():
            is_expected = name != layout.LOOSE_METRICS and (step > first or not first)
            if is_expected and (found := _last_step(f"{attempt.path}/{name}")) < step:
                begins = max(found, first) + 1 if step > first else step
                yield f"the rows of steps {begins} to {step} are gone from {name} of attempt {attempt.number}"
        # A claim makes this file, even if it stays empty.
        if layout.METRICS not in record.last_rows and not disk.exists(f"{attempt.path}/{layout.METRICS}"):
            yield f"{layout.METRICS} is gone from attempt {attempt.number}, and with it any rows of that attempt"
    if latest.steps is None:
        yield from _lost_reported_rows(history, outcome)


def _lost_reported_rows(history: History, outcome: Outcome | None) -> Iterator[str]:
    """Of a run that numbers its own steps. The rows of all its attempts count."""
    for attempt in history.attempts:
        step = (attempt.outcome() or attempt.heartbeat() or Heartbeat()).last_rows.get(layout.LOOSE_METRICS)
        if step is not None and _last_step(attempt / layout.LOOSE_METRICS) < step:
            yield f"rows up to step {step} are gone from {layout.LOOSE_METRICS} of attempt {attempt.number}"
            return
    if outcome is not None and outcome.state.finished and outcome.last:
        paths = reported_files(history)
        if max(map(_last_step, paths)) < outcome.step:
            with warnings.catch_warnings(action="ignore"):
                found = max((row["step"] for path in paths for row in read_lines(path)), default=0)
            yield from [f"the rows of steps {found + 1} to {outcome.step} are gone"] * (found < outcome.step)


def _last_step(path: Path | str) -> int:
    """-1 if it has no row near its end."""
    for size in (2048, 2 * MAX_LINE):
        end = files.tail_of(path, size)
        row = next(filter(None, map(parse_row, reversed(end.split(b"\n")))), None)
        if row is not None or len(end) < size:
            break
    return -1 if row is None else int(row["step"])


def has_loop_rows(history: History) -> bool:
    return any(files.size_of(segment.attempt / layout.METRICS) for segment in history.segments)


def _loop_rows(history: History, name: str) -> Iterator[Row]:
    # Code after the loop adds to the last step's row, which may already be on disk.
    held: Row | None = None
    for segment in history.segments:
        for row in read_lines(segment.attempt / name, segment.last):
            if held is not None and row["step"] == held["step"]:
                held |= row
            else:
                if held is not None:
                    yield held
                held = row
    if held is not None:
        yield held


def reported_files(history: History) -> list[Path]:
    return [*(attempt / layout.LOOSE_METRICS for attempt in history.attempts), history.run.output / layout.METRICS]


def reported_rows(history: History) -> list[Row]:
    """The rows of a run that numbers its own steps. Where it did a step again, the later values win."""
    by_step: dict[int, Row] = {}
    for path in reported_files(history):
        for row in read_lines(path):
            by_step.setdefault(row["step"], {}).update(row)
    return [by_step[step] for step in sorted(by_step)]


def last_reported_step(path: Path) -> int:
    """From the end of the file alone, since it is read at every heartbeat."""
    rows = filter(None, map(parse_row, reversed(files.tail(path, 65_536).split(b"\n"))))
    return int(next(rows, {"step": 0})["step"])


def rows_after(path: Path, step: int) -> Generator[Row, None, None]:
    """Of one attempt's loop, up to its first broken line. It does not read the rows before, which may be millions."""

    def go_to_line_from(offset: int) -> None:
        file.seek(max(0, offset - 1))
        if offset:
            file.readline(MAX_LINE)

    def step_from(offset: int) -> float:
        go_to_line_from(offset)
        row = parse_row(file.readline(MAX_LINE))
        return math.inf if row is None else row["step"]

    with contextlib.suppress(OSError), path.open("rb") as file:
        # A resume asks for a step near the end, so the search begins there and widens.
        size, span = files.size_of(path), 4096
        while span < size and step_from(size - span) > step:
            span *= 2
        go_to_line_from(bisect.bisect_right(range(size), float(step), max(0, size - span), key=step_from))
        while (row := parse_row(file.readline(MAX_LINE))) is not None:
            yield row


def row_at(history: History, step: int) -> Row | None:
    """What the loop has logged in that step, if that has reached the disk."""
    for segment in history.segments:
        if segment.first < step <= segment.last:
            with contextlib.closing(rows_after(segment.attempt / layout.METRICS, step - 1)) as rows:
                return row if (row := next(rows, None)) and row["step"] == step else None
    return None


def read_lines(path: Path, last: float = math.inf) -> Iterator[Row]:
    skipped = 0
    try:
        file = files.retried(path.open)("rb")
    except FileNotFoundError:
        return
    with file:
        while line := file.readline(MAX_LINE):
            row = parse_row(line)
            if row is None:
                # Half a line at the very end is what a kill leaves.
                skipped += line.rstrip(b"\r ").endswith((b"\n", b"}", b"]")) and bool(line.strip())
                continue
            if row["step"] > last:
                break
            yield row
    if skipped:
        warnings.warn(
            f'{path}: skipped {counted(skipped, "line")}; each line must be a JSON object with an integer "step"',
            stacklevel=2,
        )


def _parse_json(text: bytes) -> Any:
    """msgspec is several times as fast, but refuses NaN and infinity, which rows may hold."""
    try:
        return msgspec.json.decode(text)
    except ValueError:
        return json.loads(text)


def parse_row(line: bytes) -> Row | None:
    try:
        row = _parse_json(line)
    except (ValueError, RecursionError):
        # A program that was killed in mid-line, and appends after its restart, joins two rows.
        start = line.rfind(b"{")
        return parse_row(line[start:]) if start > 0 and b"}" not in line[:start] else None
    if not isinstance(row, dict):
        return None
    if type(row.get("step")) is float and row["step"].is_integer():
        row["step"] = int(row["step"])
    return row if type(row.get("step")) is int else None
