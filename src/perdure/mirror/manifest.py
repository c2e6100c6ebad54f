"""What a run's branch holds. One that is downloaded is trusted in nothing."""

import hashlib
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from perdure.errors import Damaged
from perdure.store.records import FORMAT, check_format

MANIFEST = "manifest.json"
#: The folder of the branch that holds the run's own.
RUN = "run"
MAX_FILES = 10_000
MAX_BYTES = 10_000_000

_PART = re.compile(r"[^./\\:\x00-\x1f\ud800-\udfff][^/\\:\x00-\x1f\ud800-\udfff]{0,254}")


def is_plain(path: str) -> bool:
    """Whether it stays inside a folder on any system, and is not hidden."""
    return len(path) <= 1000 and all(map(_PART.fullmatch, path.split("/")))


def _plain(path: str) -> str:
    if not is_plain(path):
        raise ValueError(f"{path[:200]!r} is not a path inside a run's folder")
    return path


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Saved(BaseModel, frozen=True):
    step: int
    #: The checkpoint, and then the snapshots that it names.
    files: list[str] = Field(min_length=1)


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    #: A mark of each attempt, by which two copies of a run are known to share a history.
    attempts: list[str]
    #: Grows as the run goes on: whether it has finished, its newest checkpoint, and the snapshots evaluated.
    progress: tuple[bool, int, int]
    #: Oldest first.
    checkpoints: list[Saved]
    #: The SHA-256 of each, by its path in the run's folder.
    files: dict[Annotated[str, AfterValidator(_plain)], str] = Field(max_length=MAX_FILES)

    def encoded(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    def hashed(self) -> str:
        return hashlib.sha256(self.encoded()).hexdigest()

    @property
    def step(self) -> int | None:
        return self.checkpoints[-1].step if self.checkpoints else None

    @property
    def standing(self) -> str:
        return f"{'finished' if self.progress[0] else 'saved'} at step {self.progress[1]}"

    def goes_on_from(self, other: "Manifest") -> bool:
        return self.attempts[: len(other.attempts)] == other.attempts and self.progress >= other.progress


def read_manifest(path: Path) -> Manifest:
    if path.stat().st_size > MAX_BYTES:
        raise Damaged("its manifest is over 10 MB, which is the limit")
    try:
        manifest = Manifest.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise Damaged(f"its manifest is damaged: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    check_format(manifest.format, Path(MANIFEST))
    return manifest
