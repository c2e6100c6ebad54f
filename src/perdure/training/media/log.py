"""The media that an attempt logs, gathered by step as its rows are."""

import functools
from collections.abc import Mapping
from typing import Any

from perdure.store import layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.store.media import Entry, MediaTail, MediaWriter, read_image
from perdure.store.metrics import Row
from perdure.training.background_io import BackgroundIO
from perdure.training.media.entries import entries_of
from perdure.training.numbering import Numbering

#: The loop waits for a slow disk once this much is still to be written.
MAX_UNWRITTEN_BYTES = 1 << 28


class MediaLog:
    def __init__(self, before: History, attempt: AttemptFolder, io: BackgroundIO) -> None:
        self._run = before.run
        self._io = io
        self._writer = MediaWriter(before.run, attempt / layout.MEDIA_INDEX)
        self._loose_writer = MediaWriter(before.run, attempt / layout.LOOSE_MEDIA_INDEX)
        #: Those of the step under way.
        self.open: dict[str, Entry] = {}
        #: A name that was logged twice for one step.
        self.repeated: str | None = None
        #: For what is logged outside a loop before any row.
        self.numbering = Numbering(lambda: [_row_of(line) for line in MediaTail().new_lines(before)])
        #: The last step that was closed, and the last outside a loop, each with its entries.
        self._closed: tuple[int, set[str]] = (-1, set())
        self._loose: tuple[int, dict[str, Entry]] = (-1, {})
        #: By name, the last step at which it was logged outside a loop.
        self._loose_steps: dict[str, int] = {}
        self._unwritten = 0

    def add(self, values: Mapping[str, Any]) -> None:
        entries = entries_of(values, self.open)
        self.repeated = next((name for name in entries if name in self.open), self.repeated)
        self.open |= entries

    def add_before_loop(self, values: Mapping[str, Any], step: int | None, row: int | None) -> None:
        """They are of step 0 if a loop follows. Until that is known, they are also written at once with `step`.

        Without one they join `row`, the last that the function has logged, unless a name is already there.
        """
        if not (entries := entries_of(values, {})):
            return
        if step is None and row is not None:
            step = max(row, *(self._loose_steps.get(name, -1) + 1 for name in entries))
        step = self.numbering.number({name: _mark(entry.fields) for name, entry in entries.items()}, step)
        others = self._loose[1] if self._loose[0] == step else {}
        self._loose_writer.write(step, entries_of(entries, others))
        written = {name: Entry(entry.fields) for name, entry in entries.items()}
        self._loose = step, others | written
        self._loose_steps |= dict.fromkeys(entries, step)
        self.open |= written

    def before_loop(self) -> dict[str, Entry]:
        """With their images, for a run that takes this one's place."""
        texts_and_histograms = {name: entry for name, entry in self.open.items() if "file" not in entry.fields}
        paths = {
            name: self._run.media / each.fields["file"] for name, each in self.open.items() if "file" in each.fields
        }
        images = {name: Entry.of_image(png) for name, path in paths.items() if (png := read_image(path))}
        return texts_and_histograms | images

    def close_step(self, step: int) -> None:
        entries, self.open = self.open, {}
        if self._closed[0] == step:  # The code after the loop adds to the last step.
            self.repeated = next((name for name in entries if name in self._closed[1]), self.repeated)
        self._closed = step, set(entries)
        if self._unwritten > MAX_UNWRITTEN_BYTES:
            self._io.wait()
        self._unwritten = (self._unwritten if self._io.busy else 0) + sum(each.size for each in entries.values())
        self._io.run(functools.partial(self._writer.write, step, entries))

    def sync(self) -> None:
        """Call it once the queued writes are done."""
        self._writer.sync()
        self._loose_writer.sync()

    def close(self) -> None:
        self._writer.close()
        self._loose_writer.close()


def _row_of(line: dict[str, Any]) -> Row:
    return {"step": line["step"], line["name"]: _mark(line)}


def _mark(fields: Mapping[str, Any]) -> str:
    """Equal for equal content, which shows where a function that resumes from its own files has gone back to."""
    return repr([value for key, value in fields.items() if key not in ("step", "name")])
