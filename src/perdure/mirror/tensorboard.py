"""TensorBoard's mirror: one event file for each run, written anew whenever its history changes."""

import os
import re
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from perdure.config.file import CampaignFile
from perdure.mirror.scalars import numbers, settings, summary
from perdure.mirror.sync import Destination
from perdure.results.record import RunRecord, stored
from perdure.store import files
from perdure.store.history import History
from perdure.store.layout import CampaignFolder
from perdure.store.metrics import Row
from perdure.store.mirrors import Ledger
from perdure.store.records import State
from perdure.store.tail import RowTail


class EventFiles(Destination):
    def __init__(self, file: CampaignFile, folder: CampaignFolder, ledger: Ledger) -> None:
        super().__init__(file, folder, ledger)
        #: For each run that is being appended to: its reader, its file, and the last step there.
        self._open: dict[str, tuple[RowTail, Path, int | None]] = {}

    def review(self, *, force: bool) -> None:
        written = {path.parent.name.rpartition("-")[2] for path in self.folder.path.glob("tensorboard/*/*/events.*")}
        self.ledger.forget(lambda id, sent: id not in written)

    def send(self, run: RunRecord, stamp: str, *, finishing: bool) -> None:
        history = stored(run).history()
        tail, path, last = self._open.pop(run.id, (RowTail(), None, None))
        if run.state != State.RUNNING:
            # From the rows as they are read everywhere else, in which the code after the loop has joined the last.
            self._append(self._begin(run, history), _events(chain(run.rows(), [{"step": run.step} | summary(run)])))
        else:
            if tail.begins_again(history) or path is None:
                path, last = self._begin(run, history), None
            for rows in tail.new_rows(history):
                fresh = {row["step"]: row for row in reversed(rows) if row["step"] != last}
                self._append(path, _events(reversed(fresh.values())))
                last = rows[-1]["step"] if rows else last
            self._open[run.id] = tail, path, last
        self.ledger.record(run.id, stamp=stamp, step=run.step)

    def _begin(self, run: RunRecord, history: History) -> Path:
        experiment = re.sub(r"[^\w.=@-]+", "_", run.experiment)[:80].strip(".") or "_"
        root = self.folder.path / "tensorboard"
        for old in root.glob(f"*/*-{run.id}/events.out.tfevents.*"):
            old.unlink()
        files.make_folder(folder := root / experiment / history.run.path.name)
        # A TensorBoard that is running takes files in the order of their names, and forgets its rows at a START.
        path = folder / f"events.out.tfevents.{time.time():.6f}.perdure"
        opening = [Event(file_version="brain.Event:2"), Event(session_log=SessionLog(status=SessionLog.START))]
        self._append(path, [*opening, Event(summary=hparams_pb(settings(run), trial_id=run.id))])
        return path

    def _append(self, path: Path, events: Iterable[Any]) -> None:
        with path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                event.wall_time = time.time()
                writer.write(event.SerializeToString())
            file.flush()
            os.fsync(file.fileno())


def _events(rows: Iterable[Row]) -> Iterable[Any]:
    for row in rows:
        values = [Summary.Value(tag=_tag(name), simple_value=value) for name, value in numbers(row).items()]
        if values and abs(row["step"]) < 2**63:
            yield Event(step=row["step"], summary=Summary(value=values))


def _tag(name: str) -> str:
    return name.encode(errors="replace").decode()
