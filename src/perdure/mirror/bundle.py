"""A copy of a run as a kill at this moment would have left it, and the manifest that lists its files."""

import dataclasses
import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from perdure import disk
from perdure.errors import BadInput, Damaged
from perdure.mirror.packs import image_packs, source_packs, write_pack
from perdure.results.record import RunRecord, stored
from perdure.store import files, layout
from perdure.store.checkpoint_header import further_files, read_about
from perdure.store.evaluations import saved_snapshots
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, CheckpointFile, RunFolder
from perdure.store.records import FORMAT, Cause, Heartbeat, Outcome, State, check_format
from perdure.store.source import SourceStore

MANIFEST = "manifest.json"
#: The folder of the branch that holds the run's own.
RUN = "run"
MAX_FILES = 10_000
MAX_BYTES = 10_000_000

_PART = re.compile(r"[^./\\:\x00-\x1f\ud800-\udfff][^/\\:\x00-\x1f\ud800-\udfff]{0,254}")


#: Logs are not uploaded, because programs may print secrets.
_OF_AN_ATTEMPT = (
    layout.START,
    layout.SOURCES,
    layout.PROVENANCE,
    layout.PROGRAM_PROVENANCE,
    layout.EXACTNESS,
    layout.SET_UP,
    layout.PROGRAM,
    layout.JOURNAL,
    layout.METRICS,
    layout.SYSTEM_METRICS,
    layout.LOOSE_METRICS,
    layout.MEDIA_INDEX,
    layout.LOOSE_MEDIA_INDEX,
    layout.SCORES,
    layout.CLOCK,
)


def is_plain(path: str) -> bool:
    """Whether it stays inside a folder on any system, and is not hidden."""
    return len(path) <= 1000 and all(map(_PART.fullmatch, path.split("/")))


def is_frozen(path: str) -> bool:
    return path.startswith(f"{layout.FROZEN}/")


def _plain(path: str) -> str:
    if not is_plain(path):
        raise ValueError(f"{path[:200]!r} is not a path inside a run's folder")
    return path


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Saved(BaseModel, frozen=True):
    step: int
    #: The checkpoint, and then all that it needs: other ranks' files, frozen tensors and snapshots.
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
    def progress_text(self) -> str:
        return f"{'finished' if self.progress[0] else 'saved'} at step {self.progress[1]}"

    def continues(self, other: "Manifest") -> bool:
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


def outline(run: RunRecord, history: History) -> Manifest:
    """The run's manifest, without its files."""
    has_ended = run.state in (State.DONE, State.DIVERGED)  # Another search may go on with a pruned run.
    step = run.step if has_ended else history.resume_step()
    attempts = [f"{start.token}@{start.time!r}" for start in history.starts]
    return Manifest(
        attempts=attempts, progress=(has_ended, step, len(run.window["evaluated"])), checkpoints=[], files={}
    )


class RunBundle:
    """Large files are held by hard links, so the run may prune them meanwhile."""

    def __init__(self, run: RunRecord, staging: Path, *, output: bool, source: bool) -> None:
        self._history = history = stored(run).history()
        self._folder, self._staging = history.run, staging
        self._outline = outline(run, history)
        self.files: dict[str, Path] = {}
        # In the order opposite to that of their writing, so that no file refers to one that the copy lacks.
        attempts = [(evaluation, evaluation.attempts()) for evaluation in history.run.evaluations()]
        attempts.append((history.run, history.attempts))
        outcomes = [self._take_outcome(attempt) for _, some in attempts for attempt in some]
        ended = outcomes[-1] if history.attempts else None
        checkpoints = history.checkpoints() if ended and ended.state.finished else history.resumable()
        self._saved = [self._take_checkpoint(newest) for newest in checkpoints[-1:]]
        for file in saved_snapshots(history).values():
            if file.step not in run.window["evaluated"] and self._saved and file.step <= self._saved[0].step:
                self._take_saved(file.path)
        for folder, some in attempts:
            paths = [folder.spec_file, folder.assumed_file, folder.accepted_file, folder.evaluator_file]
            for path in filter(disk.exists, paths + [attempt / name for attempt in some for name in _OF_AN_ATTEMPT]):
                self._take(path)
        self._packs = image_packs(history)
        if source:
            every = (attempt for _, some in attempts for attempt in some)
            self._packs |= source_packs(every, SourceStore(history.run.campaign))
        for name in files.names_in(history.run.inbox):
            self._take(history.run.inbox / name)
        #: A program that is running may be half way through writing any of its files.
        self._keeps_old_output = output and ended is None
        if output and ended is not None:
            self._take_output(history.run)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()

    def _place(self, path: Path) -> Path:
        if len(self.files) >= MAX_FILES:
            raise BadInput(
                f"the run has over {MAX_FILES:,} files, which is the limit. Set output = false under [mirror]."
            )
        self.files[self._name(path)] = self._staging / str(len(self.files))
        return self.files[self._name(path)]

    def _take(self, path: Path, *, link: bool = False) -> Path:
        place = self._place(path)
        if link:
            try:
                os.link(path, place)
                return place
            except OSError:  # Not every file system has hard links.
                pass
        return shutil.copyfile(path, place)

    def _take_outcome(self, attempt: AttemptFolder) -> Outcome | None:
        """A running attempt is copied as interrupted, so that no other machine waits for its worker."""
        outcome, beat = attempt.outcome(), attempt.heartbeat() or Heartbeat()
        cut_off = Outcome(state=State.INTERRUPTED, cause=Cause.SIGNAL, steps=beat.steps, seconds=beat.seconds)
        self._place(attempt / layout.OUTCOME).write_text(json.dumps(dataclasses.asdict(outcome or cut_off)))
        return outcome

    def _take_checkpoint(self, checkpoint: CheckpointFile) -> Saved:
        paths = self._take_saved(checkpoint.path)
        for key in dict.fromkeys(read_about(self.files[self._name(checkpoint.path)])["snapshots"]):
            paths += self._take_saved(self._history.snapshot(key))
        return Saved(step=checkpoint.step, files=list(dict.fromkeys(map(self._name, paths))))

    def _take_saved(self, path: Path) -> list[Path]:
        """A checkpoint or a snapshot, with the other ranks' files and its frozen tensors."""
        self._take(path, link=True)
        try:
            further = further_files(path)
        except Damaged:
            path.stat()  # It may just have been pruned, which is no damage.
            raise
        for each in further:
            if self._name(each) not in self.files:
                self._take(each, link=True)
        return [path, *further]

    def _take_output(self, run: RunFolder) -> None:
        finished = self._outline.progress[0]
        for _, paths in disk.walk(run.output):
            for path in sorted(paths):
                if is_plain(self._name(path)):
                    self._take(path, link=finished)

    def _take_packs(self, there: dict[str, str]) -> dict[str, str]:
        """Writes only those that the mirror lacks. Returns the checksums of the others."""
        for name, paths in self._packs.items():
            if name not in there and name not in self.files:
                write_pack(paths, self._place(self._folder.path / name))
        return {name: there[name] for name in self._packs if name in there}

    def manifest(self, before: Manifest | None, keep: int) -> Manifest:
        """Includes what is kept from `before` without a new upload: older checkpoints, and perhaps the output."""
        # A file of frozen tensors is named by its content, so it is read once and not at every push.
        known = {name: digest for name, digest in (before.files if before else {}).items() if is_frozen(name)}
        packs = self._take_packs(before.files if before else {})
        own = {name: known.get(name) or sha256(path) for name, path in self.files.items()} | packs
        older: list[Saved] = []
        if before is not None and self._outline.attempts[: len(before.attempts)] == before.attempts:
            step = self._saved[0].step if self._saved else 0
            older = [saved for saved in before.checkpoints if saved.step < step and self._still_counts(saved)]
            older = older[max(0, len(older) + 1 - keep) :]
            kept = {name for saved in older for name in saved.files}
            old_output = (name for name in before.files if self._keeps_old_output and name.startswith("output/"))
            own = {name: before.files[name] for name in (*kept, *old_output) if name in before.files} | own
        return self._outline.model_copy(update={"checkpoints": older + self._saved, "files": dict(sorted(own.items()))})

    def _still_counts(self, saved: Saved) -> bool:
        owners = (segment.attempt for segment in self._history.segments if segment.first < saved.step <= segment.last)
        return any(self._name(attempt.checkpoint(saved.step).path) == saved.files[0] for attempt in owners)
