"""The user's code that a command runs, as far as reading its scripts can show."""

import ast
import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from perdure import disk
from perdure.config.fingerprints import Source, Sources, fingerprint

MAX_FILES = 2000
MAX_BYTES = 10_000_000
#: How many names are looked through for a script whose folder is not known.
MAX_SEARCHED = 20_000

_SUFFIXES = (".py", ".sh", ".bash", ".R", ".r", ".jl", ".js", ".lua", ".pl", ".rb", ".awk")
#: A folder with one of these holds runs or installed packages.
_NOT_THE_USERS = frozenset({"plan.json", "spec.json", "pyvenv.cfg", "conda-meta", ".package-lock.json"})
_WORD = re.compile(r"[\w./-]+")


def scripts(command: Sequence[str], root: Path) -> Sources:
    """The scripts that it names, those that a shell script names, and the modules beside them that they import."""
    # A shell's command line is one argument.
    words = [word for argument in command for word in dict.fromkeys([argument, *_WORD.findall(argument[:10_000])])]
    project = _Project(root)
    names = project.named_in(words, root)
    names += [command[0]] if os.sep in command[0] and not os.path.isabs(command[0]) else []
    tops = [root, *dict.fromkeys((root / name).parent for name in names)]
    found: Sources = {}
    seen = set()
    for name in names:
        path = Path(os.path.normpath(root / name))
        if path in seen or len(found) >= MAX_FILES or not _is_code(path):
            continue
        seen.add(path)
        source = path.read_bytes()
        found[name] = Source(path=name, fingerprint=fingerprint(source, name))
        if name.endswith(".py"):
            names += [os.path.relpath(file, root) for file in _imported_by(source, path, [*tops, path.parent])]
        elif name.endswith(_SUFFIXES) or source.startswith(b"#!"):
            names += project.named_in(_WORD.findall(source.decode(errors="replace")), path.parent)
    return found


def _is_file(path: Path) -> bool:
    """A word may be any path. A file that this user cannot access is not one that the command runs."""
    with contextlib.suppress(PermissionError):
        return disk.is_file(path)
    return False


def _is_code(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or _is_file(path.parent / "activate")
    return _is_file(path) and not is_installed and path.stat().st_size <= MAX_BYTES


class _Project:
    """Finds the files that a shell's words stand for. One too many does less harm than one too few."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def named_in(self, words: list[str], beside: Path) -> list[str]:
        names, moves = [], "cd" in words or "pushd" in words
        for before, word in zip(["", *words], words, strict=False):
            is_module, found = before in ("-m", "import"), []
            if len(word) >= 256:
                continue
            if is_module:
                found = [os.path.relpath(file, self._root) for file in _files_of(f"{word}.__main__", self._root)]
                word = f"{word.replace('.', '/')}.py"
            elif word.endswith(_SUFFIXES) or "/" in word:
                places = dict.fromkeys([word, os.path.relpath(beside / word.lstrip("/"), self._root)])
                found = [name for name in places if self._is_script(name)]
            # A variable or a change of folder hides where it is.
            if word.endswith(_SUFFIXES) and (moves or not found):
                found += self._by_name.get(os.path.basename(word), [])
            names += found
        return names

    def _is_script(self, name: str) -> bool:
        path = self._root / name
        if name.endswith(_SUFFIXES) or not _is_file(path):
            return _is_file(path)
        with contextlib.suppress(OSError), path.open("rb") as file:
            return not os.path.isabs(name) and file.read(2) == b"#!"
        return False

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        waiting, looked_at = [self._root], 0
        for folder in waiting:
            with contextlib.suppress(OSError), os.scandir(folder) as listed:
                entries = list(itertools.islice(listed, MAX_FILES))
                if _NOT_THE_USERS.isdisjoint(entry.name for entry in entries) or folder == self._root:
                    for entry in sorted(entries, key=lambda entry: entry.name):
                        if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                            waiting.append(Path(entry))
                        elif entry.name.endswith(_SUFFIXES):
                            found.setdefault(entry.name, []).append(os.path.relpath(entry, self._root))
                looked_at += len(entries)
            if looked_at > MAX_SEARCHED:
                break
        return found


def _imported_by(source: bytes, path: Path, tops: list[Path]) -> Iterator[Path]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module, level = getattr(node, "module", None), getattr(node, "level", 0)
            for top in path.parents[level - 1 : level] if level else dict.fromkeys(tops):
                for alias in node.names:
                    yield from _files_of(f"{module}.{alias.name}" if module else alias.name, top)


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """The files of a module and of the packages that contain it."""
    for part in filter(None, module.split(".")):
        yield from filter(_is_file, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part
