"""The copies of the user's source files. A campaign has each once, in a file that is named by its content."""

import hashlib
import re
from pathlib import Path

from perdure.errors import Damaged
from perdure.store import files, layout

#: For one file, and for all of one attempt's.
MAX_FILE_BYTES = 10_000_000
MAX_BYTES = 100_000_000
MAX_FILES = 2000

COPY_NAME = re.compile("[0-9a-f]{64}")


class SourceStore:
    def __init__(self, campaign: Path) -> None:
        self.campaign = campaign
        self.folder = campaign / layout.SOURCE

    def path(self, digest: str) -> Path:
        if not COPY_NAME.fullmatch(digest):
            raise Damaged(f"{digest[:80]!r} is not the name of a stored source file")
        return self.folder / digest

    def keep(self, content: bytes) -> str:
        """Store the content durably, and return its SHA-256. A damaged copy is written again."""
        path = self.path(hashlib.sha256(content).hexdigest())
        if not (files.size_of(path) == len(content) > 0 and path.read_bytes() == content):
            files.make_folder(self.folder)
            files.write_file(path, [content])
        return path.name

    def read(self, digest: str) -> bytes | None:
        """None if it is missing or damaged."""
        try:
            content = self.path(digest).read_bytes()
        except FileNotFoundError:
            return None
        return content if hashlib.sha256(content).hexdigest() == digest else None
