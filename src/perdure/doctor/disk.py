"""What the runs directory needs from its file system, tested with the store's own functions."""

import contextlib
import mmap
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import psutil

from perdure.doctor.report import Check
from perdure.errors import out_of_room
from perdure.formatting import duration
from perdure.store import files
from perdure.store.status import SILENCE_SECONDS

ELSEWHERE = "Use --dir to keep the runs on a POSIX file system, such as a local disk, NFS or Lustre."
#: The checks without which no run can be stored.
ESSENTIAL = ("writes", "claims", "appends")

MEGABYTES = 16
CLAIMANTS = 8
#: A script takes its own files for edited, or misses an edit, if the clocks are further apart than this.
SKEW_SECONDS = 2.0
_IN_MEMORY = ("tmpfs", "ramfs")


def describe(folder: Path) -> str:
    return f"{file_system(folder)}, {shutil.disk_usage(folder).free / 1e9:,.1f} GB free"


def file_system(folder: Path) -> str:
    """Its type alone, since the name of its server is nothing for a bug report."""
    above = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
    # Of several at one place, the last is on top.
    return max(reversed(above), key=lambda each: len(each.mountpoint)).fstype if above else "unknown"


def check_disk(parent: Path) -> list[Check]:
    """Each check works in a new folder inside `parent`, which it removes."""
    checks = []
    for name, (check, tried) in _CHECKS.items():
        try:
            with files.scratch_folder(parent) as folder:
                checks.append(check(folder))
        except OSError as error:
            fix = "Free some disk space, or use --dir to keep the runs elsewhere." if out_of_room(error) else ELSEWHERE
            checks.append(Check.failed(name, f"{tried} failed: {error.strerror or error}", fix))
    if (kind := file_system(parent)) in _IN_MEMORY:
        checks.append(Check.note("restarts", f"{kind} is in memory, so a reboot loses every run", ELSEWHERE))
    return checks


def _writes(folder: Path) -> Check:
    path, block = folder / "checkpoint", os.urandom(1 << 20)
    files.write_file(path, [b"the one before"])
    began = time.monotonic()
    files.write_file(path, [block] * MEGABYTES)
    rate = MEGABYTES / (time.monotonic() - began)
    if path.read_bytes() != block * MEGABYTES or os.listdir(folder) != [path.name]:
        return Check.failed("writes", "a file that was renamed over another does not read back as written", ELSEWHERE)
    return Check.ok("writes", f"a file is synced, renamed over another and read back; {rate:,.0f} MB/s")


def _claims(folder: Path) -> Check:
    """Race for a name, as workers do to claim an attempt. The name is as long and odd as a run's can be."""
    prize = folder / f"{'lr=0.1_a@b_' * 7}-{'0' * 16}"

    def claim(token: int) -> bool:
        try:
            with files.new_folder(prize) as prepared:
                files.write_file(prepared / f"{token}.json", [b"{}"])
        except OSError:
            if not prize.is_dir():
                raise
            return (prize / f"{token}.json").exists()  # NFS can report failure for a rename that happened.
        return True

    with ThreadPoolExecutor(CLAIMANTS) as pool:
        won = list(pool.map(claim, range(CLAIMANTS)))
    winners = [f"{token}.json" for token, has_won in enumerate([*won, claim(CLAIMANTS)]) if has_won]
    if len(winners) != 1 or os.listdir(prize) != winners:
        found = f"{len(winners)} of {CLAIMANTS + 1} folders were renamed to one name, so two workers could share a run"
        return Check.failed("claims", found, ELSEWHERE)
    return Check.ok("claims", f"of {CLAIMANTS + 1} folders that are renamed to one name, exactly one gets it")


def _appends(folder: Path) -> Check:
    path, written = folder / "metrics.jsonl", b""
    for row in (b"first\n", b"second\n"):
        descriptor = files.open_for_append(path)
        try:
            files.write_all(descriptor, row)
            os.fsync(descriptor)
            written += row
            if path.read_bytes() != written:
                return Check.failed("appends", "a synced row cannot be read while its file is open", ELSEWHERE)
        finally:
            os.close(descriptor)
    return Check.ok("appends", "a synced row can be read while its file is open")


def _hard_links(folder: Path) -> Check:
    files.write_file(first := folder / "first", [b"weights"])
    try:
        os.link(first, second := folder / "second")
    except OSError as error:
        found = f"not supported ({error.strerror}), so tensors that do not change are copied for each run"
        return Check.note("hard links", f"{found}. That takes more space, and changes no result")
    first.unlink()
    if second.read_bytes() != b"weights":
        return Check.failed("hard links", "a link lost its content when the other name was deleted", ELSEWHERE)
    return Check.ok("hard links", "tensors that do not change can be stored once")


def _mapping(folder: Path) -> Check:
    files.write_file(path := folder / "mapped", [b"weights"])
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
            content = mapped.read()
    except OSError as error:
        return Check.note("mmap", f"not supported ({error.strerror}), so a resume reads its checkpoint into memory")
    if content != b"weights":
        return Check.failed("mmap", "a mapped file does not show what was written", ELSEWHERE)
    return Check.ok("mmap", "a resume can map its checkpoint into memory")


def _locks(folder: Path) -> Check:
    users = "Runs do not depend on locks, but mirrors and scripts that start at the same time do"
    fix = "Mount the file system with locks: with flock on Lustre, and without nolock on NFS."
    try:
        with filelock.FileLock(folder / "lock", timeout=5):
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(folder / "lock", timeout=0):
                return Check.failed("locks", f"a lock was acquired twice at the same time. {users}", fix)
            return Check.ok("locks", "a lock can be acquired only once at a time")
    except (OSError, NotImplementedError) as error:
        return Check.failed("locks", f"a file cannot be locked ({error}). {users}", fix)


def _clock(folder: Path) -> Check:
    before = time.time()
    files.write_file(path := folder / "heartbeat", [b"now"])
    stamped, after = path.stat().st_mtime, time.time()
    skew = max(before - stamped, stamped - after)
    if skew <= SKEW_SECONDS:
        return Check.ok("clock", "a new file's time agrees with this machine's clock")
    found = f"a new file's time is {duration(skew)} {'behind' if stamped < before else 'ahead of'} this machine's clock"
    fix = "Synchronize the clocks of this machine and the file server with NTP."
    if skew < SILENCE_SECONDS / 2:
        return Check.note("clock", f"{found}, so a script may misjudge whether a file was edited as it started", fix)
    return Check.failed("clock", f"{found}, so status can misjudge whether runs on other machines are alive", fix)


#: Each with what it tries, for an error that it does not expect.
_CHECKS: dict[str, tuple[Callable[[Path], Check], str]] = {
    "writes": (_writes, f"writing {MEGABYTES} MB, syncing it and renaming it over another file"),
    "claims": (_claims, "renaming a folder"),
    "appends": (_appends, "appending to a file and reading it while it is open"),
    "hard links": (_hard_links, "making a file to link to"),
    "mmap": (_mapping, "making a file to map"),
    "locks": (_locks, "making a file to lock"),
    "clock": (_clock, "making a file to read its time"),
}
