"""A run's stored source, read back."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from perdure.errors import BadInput, Damaged
from perdure.formatting import listing
from perdure.results.record import RunRecord, stored
from perdure.store.provenance import Made, Provenance, made_by
from perdure.store.source import MAX_FILE_BYTES, SourceStore


@dataclass(frozen=True)
class Span:
    """Steps that one attempt trained, of a run whose source is stored."""

    made: Made
    provenance: Provenance
    store: SourceStore

    def original(self, name: str) -> Path:
        """The absolute path, at training time, of a path that is relative to the project's root."""
        return Path(os.path.abspath(os.path.join(self.provenance.root, name)))

    def contents(self) -> dict[str, bytes]:
        """Raises `Damaged`."""
        found = {name: self._content(name, digest) for name, digest in self.provenance.files.items()}
        if lost := [name for name, content in found.items() if content is None]:
            raise Damaged(
                f"The stored copy of {listing(lost, 8)} is missing or damaged, in {self.store.folder}, "
                f"and {self.provenance.root} does not have that version. A mirror has the source only if the campaign "
                "file has source = true under [mirror]."
            )
        return {name: content for name, content in found.items() if content is not None}

    def _content(self, name: str, digest: str) -> bytes | None:
        """Without a stored copy, as after a pull, the project's own file serves if it has the same checksum."""
        if (content := self.store.read(digest)) is not None:
            return content
        # The second is where the project is if the runs directory is in its default place, runs/<campaign>.
        for path in (self.original(name), self.store.campaign.parent.parent / name):
            with contextlib.suppress(OSError):
                if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
                    content = path.read_bytes()
                    if hashlib.sha256(content).hexdigest() == digest:
                        return content
        return None

    def commit_text(self) -> str:
        made = self.provenance
        if made.commit is None:
            return f"no known commit, since {made.no_commit}"
        remote = f" of {made.remote}" if made.remote else ""
        changes = ", with uncommitted changes" if made.dirty else ""
        return f"commit {made.commit}{remote}{changes}"


def spans_of(run: RunRecord) -> list[Span]:
    """The run's spans, in order of step. Raises `BadInput` unless every attempt has its provenance."""
    folder = stored(run).folder
    made = made_by(stored(run).history()) if folder else []
    if folder is None or not made:
        raise BadInput(f"{run.name} has not saved any training yet, so it has no stored source.")
    if unknown := [each for each in made if each.provenance is None]:
        steps = "" if len(unknown) == len(made) else f" for its steps after {unknown[0].first}"
        raise BadInput(
            f"{run.name} has no stored source{steps}. It was trained by a version of Perdure that stored none, or "
            f"attempt {unknown[0].attempt.number} has lost its provenance file."
        )
    return [Span(each, each.provenance, SourceStore(folder.campaign)) for each in made if each.provenance]


def write_source(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # It may be a link to the user's own file.
    path.write_bytes(content)
    if content.startswith((b"#!", b"\x7fELF")):
        path.chmod(0o755)
