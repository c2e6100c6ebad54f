"""Stratified splits. They depend on the labels alone, so every seed and every experiment sees the same ones."""

import numpy as np

import perdure

#: What a dataset may call its own validation split. That joins the training images, from which ours is drawn.
VALIDATION_NAMES = "val", "valid", "validation"


def _by_class(labels: np.ndarray) -> np.ndarray:
    """All indices, class after class, each class shuffled. `RandomState` is the stream that NumPy never changes."""
    shuffled = np.random.RandomState(0).permutation(len(labels))
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


def stratified_order(labels: np.ndarray) -> np.ndarray:
    """All indices, in an order whose every beginning has the classes in proportion."""
    depth = np.concatenate([(np.arange(count) + 0.5) / count for count in np.unique(labels, return_counts=True)[1]])
    return _by_class(labels)[np.argsort(depth, kind="stable")]


def split(labels: np.ndarray, fold: int | None, folds: int | None, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """The training and the validation indices: one fold held out, or else `fraction` of the samples."""
    if fold is None or folds is None or folds == 1:
        held_out = stratified_order(labels)[: max(1, round(len(labels) * fraction))]
    else:
        held_out = _by_class(labels)[fold::folds]
    if not 0 < len(held_out) < len(labels):
        raise perdure.BadInput(f"{len(labels)} images are too few to split. Use fewer folds, or another val_fraction.")
    return np.setdiff1d(np.arange(len(labels)), held_out), np.sort(held_out)


def capped(indices: np.ndarray, labels: np.ndarray, size: int | None, key: str) -> np.ndarray:
    if size is not None and size > len(indices):
        raise perdure.BadInput(f'"{key}" is {size:,}, but that split has only {len(indices):,} images. Lower it.')
    return indices if size is None else np.sort(indices[stratified_order(labels[indices])[:size]])
