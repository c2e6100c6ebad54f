"""What a search has decided: numbered records that are claimed as attempts are, and never change.

Each decision follows from the runs' results, so one that is lost is simply made again. The records keep a search's
history the same under another version of its sampler, and after a failed trial has been trained after all.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

from perdure import disk
from perdure.store import files
from perdure.store.layout import CampaignFolder, RunFolder

_RECORD = "decided.json"


class Decisions:
    """Where two records have the same key, the earlier one counts."""

    def __init__(self, campaign: CampaignFolder, key: str) -> None:
        self._campaign = campaign
        self._path = campaign.path / "searches" / key
        self._last = 0
        self._recorded: dict[str, Any] = {}
        self._pending: dict[str, Any] = {}
        for number in sorted(int(name) for name in files.names_in(self._path) if name.isdecimal()):
            self._read(number)

    def get(self, key: str) -> Any:
        """None if it has not been decided."""
        return self._recorded.get(key, self._pending.get(key))

    def add(self, key: str, value: Any) -> None:
        self._pending[key] = value

    def commit(self) -> bool:
        """Record what has been added. False if another driver has decided otherwise, and all that is dropped."""
        while True:
            while disk.exists(self._folder(self._last + 1)):
                self._read(self._last + 1)
            pending, recorded = self._pending, self._recorded
            if any(recorded.get(key, value) != value for key, value in pending.items()):
                self._pending = {}
                return False
            self._pending = {key: value for key, value in pending.items() if key not in recorded}
            if not self._pending:
                return True
            self._claim(self._folder(self._last + 1))

    def _claim(self, folder: Path) -> None:
        files.make_folder(self._path)
        try:
            with files.new_folder(folder) as prepared:
                files.write_json(prepared / _RECORD, self._pending)
        except OSError:
            os.listdir(self._path)  # This makes NFS forget that the name was missing.
            if not disk.exists(folder):
                raise

    def _read(self, number: int) -> None:
        self._last = number
        for key, value in (files.read_table(self._folder(number) / _RECORD) or {}).items():
            self._recorded.setdefault(key, value)

    def _folder(self, number: int) -> Path:
        return self._path / f"{number:06d}"

    def set_aside(self) -> None:
        """Discard the decisions, when the runs that they depend on are trained from scratch."""
        with contextlib.suppress(FileNotFoundError):
            self._campaign.set_aside(RunFolder(self._path))
