"""How much of the disk each part of a campaign takes. A file with several hard links counts once."""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from perdure.store import layout
from perdure.store.layout import CampaignFolder

_WEIGHTS = "final, best and pinned weights, and checkpoints that are needed"
_OTHER = "metrics, logs, scores and records"
#: By the first part of a file's path that is named here.
_PARTS = {
    "output": "the runs' own files, in run.folder",
    layout.MEDIA: "logged images",
    layout.FROZEN: _WEIGHTS,
    layout.CHECKPOINTS: _WEIGHTS,
    layout.SNAPSHOTS: _WEIGHTS,
    layout.WINDOW: "final-window snapshots that are needed",
    layout.SOURCE: "the stored source",
    layout.FROM_PYTHON: "the stored source",
    "report.html": "report.html, which perdure report can write again",
    "tensorboard": "TensorBoard's and W&B's files",
    "wandb": "TensorBoard's and W&B's files",
}


class Space:
    def __init__(self, campaign: CampaignFolder) -> None:
        self._top = campaign.path
        #: The device and inode of each file.
        self._files: dict[Path, tuple[int, int]] = {}
        self._sizes: dict[tuple[int, int], int] = {}
        #: The files in each folder, at any depth.
        self._below: dict[Path, list[Path]] = {}
        for folder, _, names in os.walk(campaign.path):
            parents = [Path(folder), *Path(folder).parents[: len(Path(folder).parts) - len(self._top.parts)]]
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    status = path.lstat()
                    self._files[path] = key = status.st_dev, status.st_ino
                    self._sizes[key] = status.st_size if stat.S_ISREG(status.st_mode) else 0
                    for parent in parents:
                        self._below.setdefault(parent, []).append(path)
        shared = self._top / layout.FROZEN  # Its links go with the last run that has the file.
        self._links = Counter(key for path, key in self._files.items() if path.parent != shared)
        self.total = sum(self._sizes.values())

    def files_in(self, paths: Iterable[Path]) -> Iterator[Path]:
        for path in paths:
            yield from [path] if path in self._files else self._below.get(path, [])

    def freed_by(self, paths: Iterable[Path]) -> int:
        """A file that another run shares frees nothing."""
        gone = Counter(self._files[path] for path in set(self.files_in(paths)))
        return sum(self._sizes[key] for key, count in gone.items() if count >= self._links[key])

    def parts(self, without: Iterable[Path]) -> dict[str, int]:
        """The size of each category of the remaining files, largest first."""
        gone, parts = set(self.files_in(without)), {}
        for path, key in self._files.items():
            if path not in gone and path.parent != self._top / layout.FROZEN:
                names = path.relative_to(self._top).parts
                parts[key] = next((_PARTS[name] for name in names if name in _PARTS), _OTHER)
        sizes: Counter[str] = Counter()
        for key, part in parts.items():
            sizes[part] += self._sizes[key]
        return dict(sizes.most_common())
