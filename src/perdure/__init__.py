"""Run a campaign of PyTorch training runs, kill it at any moment, and finish with the same bits."""

import random
from importlib import import_module
from typing import TYPE_CHECKING

from perdure import opened

if TYPE_CHECKING:
    from perdure.campaign.api import Campaign, load
    from perdure.campaign.run import run_campaign
    from perdure.config.missing import missing_data
    from perdure.config.schema import steerable
    from perdure.errors import BadInput, Diverged
    from perdure.results.figures import save_figure
    from perdure.results.record import RunRecord
    from perdure.script.api import log, log_media, loop
    from perdure.trainers.api import fit
    from perdure.training import schedules
    from perdure.training.checkpoint.snapshots import Snapshot, WindowSnapshot
    from perdure.training.data import Batches
    from perdure.training.run import Run
    from perdure.training.stream import Stream
    from perdure.training.update import Updater

__version__ = "0.2.0"

__all__ = [
    "BadInput",
    "Batches",
    "Campaign",
    "Diverged",
    "Run",
    "RunRecord",
    "Snapshot",
    "Stream",
    "Updater",
    "WindowSnapshot",
    "fit",
    "load",
    "log",
    "log_media",
    "loop",
    "missing_data",
    "run_campaign",
    "save_figure",
    "schedules",
    "steerable",
]

# Names are imported on first use, so that `perdure status` never pays for torch.
_HOMES = {
    "BadInput": "errors",
    "Batches": "training.data",
    "Campaign": "campaign.api",
    "Diverged": "errors",
    "Run": "training.run",
    "RunRecord": "results.record",
    "Snapshot": "training.checkpoint.snapshots",
    "Stream": "training.stream",
    "Updater": "training.update",
    "WindowSnapshot": "training.checkpoint.snapshots",
    "fit": "trainers.api",
    "load": "campaign.api",
    "log": "script.api",
    "log_media": "script.api",
    "loop": "script.api",
    "missing_data": "config.missing",
    "run_campaign": "campaign.run",
    "save_figure": "results.figures",
    "steerable": "config.schema",
}

opened.watch_if_in_a_script()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "schedules" and name not in _HOMES:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        drawn = random.getstate()  # Some libraries draw when they are imported, which would change a script's numbers.
        if name == "schedules":
            value = import_module("perdure.training.schedules")
        else:
            value = getattr(import_module(f"perdure.{_HOMES[name]}"), name)
        random.setstate(drawn)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return list(__all__)
