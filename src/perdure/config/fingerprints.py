"""Fingerprints of the user's code, which mark a run as stale but are no part of its id."""

import ast
import warnings
from pathlib import Path
from typing import TypedDict

from perdure.config.identity import text_digest


class Source(TypedDict):
    #: Relative to the campaign file's folder. None for a built-in recipe, whose fingerprint is its behaviour version.
    path: str | None
    fingerprint: str


#: By module name, or by path for the scripts of a command.
Sources = dict[str, Source]

#: The fingerprint of a file that was edited while in use. The version used is unknown, so this matches no version.
EDITED = "edited meanwhile"
#: The fingerprints of the Python sources seen so far, by the digest of their text. Parsing a long file is slow.
PARSED: dict[str, str] = {}
_SAMPLED = "sampled "
_PIECE = 1 << 16


def fingerprint(source: bytes, name: str) -> str:
    """A hash of a source file. For Python, it ignores comments, docstrings and layout."""
    digest = text_digest(source)
    if not name.endswith(".py"):
        return digest
    if digest not in PARSED:
        PARSED[digest] = _of_python(source)
    return PARSED[digest]


def _of_python(source: bytes) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        for node in ast.walk(tree):
            has_docstring = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
            if has_docstring and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
                del node.body[0]  # type: ignore[attr-defined]
        # Unlike ast.dump, this spelling does not change whenever Python adds a field to a node.
        return text_digest(ast.unparse(tree).encode(errors="backslashreplace"))
    except (SyntaxError, ValueError, RecursionError):
        return text_digest(source)


def sampled_fingerprint(path: Path, count: int = 64) -> str:
    """Of a data file: its size, and `count` evenly spaced pieces of 64 kB, which cover all of a small file."""
    size, pieces = path.stat().st_size, []
    with path.open("rb") as file:
        for number in range(count):
            file.seek(max(number * _PIECE, number * (size - _PIECE) // (count - 1)))
            pieces.append(file.read(_PIECE))
    return f"{_SAMPLED}{size} {text_digest(b''.join(pieces))}"


def with_edits(before: Sources, now: Sources) -> Sources:
    edited = {name for name, source in before.items() if now.get(name, source) != source}
    return before | {name: Source(path=before[name]["path"], fingerprint=EDITED) for name in edited}


class CurrentCode:
    """The code as it is now, read without importing it."""

    def __init__(self, root: Path | None, planned: Sources) -> None:
        """Without a `root`, as when the runs were moved away from the code, the plan's fingerprints are used."""
        self._root = root
        self._planned = planned
        self._read: dict[tuple[str, bool], str] = {}

    def changes(self, recorded: Sources) -> dict[str, str]:
        """The present fingerprint of each recorded source that has changed."""
        now = {name: self._fingerprint(name, source) for name, source in recorded.items()}
        return {name: value for name, value in now.items() if value != recorded[name]["fingerprint"]}

    def _fingerprint(self, name: str, recorded: Source) -> str:
        latest = self._planned.get(name, recorded)
        path = latest["path"]
        if path is None or self._root is None:
            return latest["fingerprint"]
        file, is_data = self._root / path, latest["fingerprint"].startswith(_SAMPLED)
        if (key := (path, is_data)) not in self._read:
            try:
                self._read[key] = sampled_fingerprint(file) if is_data else fingerprint(file.read_bytes(), path)
            except OSError:
                self._read[key] = "missing"
        return self._read[key]
