"""Whether the code or the data that made a result has changed since, and what `--stale` does about it."""

import contextlib
from collections.abc import Iterable
from typing import Any, Literal

from perdure.config.fingerprints import CurrentCode, Sources
from perdure.config.identity import text_digest
from perdure.config.values import KeyPath
from perdure.errors import BadInput, Damaged
from perdure.store import files
from perdure.store.evaluations import Window, evaluator_sources
from perdure.store.history import read_start
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.status import ending

OnStale = Literal["keep", "rerun", "accept"]


def changes_in(used: Iterable[Sources], code: CurrentCode) -> dict[str, str]:
    """The sources that have changed, by their present fingerprints."""
    return {name: now for sources in used for name, now in code.changes(sources).items()}


def changes_of_order(then: Any, now: Any, path: KeyPath = ()) -> dict[str, str]:
    """The tables whose key order has changed. Ids ignore that order, but a function may loop over a table."""
    found: dict[str, str] = {}
    if isinstance(then, list) and isinstance(now, list):
        for index, pair in enumerate(zip(then, now, strict=False)):
            found |= changes_of_order(*pair, (*path, str(index))) if isinstance(pair[0], dict | list) else {}
    elif isinstance(then, dict) and isinstance(now, dict):
        keys = [key for key in now if key in then]
        if path and keys != [key for key in then if key in now]:
            found[f"the order of the table {'.'.join(path)}"] = text_digest(ascii(keys).encode())
        for key in keys:
            found |= changes_of_order(then[key], now[key], (*path, key)) if isinstance(now[key], dict | list) else {}
    return found


def unaccepted(folder: RunFolder, changes: dict[str, str]) -> list[str]:
    accepted = (files.read_table(folder.accepted_file) or {}) if changes else {}
    return [name for name, now in changes.items() if accepted.get(name) != now]


def accept(folder: RunFolder, changes: dict[str, str]) -> None:
    files.write_json(folder.accepted_file, changes)


def evaluation_is_stale(window: Window, code: CurrentCode) -> bool:
    return bool(window.means and unaccepted(window.folder, changes_in(evaluator_sources(window.folder), code)))


def refresh_evaluation(
    campaign: CampaignFolder, window: Window, code: CurrentCode, stale: OnStale, *, force: bool
) -> None:
    """Set an evaluation aside, or accept it, as the flags ask."""
    folder, outdated = window.folder, stale != "keep" and evaluation_is_stale(window, code)
    if (attempts := folder.attempts()) and (force or (outdated and stale == "rerun")):
        with contextlib.suppress(Damaged):
            if ending(attempts[-1], read_start(attempts[-1]))[1]:
                raise BadInput(f"An evaluation cannot be set aside while it is running: {folder.path}. Stop it first.")
        campaign.set_aside(folder)
    elif outdated:
        accept(folder, changes_in(evaluator_sources(folder), code))
