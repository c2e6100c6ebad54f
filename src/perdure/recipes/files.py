"""Files and folders that appear whole or not at all, whenever their writer is killed."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def made_once(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Of the processes that find it missing, one fills it and the others wait."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                shutil.rmtree(partial := folder.with_name(f".{folder.name}.partial"), ignore_errors=True)
                partial.mkdir()
                fill(partial)
                partial.rename(folder)
    return folder
