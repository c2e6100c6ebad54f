"""`Batches`: each batch is a function of its position, so that their whole state is one number."""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from perdure import processes
from perdure.errors import BadInput
from perdure.training.distributed import place
from perdure.training.rng import CpuGenerators, seed_from_text

Collate = Callable[[list[Any]], Any]
#: The position of a batch's first sample in the endless stream, and its samples' indices.
Request = tuple[int, list[int]]


@dataclass
class _Order:
    """Which samples follow an offset, which counts the samples passed over all epochs."""

    count: int
    size: int
    seed: int
    shuffle: bool
    drop_last: bool
    rank: int
    ranks: int
    epoch: int = -1
    indices: torch.Tensor = field(default_factory=lambda: torch.empty(0))

    def start(self, offset: int) -> int:
        left = self.count - offset % self.count
        return offset + left if self.drop_last and left < self.size else offset

    def batch(self, offset: int) -> tuple[int, torch.Tensor, int]:
        """The position and the indices of this rank's share of the next batch, and the offset after that batch."""
        start = self.start(offset)
        epoch, within = divmod(start, self.count)
        if epoch != self.epoch:
            keyed = np.random.Generator(np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(epoch,))))
            self.epoch = epoch
            self.indices = torch.from_numpy(keyed.permutation(self.count) if self.shuffle else np.arange(self.count))
        indices = self.indices[within : within + self.size]
        count = indices.shape[0]
        if self.ranks == 1:
            return start, indices, start + count
        each = -(-count // self.ranks)
        first = self.rank * each
        return start + first, indices[torch.arange(first, first + each, device="cpu") % count], start + count

    def requests(self, offset: int) -> Iterator[Request]:
        while True:
            start, indices, offset = self.batch(offset)
            yield start, indices.tolist()


class Batches:
    """An endless iterator over shuffled batches that resumes in the middle of an epoch without loading anything twice.

    Take each batch with `next(batches)`, and pass the iterator to `run.steps`. The order of each epoch depends only on
    `seed` and the epoch's number. A batch never spans two epochs, so the last batch of an epoch may be smaller.

    - `data`: a tensor, or a tuple or dict of tensors or arrays with one row for each sample (the fastest choice), or
      any map-style dataset.
    - `size`: the batch size, counted over all the run's processes.
    - `seed`: the seed for the order and for random augmentation, usually `run.seed`.
    - `shuffle`: whether to shuffle each epoch.
    - `drop_last`: whether to drop an epoch's last batch if it is smaller than `size`.
    - `workers`: the number of loader workers for a dataset. The global random generators are seeded from each sample's
      position, so the batches are the same for any number of workers.
    - `collate`: a function that makes a batch from a list of a dataset's samples. The default is torch's.
    - `shard`: whether each rank of a run with several processes gets an equal part of every batch, instead of the whole
      batch. A smaller last batch that cannot be split equally repeats its first samples.

    Raises `BadInput` for a `DataLoader` or an iterable dataset. Use `Stream` for those.
    """

    def __init__(
        self,
        data: Any,
        size: int,
        seed: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        workers: int = 0,
        collate: Collate | None = None,
        shard: bool = True,
    ) -> None:
        seed = _at_least(0, "seed", seed)
        self._columns = _columns(data)
        self._loader: KeyedLoader | None = None
        if self._columns is None:
            count = _length(data)
            self._loader = KeyedLoader(data, seed, _at_least(0, "workers", workers), collate)
        elif collate is not None:
            raise BadInput(
                "Batches slices tensors directly, so it does not use a collate function for them. Remove the collate "
                "argument."
            )
        else:
            count = _rows(self._columns)
        if count == 0:
            raise BadInput("Batches was given no samples.")
        self._order = _Order(count, 1, seed, shuffle, drop_last, *(place() if shard else (0, 1)))
        self._offset = 0
        self.size = self._first_size = size

    @property
    def size(self) -> int:
        """The batch size. You can change it at any time."""
        return self._order.size

    @size.setter
    def size(self, size: int) -> None:
        size, count = _at_least(1, "size", size), self._order.count
        if self._order.drop_last and size > count:
            raise BadInput(
                f"With drop_last, {count} samples are too few for one batch of {size}. Lower the batch size."
            )
        if size % (ranks := self._order.ranks):
            raise BadInput(
                f"Batches of {size} cannot be split equally among {ranks} processes. Use a multiple of {ranks}."
            )
        self._order.size = size

    @property
    def epoch(self) -> int:
        """How many epochs have been completed."""
        return self._order.start(self._offset) // self._order.count

    @property
    def per_epoch(self) -> int:
        """How many batches a whole epoch has at the current batch size."""
        whole, rest = divmod(self._order.count, self.size)
        return whole + (rest > 0 and not self._order.drop_last)

    def rest_of_epoch(self) -> Iterator[Any]:
        """Yield the remaining batches of the current epoch. Use it in a loop whose step is a whole epoch."""
        epoch = self.epoch
        while self.epoch == epoch:
            yield next(self)

    def __iter__(self) -> Self:
        """Return the iterator itself. It is endless, so `for batch in batches` never ends."""
        return self

    def __next__(self) -> Any:
        """Return the next batch, starting a new epoch when needed."""
        start, indices, following = self._order.batch(self._offset)
        if self._loader is not None:
            # Workers load ahead from a copy of the order, which may be an epoch further on.
            batch = self._loader.load((start, indices.tolist()), replace(self._order).requests(self._offset))
        elif isinstance(self._columns, tuple):
            batch = tuple([_take(column, indices) for column in self._columns])
        elif isinstance(self._columns, dict):
            batch = {name: _take(column, indices) for name, column in self._columns.items()}
        else:
            batch = _take(self._columns, indices)
        self._offset = following
        return batch

    def state_dict(self) -> dict[str, int]:
        """Return the position in the data. Perdure calls this when it saves a checkpoint."""
        state = {"offset": self._offset, "samples": self._order.count}
        # A size that the loop has set is state. The one that setup gives is not.
        return state if self.size == self._first_size else state | {"size": self.size}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Move to the position in `state`. Raises `BadInput` if the number of samples has changed."""
        if state["samples"] != self._order.count:
            raise BadInput(f"the data had {state['samples']:,} samples, and now has {self._order.count:,}")
        self._offset, self.size = state["offset"], state.get("size", self._first_size)


def dataset_of(batches: Batches) -> Any:
    """None if it slices tensors."""
    return batches._loader and batches._loader.dataset  # noqa: SLF001


def _take(column: Any, indices: torch.Tensor) -> torch.Tensor:
    if isinstance(column, np.ndarray):  # Indexed where it lies, since it may be a read-only map of a large file.
        return torch.from_numpy(column[indices.numpy()])
    return torch.index_select(column, 0, indices if column.is_cpu else indices.to(column.device, non_blocking=True))


def _columns(data: Any) -> Any:
    """The data if it is tensors, and None if it is a dataset. A list is a dataset: each item is a sample."""
    if type(data) is TensorDataset:
        data = data.tensors
    if type(data) is list and 1 < len(data) <= 4 and all(isinstance(part, torch.Tensor | np.ndarray) for part in data):
        rows = {part.shape[:1] for part in data}
        if len(rows) == 1 and rows.pop() > (len(data),):
            raise BadInput(
                f"Batches would treat this list as {len(data)} samples. Pass inputs and labels as a tuple instead: "
                "(x, y)."
            )
    parts = list(data.values()) if type(data) is dict else data if isinstance(data, tuple) else [data]
    tensors = [isinstance(part, torch.Tensor | np.ndarray) for part in parts]
    if parts and all(tensors):
        return data
    if any(tensors):
        raise BadInput(
            "Batches was given tensors mixed with other things. Convert each part to a tensor, or use a dataset."
        )
    return None


def _rows(columns: Any) -> int:
    parts = columns.values() if isinstance(columns, dict) else columns if isinstance(columns, tuple) else [columns]
    lengths = [len(part) if part.ndim else 0 for part in parts]
    if len(set(lengths)) > 1:
        raise BadInput(f"Batches needs one row for each sample in every tensor, but their lengths are {lengths}.")
    return lengths[0]


def _length(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise BadInput(
            "Batches does not take a DataLoader. Use perdure.Stream(loader), which resumes in mid-epoch too."
        )
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise BadInput(
            f"Batches needs tensors, or a dataset with __len__ and __getitem__, not a {type(dataset).__name__}. "
            "Use perdure.Stream for iterable data."
        )
    return len(dataset)


def _at_least(least: int, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise BadInput(f"Batches needs {name} to be an integer of at least {least}, not {value!r:.80}.")
    return operator.index(value)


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
            seed_from_text(f"{self.seed}/{position}")
            samples.append(self.dataset[index])
        return request, self.collate(samples)


class KeyedLoader:
    def __init__(self, dataset: Any, seed: int, workers: int, collate: Collate | None) -> None:
        self.dataset = dataset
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
                worker_init_fn=_ignore_shutdown_signals,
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
    generators, threads = CpuGenerators(), torch.get_num_threads()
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


def _ignore_shutdown_signals(worker: int) -> None:
    # A scheduler signals every process of a job, and the step under way still needs its batch.
    processes.exit_only_for_parent()
