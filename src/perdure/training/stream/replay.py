"""Bringing a source to where an earlier process had it, by the shortest way that gives the same batches."""

import contextlib
from collections.abc import Callable
from typing import Any

from perdure.training import device_generators
from perdure.training.rng import CpuGenerators
from perdure.training.stream import draws
from perdure.training.stream.epoch import END, Epoch, Reader
from perdure.training.stream.progress import Progress
from perdure.training.stream.source import Source


def replay(source: Source, epochs: list[Epoch], *, may_skip: bool) -> tuple[Reader, bool]:
    """Return a reader that continues the last epoch, and whether the source gave the same batches as before."""
    with contextlib.ExitStack() as afterwards:
        afterwards.enter_context(draws.generators_kept())
        afterwards.callback(source.state.put, source.state.take())
        reader = _by_skipping(source, epochs[0]) if may_skip and len(epochs) == 1 else None
        is_same = True
        if reader is None:
            with Progress(sum(epoch.taken for epoch in epochs)) as progress:
                for epoch in epochs:
                    reader = _at_beginning(source, epoch)
                    is_same &= _repeats(reader, epoch, reader.fetch, progress.advance)
    assert reader is not None
    reader.epoch, reader.guide = epochs[-1], None
    return reader, is_same


def _by_skipping(source: Source, epoch: Epoch) -> Reader | None:
    if source.is_indexed:
        reader = _at_beginning(source, epoch)
        return reader if _repeats(reader, epoch, reader.skip) else None
    if source.stateful is None or len(epoch.bookmarks) < 2:
        return None
    # A state dict may leave something out, such as a shuffle buffer. The batches since the older bookmark show that.
    bookmark = epoch.bookmarks[0]
    source.set_epoch(epoch.number)
    source.state.put(bookmark["source"])
    reader = Reader(source, Epoch(taken=bookmark["taken"], hash=bookmark["hash"]))
    reader.guide = draws.Guide(epoch.trails)
    with contextlib.suppress(Exception):  # If the fault is not in its state dict, reading from the start meets it too.
        source.stateful.load_state_dict(source.state.unpack(bookmark["own"]))
        reader.open()
        CpuGenerators().load_state_dict(bookmark["generators"])
        if _repeats(reader, epoch, reader.fetch):
            return reader
    return None


def _at_beginning(source: Source, epoch: Epoch) -> Reader:
    source.set_epoch(epoch.number)  # It may set what a snapshot does not see, such as a value in shared memory.
    source.state.put(epoch.source)
    CpuGenerators().load_state_dict(epoch.generators)
    device_generators.put(epoch.generators)
    reader = Reader(source, Epoch())
    reader.guide = draws.Guide(epoch.trails)
    return reader


def _repeats(reader: Reader, epoch: Epoch, take: Callable[[], Any], advance: Callable[[], None] = lambda: None) -> bool:
    """Go as far as `epoch` went."""
    for number in range(reader.epoch.taken, epoch.taken):
        try:
            if take() is END:
                return False
        except Exception:
            if number not in epoch.failed:
                raise
        advance()
    return (not epoch.has_ended or take() is END) and reader.epoch.hash == epoch.hash
