"""A run's code in scratch space, with its data. No path that the run may write to links to the user's files."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from perdure import disk
from perdure.errors import BadInput
from perdure.record.stored import Span, write_source

#: How many files and folders are looked through for those that are older than the run.
MAX_LOOKED_AT = 200_000
#: The time of a process's start is known no better than this.
SLACK_SECONDS = 2.0
_NOT_DATA = frozenset({".git", "__pycache__"})


class ScratchCheckout:
    """Recreates the project's full path under `scratch`, so that relative paths keep their meaning."""

    def __init__(self, scratch: Path, spans: list[Span], root: Path | None) -> None:
        """`root` is where the project is now, if anywhere."""
        self._scratch = scratch
        self._spans = spans
        self._first = spans[0]
        self._now = root
        self._older_than = min(span.provenance.began for span in spans) - SLACK_SECONDS
        self._looked_at = 0
        self.root = self.place(".")
        self.root.mkdir(parents=True)

    @property
    def has_looked_everywhere(self) -> bool:
        return self._looked_at <= MAX_LOOKED_AT

    def place(self, name: str) -> Path:
        """The location in scratch space of a path that is relative to the project's root."""
        original = self._first.original(name)
        return self._scratch / original.relative_to(original.anchor)

    def moved(self, word: str) -> str:
        """An argument, with a stored file's absolute path or the project's turned into that in scratch space."""
        for span in self._spans:
            if names := [name for name in span.provenance.files if str(span.original(name)) == word]:
                return str(self.place(names[0]))
            flag, equals, path = word.rpartition("=")
            if span.original(".").name and Path(path).is_relative_to(span.original(".")):
                return f"{flag}{equals}{self.place(os.path.relpath(path, span.original('.')))}"
        return word

    def find(self, name: str) -> Path | None:
        """Where a path from the root is now, outside scratch space."""
        places = [self._now / Path(name).expanduser()] if self._now else []
        places.append(self._first.original(os.path.expanduser(name)))
        return next((Path(os.path.abspath(path)) for path in places if os.path.exists(os.path.abspath(path))), None)

    def put_code(self, span: Span) -> None:
        for name, content in span.contents().items():
            write_source(place := self.place(name), content)
            # A cached .pyc would miss an edit of the same size in the same second.
            shutil.rmtree(place.parent / "__pycache__", ignore_errors=True)

    def put_data(self, only_read: Iterable[str], read: Iterable[str]) -> None:
        """Call this after `put_code` for every span, so that no link takes the place of a folder of code.

        What is `only_read` is linked. A file that was `read` is copied if the run may have written it too.
        """
        for name in only_read:
            if (path := self.find(name)) is not None and not name.startswith("~"):
                self._link_all(path, self.place(name))
        if self._now is not None:
            self._link_older(self._now, self.root)
        for name in read:
            path, place = self.find(name), self.place(name)
            if path is None or not path.is_file() or os.path.lexists(place):
                continue
            if self._is_older(path):
                self._link_all(path, place)
            elif self._is_in_scratch(place):
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, place)

    def _is_in_scratch(self, place: Path) -> bool:
        return place.resolve().is_relative_to(self._scratch.resolve())

    def _link_all(self, path: Path, place: Path) -> None:
        if not self._is_in_scratch(place):
            return
        if not os.path.lexists(place):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(path)
        elif disk.is_folder(place) and disk.is_folder(path):
            for name in os.listdir(path):
                self._link_all(path / name, place / name)

    def _is_older(self, path: Path) -> bool:
        """A file that the run wrote is newer, and so is one that has been put in its place since."""
        status = path.stat()
        return max(status.st_mtime, status.st_ctime) < self._older_than

    def _link_older(self, folder: Path, place: Path) -> None:
        """The run may have read these through compiled code, where Perdure does not see it."""
        waiting = [(folder, place, frozenset[str]())]
        for path, target, above in waiting:
            try:
                names, real = os.listdir(path), os.path.realpath(path)
                self._looked_at += len(names)
                is_foreign = path != folder and not {"plan.json", "spec.json"}.isdisjoint(names)
                if not self.has_looked_everywhere or is_foreign or real in above or not self._is_in_scratch(target):
                    continue
                if path != folder and "pyvenv.cfg" in names:
                    self._link_all(path, target)
                    continue
                if self._is_older(path):
                    target.mkdir(parents=True, exist_ok=True)
                for name in set(names) - _NOT_DATA:
                    if (path / name).is_dir():
                        waiting.append((path / name, target / name, above | {real}))
                    elif (path / name).is_file() and self._is_older(path / name):
                        self._link_all(path / name, target / name)
            except PermissionError:
                continue


def present_root(span: Span, beside_the_runs: Path | None, given: Path | None) -> Path | None:
    if given is not None and not given.is_dir():
        raise BadInput(f"--root is {given}, which is not a folder.")
    return next(
        (each.resolve() for each in (given, beside_the_runs, span.original(".")) if each and each.is_dir()), None
    )
