"""Loading samples from a map-style data set, in this process or in others, with the same result."""

import contextlib
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, default_collate

from perdure import processes
from perdure.training.rng import GlobalGenerators

Collate = Callable[[list[Any]], Any]
#: The position of a batch's first sample in the endless stream, and its samples' indices.
Request = tuple[int, list[int]]


class _Keyed(Dataset[tuple[Request, Any]]):
    """Whole batches, each sample under generators that are seeded from its position."""

    def __init__(self, dataset: Any, seed: int, collate: Collate) -> None:
        self.dataset = dataset
        self.seed = seed
        self.collate = collate

    def __getitem__(self, request: Request) -> tuple[Request, Any]:
        start, indices = request
        samples = []
        for position, index in enumerate(indices, start):
            # Separate bits for each: all three are Mersenne Twisters, and one seed could give them one stream.
            key = xxhash.xxh3_128_intdigest(f"{self.seed}/{position}".encode())
            random.seed(key >> 64)
            np.random.seed(key >> 32 & 0xFFFFFFFF)
            torch.default_generator.manual_seed(key & 0xFFFFFFFF)
            samples.append(self.dataset[index])
        return request, self.collate(samples)


class KeyedLoader:
    def __init__(self, dataset: Any, seed: int, workers: int, collate: Collate | None) -> None:
        self._keyed = _Keyed(dataset, seed, collate or default_collate)
        self._workers = workers
        #: The workers' iterator, if they have started. Collected as part of a cycle, it would lose its queues first,
        #: and then wait 5 s for each worker. So the finalizer holds it, outside any cycle.
        self._ahead: list[Iterator[tuple[Request, Any]]] = []
        weakref.finalize(self, self._ahead.clear).atexit = False

    def load(self, request: Request, upcoming: Iterator[Request]) -> Any:
        """One batch. `upcoming` begins with `request`, and is used when the workers must start, or start again."""
        if not self._workers:
            with _like_a_worker():
                return self._keyed[request][1]
        if self._ahead:
            ahead = self._ahead.pop()
            loaded, batch = next(ahead)
            if loaded == request:  # Otherwise the size or the offset has changed since.
                self._ahead.append(ahead)
                return batch
        ahead = iter(
            DataLoader(
                self._keyed,
                batch_size=None,
                sampler=upcoming,
                num_workers=self._workers,
                collate_fn=_unchanged,
                worker_init_fn=_heed_only_parent,
                multiprocessing_context="fork" if processes.LINUX else None,
                generator=torch.Generator(),  # Or the loader would draw its seed from the global one.
            )
        )
        _, batch = next(ahead)
        self._ahead.append(ahead)
        return batch


@contextlib.contextmanager
def _like_a_worker() -> Iterator[None]:
    """One thread, and no effect on this process's generators."""
    generators, threads = GlobalGenerators(), torch.get_num_threads()
    state = generators.state_dict()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        generators.load_state_dict(state)
        if threads > 1:
            torch.set_num_threads(threads)


def _unchanged(batch: Any) -> Any:
    return batch


def _heed_only_parent(worker: int) -> None:
    # A scheduler signals every process of a job, and the step under way still needs its batch.
    processes.leave_only_for_parent()
