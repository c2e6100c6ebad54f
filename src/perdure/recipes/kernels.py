"""What the board games' compiled code shares: the compiler's settings, bitboards, and random numbers.

A bitboard is a signed 64-bit integer, because Numba turns a mix of signed and unsigned ones into floats. Signed
overflow is undefined there, so `bits - 1` and `bits >> n` are wrong for the top bit: use the functions here.
"""

import functools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import xxhash
from numba.extending import intrinsic
from numpy.typing import NDArray

from perdure.recipes.caches import cache_folder

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Integers = NDArray[np.int64]

_GOLDEN = 0x9E3779B97F4A7C15


@functools.cache
def _cache_for(package: Path) -> str:
    """Numba looks only at a function's own file, so after an edit to a file that it calls it would run old code."""
    digest = xxhash.xxh3_64()
    for file in (Path(__file__), *sorted(package.glob("*.py"))):
        digest.update(file.read_bytes())
    return str(Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder("numba"), digest.hexdigest()))


def _compiled(function: FunctionT, **options: Any) -> FunctionT:
    config: Any = numba.config
    usual, config.CACHE_DIR = config.CACHE_DIR, _cache_for(Path(function.__code__.co_filename).parent)
    try:
        return cast(FunctionT, numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function))
    finally:
        config.CACHE_DIR = usual


def kernel(function: FunctionT) -> FunctionT:
    """Compile at the first call, keep the result on disk, and let other threads run meanwhile."""
    return _compiled(function)


def inlined(function: FunctionT) -> FunctionT:
    """A kernel that becomes part of its callers."""
    return _compiled(function, forceinline=True)


def _instruction(emit: Callable[..., Any], arguments: int = 1) -> Callable[..., int]:
    signature = numba.int64(*[numba.int64] * arguments)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, context.get_constant(numba.boolean, False), *values)

    def unary(context: Any, a: Any) -> Any:
        return signature, generate

    def binary(context: Any, a: Any, b: Any) -> Any:
        return signature, generate

    return cast(Callable[..., int], intrinsic(unary if arguments == 1 else binary))


count = _instruction(lambda builder, no, bits: builder.ctpop(bits))
#: The lowest square in a bitboard, or 64.
lowest = _instruction(lambda builder, no, bits: builder.cttz(bits, no))
leading_zeros = _instruction(lambda builder, no, bits: builder.ctlz(bits, no))
without_lowest = _instruction(lambda builder, no, bits: builder.and_(bits, builder.sub(bits, bits.type(1))))
shift_down = _instruction(lambda builder, no, bits, by: builder.lshr(bits, by), 2)


def bitboard(squares: Iterable[int]) -> int:
    bits = sum(1 << square for square in set(squares))
    return bits - (bits >> 63 << 64)


@inlined
def nth_square(bits: int, n: int) -> int:
    for _ in range(n):
        bits = without_lowest(bits)
    return lowest(bits)


@inlined
def keyed(key: int, n: int) -> int:
    """Output `n` of the SplitMix64 stream that `key` names. It has no state, and serves as a key in its turn."""
    z = np.uint64(key) + (np.uint64(n) + np.uint64(1)) * np.uint64(_GOLDEN)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(z ^ (z >> np.uint64(31))))


@inlined
def below(random: int, n: int) -> int:
    """From the top half of a random word, a number from 0 to `n - 1`."""
    return shift_down(random, 32) * n >> 32


@inlined
def uniform(random: int) -> float:
    """From a random word, a number strictly between 0 and 1."""
    return (shift_down(random, 12) + 0.5) / (1 << 52)


@inlined
def gumbel(random: int) -> float:
    """Noise such that the highest of some logits, each with its own, is a draw from their softmax."""
    return -math.log(-math.log(uniform(random)))


def key_of(*numbers: int) -> int:
    """A key from whole numbers of any size, such as a seed, a purpose and a step."""
    return xxhash.xxh3_64_intdigest(repr([int(number) for number in numbers]).encode()) >> 1
