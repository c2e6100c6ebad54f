"""Making a fork's folder. It takes copies of all that it needs, so that it outlives any change to its parent."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from perdure.config.fingerprints import Sources
from perdure.config.values import canonical
from perdure.processes import Process
from perdure.store import claims, files, frozen, layout, provenance
from perdure.store.exactness import Checked, read_checked
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, CheckpointFile, RunFolder
from perdure.store.media import copy_media
from perdure.store.metrics import Row, read_rows
from perdure.store.records import Cause, Outcome, Spec, Start, State

#: The token of a first attempt that is a copy of a parent's.
INHERITED = "inherited"


def rows_up_to(history: History, step: float, *, system: bool = False) -> Iterator[Row]:
    return itertools.takewhile(lambda row: row["step"] <= step, read_rows(history, system=system))


def rows_digest(history: History, step: int) -> tuple[int, str]:
    """The last step up to `step` that has a row, and a hash of the rows so far."""
    digest, last = xxhash.xxh3_64(), 0
    for row in rows_up_to(history, step):
        digest.update(canonical(row).encode())
        last = row["step"]
    return last, digest.hexdigest()


def with_origin(spec: Spec, parent: History, parent_id: str) -> Spec:
    """The spec with its parent, and a hash of the parent's rows to check a replay against."""
    rows_until, rows = rows_digest(parent, step := spec.identity.forked_at)
    return dataclasses.replace(spec, parent={"id": parent_id, "step": step, "rows_until": rows_until, "rows": rows})


def inherit(parent: History, step: int, fork: RunFolder) -> None:
    """Give a new run its parent's newest checkpoint up to `step`, as a first attempt. The rest is left to replay."""
    for checkpoint in reversed([checkpoint for checkpoint in parent.checkpoints() if checkpoint.step <= step]):
        try:
            _copy(parent, checkpoint, fork)
            return
        except FileNotFoundError:  # A running parent has just pruned it.
            shutil.rmtree(fork.attempt(1).path, ignore_errors=True)


def _copy(parent: History, checkpoint: CheckpointFile, fork: RunFolder) -> None:
    step = checkpoint.step
    segments = [segment for segment in parent.segments if segment.first < step]
    last, program = segments[-1].start, segments[-1].attempt.program()
    warnings = [warning for segment in segments for warning in segment.start.warnings]
    start = Start(
        token=INHERITED,
        owner=Process.current(),
        time=time.time(),
        resumed=0,
        environment=last.environment | (program.environment if program else {}),
        warnings=warnings,
    )
    attempt = claims.claim(fork, 1, start)
    assert attempt is not None
    saved = layout.saved_in(checkpoint.path.parent).get(layout.stem_of(checkpoint.path), [])
    _copy_saved([checkpoint.path, *filter(layout.rank_of, saved)], attempt.checkpoint(step).path)
    sources: Sources = {}
    for segment in reversed(segments):
        sources |= segment.attempt.sources(expected=True)
        _copy_snapshots(segment.attempt, min(step, segment.last), attempt)
    for name in files.names_in(parent.run.frozen):
        if not frozen.link(parent.run.frozen / name, fork.frozen / name):
            with contextlib.suppress(FileNotFoundError):
                _copy_file(parent.run.frozen / name, fork.frozen / name)
    for name, system in ((layout.METRICS, False), (layout.SYSTEM_METRICS, True)):
        files.write_file(attempt / name, _chunks(rows_up_to(parent, step, system=system)))
    if not fork.is_replay:
        copy_media(parent, step, fork, attempt)
    files.write_json(attempt / layout.SOURCES, sources)
    if made := provenance.inherited(parent, step):
        files.write_json(attempt / layout.PROVENANCE, made)
    with contextlib.suppress(FileNotFoundError):
        _copy_file(segments[-1].attempt / layout.SET_UP, attempt / layout.SET_UP)
    if findings := [finding for segment in segments for finding in read_checked(segment.attempt).findings]:
        files.write_json(attempt / layout.EXACTNESS, Checked(findings=findings))
    outcome = Outcome(state=State.INTERRUPTED, cause=Cause.FORK, step=step, findings=len(findings))
    files.write_json(attempt / layout.OUTCOME, outcome)


def _copy_snapshots(source: AttemptFolder, last: float, target: AttemptFolder) -> None:
    """Copy snapshots up to `last`. The fork's first save deletes any that its checkpoint does not refer to."""
    for key, paths in layout.saved_in(source / layout.SNAPSHOTS).items():
        if int(key.partition("-")[0]) <= last:
            with contextlib.suppress(FileNotFoundError):
                _copy_saved(paths, target.snapshot(key))


def _copy_saved(paths: list[Path], target: Path) -> None:
    """Rank 0's file is the first to be pruned, so if it is still there at the end, the list was whole."""
    for path in reversed(paths):
        _copy_file(path, layout.rank_file(target, layout.rank_of(path)))


def _copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as file:
        files.write_file(target, iter(lambda: file.read(1 << 22), b""))


def _chunks(rows: Iterator[Row]) -> Iterator[bytes]:
    while some := list(itertools.islice(rows, 4096)):
        yield "".join(json.dumps(row) + "\n" for row in some).encode()
