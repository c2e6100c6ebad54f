"""The campaign file and the folder of runs that a command will write to."""

import contextlib
import os
from pathlib import Path

from perdure.campaign.api import load
from perdure.config.file import CampaignFile, read_campaign
from perdure.errors import BadInput, Damaged
from perdure.store.layout import CampaignFolder
from perdure.store.plan import Plan


def check_writable(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(
            f"The results go in {folder}, but {nearest} is not a folder that can be written to. Pass {flag}."
        )


def folder_for(file: CampaignFile, dir: str | os.PathLike[str] | None) -> CampaignFolder:
    folder = CampaignFolder.of_file(file.path, None if dir is None else Path(dir))
    check_writable(folder.path, "--dir")
    with contextlib.suppress(Damaged):  # It is about to be written again.
        Plan.read(folder.plan_file)  # Refuses a newer format.
    return folder


def located(path: Path, dir: Path | None) -> tuple[CampaignFile, CampaignFolder]:
    """From a campaign file, or from its folder of runs."""
    if path.is_dir():
        stored = load(path)
        if stored._file is None:
            raise BadInput(f"{path} has no campaign file beside it, and this needs one. Name the file, with --dir.")
        path, dir = stored._file, path
    file = read_campaign(path)
    return file, folder_for(file, dir)
