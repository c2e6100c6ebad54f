"""Durable writes: after a crash or a power cut, a file is either whole or absent."""

import contextlib
import errno
import json
import os
import shutil
import socket
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from perdure import disk, processes
from perdure.disk import retried as retried
from perdure.errors import Damaged, out_of_room

Bytes = bytes | memoryview

_TEMPORARY = ".tmp-"
_BINARY = getattr(os, "O_BINARY", 0)


def _name_the_folder(error: BaseException, temporary: Path) -> None:
    """A temporary file's name would tell the user nothing."""
    if isinstance(error, OSError) and str(error.filename) == str(temporary):
        cause = "it has been moved or deleted" if error.errno == errno.ENOENT else error.strerror
        error.strerror, error.filename = f"A folder cannot be written to ({cause})", str(temporary.parent)
        del error.filename2


def temporary_beside(path: Path) -> Path:
    """A unique name that says who made it, so that `sweep` can tell when it was abandoned."""
    return path.with_name(f"{_own_prefix()}{os.getpid()}-{os.urandom(6).hex()}")


def _own_prefix() -> str:
    return f"{_TEMPORARY}{zlib.crc32(socket.gethostname().encode()):08x}-"


def write_file(path: Path, chunks: Iterable[Bytes], *, durable: bool = True) -> None:
    """Write a temporary file, fsync, rename, and fsync the folder."""
    temporary = temporary_beside(path)
    try:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)
        try:
            for chunk in chunks:
                write_all(descriptor, chunk)
            if durable:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        _name_the_folder(error, temporary)
        raise
    if durable:
        sync(path.parent)


def write_all(descriptor: int, data: Bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | _BINARY, 0o666)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, durable."""
    if not processes.POSIX and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if processes.POSIX else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for parent, found in disk.walk(folder):
        for path in (*found, parent):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                sync(path)


def make_folder(path: Path) -> None:
    if not disk.is_folder(path):
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Prepare a folder under another name, then rename it. That fails if `path` is already a folder with files."""
    with scratch_folder(path.parent) as prepared:
        yield prepared
        os.rename(prepared, path)
    sync(path.parent)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """On the same file system, so that what is made in it can be renamed into place."""
    scratch = temporary_beside(parent / "scratch")
    try:
        scratch.mkdir()
        yield scratch
    except OSError as error:
        _name_the_folder(error, scratch)
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, data: Any, *, durable: bool = True) -> None:
    write_file(path, [json.dumps(data, default=vars).encode() + b"\n"], durable=durable)


@retried
def read_json(path: Path | str) -> Any:
    """None if there is no such file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return json.loads(file.read())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def read_table(path: Path | str) -> dict[str, Any] | None:
    """For a file that Perdure can do without: None if it is missing or damaged."""
    try:
        found = read_json(path)
    except Damaged:
        return None
    return found if isinstance(found, dict) else None


@retried
def size_of(path: Path | str) -> int:
    """0 if there is no such file."""
    try:
        return os.stat(path).st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


@retried
def tail_of(path: Path | str, size: int) -> bytes:
    """The last `size` bytes. A file that is not there has none."""
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.readall()[:size]
    except FileNotFoundError:
        return b""


def tail(path: Path, size: int) -> bytes:
    """Like `tail_of`, but empty if the file cannot be read. Use it only for display."""
    try:
        return tail_of(path, size)
    except OSError:
        return b""


def last_line(log: Path) -> str:
    return tail(log, 4096).decode(errors="replace").strip().rpartition("\n")[2][-300:]


@retried
def names_in(folder: Path | str) -> list[str]:
    """Without temporary and hidden files. A folder that is not there yet is empty."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def _temporaries(folder: Path) -> list[Path]:
    """Those in a folder that cannot be listed are left for later."""
    try:
        return [folder / name for name in os.listdir(folder) if name.startswith(_TEMPORARY)]
    except OSError:
        return []


def abandoned(folder: Path) -> list[Path]:
    """The half-written files and folders of dead processes, and those that are over a day old."""
    found = []
    for path in _temporaries(folder):
        with contextlib.suppress(OSError):
            pid = path.name.removeprefix(_own_prefix()).partition("-")[0]
            dead = pid.isdecimal() and not processes.is_running(int(pid))
            found += [path] if dead or time.time() - path.stat().st_mtime > 86_400 else []
    return found


def sweep(folder: Path, *, shared: bool = False) -> None:
    """Delete half-written files. Where others may be writing, only those that are `abandoned`."""
    for path in abandoned(folder) if shared else _temporaries(folder):
        with contextlib.suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def has_room(folder: Path, size: int = 0) -> bool:
    """Whether `size` bytes and a little more fit. It really writes them, since free space says nothing of a quota."""
    size += 1 << 17
    probe = temporary_beside(folder / "probe")
    block = os.urandom(1 << 16)  # Zeros would compress to nothing on some file systems.
    try:
        if shutil.disk_usage(folder).free < size:
            return False
        write_file(probe, (block for _ in range(0, size, len(block))))
    except OSError as error:
        if out_of_room(error):
            return False
        raise
    probe.unlink(missing_ok=True)
    return True
