"""Images, text and histograms on disk: listed by the attempt that logged them, and read back with each once.

An attempt's index has a line for each. An image is a file in the run's `media/`, which is written before its line.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.metrics import MAX_LINE, RowWriter, has_loop_rows

#: W&B makes a file's name of it, which may have 255 bytes.
MAX_NAME_BYTES = 200
MAX_STEP = 2**53
IMAGE_NAME = re.compile(r"[0-9a-f]{32}\.png")


@dataclass(frozen=True)
class Medium:
    step: int
    name: str
    kind: Literal["image", "text", "histogram"]
    #: Of an image: a PNG file that is named by a hash of its content.
    path: Path | None = None
    text: str | None = None
    #: Of a histogram. It has one edge more than it has counts.
    edges: list[float] | None = None
    counts: list[int] | None = None


@dataclass(frozen=True)
class Entry:
    """A medium that is ready to be written, without its step and its name."""

    #: What its line in the index has besides those two.
    fields: dict[str, Any]
    #: None if it is no image, or if its file has been written.
    png: bytes | None = None

    @classmethod
    def of_image(cls, png: bytes) -> "Entry":
        return cls({"kind": "image", "file": image_name(png), "bytes": len(png)}, png)

    @classmethod
    def of_text(cls, text: str) -> "Entry":
        return cls({"kind": "text", "text": text})

    @classmethod
    def of_histogram(cls, low: float, high: float, counts: list[int]) -> "Entry":
        """Its bins are of equal width."""
        return cls({"kind": "histogram", "low": low, "high": high, "counts": counts})

    @property
    def size(self) -> int:
        return int(self.fields.get("bytes", 0)) + len(self.fields.get("text", ""))


def is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES


def image_name(png: bytes) -> str:
    return f"{hashlib.sha256(png).hexdigest()[:32]}.png"


def read_image(path: Path) -> bytes | None:
    """None if it is lost or damaged."""
    try:
        png = files.retried(path.read_bytes)()
    except FileNotFoundError:
        return None
    return png if image_name(png) == path.name else None


class MediaWriter:
    """Appends to one index of an attempt."""

    def __init__(self, run: RunFolder, index: Path) -> None:
        self._run = run
        self._index = index
        self._lines = RowWriter(index)
        self._has_begun = False

    def write(self, step: int, entries: Mapping[str, Entry]) -> None:
        for entry in entries.values():
            if entry.png is not None:
                _make_image_folder(self._run)
                files.write_file(self._run.media / entry.fields["file"], [entry.png])
        self._lines.append({"step": step, "name": name, **entry.fields} for name, entry in entries.items())
        if not self._has_begun:
            files.sync(self._index.parent)
            self._has_begun = True

    def sync(self) -> None:
        self._lines.sync()

    def close(self) -> None:
        self._lines.close()


def _make_image_folder(run: RunFolder) -> None:
    """Without its parents, so that a run which has been set aside does not come back."""
    with contextlib.suppress(FileExistsError):
        run.media.mkdir()
        files.sync(run.path)


def read_media(history: History) -> list[Medium]:
    """In order of step, with the last that was logged for each step and name. What is lost or torn is left out."""
    return MediaTail().new_media(history)


def has_loop_media(history: History) -> bool:
    return any(files.size_of(f"{segment.attempt.path}/{layout.MEDIA_INDEX}") for segment in history.segments)


def _indexes(history: History) -> dict[Path, float]:
    """Each with the last step that counts in it. As with rows, all attempts count in a run that has no loop."""
    if has_loop_media(history) or has_loop_rows(history):
        return {segment.attempt / layout.MEDIA_INDEX: segment.last for segment in history.segments}
    return {attempt / layout.LOOSE_MEDIA_INDEX: math.inf for attempt in history.attempts}


class MediaTail:
    """For a reader that comes back for more. A step and name that are logged again are given again."""

    def __init__(self) -> None:
        self._seen: object = None
        self._offsets: dict[Path, int] = {}

    def begins_again(self, history: History) -> bool:
        """Whether the media returned so far are out of date, as after a resume. All are then returned again."""
        shape = [start.token for start in history.starts], _indexes(history)
        if again := shape != self._seen:
            self._seen, self._offsets = shape, {}
        return again

    def new_media(self, history: History) -> list[Medium]:
        media = (_medium(history.run, line) for line in self.new_lines(history))
        return [medium for medium in media if medium is not None]

    def new_lines(self, history: History) -> list[dict[str, Any]]:
        """Only their steps and names have been checked."""
        found = {
            (line["step"], line["name"]): line
            for path, last in _indexes(history).items()
            for line in self._lines(path)
            if line["step"] <= last
        }
        return sorted(found.values(), key=lambda line: line["step"])

    def _lines(self, path: Path) -> Iterator[dict[str, Any]]:
        if files.size_of(path) <= self._offsets.get(path, 0):
            return
        with contextlib.suppress(FileNotFoundError), files.retried(path.open)("rb") as file:
            file.seek(self._offsets.get(path, 0))
            # Half a line at the end is being written, or is what a kill has left.
            while (text := file.readline(MAX_LINE)).endswith(b"\n") or len(text) == MAX_LINE:
                self._offsets[path] = file.tell()
                match _parsed(text):
                    case {"step": int(step), "name": name} as line if 0 <= step < MAX_STEP and is_name(name):
                        yield line | {"step": int(step)}


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _medium(run: RunFolder, line: dict[str, Any]) -> Medium | None:
    step, name = line["step"], line["name"]
    match line:
        case {"kind": "image", "file": str(file), "bytes": int(size)} if IMAGE_NAME.fullmatch(file):
            return Medium(step, name, "image", path=path) if _is_whole(path := run.media / file, size) else None
        case {"kind": "text", "text": str(text)}:
            return Medium(step, name, "text", text=text.encode(errors="replace").decode())
        case {"kind": "histogram", "low": float(low), "high": float(high), "counts": list(counts)}:
            are_counts = 0 < len(counts) <= 512 and all(type(each) is int and 0 <= each < 2**63 for each in counts)
            if are_counts and 0 < high - low < math.inf:
                edges = [low + (high - low) / len(counts) * number for number in range(len(counts))]
                return Medium(step, name, "histogram", edges=[*edges, high], counts=counts)
    return None


def _is_whole(path: Path, size: int) -> bool:
    """A link is not followed, since it could lead out of the run's folder."""
    try:
        found = files.retried(os.lstat)(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISREG(found.st_mode) and found.st_size == size


def copy_media(parent: History, step: int, fork: RunFolder, attempt: AttemptFolder) -> None:
    """Copy the parent's media up to `step` into a fork's first attempt."""
    media = ((line, _medium(parent.run, line)) for line in MediaTail().new_lines(parent) if line["step"] <= step)
    kept = [(line, medium.path) for line, medium in media if medium is not None]
    if images := {path for _, path in kept if path is not None}:
        _copy_images(images, fork)
    if kept:
        files.write_file(attempt / layout.MEDIA_INDEX, (json.dumps(line).encode() + b"\n" for line, _ in kept))


def _copy_images(paths: Iterable[Path], fork: RunFolder) -> None:
    _make_image_folder(fork)
    for path in paths:
        try:
            os.link(path, fork.media / path.name)
        except OSError:  # Not every file system has hard links.
            if png := read_image(path):
                files.write_file(fork.media / path.name, [png])
    files.sync(fork.media)
