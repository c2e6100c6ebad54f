"""Kills its process at its Nth write, fsync, rename or delete in the store, as a power cut would.

A write is torn in half, and metric rows that were never synced are lost. In a worker, N is the run's tag, and each of
the run's first two attempts dies. In a driver, N is $CRASH_AT.
"""

import os
import re
import signal
import threading
from pathlib import Path

importer = os.getpid()
count = 0
synced = {}
lock = threading.RLock()


def crash_point(path):
    if "CRASH_AT" in os.environ:
        return int(os.environ["CRASH_AT"]) if os.getpid() == importer else None
    match = re.search(r".*/tag=(\d+)-\w+", path)
    return int(match[1]) if match and len(list(Path(match[0]).glob("crashed-*"))) < 2 else None


def watched(name):
    real = getattr(os, name)

    def call(target, *rest, **options):
        global count
        path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)
        if "/runs" not in path or threading.current_thread().name == "perdure-heartbeat":
            return real(target, *rest, **options)
        with lock:
            count += 1
            if path.endswith(".jsonl"):
                synced[path] = (
                    os.path.getsize(path) if name == "fsync" and count != crash_point(path) else synced.get(path, 0)
                )
            if count == crash_point(path):
                if name == "write":
                    real(target, rest[0][: len(rest[0]) // 2])
                for file, size in synced.items():
                    os.truncate(file, size)
                if match := re.search(r".*/tag=\d+-\w+", path):
                    Path(match[0], f"crashed-{os.getpid()}").write_text(name)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(target, *rest, **options)

    setattr(os, name, call)


for name in ("write", "fsync", "rename", "replace", "unlink"):
    watched(name)
