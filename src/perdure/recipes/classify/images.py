"""One image file as red, green and blue values, at the depth that the file has."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT, TiffImageFile

import perdure

#: Pillow has a suffix for these formats, but cannot decode them by itself, or ignores the sign of their values (FITS).
_NOT_READ = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
#: Pillow's raw modes end in B or L, for big or little endian.
_NATIVE = sys.byteorder[0].upper()
#: libtiff gives numbers in this machine's byte order, but Pillow takes these to be still in the file's.
_LIBTIFF_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_UNREADABLE = (OSError, EOFError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError)


class Picture(NamedTuple):
    #: Height x width x 3, in the file's own units.
    pixels: np.ndarray
    #: The type of the file's values, such as "uint8", "uint16" or "float32".
    depth: str
    #: The file has further frames or pages, which were not read.
    has_more_frames: bool
    #: The file has 16 bits a channel, of which only the top 8 could be read.
    lost_low_bits: bool


@functools.cache
def image_suffixes() -> frozenset[str]:
    return frozenset(suffix for suffix, name in Image.registered_extensions().items() if name not in _NOT_READ)


def read_image(path: Path, size: int | None) -> Picture:
    """Upright, and resized to `size` x `size` if that is given. Raises `BadInput`."""
    try:
        with Image.open(path) as image:
            is_deep_colour = _is_deep_colour(image)
            channels = _deep_colour(path, image) if is_deep_colour else None
            if channels is None:
                channels = _channels(image)
            has_more_frames = getattr(image, "is_animated", False)
        if not np.isfinite(channels).all():
            raise ValueError("it contains NaN or infinity")
    except _UNREADABLE as error:
        raise perdure.BadInput(f"{path} cannot be read as an image ({error}). Fix it, or move it away.") from None
    pixels = _without_alpha(channels)
    lost_low_bits = is_deep_colour and pixels.dtype == np.uint8
    return Picture(_resized(pixels, size) if size else pixels, pixels.dtype.name, has_more_frames, lost_low_bits)


def _channels(image: ImageFile.ImageFile) -> np.ndarray:
    """RGB or RGBA."""
    if image.getbands() not in (("I",), ("F",)):
        return np.asarray(ImageOps.exif_transpose(image).convert("RGBA" if image.has_transparency_data else "RGB"))
    # Converting these to RGB would clip them at 255.
    if image.tile and image.tile[0][0] == "libtiff":
        _set_decoder(image, "libtiff", [_LIBTIFF_MODES.get(mode, mode) for mode in _raw_modes(image)])
    grey = np.asarray(ImageOps.exif_transpose(image))
    if image.mode == "I" and image.format == "PPM":
        grey = grey.astype(np.uint16)
    elif image.mode == "I" and isinstance(image, TiffImageFile) and image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1:
        grey = grey.astype(np.uint32)  # Pillow has no mode for them, and wraps the upper half to negative numbers.
    return np.dstack([grey.astype(grey.dtype.newbyteorder("="))] * 3)


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether it has several channels of 16 bits. Pillow has no mode for that, and keeps each value's high byte."""
    if len(image.getbands()) < 3:
        return False
    if isinstance(image, TiffImageFile):
        return bool(image.tag_v2[BITSPERSAMPLE][0] == 16)
    if image.format == "PPM":
        return image.tile[0][0] != "raw" and bool(_arguments(image.tile[0][3])[-1] > 255)
    return image.format == "PNG" and _raw_modes(image)[0].endswith(";16B")


def _deep_colour(path: Path, image: ImageFile.ImageFile) -> np.ndarray | None:
    """RGB or RGBA in 16 bits, by decoding twice: told the opposite byte order, Pillow keeps each value's low byte.

    It is None where Pillow's decoder does not heed the byte order.
    """
    codec, order = image.tile[0][0], "B"
    if isinstance(image, TiffImageFile):
        if codec == "libtiff" and image.tag_v2.get(PLANAR_CONFIGURATION) == 2:
            return None
        order = _NATIVE if codec == "libtiff" else "B" if image.tag_v2.prefix == b"MM" else "L"
    elif codec == "ppm_plain":
        return None
    elif codec == "ppm":
        codec = "raw"
    # "RGBa" would divide each byte by its alpha.
    layouts = [mode.partition(";")[0].upper() for mode in _raw_modes(image)]
    if layouts == ["LA"]:  # Its four bytes fit in one pass.
        return _decoded(path, codec, ["RGBA"]).view(">u2").astype(np.uint16)[..., [0, 0, 0, 1]]
    high, low = (
        _decoded(path, codec, [f"{layout};16{end}" for layout in layouts]).astype(np.uint16)
        for end in ("BL" if order == "B" else "LB")
    )
    values = high << 8 | low
    if image.mode == "CMYK":
        return np.asarray((65535 - values[..., :3]) * (1 - values[..., 3:] / 65535)).round().astype(np.uint16)
    return values


def _decoded(path: Path, codec: str, raw_modes: Sequence[str]) -> np.ndarray:
    with Image.open(path) as image:
        _set_decoder(image, codec, raw_modes)
        return np.asarray(ImageOps.exif_transpose(image))


def _arguments(arguments: tuple[Any, ...] | str | None) -> tuple[Any, ...]:
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _raw_modes(image: ImageFile.ImageFile) -> list[str]:
    """How each of its tiles is laid out in the file."""
    return [_arguments(arguments)[0] for *_, arguments in image.tile]


def _set_decoder(image: ImageFile.ImageFile, codec: str, raw_modes: Sequence[str]) -> None:
    tiles = []
    for (own_codec, extents, offset, arguments), mode in zip(image.tile, raw_modes, strict=True):
        others = _arguments(arguments)[1:] if codec == own_codec else ()
        # Pillow documents this class for its plugins, in spite of the underscore.
        tiles.append(ImageFile._Tile(codec, extents, offset, (mode, *others)))  # noqa: SLF001
    image.tile = tiles


def _without_alpha(channels: np.ndarray) -> np.ndarray:
    """A drawing in one colour has all its shape in the alpha channel, so it gets a background that it shows on."""
    colour, alpha = channels[..., :3], channels[..., 3:]
    if not alpha.size or is_blank(alpha) or not is_blank(colour):
        return colour
    top = np.iinfo(channels.dtype).max
    background = top if colour[0, 0].mean() < top / 2 else 0
    return np.asarray(colour * (alpha / top) + background * (1 - alpha / top)).round().astype(channels.dtype)


def is_blank(pixels: np.ndarray) -> bool:
    """Whether all pixels are equal. The channels are the last axis."""
    return bool((pixels == pixels[0, 0]).all())


def _resized(pixels: np.ndarray, size: int) -> np.ndarray:
    def resize(values: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(values).resize((size, size), Image.Resampling.BILINEAR))

    if pixels.dtype == np.uint8:
        return resize(pixels)
    return np.dstack([resize(pixels[..., channel].astype(np.float32)) for channel in range(3)])
