"""Where recipes keep what they can make again."""

import os
from collections.abc import Iterable
from pathlib import Path

import xxhash


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perdure"
    return Path(os.environ.get("PERDURE_CACHE") or default) / name


def stamp_of(files: Iterable[Path]) -> str:
    """A cache key for these files. It changes with any file's path, size or modification time."""
    digest = xxhash.xxh3_64()
    for file in files:
        status = file.stat() if file.exists() else file.lstat()
        digest.update(ascii((os.path.abspath(file), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
