"""Which drivers are at work in a runs directory. Nothing that is trained depends on it: it is for `perdure clean`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from perdure.processes import Process
from perdure.store import files
from perdure.store.layout import CampaignFolder

_PREFIX = ".driver-"


@contextlib.contextmanager
def at_work(campaign: CampaignFolder) -> Iterator[None]:
    path = campaign.path / f"{_PREFIX}{os.urandom(6).hex()}"
    with contextlib.suppress(OSError):
        for other, process in _marks(campaign):
            if process.is_alive() is False:
                other.unlink(missing_ok=True)
        files.write_json(path, Process.current(), durable=False)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def is_driven_from_here(campaign: CampaignFolder) -> bool:
    return any(process.is_alive() for _, process in _marks(campaign))


def _marks(campaign: CampaignFolder) -> Iterator[tuple[Path, Process]]:
    for path in campaign.path.glob(f"{_PREFIX}*"):
        with contextlib.suppress(msgspec.ValidationError):
            yield path, msgspec.convert(files.read_table(path), Process)
