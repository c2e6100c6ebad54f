"""What a stream knows of its source, and what that allows a resume to leave unread."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
import xxhash
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from perdure import processes
from perdure.errors import BadInput
from perdure.training.state import objects
from perdure.training.state.objects import CONTAINERS, has_state_dict
from perdure.training.stream.draws import generators_kept
from perdure.training.stream.snapshots import SourceState

#: Their `__iter__` gives torch's own kind of iterator.
_KNOWN_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
#: They draw from the global generators for an epoch's first batch at most, and their `__len__` changes nothing.
_KNOWN_SAMPLERS = (
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


class Source:
    def __init__(self, iterable: Any, set_epoch: Callable[[int], object] | None) -> None:
        if not (set_epoch is None or callable(set_epoch)):
            raise BadInput(f"Stream takes a function as set_epoch, such as sampler.set_epoch, not {set_epoch!r:.80}.")
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise BadInput(
                f"Stream needs a DataLoader, or anything else that can be looped over, not a {type(iterable).__name__}."
            )
        self.iterable = iterable
        dataset = iterable.dataset if isinstance(iterable, DataLoader) else iterable
        self._dataset, self._is_iterable = dataset, isinstance(dataset, IterableDataset)
        self._is_map_style = dataset is not iterable and not self._is_iterable
        self.set_epoch = set_epoch or (lambda epoch: None)
        self.is_told_epochs_late = self._is_iterable and set_epoch is None and hasattr(dataset, "set_epoch")
        self.state = SourceState(iterable, seeks=self._is_map_style)
        loaders = [each for each in self.state.values() if isinstance(each, DataLoader)]
        self._with_workers = [loader for loader in loaders if loader.num_workers]
        if any(loader.num_workers > 1 and not getattr(loader, "in_order", True) for loader in loaders):
            raise BadInput(
                "With in_order=False the order of the batches depends on timing, so no resume can be exact. "
                "Remove in_order=False from the DataLoader."
            )
        #: Those that have no persistent workers yet, so that any will be this stream's.
        self._unstarted = [loader for loader in self._with_workers if getattr(loader, "_iterator", None) is None]
        is_known = _is_known_loader(type(iterable))
        self._has_known_order = _has_known_sampler(iterable) if is_known else type(iterable) in (list, tuple, range)
        is_here = is_known and not iterable.num_workers
        #: Whether this process loads each batch from its indices, so that the indices alone can be gone through.
        self.is_indexed = is_here and not self._is_iterable
        #: Whether the place in an epoch can depend on what is drawn from the global generators after its first batch.
        self.may_draw = is_here if is_known and self._is_iterable else not self._has_known_order
        #: The object, if any, that can save its position in an epoch and resume from it.
        self.stateful: Any = None
        if (dataset is iterable or (is_here and self._is_iterable)) and has_state_dict(dataset):
            self.stateful = None if any(map(_has_loose_state, self.state.values())) else dataset

    def saves(self, value: object) -> bool:
        """Whether any change in this object is either saved or reported."""
        part = self.state.by_id.get(id(value))
        is_table = objects.comes_from(type(value), ["pandas"])
        return part is not None and not is_table and not (part.is_sampled and part.kind not in CONTAINERS)

    def data(self) -> Iterator[tuple[Any, str]]:
        """What the loop's own checks are to look at more closely, each with its path."""
        if self._is_map_style:
            yield self._dataset, "dataset"
        yield from ((part.value, part.path) for part in self.state.parts.values() if not self.saves(part.value))

    def in_use(self) -> Iterator[Any]:
        """What nothing else may restore. To load the state dict of a sampler, say, makes it skip part of an epoch."""
        yield from [] if self._is_map_style else [self._dataset]
        for value in self.state.values():
            has_position = has_state_dict(value) and not isinstance(value, torch.nn.Module)
            if has_position or isinstance(value, DataLoader) or self.state.is_iterator(value):
                yield value

    def length(self) -> int | None:
        """The current epoch's length. None for an iterable dataset, whose length is often wrong with workers."""
        if self._is_iterable or not isinstance(self.iterable, Sized):
            return None
        with contextlib.ExitStack() as afterwards, contextlib.suppress(TypeError, NotImplementedError):
            if not self._has_known_order:  # A sampler may count its batches by making them.
                afterwards.enter_context(generators_kept())
                afterwards.callback(self.state.put, self.state.take())
            return len(self.iterable)
        return None

    def memory(self) -> str | None:
        """At an epoch's end: a note if the source keeps state that only rereading earlier epochs can restore."""
        if any(loader.persistent_workers for loader in self._with_workers):
            return (
                "the state of persistent loader workers cannot be saved, so a resume reads all earlier epochs again. "
                "With persistent_workers=False, a resume reads at most one epoch."
            )
        if iterators := self.state.find_iterators():
            name = iterators[0].replace("/", ".") or "the source"
            return f"{name} is an iterator that lives across epochs, so a resume reads all earlier epochs again."
        return None

    def own_states(self) -> dict[str, int]:
        """By path, a hash of what its parts say that their state is. That may cover more than their attributes show."""
        hashes = {}
        with generators_kept():
            for path, part in self.state.parts.items():
                is_of_an_iteration = objects.comes_from(type(part.value), ["datasets", "torch.utils.data.dataloader"])
                if has_state_dict(part.value) and not is_of_an_iteration:
                    with contextlib.suppress(Exception):  # It may have none before its first batch.
                        hashes[path] = xxhash.xxh3_64_intdigest(self.state.pack(part.value.state_dict()))
        return hashes

    def why_empty(self, epoch: int) -> str:
        name = type(self.iterable).__name__
        if epoch:
            return (
                f"The {name} given to Stream has no batch for epoch {epoch + 1}. If it is or contains a generator, "
                "the generator is used up after one epoch. Pass an object whose __iter__ starts from the beginning "
                "each time."
            )
        hint = " Its drop_last drops a batch that is not full." if getattr(self.iterable, "drop_last", False) else ""
        return f"The {name} given to Stream has no batches.{hint}"

    @contextlib.contextmanager
    def starting_workers(self) -> Iterator[None]:
        """A scheduler signals every process of a job, and the step under way still needs its batch."""
        with contextlib.ExitStack() as afterwards:
            for loader in self._with_workers:
                afterwards.callback(setattr, loader, "worker_init_fn", loader.worker_init_fn)
                loader.worker_init_fn = functools.partial(_start_worker, loader.worker_init_fn)
            yield

    def stop_workers(self) -> None:
        for loader in self._unstarted:
            loader._iterator = None  # noqa: SLF001


def wrap_indices(iterator: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> Callable[[], Any]:
    """Have a loader's iterator take each batch's indices through `wrapper`. Returns what takes them from now on."""
    iterator._next_index = take = functools.partial(wrapper, iterator._next_index)  # noqa: SLF001
    return take


def _is_known_loader(cls: type) -> bool:
    methods = ("__iter__", "_get_iterator")
    return issubclass(cls, DataLoader) and all(getattr(cls, name).__module__ in _KNOWN_LOADERS for name in methods)


def _has_known_sampler(loader: DataLoader[Any]) -> bool:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return type(sampler.sampler if type(sampler) is data.BatchSampler else sampler) in _KNOWN_SAMPLERS


def _has_loose_state(value: object) -> bool:
    """A streaming dataset's state leaves out its shuffle buffer, and depends on timing where threads read ahead."""
    cls = type(value)
    return cls.__module__ == "datasets.iterable_dataset" and any(
        word in cls.__name__ for word in ("Shuffle", "Cycling")
    )


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    processes.exit_only_for_parent()
    if users is not None:
        users(worker)
