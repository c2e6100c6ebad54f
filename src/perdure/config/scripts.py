"""The user's code that a command runs, as far as reading its scripts can show."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from perdure.config.fingerprints import Source, Sources, fingerprint

MAX_FILES = 2000
MAX_BYTES = 10_000_000

_SUFFIXES = (".py", ".sh", ".bash", ".R", ".r", ".jl", ".js", ".lua", ".pl", ".rb")
_WORD = re.compile(r"[\w./-]+")


def scripts(command: Sequence[str], root: Path) -> Sources:
    """The scripts that it names, those that a shell script names, and the modules beside them that they import."""
    # A shell's command line is one argument.
    words = [word for argument in command for word in dict.fromkeys([argument, *_WORD.findall(argument[:10_000])])]
    names = _named_in(words, root, [root])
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
            names += _named_in(_WORD.findall(source.decode(errors="replace")), root, [root, path.parent])
    return found


def _is_code(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or (path.parent / "activate").exists()
    return os.path.isfile(path) and not is_installed and path.stat().st_size <= MAX_BYTES


def _named_in(words: list[str], root: Path, folders: list[Path]) -> list[str]:
    names = []
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(_SUFFIXES) and len(word) < 256:
            beside = (os.path.relpath(folder / word.lstrip("/"), root) for folder in folders[1:])
            names += [name for name in (word, *beside) if os.path.isfile(root / name)]
        elif before == "-m":
            names += [os.path.relpath(file, root) for file in _files_of(f"{word}.__main__", root)]
    return names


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
    """With those of its packages."""
    for part in filter(None, module.split(".")):
        yield from filter(os.path.isfile, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part
