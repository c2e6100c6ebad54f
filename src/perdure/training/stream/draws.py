"""Where the global generators were when the source drew from them, if the loop drew from them in between.

A shuffle buffer's content depends on those places, and a replay has no dropout to move the generators on. All three are
Mersenne Twisters, whose state is a block of 624 words and a few bytes more. Two of the words identify the block, so
they are all that is kept of it, and a replay runs the generator forward until it meets them.
"""

import contextlib
import ctypes
import functools
import math
import random
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from perdure.training.rng import GlobalGenerators

#: By generator: where the source last left it, and then each batch's number with the place at which it found it.
Trails = dict[str, bytearray]

WORDS = 624
#: How many blocks a replay looks through for one place, which is a billion draws.
MAX_BLOCKS = 1 << 21
_NUMBER = struct.Struct("<q")
#: Two words, the position in the block, and a normal variate that is kept for the next call or else NaN.
_PLACE = struct.Struct("<IIId")
#: Where the words are in torch's state, which has eight bytes for each.
_TORCH_BLOCK = slice(24, 24 + 8 * WORDS)
_TorchState = ctypes.c_char * torch.get_rng_state().nbytes
#: All of that state but the block, and two of the block's words.
_TORCH_MARKS = struct.Struct(f"24s8x4s4x4s{8 * WORDS - 20}x{ctypes.sizeof(_TorchState) - _TORCH_BLOCK.stop}s")
#: Python's global generator, and how its memory begins.
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_HEAD = struct.Struct("iIII")
#: The two words and the position, in NumPy's memory.
_NUMPY_MARKS = struct.Struct(f"4xII{4 * (WORDS - 3)}xi")
#: Those at the last look, and the place.
_numpy_at_rest: list[Any] = [None, b""]


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    generators = GlobalGenerators()
    state = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(state)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _python_memory() -> memoryview | None:
    """Its position and first three words, if they lie where CPython has always had them."""
    generator, (_, words, _) = _PYTHON, random.getstate()
    memory = _memory(id(generator) + object.__basicsize__, _HEAD.size)
    is_there = sys.implementation.name == "cpython" and _HEAD.unpack(memory) == (words[WORDS], *words[:3])
    return memory if is_there else None


_PYTHON_MEMORY = _python_memory()


def _python_place() -> bytes:
    """`getstate` makes 625 integers, which a small model's step would feel."""
    if _PYTHON_MEMORY is None:
        words = random.getstate()[1]
        position, first, second = words[WORDS], words[1], words[2]
    else:
        position, _, first, second = _HEAD.unpack(_PYTHON_MEMORY)
    normal = _PYTHON.gauss_next
    return _PLACE.pack(first, second, position, math.nan if normal is None else normal)


def _python_move(block: np.ndarray, place: bytes) -> None:
    *_, position, normal = _PLACE.unpack(place)
    random.setstate((3, (*block.tolist(), position), None if math.isnan(normal) else normal))


@functools.lru_cache(1)
def _numpy_memory(bits: np.random.MT19937) -> memoryview:
    return _memory(bits.ctypes.state_address, _NUMPY_MARKS.size)


def _numpy_place() -> bytes:
    """Asking NumPy takes 40 us, so a look at its memory first shows whether it has moved."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return b""
    memory = _NUMPY_MARKS.unpack(_numpy_memory(bits))
    if _numpy_at_rest[0] == memory:
        return bytes(_numpy_at_rest[1])
    state: Any = np.random.get_state(legacy=False)
    normal = state["gauss"] if state["has_gauss"] else math.nan
    place = _PLACE.pack(*state["state"]["key"][1:3].tolist(), state["state"]["pos"], normal)
    _numpy_at_rest[:] = None if state["has_gauss"] else memory, place  # Taking a kept variate does not move it.
    return place


def _numpy_move(block: np.ndarray, place: bytes) -> None:
    *_, position, normal = _PLACE.unpack(place)
    has_normal = not math.isnan(normal)
    np.random.set_state(("MT19937", block, position, has_normal, normal if has_normal else 0.0))


def _torch_state(generator: torch.Generator = torch.default_generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _torch_place() -> bytes:
    state = torch.default_generator.get_state()
    head, first, second, tail = _TORCH_MARKS.unpack(_TorchState.from_address(state.data_ptr()))
    return bytes(first + second + head + tail)


def _torch_blocks(place: bytes) -> list[Any]:
    """Its state has its seed, so it can be followed even if the loop has seeded it again."""
    seeded = torch.Generator().manual_seed(int.from_bytes(place[8:16], "little"))
    return [np.frombuffer(state[_TORCH_BLOCK], "<u8") for state in (_torch_state(), _torch_state(seeded))]


def _torch_move(block: np.ndarray, place: bytes) -> None:
    cut = 8 + _TORCH_BLOCK.start
    state = bytearray(place[8:cut] + block.astype("<u8").tobytes() + place[cut:])
    torch.set_rng_state(torch.frombuffer(state, dtype=torch.uint8))


@dataclass(frozen=True)
class _Twister:
    place: Callable[[], bytes]
    #: Those from which a place may be reached.
    blocks: Callable[[bytes], list[Any]]
    move: Callable[[np.ndarray, bytes], None]


_TWISTERS = {
    "python": _Twister(_python_place, lambda _: [random.getstate()[1][:WORDS]], _python_move),
    "numpy": _Twister(_numpy_place, lambda _: [np.random.get_state(legacy=False)["state"]["key"]], _numpy_move),
    "torch": _Twister(_torch_place, _torch_blocks, _torch_move),
}


def places() -> list[bytes]:
    return [twister.place() for twister in _TWISTERS.values()]


def note(trails: Trails, number: int, before: list[bytes]) -> None:
    """After the batch of this number. `before` are the places that the source was handed."""
    if (after := places()) == before:
        return
    for name, found, left in zip(_TWISTERS, before, after, strict=True):
        if found != left:
            trail = trails.setdefault(name, bytearray(len(left)))
            if not trail.startswith(found):
                trail += _NUMBER.pack(number) + found
            trail[: len(left)] = left


class Guide:
    def __init__(self, trails: Trails) -> None:
        self._places = {name: dict(_entries(trail, len(_TWISTERS[name].place()))) for name, trail in trails.items()}
        self._runner = np.random.MT19937(0)

    def go_to(self, number: int) -> None:
        """A generator that cannot be followed is left alone. If that matters, the batches show it."""
        for name, by_number in self._places.items():
            if (place := by_number.get(number)) is not None:
                twister = _TWISTERS[name]
                block = self._find(twister.blocks(place), np.frombuffer(place[:8], "<u4"))
                if block is None:
                    by_number.clear()
                else:
                    twister.move(block, place)

    def _find(self, starts: list[Any], words: np.ndarray) -> np.ndarray | None:
        """The first block with these words that is or follows one of `starts`."""
        blocks = [np.array(start, np.uint32) for start in starts]
        # A generator gives out its words scrambled.
        wanted = self._run(np.resize(words, WORDS), 2)
        count, passed = 2, 0
        while passed < MAX_BLOCKS:
            for index, block in enumerate(blocks):
                drawn = self._run(block, count * WORDS).reshape(count, WORDS)
                if (hits := np.flatnonzero((drawn[:, 1:3] == wanted).all(axis=1))).size:
                    self._run(block, hits[0] * WORDS + 1)
                    return self._block()
                blocks[index] = self._block()
            passed, count = passed + count, min(2 * count, 1024)
        return None

    def _run(self, block: np.ndarray, count: int) -> np.ndarray:
        self._runner.state = {"bit_generator": "MT19937", "state": {"key": block, "pos": 0}}
        return self._runner.random_raw(count)

    def _block(self) -> np.ndarray:
        return self._runner.state["state"]["key"]


def _entries(trail: bytearray, size: int) -> Iterator[tuple[int, bytes]]:
    for start in range(size, len(trail), _NUMBER.size + size):
        yield _NUMBER.unpack_from(trail, start)[0], bytes(trail[start + _NUMBER.size : start + _NUMBER.size + size])
