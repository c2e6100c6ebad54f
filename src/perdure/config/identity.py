"""What makes two runs the same run."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import xxhash

from perdure import disk
from perdure.config.values import KeyPath, Values, canonical, holds, lookup, merge, nest

ID_LENGTH = 16


class Era(TypedDict):
    """A part of a fork's history that one of its ancestors trained."""

    until: int
    #: The ancestor's first config, and the step and values of each change to it.
    config: Values
    changes: list[Any]
    #: The digests of the inputs in this era and earlier ones. Present only if the next era has different inputs.
    inputs: NotRequired[dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Everything that a run's id is a hash of."""

    function: str | None
    command: list[str] | None
    config: Values
    seed: int
    fold: int | None
    folds: int | None
    patience: int | None
    #: The goal, only where `patience` makes it decide when the run ends.
    stopping_goal: str | None
    inputs: dict[str, str]
    lineage: list[Era] | None = None
    #: The id of the run that it comes after.
    after: str | None = None
    #: For an experiment's fork, the step at which its loop ends.
    last_step: int | None = None

    @property
    def forked_at(self) -> int:
        return self.lineage[-1]["until"] if self.lineage else 0

    def last_fork(self, step: int) -> int | None:
        """The latest fork point up to `step`. While a fork replays an ancestor, this is the ancestor's fork point."""
        return max((era["until"] for era in self.lineage or [] if era["until"] <= step), default=None)

    def hashed(self) -> str:
        # Unset parts are left out, so that a later version can add one and keep every id.
        parts = {name: value for name, value in vars(self).items() if value is not None}
        return hashlib.sha256(canonical(parts).encode()).hexdigest()[:ID_LENGTH]


def complete(config: Values, assumed: Values, fields: list[KeyPath], defaults: Values) -> tuple[Values, Values]:
    """An older run's config with the fields that were added since, and what it is now assumed to have had.

    `fields` are today's, outer ones first, and `defaults` are by dotted name. What was assumed once stays.
    """
    assumed = dict(assumed)
    for path in fields:
        name = ".".join(path)
        if isinstance(lookup(config, path[:-1]), dict) and not holds(config, path):
            if name in defaults:
                assumed.setdefault(name, defaults[name])
            if name in assumed:
                config = merge(config, nest(path, assumed[name]))
    return config, assumed


def text_digest(raw: bytes) -> str:
    """The same for text that differs only in its line ends."""
    return xxhash.xxh3_64_hexdigest(raw.replace(b"\r\n", b"\n"))


def content_digest(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of a folder's files. Hidden files and caches do not count."""
    if not disk.is_folder(path):
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    digest = xxhash.xxh3_128()
    for file in _files_under(path, frozenset()):
        digest.update(canonical([file.relative_to(path).as_posix(), content_digest(file)]).encode())
    return digest.hexdigest()


def _files_under(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:  # A link that leads back up.
        return
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if disk.is_folder(entry):
            yield from _files_under(entry, above | {real})
        elif disk.is_file(entry):
            yield entry
