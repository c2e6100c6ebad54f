"""A folder with a folder of images for each class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import perdure
from perdure.recipes.classify.decoded import Decoded, Notice, within_limit
from perdure.recipes.classify.images import image_suffixes, is_blank, read_image
from perdure.recipes.classify.splits import VALIDATION_NAMES

#: What file managers and archivers leave behind. So is any name that begins with "._".
_CLUTTER = {".ds_store", "thumbs.db", "desktop.ini", ".gitkeep", ".gitignore"}


class Listing(NamedTuple):
    #: The training images, and then the test images.
    paths: list[Path]
    labels: list[int]
    training: int
    #: The other files in the class folders, and the images outside them.
    skipped: list[Path]


def split_folders(folder: Path) -> tuple[list[Path], list[Path]]:
    """The folders that hold class folders: for training, and for testing. Validation folders join training."""
    inside = {path.name.lower(): path for path in _subfolders(folder)}
    train = [inside[name] for name in ("train", *VALIDATION_NAMES) if name in inside] if "train" in inside else [folder]
    if len(_subfolders(train[0])) < 2:
        raise perdure.BadInput(f"{train[0]} needs a folder of images for each class, and at least two classes")
    return train, [inside["test"]] if "train" in inside and "test" in inside else []


def _subfolders(folder: Path) -> list[Path]:
    # Unlike a path, an entry raises an error where the file system cannot tell what it is, so no class is left out.
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if not entry.name.startswith((".", "__")) and entry.is_dir())


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in image_suffixes()


def _image_files(folder: Path) -> list[Path]:
    """At any depth, without hidden files."""
    own = sorted(p for p in folder.iterdir() if _is_image(p) and not p.name.startswith(".") and not p.is_dir())
    return own + [path for inner in _subfolders(folder) for path in _image_files(inner)]


def _all_files(folder: Path) -> Iterator[Path]:
    """Raises `BadInput` for a link to a folder above it, under which every image would be found again and again."""
    for parent, inner, names in os.walk(folder, followlinks=True):
        inner.sort()
        if os.path.islink(parent) and Path(parent).parent.resolve().is_relative_to(Path(parent).resolve()):
            raise perdure.BadInput(f"{parent} is a link to a folder that contains it. Remove the link.")
        kept = (name for name in names if name.lower() not in _CLUTTER and not name.startswith("._"))
        yield from (Path(parent, name) for name in sorted(kept))


def _listing(folder: Path) -> Listing:
    files, (train, test) = list(_all_files(folder)), split_folders(folder)
    classes = [path.name for path in _subfolders(train[0])]
    class_folders = [inner for parent in (*train, *test) for inner in _subfolders(parent)]
    paths, labels, training = [], [], 0
    for inner in class_folders:
        found = _image_files(inner)
        if inner.name not in classes or not found:
            problem = f"is not a class in {train[0]}" if found else "contains no images"
            raise perdure.BadInput(f"{inner} {problem}. Fix it, or move it away.")
        paths += found
        labels += [classes.index(inner.name)] * len(found)
        training += 0 if inner.parent in test else len(found)
    used, homes = set(paths), set(class_folders)
    skipped = [path for path in files if path not in used and (_is_image(path) or not homes.isdisjoint(path.parents))]
    return Listing(paths, labels, training, skipped)


def data_files(folder: Path) -> list[Path]:
    """Those that are read, and those that are counted as skipped."""
    listing = _listing(folder)
    return listing.paths + listing.skipped


def read_class_folders(folder: Path, size: int | None) -> Decoded:
    paths, labels, training, skipped = _listing(folder)
    x, depths, notices = _read_images(folder, paths, size)
    notices += _scale(x, depths, training)
    if all((image == x[0]).all() for image in x):
        raise perdure.BadInput(f"All the images in {folder} are identical once decoded, so there is nothing to learn.")
    blank = [path.relative_to(folder) for path, image in zip(paths, x, strict=True) if is_blank(image.T)]
    notices += Notice.counting("blank_images", "Images that are one flat colour once decoded", blank)
    skipped = [path.relative_to(folder) for path in skipped]
    notices += Notice.counting("skipped_files", "Files skipped as hidden, in no class folder, or not images", skipped)

    x, y = x[:, :1] if all((image == image[:1]).all() for image in x) else x, np.array(labels)
    test = {"test_x": x[training:], "test_y": y[training:]} if training < len(y) else {}
    return Decoded({"x": x[:training], "y": y[:training]} | test, notices)


def _read_images(folder: Path, paths: list[Path], size: int | None) -> tuple[np.ndarray, list[str], list[Notice]]:
    """The images in their files' own units, as bytes if all have 8 bits and otherwise as floats, and their depths."""
    images: np.ndarray = np.empty(0, np.uint8)
    depths, animated, coarse = [], [], []
    for index, path in enumerate(paths):
        picture = read_image(path, size)
        pixels = picture.pixels.transpose(2, 0, 1)
        if index and pixels.shape != images.shape[1:]:
            raise perdure.BadInput(f'{path} and {paths[0]} differ in size. Set "image_size", such as image_size = 32.')
        dtype = images.dtype if picture.depth == "uint8" else np.dtype(np.float32)
        if index == 0 or dtype != images.dtype:
            within_limit(len(paths) * pixels.size * dtype.itemsize, folder)
            earlier, images = images[:index], np.empty((len(paths), *pixels.shape), dtype)
            images[:index] = earlier.reshape(index, *pixels.shape)
        images[index] = pixels
        depths.append(picture.depth)
        animated += [path.relative_to(folder)] if picture.has_more_frames else []
        coarse += [path.relative_to(folder)] if picture.lost_low_bits else []
    notices = Notice.counting("first_frame_only", "Images with several frames, of which the first is used", animated)
    notices += Notice.counting("top_8_bits_only", "16-bit images of which Pillow reads only the top 8 bits", coarse)
    return images, depths, notices


def _scale(images: np.ndarray, depths: Sequence[str], training: int) -> list[Notice]:
    """Bring floats to 0 to 1, in place.

    A deep file seldom fills its type's range, so the range of the training images is used. All images of one depth
    share it, since an image's brightness may be what tells its class.
    """
    notices = []
    for depth in dict.fromkeys(depths) if images.dtype != np.uint8 else ():
        rows = [row for row, own in enumerate(depths) if own == depth]
        low, high = 0.0, 255.0
        if depth != "uint8":
            measured = [images[row] for row in rows if row < training] or [images[row] for row in rows]
            low, high = min(float(image.min()) for image in measured), max(float(image.max()) for image in measured)
        for row in rows:
            images[row] = (images[row].astype(np.float64) - low) / (high - low or 1)
        notices.append(
            Notice(f"note: in the {len(rows):,} {depth} images, {low:.9g} becomes 0 and {high:.9g} becomes 1.")
        )
    return notices
