"""The values that a run logs, gathered into rows."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from perdure.errors import BadInput
from perdure.store import layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.store.metrics import Row, RowWriter, reported_rows
from perdure.training.background_io import BackgroundIO
from perdure.training.media.log import MediaLog
from perdure.training.numbering import Numbering
from perdure.training.state import shards

MAX_NAME = 256


class Rows:
    """The rows of one file. Values that are still on a device are fetched together, at `flush`."""

    def __init__(self, writer: RowWriter) -> None:
        self.writer = writer
        self.open: Row = {}
        self.last: dict[str, float] = {}
        #: The last row that was closed, and a name that was logged twice for one row.
        self.previous: Row = {}
        self.repeated: str | None = None
        #: Given the rows that have just been flushed.
        self.on_flush: Callable[[list[Row]], None] = lambda rows: None
        self._closed: list[Row] = []
        self._names: set[str] = set()
        self._on_device = False

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name not in self._names:
                self._names.add(_checked_name(name))
            if type(value) is not float:
                value = _number(name, value)
                self._on_device |= isinstance(value, torch.Tensor)
            if name in self.open:
                self.repeated = name
            self.open[name] = value

    def close_row(self, step: int) -> None:
        if self.open:
            row = {"step": step, **self.open}
            if self.previous.get("step") == step:
                self.repeated = next((name for name in self.open if name in self.previous), self.repeated)
            self._closed.append(row)
            self.previous = row
            self.open = {}

    def flush(self) -> None:
        rows, self._closed = self._closed, []
        if self._on_device:
            _fetch(rows)
        for row in rows:
            self.last.update(row)
        self.last.pop("step", None)
        self.writer.append(rows)
        self.on_flush(rows)


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise BadInput(f"A metric's name must be text of 1 to {MAX_NAME} characters, not {name!r:.80}.")
    if name in ("run", "step"):
        raise BadInput(f'"{name}" is a column of every row, so it cannot name a metric. Choose another name.')
    return name


def _number(name: str, value: Any) -> Any:
    if shards.is_dtensor(value):
        if not all(placement.is_replicate() for placement in value.placements):
            raise BadInput(f'"{name}" is a DTensor of which this rank has only a part. Log its full_tensor().')
        value = shards.local(value)
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            if not value.is_cpu:
                # A copy, or a running total that is changed in place would be logged as it stands at the flush.
                return value.detach().reshape(()).clone()
            value = value.item()
    elif isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if type(value) is float:
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise BadInput(f'run.log takes numbers and one-element tensors, but "{name}" is a {type(value).__name__}{shape}.')


def _fetch(rows: list[Row]) -> None:
    places = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, torch.Tensor):
                places[value.device, value.dtype].append((row, name))
    for group in places.values():
        for (row, name), value in zip(group, torch.stack([row[name] for row, name in group]).tolist(), strict=True):
            row[name] = int(value) if isinstance(value, bool) else value


class Log:
    """All that an attempt logs."""

    def __init__(self, before: History, attempt: AttemptFolder) -> None:
        """`before` is the run's history without this attempt."""
        self._io = BackgroundIO("rows")
        self.exact = Rows(RowWriter(attempt / layout.METRICS, self._io.run))
        self.system = Rows(RowWriter(attempt / layout.SYSTEM_METRICS, self._io.run))
        # Written at once, since a function with checkpoints of its own may write one as soon as it has logged.
        self._loose = Rows(RowWriter(attempt / layout.LOOSE_METRICS))
        self.numbering = Numbering(lambda: reported_rows(before))
        self.media = MediaLog(before, attempt, self._io)
        #: Counts calls to `run.log` and the other log methods, which are signs of life within a long step.
        self.calls = 0
        #: Like `last_rows`, of the rows outside a loop that have been written. The heartbeat's thread reads it.
        self.last_loose_row: dict[str, int] = {}

    def add_before_loop(self, values: Mapping[str, Any], step: int | None) -> None:
        """This is row 0 if a loop follows. Until that is known, it is also a row that the function numbers itself."""
        self.exact.add(values)
        self.exact.repeated = None
        self._loose.add(values)
        self._loose.close_row(self.numbering.number(self._loose.open, step))
        self._loose.flush()
        if self._loose.previous:
            self.last_loose_row = {layout.LOOSE_METRICS: self._loose.previous["step"]}

    def add_media_before_loop(self, values: Mapping[str, Any], step: int | None) -> None:
        self.media.add_before_loop(values, step, self._loose.previous.get("step"))

    def close_row(self, step: int) -> None:
        if has_media := bool(self.media.open):
            # On disk they come after all earlier rows and before their own, since W&B takes steps only in order.
            self.flush()
            self.media.close_step(step)
        self.exact.close_row(step)
        self.system.close_row(step)
        if has_media:
            self.flush()

    def flush(self) -> None:
        self.exact.flush()
        self.system.flush()

    def last_rows(self) -> dict[str, int]:
        """By the name of each file, the step of the last row that this attempt has closed."""
        files = {layout.METRICS: self.exact, layout.SYSTEM_METRICS: self.system}
        return {name: rows.previous["step"] for name, rows in files.items() if rows.previous}

    def sync(self) -> None:
        """Make all rows that have been flushed durable, and the media of their steps."""
        self._io.wait()
        for rows in (self.exact, self.system, self._loose):
            rows.writer.sync()
        self.media.sync()

    def close(self) -> None:
        self._io.close()
        for rows in (self.exact, self.system, self._loose):
            rows.writer.close()
        self.media.close()
