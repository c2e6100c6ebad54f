"""Decoding image files into arrays. No reader unpickles anything."""

import gzip
import math
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np

import perdure
from perdure.recipes.classify.splits import stratified_order

#: `x` as samples x channels x height x width, and `y` as class numbers; `test_x` and `test_y` if there is a test split.
Arrays = dict[str, np.ndarray]

MAX_BYTES = 16 << 30
CIFAR_BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_NPZ_NAMES = (("x_train", "y_train"), ("train_images", "train_labels"), ("x", "y"), ("images", "labels"))
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError, zipfile.BadZipFile)


def read_digits() -> Arrays:
    """scikit-learn's copy has no test split, so a stratified fifth becomes one."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = np.rint(digits.images * (255 / 16)).astype(np.uint8)[:, None], digits.target
    test, rest = np.split(stratified_order(y), [len(y) // 5])
    return {"x": x[rest], "y": y[rest], "test_x": x[test], "test_y": y[test]}


def read_idx(paths: list[Path]) -> Arrays:
    x, y, test_x, test_y = map(_idx_array, paths)
    if (x.ndim, test_x.ndim, y.shape, test_y.shape) != (3, 3, x.shape[:1], test_x.shape[:1]):
        raise perdure.BadInput(f"The images and labels in {paths[0].parent} do not match. Fetch them again.")
    return {"x": x[:, None], "y": y, "test_x": test_x[:, None], "test_y": test_y}


def _idx_array(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise ValueError("it is not an IDX file of bytes")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            return np.frombuffer(file.read(_within_limit(math.prod(shape), path)), np.uint8).reshape(shape)
    except _UNREADABLE as error:
        raise perdure.BadInput(f"{path} cannot be read: {error}") from None


def read_cifar(paths: list[Path]) -> Arrays:
    """The binary version, as one archive or as its six files. A record is a label and then 3 x 32 x 32 bytes."""
    try:
        if len(paths) == 1:
            with tarfile.open(paths[0]) as archive:
                members = ((Path(m.name).name, archive.extractfile(m)) for m in archive if m.size <= 1 << 28)
                raw = {name: file.read() for name, file in members if file and name in CIFAR_BATCHES}
        else:
            raw = {path.name: path.read_bytes() for path in paths}
        *parts, test = (np.frombuffer(raw[name], np.uint8).reshape(-1, 3073) for name in CIFAR_BATCHES)
    except (*_UNREADABLE, KeyError) as error:
        raise perdure.BadInput(f"{paths[0]} is not the binary version of CIFAR-10: {error}") from None
    train = np.concatenate(parts)
    shape = (-1, 3, 32, 32)
    return {
        "x": train[:, 1:].reshape(shape),
        "y": train[:, 0],
        "test_x": test[:, 1:].reshape(shape),
        "test_y": test[:, 0],
    }


def npz_keys(path: Path) -> list[tuple[str, str]]:
    """The names of the images and the labels: for training, and then for testing if it has them."""
    try:
        with zipfile.ZipFile(path) as archive:
            _within_limit(sum(member.file_size for member in archive.infolist()), path)
            names = {name.removesuffix(".npy").lower(): name.removesuffix(".npy") for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile):
        raise perdure.BadInput(f'"data" is "{path}", which is not an .npz file. Write it with numpy.savez') from None
    train = [pair for pair in _NPZ_NAMES if set(pair) <= set(names)][:1]
    if not train:
        raise perdure.BadInput(
            f'{path} holds {", ".join(names.values())}, but needs "x" and "y", or "x_train" and "y_train"'
        )
    test = [pair for pair in (("x_test", "y_test"), ("test_images", "test_labels")) if set(pair) <= set(names)][:1]
    return [(names[x], names[y]) for x, y in train + test]


def read_npz(path: Path) -> Arrays:
    keys = npz_keys(path)
    try:
        with np.load(path) as file:
            splits = [_checked(file[x], file[y]) for x, y in keys]
        if len({x.shape[1:] for x, _ in splits}) > 1:
            raise ValueError("its training and test images differ in shape")
    except _UNREADABLE as error:
        raise perdure.BadInput(f"{path} cannot be used: {error}.") from None
    classes = np.unique(np.concatenate([y for _, y in splits]))
    arrays: Arrays = {}
    for prefix, (x, y) in zip(("", "test_"), splits, strict=False):
        arrays |= {f"{prefix}x": x, f"{prefix}y": np.searchsorted(classes, y)}
    return arrays


def _checked(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if x.ndim not in (3, 4) or y.shape != x.shape[:1] or not x.size:
        raise ValueError(
            f"it needs images as N x H x W, with or without channels, and N labels; not {x.shape} and {y.shape}"
        )
    if y.dtype.kind == "f" and not (y == np.rint(y)).all():
        raise ValueError("its labels are not whole numbers or names")
    if x.dtype != np.uint8 and not np.isfinite(x := x.astype(np.float32)).all():
        raise ValueError("its images hold NaN or infinity")
    if x.ndim == 3:
        return x[:, None], y
    return x.transpose(0, 3, 1, 2) if x.shape[3] <= 4 and x.shape[3] < x.shape[1] else x, y


def split_folders(folder: Path) -> tuple[list[Path], list[Path]]:
    """The folders that hold class folders: for training, and for testing. Validation folders join training."""
    inside = {path.name.lower(): path for path in _subfolders(folder)}
    train = (
        [inside[name] for name in ("train", "val", "valid", "validation") if name in inside]
        if "train" in inside
        else [folder]
    )
    if len(_subfolders(train[0])) < 2:
        raise perdure.BadInput(f"{train[0]} should hold a folder of images for each class, and at least two classes")
    return train, [inside["test"]] if "train" in inside and "test" in inside else []


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))


def image_files(folder: Path) -> list[Path]:
    """At any depth, without hidden files."""
    own = sorted(p for p in folder.iterdir() if p.suffix.lower() in IMAGE_SUFFIXES and not p.name.startswith("."))
    return own + [path for inner in _subfolders(folder) for path in image_files(inner)]


def read_class_folders(folder: Path, size: int | None) -> Arrays:
    train, test = split_folders(folder)
    classes = [path.name for path in _subfolders(train[0])]
    paths, labels = [], []
    for parent in (*train, *test):
        for inner in _subfolders(parent):
            found = image_files(inner)
            if inner.name not in classes or not found:
                problem = f"is not a class in {train[0]}" if found else "holds no images"
                raise perdure.BadInput(f"{inner} {problem}. Fix it, or move it away.")
            paths += found
            labels += [classes.index(inner.name)] * len(found)
    x, y = _read_images(paths, size), np.array(labels)
    count = sum(not (test and path.is_relative_to(test[0])) for path in paths)
    return {"x": x[:count], "y": y[:count]} | ({"test_x": x[count:], "test_y": y[count:]} if count < len(y) else {})


def _read_images(paths: list[Path], size: int | None) -> np.ndarray:
    from PIL import Image, ImageOps

    images: np.ndarray = np.empty(0, np.uint8)
    for index, path in enumerate(paths):
        try:
            with Image.open(path) as opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGB")
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise perdure.BadInput(f"{path} cannot be read as an image ({error}). Fix it, or move it away.") from None
        pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR) if size else image).transpose(2, 0, 1)
        if index == 0:
            _within_limit(len(paths) * pixels.size, path.parent.parent)
            images = np.empty((len(paths), *pixels.shape), np.uint8)
        if pixels.shape != images.shape[1:]:
            raise perdure.BadInput(f'{path} and {paths[0]} differ in size. Set "image_size", such as image_size = 32.')
        images[index] = pixels
    return images[:, :1] if all((image == image[:1]).all() for image in images) else images


def _within_limit(size: int, path: Path) -> int:
    if size > MAX_BYTES:
        raise perdure.BadInput(f"{path} decodes to over {MAX_BYTES >> 30} GiB, which is the limit. Use smaller images.")
    return size
