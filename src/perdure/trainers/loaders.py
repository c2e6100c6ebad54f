"""Loaders whose batches no resume can bring back."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from perdure.trainers.driver import refuse
from perdure.training.stream import draws
from perdure.training.stream.hashes import batch_hash

#: How many batches a persistent worker is tried on.
TRIED_BATCHES = 2


def has_persistent_workers(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers


def check_loader(loader: object) -> None:
    if isinstance(loader, DataLoader) and loader.num_workers > 1 and not loader.in_order:
        refuse("a DataLoader with in_order=False, whose batch order depends on timing", "Set in_order=True")
    if isinstance(loader, DataLoader) and loader.persistent_workers and not _repeats_itself(loader):
        what = "persistent loader workers that draw random numbers, since their random state cannot be saved"
        refuse(what, "Set persistent_workers=False")


class _Hashed:
    """A `collate_fn` that gives the batch's hash, and where the worker's generators then are."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> tuple[int, list[bytes]]:
        return batch_hash(self._collate(samples), 0, waits=True), draws.places()


def _repeats_itself(loader: DataLoader[Any]) -> bool:
    """Whether the first batches of two epochs are alike, in a worker of its own, so that nothing here is changed."""
    data: Any = loader.dataset
    order: dict[str, Any] = {"batch_size": loader.batch_size}
    if not isinstance(data, IterableDataset):
        count = min(len(data), (loader.batch_size or 4) * TRIED_BATCHES)
        is_batched = loader.batch_sampler is not None
        order = {"batch_size": (loader.batch_size or 4) if is_batched else None, "sampler": range(count)}
    trial = DataLoader(
        data,
        **order,
        num_workers=1,
        persistent_workers=True,
        collate_fn=_Hashed(loader.collate_fn),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    first, second = (list(itertools.islice(trial, TRIED_BATCHES)) for _ in range(2))
    return first == second
