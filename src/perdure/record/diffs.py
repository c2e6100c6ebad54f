"""`perdure status --diff`: what has made runs stale, as diffs from their stored source to the files as they are now."""

import difflib
import os
from collections.abc import Iterator
from pathlib import Path

from perdure.formatting import listing
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, stored
from perdure.store import source
from perdure.store.provenance import made_by
from perdure.store.reads import describe_source
from perdure.store.source import SourceStore

#: A file with more lines is only said to have changed, since comparing takes quadratic time at worst.
MAX_LINES = 20_000


def stale_diffs(index: RunIndex) -> Iterator[str]:
    """Yields each change once, under the names of the runs that it made stale."""
    root = index.plan.find_root(index.file) if index.plan and index.file else None
    runs: dict[tuple[str, str | None], list[str]] = {}
    for run in (run for run in index if run.stale):
        for change in _changes(run) or [("the run that it starts from", None)]:
            runs.setdefault(change, []).append(run.name)
    for (name, digest), names in runs.items():
        yield f"# {listing(names, 5, '; ')}"
        then = SourceStore(index.folder.path).read(digest) if digest else None
        if then is None or root is None:
            yield f"{name} has changed. No copy of it is stored, so there is no diff."
        else:
            yield from _diff(name, then, root / name)
    if not runs:
        yield "No run is stale."


def _changes(run: RunRecord) -> list[tuple[str, str | None]]:
    """The path and the stored copy of each source file that has changed since the run used it."""
    found: dict[tuple[str, str | None], None] = {}
    on_disk = stored(run)
    made = made_by(on_disk.history()) if on_disk.folder else []
    for name in on_disk.unaccepted:
        users = [(each, used) for each in made if (used := each.attempt.sources().get(name))]
        for each, used in users:
            if used["fingerprint"] != on_disk.changes[name]:
                path = os.path.normpath(used["path"]) if used["path"] else describe_source(name)
                found[path, each.provenance.files.get(path) if each.provenance else None] = None
        if not users:
            found[describe_source(name), None] = None
    return list(found)


def _diff(name: str, then: bytes, path: Path) -> Iterator[str]:
    if not path.is_file():
        yield f"{name} no longer exists."
        return
    with path.open("rb") as file:
        now = file.read(source.MAX_FILE_BYTES + 1)
    old, new = (each.decode("utf-8-sig", errors="replace").splitlines() for each in (then, now))
    if b"\0" in then + now or max(len(old), len(new)) > MAX_LINES:
        yield f"{name} has changed. It is not text, or has over {MAX_LINES:,} lines, so there is no diff."
    elif old == new:
        yield f"{name} was edited while the run was using it."
    else:
        yield from difflib.unified_diff(old, new, f"{name} (as trained)", f"{name} (now)", lineterm="")
