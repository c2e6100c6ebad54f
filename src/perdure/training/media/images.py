"""Arrays, Pillow images and Matplotlib figures as PNG files."""

import io
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from perdure.errors import BadInput

MAX_PIXELS = 4096 * 4096
CHANNELS = (1, 3, 4)
#: The pixels between two images of a grid.
GAP = 2


def png_of_array(name: str, values: torch.Tensor | NDArray[Any]) -> bytes:
    """`values` has two or more dimensions. Its size is checked before it is fetched from its device."""
    batch = _as_batch(name, values)
    count, height, width, _ = batch.shape
    columns = max(1, math.ceil(math.sqrt(count)))
    rows = math.ceil(count / columns)
    smaller = "Log fewer or smaller images, or pass its flatten() to get a histogram"
    if not count * height * width:
        raise BadInput(
            f'"{name}" has the shape {tuple(values.shape)}, so it has no pixels. Log it only if it is not empty.'
        )
    _check_size(name, columns * (width + GAP) - GAP, rows * (height + GAP) - GAP, smaller)
    if isinstance(batch, torch.Tensor):
        is_narrow = batch.is_floating_point() and batch.element_size() < 4  # NumPy has no bfloat16.
        batch = (batch.cpu().float() if is_narrow else batch).numpy(force=True)
    grid = _grid(_as_bytes(batch), rows, columns)
    return _encoded(Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid))


def png_of_image(name: str, image: Image.Image) -> bytes:
    _check_size(name, image.width, image.height, "Make it smaller with its resize()")
    if image.mode.startswith(("I", "F")):  # Over 8 bits, which Pillow would clip.
        return png_of_array(name, np.asarray(image))
    is_gray = image.mode in ("1", "L")
    return _encoded(image.convert("RGBA" if image.has_transparency_data else "L" if is_gray else "RGB"))


def png_of_figure(name: str, figure: Any) -> bytes:
    width, height = (round(inches * figure.dpi) for inches in figure.get_size_inches())
    _check_size(name, width, height, "Lower its figsize or its dpi")
    figure.savefig(file := io.BytesIO(), format="png", dpi=figure.dpi, metadata={"Software": None})
    return file.getvalue()


def _check_size(name: str, width: int, height: int, fix: str) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadInput(
            f'"{name}" would be an image of {width:,} x {height:,} pixels, but an image must have 1 to {MAX_PIXELS:,} '
            f"(4,096 x 4,096). {fix}."
        )


def _as_batch(name: str, values: Any) -> Any:
    """A view of shape NHWC. Where the channels could be first or last, each library's own custom decides."""
    if values.ndim == 2:
        return values[None, :, :, None]
    batch, is_tensor = values[None] if values.ndim == 3 else values, isinstance(values, torch.Tensor)
    if batch.ndim == 4:
        may_be_first, may_be_last = batch.shape[1] in CHANNELS, batch.shape[3] in CHANNELS
        if may_be_first and (is_tensor or not may_be_last):
            return batch.permute(0, 2, 3, 1) if is_tensor else batch.transpose(0, 2, 3, 1)
        if may_be_last:
            return batch
    raise BadInput(
        f'"{name}" has the shape {tuple(values.shape)}, but an image must be HW, CHW or HWC with 1, 3 or 4 channels, '
        "and a batch NCHW or NHWC. To show an NHW batch of gray images, pass x[:, None]. For a histogram, pass "
        "x.flatten()."
    )


def _as_bytes(batch: NDArray[Any]) -> NDArray[np.uint8]:
    if batch.dtype.kind in "iu" and batch.min() >= 0 and batch.max() <= 255:
        return batch.astype(np.uint8)
    pixels = np.empty(batch.shape, np.uint8)
    pixels[..., :3] = _scaled(batch[..., :3])
    if batch.shape[-1] == 4:
        pixels[..., 3] = _scaled(batch[..., 3])
    return pixels


def _scaled(values: NDArray[Any]) -> NDArray[np.uint8]:
    """From 0..1 if all finite values are in that, and otherwise from their own range."""
    with np.errstate(all="ignore"):
        shares: NDArray[Any] = values.astype(np.float64 if values.itemsize > 4 else np.float32)
        finite = np.isfinite(shares)
        low, high = shares.min(where=finite, initial=np.inf), shares.max(where=finite, initial=-np.inf)
        if low < high and (low < 0 or high > 1):
            shares = (shares / 2 - low / 2) / (high / 2 - low / 2)  # Halves, whose difference cannot overflow.
        pixels: NDArray[np.uint8] = np.rint(np.nan_to_num(shares.clip(0, 1), copy=False) * 255).astype(np.uint8)
    return pixels


def _grid(batch: NDArray[np.uint8], rows: int, columns: int) -> NDArray[np.uint8]:
    count, height, width, channels = batch.shape
    cells = np.pad(batch, [(0, rows * columns - count), (0, GAP), (0, GAP), (0, 0)])
    grid = cells.reshape(rows, columns, height + GAP, width + GAP, channels).swapaxes(1, 2)
    return grid.reshape(rows * (height + GAP), columns * (width + GAP), channels)[:-GAP, :-GAP]


def _encoded(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()
