"""Synthetic patches of lung in LUNA16's layout, for trying the whole study on a CPU. They are no model of patients.

Nodules are balls. Vessels are tubes of the same width and density that cross the slices steeply, so that within one
slice they are discs too.
"""

from pathlib import Path

import numpy as np

from perdure.recipes.nodules.collection import SYNTHETIC
from perdure.recipes.nodules.froc import FOLDS, Floats, Reference
from perdure.recipes.nodules.tables import Points
from perdure.recipes.nodules.volumes import Grid, sitk

SIZE = np.array([64, 64, 20])
_LUNG, _TISSUE = -850, 0
_VESSELS = 3


def write_phantoms(folder: Path, count: int) -> None:
    (folder / SYNTHETIC).write_text("These scans are synthetic. Scores on them say nothing about patients.\n")
    nodules, specks = {}, {}
    for number in range(count):
        scan, subset = f"synthetic-{number:04}", folder / f"subset{number % FOLDS}"
        subset.mkdir(exist_ok=True)
        # Each subset's first scan has a nodule, so that every fold can be scored.
        nodules[scan], specks[scan] = _write(subset / f"{scan}.mhd", np.random.default_rng(number), number < FOLDS)
    Reference(list(nodules), nodules, specks).save(folder)


def _write(path: Path, random: np.random.Generator, ill: bool) -> tuple[Points, Points]:
    """Returns its nodules and its irrelevant findings. One scan in four is stored flipped, as some real ones are."""
    pixel, flip = random.uniform(0.9, 1.1), random.choice([1, -1], p=[0.75, 0.25])
    image = sitk.Image(SIZE.tolist(), sitk.sitkInt16)
    image.SetOrigin(random.uniform(-200, 100, 3).round(1).tolist())
    image.SetSpacing([pixel, pixel, 2.5])
    image.SetDirection(np.diag([flip, flip, 1.0]).ravel().tolist())
    grid = Grid.of(image)
    world = grid.to_world(np.indices(SIZE[::-1].tolist())[::-1].transpose(1, 2, 3, 0).astype(float))

    def place() -> Floats:
        return grid.to_world(random.uniform((9, 9, 2), SIZE - (10, 10, 3)))

    # For each voxel, how far it is outside the nearest tissue, in millimetres. First the chest wall.
    outside = 40 - np.linalg.norm((world - grid.to_world(SIZE / 2))[..., :2], axis=-1)
    for _ in range(_VESSELS):
        tilt, turn = random.uniform(0.15, 0.5), random.uniform(0, 2 * np.pi)
        axis = np.array([np.sin(tilt) * np.cos(turn), np.sin(tilt) * np.sin(turn), np.cos(tilt)])
        outside = np.minimum(outside, np.linalg.norm(np.cross(world - place(), axis), axis=-1) - random.uniform(2, 4))
    nodules, specks = [], []
    for diameter in [*random.uniform(5, 10, random.integers(ill, 5)), 2.5]:
        centre = next((at for at in (place() for _ in range(100)) if _clear(outside, grid, at, diameter)), None)
        if centre is not None:
            stretch = random.uniform(0.92, 1.08, 3)
            outside = np.minimum(outside, np.linalg.norm((world - centre) * stretch, axis=-1) - diameter / 2)
            if diameter > 3:
                nodules.append([*centre, diameter])
            else:
                specks.append([*centre, -1])

    values = _LUNG + (_TISSUE - _LUNG) * (0.5 - outside / 1.5).clip(0, 1) + random.normal(0, 40, outside.shape)
    filled = sitk.GetImageFromArray(values.astype(np.int16))
    filled.CopyInformation(image)
    sitk.WriteImage(filled, str(path))
    return np.reshape(nodules, (-1, 4)), np.reshape(specks, (-1, 4))


def _clear(outside: Floats, grid: Grid, centre: Floats, diameter: float) -> bool:
    x, y, z = np.rint(grid.to_voxels(centre)).astype(int)
    return bool(outside[z, y, x] > diameter / 2 + 1)
