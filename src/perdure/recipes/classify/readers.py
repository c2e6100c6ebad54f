"""Decoding files that contain a whole dataset. No reader unpickles anything."""

import gzip
import itertools
import math
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import perdure
from perdure.recipes.classify.decoded import Arrays, Decoded, Notice, within_limit
from perdure.recipes.classify.splits import VALIDATION_NAMES, stratified_order

CIFAR_BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
#: The names of an .npz file's images and labels.
_NPZ_TRAIN = ("x_train", "y_train"), ("train_images", "train_labels")
_NPZ_UNSPLIT = ("x", "y"), ("images", "labels")
_NPZ_VALIDATION = tuple(
    pair for name in VALIDATION_NAMES for pair in ((f"x_{name}", f"y_{name}"), (f"{name}_images", f"{name}_labels"))
)
_NPZ_TEST = ("x_test", "y_test"), ("test_images", "test_labels")
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError, zipfile.BadZipFile)


def read_digits() -> Decoded:
    """scikit-learn's copy has no test split, so a stratified fifth becomes one."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = np.rint(digits.images * (255 / 16)).astype(np.uint8)[:, None], digits.target
    test, rest = np.split(stratified_order(y), [len(y) // 5])
    return Decoded({"x": x[rest], "y": y[rest], "test_x": x[test], "test_y": y[test]})


def read_idx(paths: list[Path]) -> Decoded:
    x, y, test_x, test_y = map(_idx_array, paths)
    if (x.ndim, test_x.ndim, y.shape, test_y.shape) != (3, 3, x.shape[:1], test_x.shape[:1]):
        raise perdure.BadInput(f"The images and labels in {paths[0].parent} do not match. Download them again.")
    return Decoded({"x": x[:, None], "y": y, "test_x": test_x[:, None], "test_y": test_y})


def _idx_array(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08":
                raise ValueError("it is not an IDX file of bytes")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            values = np.frombuffer(file.read(within_limit(math.prod(shape), path)), np.uint8).reshape(shape)
            if file.read(1):  # Reading to the end also makes gzip check its checksum.
                raise ValueError("it contains more data than its header says")
            return values
    except _UNREADABLE as error:
        raise perdure.BadInput(f"{path} cannot be read: {error}") from None


def read_cifar(paths: list[Path]) -> Decoded:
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
    x, test_x = train[:, 1:].reshape(shape), test[:, 1:].reshape(shape)
    return Decoded({"x": x, "y": train[:, 0], "test_x": test_x, "test_y": test[:, 0]})


class NpzKeys(NamedTuple):
    #: Pairs of images and labels. The validation pair is among those for training.
    train: list[tuple[str, str]]
    test: list[tuple[str, str]]
    unused: list[str]


def npz_keys(path: Path) -> NpzKeys:
    try:
        with zipfile.ZipFile(path) as archive:
            within_limit(sum(member.file_size for member in archive.infolist()), path)
            held = [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile):
        raise perdure.BadInput(f'"data" is "{path}", which is not an .npz file. Write it with numpy.savez') from None
    names = {name.lower(): name for name in held}

    def first(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(names[x], names[y]) for x, y in pairs if x in names and y in names][:1]

    # A plain "x" may already hold the validation images, which would then be on both sides of the split.
    train = first(_NPZ_TRAIN) + first(_NPZ_VALIDATION) if first(_NPZ_TRAIN) else first(_NPZ_UNSPLIT)
    if not train:
        raise perdure.BadInput(f'{path} contains {", ".join(held)}, but needs "x" and "y", or "x_train" and "y_train"')
    test = first(_NPZ_TEST)
    return NpzKeys(train, test, [name for name in held if not any(name in pair for pair in train + test)])


def read_npz(path: Path) -> Decoded:
    keys = npz_keys(path)
    try:
        with np.load(path) as file:
            splits = {x: _checked(file[x], file[y]) for x, y in keys.train + keys.test}
        _check_alike(splits)
    except _UNREADABLE as error:
        raise perdure.BadInput(f"{path} cannot be used: {error}.") from None
    classes = np.unique(np.concatenate([y for _, y in splits.values()]))
    arrays: Arrays = {}
    for prefix, pairs in (("", keys.train), ("test_", keys.test)):
        if pairs:
            images, labels = zip(*(splits[name] for name, _ in pairs), strict=True)
            arrays |= {f"{prefix}x": _joined(images), f"{prefix}y": np.searchsorted(classes, np.concatenate(labels))}
    notices = [
        Notice(f"note: {name} is added to {keys.train[0][0]}, and the validation split is drawn from both.")
        for name, _ in keys.train[1:]
    ]
    return Decoded(
        arrays, notices + Notice.counting("skipped_arrays", f"Arrays in {path.name} that are not used", keys.unused)
    )


def _check_alike(splits: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
    for (name, (x, y)), (other, (other_x, other_y)) in itertools.permutations(splits.items(), 2):
        if x.shape[1:] != other_x.shape[1:]:
            raise ValueError(f"the images of {name} and {other} differ in shape")
        if (y.dtype.kind in "SU") != (other_y.dtype.kind in "SU"):
            raise ValueError(f"of {name} and {other}, one has names as labels and the other numbers")
        if x.dtype == np.uint8 and other_x.dtype != np.uint8 and other_x.max() > 1:
            raise ValueError(
                f"{name} contains bytes, which are scaled to 0 to 1, but {other} has another type, with values up to "
                f"{other_x.max():g}. Save both with the same type"
            )


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    if len({part.dtype for part in parts}) > 1:
        parts = [part / np.float32(255) if part.dtype == np.uint8 else part for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _checked(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if x.ndim not in (3, 4) or y.shape != x.shape[:1] or not x.size:
        raise ValueError(
            f"it needs images as N x H x W, with or without channels, and N labels; not {x.shape} and {y.shape}"
        )
    if y.dtype.kind == "f" and not (y == np.rint(y)).all():
        raise ValueError("its labels are not whole numbers or names")
    if x.dtype != np.uint8 and not np.isfinite(x := x.astype(np.float32)).all():
        raise ValueError("its images contain NaN or infinity")
    if x.ndim == 3:
        return x[:, None], y
    return x.transpose(0, 3, 1, 2) if x.shape[3] <= 4 and x.shape[3] < x.shape[1] else x, y
