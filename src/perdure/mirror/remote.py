"""The interface of a place that stores whole runs: the Hub or an object store."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from perdure.config.file import CampaignFile
from perdure.mirror.bundle import Manifest
from perdure.mirror.sync import Delay
from perdure.results.record import RunRecord


def campaign_name(file: CampaignFile) -> str:
    """The name that separates this campaign's runs from those of others in the same place."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", file.path.stem).strip("-")[:60] or "campaign"


@dataclass(frozen=True)
class Upload:
    run: RunRecord
    #: The version that it follows, if any, and that version's manifest.
    head: str | None
    before: Manifest | None
    #: Whether that version is damaged, so that nothing of it can be used.
    replaces_damage: bool
    manifest: Manifest
    #: By name, the files that this folder has. The manifest's other files are in `before`.
    paths: Mapping[str, Path]
    scratch: Path


class Remote(Protocol):
    """Each run there is a series of versions, each with a manifest. A head names the newest version of a run.

    Any call may raise `Unavailable`, or `BadInput` if trying again would not help.
    """

    def open_for_writing(self) -> None:
        """Before the first `write`."""

    def heads(self) -> dict[str, str]:
        """The head of each of this campaign's runs, by run id."""

    def head(self, id: str) -> str | None: ...

    def place(self, id: str) -> str:
        """The run's location, for messages."""

    def manifest(self, id: str, head: str) -> Manifest | None:
        """None if no upload had been finished by then. Raises `Damaged`."""

    def fetch(self, id: str, head: str, name: str, scratch: Path) -> Path | None:
        """A file that the manifest lists, unchecked. None if it is missing."""

    def delay(self, run: RunRecord, *, finishing: bool) -> Delay:
        """How long to wait before this run may be uploaded."""

    def write(self, upload: Upload) -> str | None:
        """Returns the new head. Readers get all of it or none, and none if the head has moved meanwhile.

        It may raise `Postponed`. A manifest that is there already makes no new version.
        """
