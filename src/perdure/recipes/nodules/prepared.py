"""The slices that are trained on. They are made once, for all runs that share their data, mode and negatives."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import PIL.Image

from perdure.recipes.caches import cache_folder
from perdure.recipes.files import made_once
from perdure.recipes.nodules.collection import Collection
from perdure.recipes.nodules.slices import Mode, Nodules, image_of
from perdure.recipes.nodules.tables import NO_POINTS
from perdure.recipes.nodules.volumes import read_volume

#: Part of each cached folder's name. Raise it when what is prepared changes.
CACHE_VERSION = 2
_ABOUT = "scan.json"


def prepare(collection: Collection, scan: str, mode: Mode, negatives: int) -> Path:
    """One scan's folder, so that a kill loses little and runs that begin together share the work."""

    def fill(folder: Path) -> None:
        values, grid = read_volume(collection.paths[scan])
        nodules = Nodules.of(collection.reference.nodules.get(scan, NO_POINTS), grid)
        chosen = nodules.chosen_slices(len(values), negatives, np.random.default_rng(list(scan.encode())))
        for z in chosen:
            PIL.Image.fromarray(image_of(values, z, mode)).save(folder / f"{z}.png", compress_level=1)
        about = {"slices": chosen, "size": grid.size[:2].tolist(), "nodules": [part.tolist() for part in nodules]}
        (folder / _ABOUT).write_text(json.dumps(about))

    return made_once(
        cache_folder("nodules") / f"{collection.fingerprint}-v{CACHE_VERSION}-{mode}-{negatives}" / scan, fill
    )


def link_dataset(folder: Path, part: str, scans: Iterable[Path], r_sample: float, w_min_px: float) -> dict[str, float]:
    """Fill images/`part` with links to prepared scans' slices, and labels/`part` with their boxes in YOLO's format."""
    images, labels = folder / "images" / part, folder / "labels" / part
    for made in (images, labels):
        shutil.rmtree(made, ignore_errors=True)
        made.mkdir(parents=True)
    positives = negatives = 0
    clamped: list[bool] = []
    for scan in scans:
        about = json.loads((scan / _ABOUT).read_text())
        nodules, size = Nodules(*(np.reshape(rows, (-1, 3)) for rows in about["nodules"])), np.tile(about["size"], 2)
        clamped += [min(sides) < w_min_px for sides in nodules.sides(r_sample, 0)]
        for z in about["slices"]:
            boxes = (nodules.boxes(z, r_sample, w_min_px) / size).clip(0, 1)
            rows = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
            (images / f"{scan.name}_{z}.png").symlink_to((scan / f"{z}.png").absolute())
            (labels / f"{scan.name}_{z}.txt").write_text(
                "".join("0 {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows)
            )
            positives, negatives = positives + bool(len(rows)), negatives + (not len(rows))
    return {"positive_slices": positives, "negative_slices": negatives, "clamped": sum(clamped) / max(len(clamped), 1)}
