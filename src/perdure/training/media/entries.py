"""Which kind of medium a value is. It is encoded at once, so the caller may change it afterwards."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from perdure.errors import BadInput
from perdure.store.media import MAX_NAME_BYTES, Entry, is_name
from perdure.training.media.histograms import histogram_of
from perdure.training.media.images import png_of_array, png_of_figure, png_of_image
from perdure.training.state import shards

MAX_TEXT = 100_000
#: Of one step.
MAX_ENTRIES = 2000
MAX_BYTES = 100_000_000


def entries_of(values: Mapping[str, Any], before: Mapping[str, Entry]) -> dict[str, Entry]:
    """`before` has what the step has already, which counts towards its limits."""
    for name in values:
        if not is_name(name):
            raise BadInput(f"log_media takes names of 1 to {MAX_NAME_BYTES} printable bytes, not {name!r:.80}.")
    others = [entry for name, entry in before.items() if name not in values]
    if len(others) + len(values) > MAX_ENTRIES:
        raise BadInput(
            f"A step may have at most {MAX_ENTRIES:,} images, texts and histograms. Log fewer, or batch the images."
        )
    entries, size = {}, sum(entry.size for entry in others)
    for name, value in values.items():
        entries[name] = _entry(name, value)
        if (size := size + entries[name].size) > MAX_BYTES:
            raise BadInput(
                f'With "{name}", the images and text of this step take over {MAX_BYTES // 10**6} MB, which is the '
                "limit. Log fewer or smaller images."
            )
    return entries


def _entry(name: str, value: Any) -> Entry:
    if isinstance(value, Entry):
        return value
    if isinstance(value, str):
        if len(value) > MAX_TEXT:
            raise BadInput(
                f'"{name}" has {len(value):,} characters, and the limit is {MAX_TEXT:,}. Log text[:{MAX_TEXT}], '
                "or write it to a file in run.folder."
            )
        return Entry.of_text(value)
    if isinstance(value, Image.Image):
        return Entry.of_image(png_of_image(name, value))
    if _is_figure(value):
        return Entry.of_image(png_of_figure(name, value))
    array = _tensor(name, value) if isinstance(value, torch.Tensor) else _array(name, value)
    if array.ndim == 0:
        raise BadInput(f'"{name}" is a single number. Use log for numbers, not log_media.')
    return histogram_of(array) if array.ndim == 1 else Entry.of_image(png_of_array(name, array))


def _is_figure(value: object) -> bool:
    return any((base.__module__, base.__name__) == ("matplotlib.figure", "Figure") for base in type(value).__mro__)


def _tensor(name: str, value: torch.Tensor) -> torch.Tensor:
    if shards.is_dtensor(value):
        if not all(placement.is_replicate() for placement in value.placements):  # type: ignore[attr-defined]
            raise BadInput(f'"{name}" is a DTensor of which this rank has only a part. Log its full_tensor().')
        value = shards.local(value)
    for is_refused, what, fix in (
        (value.is_complex(), "complex", "Log its abs() or its real part"),
        (value.is_meta, "on the meta device", "Log it once it has values"),
        (value.is_quantized, "quantized", "Log its dequantize()"),
        (value.is_nested, "nested", "Log one of its parts"),
        (value.layout != torch.strided, "sparse", "Log its to_dense()"),
    ):
        if is_refused:
            raise BadInput(f'"{name}" is a tensor that is {what}. {fix}.')
    return value.detach()


def _array(name: str, value: Any) -> NDArray[Any]:
    if isinstance(value, list | tuple):
        items = [item.item() if isinstance(item, torch.Tensor) and item.numel() == 1 else item for item in value]
        if all(isinstance(item, numbers.Real | np.bool_) for item in items):
            return np.array(items, np.float64)
        fix = "Join texts into one str, make a batch of images with torch.stack or np.stack, or give each its own name"
        raise BadInput(f'"{name}" is a {type(value).__name__} whose items are not all numbers. {fix}.')
    if isinstance(value, numbers.Number) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
        raise BadInput(f'"{name}" has values of type {array.dtype}. Pass real numbers, or a str for text.')
    if hasattr(value, "gcf") or _is_figure(getattr(value, "figure", None)):
        fix = f"Pass the figure itself: {'plt.gcf()' if hasattr(value, 'gcf') else 'its .figure'}"
    else:
        fix = "Pass a str, a Pillow image, a Matplotlib figure, an array, a tensor or a list of numbers"
    raise BadInput(f'log_media cannot show "{name}", which is a {type(value).__name__}. {fix}.')
