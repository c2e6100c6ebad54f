"""Whether the code that made a result has changed since, and what `--stale` does about it."""

import contextlib
from collections.abc import Iterable
from typing import Literal

from perdure.config.fingerprints import CurrentCode, Sources
from perdure.errors import BadInput, Damaged
from perdure.store import files
from perdure.store.evaluations import Window, evaluator_sources
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.status import ending

OnStale = Literal["keep", "rerun", "accept"]


def _changes(used: Iterable[Sources], code: CurrentCode) -> dict[str, str]:
    """The sources that have changed, by their present fingerprints."""
    return {name: now for sources in used for name, now in code.changes(sources).items()}


def is_stale(folder: RunFolder, used: Iterable[Sources], code: CurrentCode) -> bool:
    changes = _changes(used, code)
    return bool(changes) and not changes.items() <= (files.read_json(folder.accepted_file) or {}).items()


def accept(folder: RunFolder, used: Iterable[Sources], code: CurrentCode) -> None:
    files.write_json(folder.accepted_file, _changes(used, code))


def evaluation_is_stale(window: Window, code: CurrentCode) -> bool:
    return bool(window.means) and is_stale(window.folder, evaluator_sources(window.folder), code)


def refresh_evaluation(
    campaign: CampaignFolder, window: Window, code: CurrentCode, stale: OnStale, *, force: bool
) -> None:
    """Set an evaluation aside, or accept it, as the flags ask."""
    folder, outdated = window.folder, stale != "keep" and evaluation_is_stale(window, code)
    if (attempts := folder.attempts()) and (force or (outdated and stale == "rerun")):
        with contextlib.suppress(Damaged):
            if ending(attempts[-1], attempts[-1].start())[1]:
                raise BadInput(f"An evaluation cannot be set aside while it is running: {folder.path}. Stop it first.")
        campaign.set_aside(folder)
    elif outdated:
        accept(folder, evaluator_sources(folder), code)
