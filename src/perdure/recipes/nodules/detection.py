"""From a 2D detector's boxes on every slice to a scan's candidates."""

from collections.abc import Callable, Sequence

import numpy as np

from perdure.recipes.nodules.froc import Floats
from perdure.recipes.nodules.slices import Image, Mode, image_of
from perdure.recipes.nodules.tables import Points
from perdure.recipes.nodules.volumes import Volume

#: Asked of the detector: the least confidence, the IoU of its suppression, and the most boxes on a slice.
CONFIDENCE, SUPPRESSION, BOXES = 0.01, 0.45, 30
#: Boxes are one candidate within this many slices and at this IoU.
MERGE_SLICES, MERGE_IOU = 3, 0.1
CANDIDATES = 150
_BATCH = 32

#: For each image, [box, 5]: left, top, right, bottom and confidence.
Detector = Callable[[Sequence[Image]], Sequence[Floats]]


def detect(detector: Detector, volume: Volume, mode: Mode) -> Points:
    """The likeliest first."""
    slices, found = range(len(volume.values)), []
    for first in slices[::_BATCH]:
        some = slices[first : first + _BATCH]
        for z, boxes in zip(some, detector([image_of(volume.values, z, mode) for z in some]), strict=True):
            found.append(np.column_stack([boxes, np.full(len(boxes), z)]))
    candidates = merged(np.concatenate(found))
    return np.column_stack([volume.grid.to_world(candidates[:, :3]), candidates[:, 3]])


def merged(boxes: Floats) -> Floats:
    """From [box, 6], whose last is its slice, to [candidate, 4]: x, y and z in voxels, and the confidence.

    The surest box takes those that overlap it. Their centre is weighted by confidence, and the confidence is its own.
    """
    boxes, candidates = boxes[np.argsort(-boxes[:, 4], kind="stable")], list[list[float]]()
    while len(boxes) and len(candidates) < CANDIDATES:
        common = (np.minimum(boxes[:, 2:4], boxes[0, 2:4]) - np.maximum(boxes[:, :2], boxes[0, :2])).clip(0).prod(1)
        areas = (boxes[:, 2:4] - boxes[:, :2]).prod(1)
        same = (common >= MERGE_IOU * (areas + areas[0] - common)) & (abs(boxes[:, 5] - boxes[0, 5]) <= MERGE_SLICES)
        same[0] = True
        left, top, right, bottom, _, z = np.average(boxes[same], axis=0, weights=boxes[same, 4])
        candidates.append([(left + right - 1) / 2, (top + bottom - 1) / 2, z, boxes[0, 4]])
        boxes = boxes[~same]
    return np.reshape(candidates, (-1, 4))
