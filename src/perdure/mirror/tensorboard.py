"""TensorBoard's mirror: one event file for each run, rewritten whenever the run's history changes."""

import io
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from perdure.config.file import CampaignFile
from perdure.mirror.scalars import media_tag, numbers, settings, summary
from perdure.mirror.sync import Delay, Destination
from perdure.results.record import RunRecord, stored
from perdure.store import files
from perdure.store.history import History
from perdure.store.layout import CampaignFolder
from perdure.store.media import MediaTail, Medium, read_image, read_media
from perdure.store.metrics import Row
from perdure.store.mirrors import Ledger
from perdure.store.records import State
from perdure.store.tail import RowTail


@dataclass
class _Written:
    """An event file, and how far it has come."""

    path: Path
    last_row: int | None = None
    metrics: set[str] = field(default_factory=set)
    media: set[tuple[int, str]] = field(default_factory=set)


class EventFiles(Destination):
    def __init__(self, file: CampaignFile, folder: CampaignFolder, ledger: Ledger) -> None:
        super().__init__(file, folder, ledger)
        #: For each run that is being appended to: its readers and its file.
        self._open: dict[str, tuple[RowTail, MediaTail, _Written]] = {}
        #: By run, the time before which it is not sent again.
        self._rests_until: dict[str, float] = {}

    def review(self, *, force: bool) -> None:
        written = {path.parent.name.rpartition("-")[2] for path in self.folder.path.glob("tensorboard/*/*/events.*")}
        self.ledger.forget(lambda id, sent: id not in written)

    def delay(self, run: RunRecord, *, finishing: bool) -> Delay:
        if finishing or run.state != State.RUNNING:
            return Delay()
        return Delay(max(0.0, self._rests_until.get(run.id, 0) - time.monotonic()))

    def send(self, run: RunRecord, stamp: str, *, finishing: bool) -> None:
        history = stored(run).history()
        tail, media_tail, written = self._open.pop(run.id, (RowTail(), MediaTail(), None))
        if run.state != State.RUNNING:
            # From the rows as they are read everywhere else, in which the code after the loop has joined the last.
            written = _Written(self._begin(run, history))
            self._append(written.path, _events(chain(run.rows(), [{"step": run.step} | summary(run)]), written))
            self._append(written.path, _media_events(read_media(history), written))
        else:
            if written is None or tail.begins_again(history) or media_tail.begins_again(history):
                tail, media_tail, written = RowTail(), MediaTail(), _Written(self._begin(run, history))
                tail.begins_again(history)
                media_tail.begins_again(history)
            for rows in tail.new_rows(history):
                fresh = {row["step"]: row for row in reversed(rows) if row["step"] != written.last_row}
                self._append(written.path, _events(reversed(fresh.values()), written))
                written.last_row = rows[-1]["step"] if rows else written.last_row
            if media := media_tail.new_media(history):
                began = time.monotonic()
                self._append(written.path, _media_events(media, written))
                # A run with no loop is rewritten at each row, with all its images. Limit that to a tenth of the time.
                self._rests_until[run.id] = began + 10 * (time.monotonic() - began)
            self._open[run.id] = tail, media_tail, written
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


def _events(rows: Iterable[Row], written: _Written) -> Iterable[Any]:
    for row in rows:
        written.metrics.update(row)
        values = [Summary.Value(tag=_tag(name), simple_value=value) for name, value in numbers(row).items()]
        if values and abs(row["step"]) < 2**63:
            yield Event(step=row["step"], summary=Summary(value=values))


def _media_events(media: Iterable[Medium], written: _Written) -> Iterable[Any]:
    for medium in media:
        key = medium.step, medium.name
        if key not in written.media and (shown := _summary_of(medium, media_tag(medium, written.metrics))):
            written.media.add(key)
            yield Event(step=medium.step, summary=shown)


def _summary_of(medium: Medium, tag: str) -> Any:
    """None for an image that is lost or damaged."""
    if medium.text is not None:
        return text_pb(tag, medium.text)
    if medium.edges and medium.counts:
        bins = [((low + high) / 2, n) for (low, high), n in zip(pairwise(medium.edges), medium.counts, strict=True)]
        histogram = HistogramProto(
            min=medium.edges[0],
            max=medium.edges[-1],
            num=sum(medium.counts),
            sum=sum(middle * count for middle, count in bins),
            sum_squares=sum(middle * count * middle for middle, count in bins),
            bucket_limit=medium.edges[1:],
            bucket=medium.counts,
        )
        return Summary(value=[Summary.Value(tag=tag, histo=histogram)])
    if medium.path and (png := read_image(medium.path)):
        with Image.open(io.BytesIO(png)) as opened:
            size = {"height": opened.height, "width": opened.width, "colorspace": len(opened.getbands())}
        return Summary(value=[Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png, **size))])
    return None


def _tag(name: str) -> str:
    return name.encode(errors="replace").decode()
