"""A run's images: decoded once into a cache, which all runs map into memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import perdure
from perdure.recipes.caches import cache_folder, stamp_of
from perdure.recipes.classify import splits
from perdure.recipes.classify.config import Config
from perdure.recipes.classify.decoded import Decoded, Notice
from perdure.recipes.classify.sources import DataSource, find_source
from perdure.recipes.files import made_once

#: Part of each cached folder's name. Raise it when a reader's output changes.
CACHE_VERSION = 2
_NOTICES = "notices.json"


@dataclass(frozen=True)
class Split:
    images: np.ndarray
    labels: np.ndarray
    #: Which of them belong to this split.
    rows: np.ndarray

    def take(self, rows: np.ndarray, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Images as floats (bytes become 0 to 1), and their labels."""
        x = torch.from_numpy(self.images[rows]).to(device)
        return x / 255 if x.dtype == torch.uint8 else x, torch.from_numpy(self.labels[rows]).to(device, torch.int64)


@dataclass(frozen=True)
class Data:
    train: Split
    val: Split
    test: Split | None
    classes: int
    notices: Sequence[Notice]

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.train.images.shape
        return channels, height, width


def load_data(config: Config, fold: int | None, folds: int | None) -> Data:
    arrays, notices = cached(find_source(config.data, config.data_dir, config.image_size))
    x, y = arrays["x"], arrays["y"]
    train, val = splits.split(y, fold, folds, config.val_fraction)
    test = Split(arrays["test_x"], arrays["test_y"], np.arange(len(arrays["test_y"]))) if "test_y" in arrays else None
    classes = 1 + int(max(y.max(), test.labels.max() if test else 0))
    if classes < 2:
        raise perdure.BadInput(f"{config.data} has only one class, and a classifier needs at least two.")
    return Data(
        Split(x, y, splits.capped(train, y, config.train_size, "train_size")),
        Split(x, y, splits.capped(val, y, config.val_size, "val_size")),
        test,
        classes,
        notices,
    )


def cached(source: DataSource) -> Decoded:
    def store(folder: Path) -> None:
        arrays, notices = source.read()
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", np.ascontiguousarray(array))
        (folder / _NOTICES).write_text(json.dumps(notices))

    folder = made_once(cache_folder("classify") / f"{source.name}-v{CACHE_VERSION}-{stamp_of(source.files())}", store)
    return Decoded(
        {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in folder.glob("*.npy")},
        [Notice(*fields) for fields in json.loads((folder / _NOTICES).read_text())],
    )
