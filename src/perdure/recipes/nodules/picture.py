"""A picture of a scan's likeliest candidates."""

import io

import numpy as np
import PIL.Image
import PIL.ImageDraw

from perdure.recipes.nodules.slices import image_of
from perdure.recipes.nodules.tables import Points
from perdure.recipes.nodules.volumes import Volume

_TILE, _CAPTION, _COLUMNS = 256, 36, 4
#: The width of a tile's view and of its ring, in millimetres.
_VIEW, _RING = 96, 32


def picture_of(volume: Volume, candidates: Points) -> bytes:
    """A PNG, with each one in the middle of its own slice."""
    columns = min(max(len(candidates), 1), _COLUMNS)
    sheet = PIL.Image.new("RGB", (columns * _TILE, max(-(-len(candidates) // columns), 1) * (_TILE + _CAPTION)))
    draw = PIL.ImageDraw.Draw(sheet)
    if not len(candidates):
        draw.text((8, 8), "No candidates")
    for n, (candidate, voxel) in enumerate(zip(candidates, volume.grid.to_voxels(candidates[:, :3]), strict=True)):
        left, top, half = n % columns * _TILE, n // columns * (_TILE + _CAPTION), _VIEW / 2 / volume.grid.spacing[:2]
        view = np.concatenate([voxel[:2] + 0.5 - half, voxel[:2] + 0.5 + half]).tolist()
        whole = PIL.Image.fromarray(image_of(volume.values, round(voxel[2]), "2d"))
        sheet.paste(
            whole.transform((_TILE, _TILE), PIL.Image.Transform.EXTENT, view, PIL.Image.Resampling.BICUBIC), (left, top)
        )
        draw.circle((left + _TILE / 2, top + _TILE / 2), _TILE * _RING / _VIEW / 2, outline="yellow")
        caption = "{}: probability {:.3f}\n({:.1f}, {:.1f}, {:.1f}) mm".format(n + 1, candidate[3], *candidate[:3])
        draw.text((left + 4, top + _TILE + 2), caption, font_size=13)
    sheet.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
