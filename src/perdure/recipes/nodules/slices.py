"""Axial slices as three-channel images, and the boxes on them."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perdure.recipes.nodules.froc import Floats, radii
from perdure.recipes.nodules.tables import Points
from perdure.recipes.nodules.volumes import Grid

Mode = Literal["2d", "mip", "2.5d"]
Image = NDArray[np.uint8]

#: The Hounsfield units that become 0 and 255.
WINDOW = -1000, 400
#: A slice is trained on if it is within this share of a nodule's radius from its centre, or is the nearest.
CORE = 0.6


class Nodules(NamedTuple):
    """A scan's, in voxels."""

    #: [nodule, 3]: x, y and z.
    centres: Floats
    radii: Floats

    @classmethod
    def of(cls, points: Points, grid: Grid) -> "Nodules":
        return cls(grid.to_voxels(points[:, :3]), radii(points)[:, None] / grid.spacing)

    def within(self, z: int, share: float = 1.0, margin: float = 0.0) -> NDArray[np.bool_]:
        return abs(self.centres[:, 2] - z) <= np.maximum(share * self.radii[:, 2], 0.5) + margin

    def chosen_slices(self, slices: int, negatives: int, random: np.random.Generator) -> list[int]:
        """Those through a nodule's core, and some with no nodule in any channel. More negatives include the fewer."""
        free = [z for z in random.permutation(slices).tolist() if not self.within(z, margin=1).any()]
        return sorted([z for z in range(slices) if self.within(z, CORE).any()] + free[:negatives])

    def sides(self, r_sample: float, w_min_px: float) -> Floats:
        """[nodule, 2]: its box's width and height."""
        return np.maximum(r_sample * 2 * self.radii[:, :2], w_min_px)

    def boxes(self, z: int, r_sample: float, w_min_px: float) -> Floats:
        """[box, 4]: left, top, right and bottom, for each nodule that the slice cuts. Pixel 0 runs from 0 to 1."""
        centres, half = self.centres[:, :2] + 0.5, self.sides(r_sample, w_min_px) / 2
        return np.hstack([centres - half, centres + half])[self.within(z)]


def image_of(values: NDArray[Any], z: int, mode: Mode) -> Image:
    """[y, x, 3]. Beyond a volume's end, its last slice stands again."""
    three = values[np.clip(z + np.array([0, 0, 0] if mode == "2d" else [-1, 0, 1]), 0, len(values) - 1)]
    if mode == "mip":
        three[:] = three.max(0)
    shares = (np.nan_to_num(three.astype(np.float32), nan=WINDOW[0]) - WINDOW[0]) / (WINDOW[1] - WINDOW[0])
    return np.ascontiguousarray(np.rint(255 * shares.clip(0, 1)).astype(np.uint8).transpose(1, 2, 0))
