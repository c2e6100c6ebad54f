"""The files and folders of `inputs`: what they hold, and a quick way to tell that this has not changed."""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import xxhash

from perdure import disk
from perdure.config.fingerprints import Source, Sources
from perdure.config.identity import content_digest
from perdure.config.values import canonical

#: What file managers, editors and other tools leave in a folder.
CLUTTER = """
    __pycache__ .DS_Store ._* .AppleDouble .Spotlight-V100 .fseventsd .Trash* .directory .nfs* .snapshot* .zfs .tmp*
    .git* .hg* .svn .dvc* .idea .vscode .ipynb_checkpoints .venv .*cache .*lock* .#* .*.sw?
""".split()  # noqa: SIM905
_IS_CLUTTER = re.compile("|".join(map(fnmatch.translate, CLUTTER))).match


@dataclass(frozen=True)
class Input:
    #: Part of a run's id.
    digest: str
    #: A hash of a folder's hidden files. They are not part of the id, so a change makes a run stale instead.
    hidden: str | None
    #: A hash of the files' names, sizes and times.
    stamp: str


def read_input(path: Path, known: Input | None = None) -> Input:
    """Hash an input. If its files' names, sizes and times match `known`, no file is read."""
    is_folder, stamps, hidden = disk.is_folder(path), xxhash.xxh3_128(), []
    for name, status in _files_under(str(path), "", frozenset()) if is_folder else [("", path.stat())]:
        stamps.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        hidden += [name] if "/." in name else []
    if known is not None and known.stamp == stamps.hexdigest():
        return known
    contents = canonical([[name, content_digest(Path(f"{path}{name}"))] for name in hidden]).encode()
    return Input(content_digest(path), xxhash.xxh3_64_hexdigest(contents) if is_folder else None, stamps.hexdigest())


def _files_under(top: str, inner: str, above: frozenset[str]) -> Iterator[tuple[str, os.stat_result]]:
    real = os.path.realpath(top + inner)
    if real in above:  # A link that leads back up.
        return
    for entry in sorted(os.scandir(top + inner), key=lambda entry: entry.name):
        name = f"{inner}/{entry.name}"
        if _IS_CLUTTER(entry.name) or (entry.name.startswith(".") and not os.access(entry, os.R_OK)):
            continue
        if entry.is_dir():
            yield from _files_under(top, name, above | {real})
        elif entry.is_file():
            yield name, entry.stat()


def hidden_sources(inputs: Mapping[str, Input]) -> Sources:
    folders = {name: each.hidden for name, each in inputs.items() if each.hidden is not None}
    return {f"a hidden file in {name}": Source(path=None, fingerprint=hidden) for name, hidden in folders.items()}
