"""Reading what another machine has written. NFS keeps saying that a name is missing for a while after it is made."""

import contextlib
import os
from pathlib import Path

from perdure import disk
from perdure.store.layout import AttemptFolder, RunFolder

#: By default, NFS caches a missing name for up to 60 s.
CACHE_SECONDS = 75.0


def look_again(folder: Path) -> None:
    """Opening a folder makes NFS ask the server whether it has changed, unless it is mounted with `nocto`."""
    with contextlib.suppress(OSError):
        os.scandir(folder).close()


def is_there(path: Path) -> bool:
    if disk.exists(path):
        return True
    if path.parent != path and is_there(path.parent):
        look_again(path.parent)
    return disk.exists(path)


def last_attempts(run: RunFolder) -> list[AttemptFolder]:
    """The last attempt of the run's training, of each replay and of each evaluation."""
    return [attempt for folder in (run, *run.replays(), *run.evaluations()) for attempt in folder.attempts()[-1:]]
