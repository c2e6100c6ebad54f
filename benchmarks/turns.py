"""Timing for sides that take turns, so that a change in the machine's load falls on them all."""

import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS = 7


def ratios(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, tuple[float, float]]:
    """For sides that time themselves: each one's median, and the median of its ratios to the first side in a round."""
    taken: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            taken[name].append(sides[name]())
    first = next(iter(taken.values()))
    return {
        name: (
            statistics.median(times),
            statistics.median(ours / theirs for ours, theirs in zip(times, first, strict=True)),
        )
        for name, times in taken.items()
    }


def seconds(*sides: Callable[[], object]) -> list[float]:
    """The median for each side, after a first round that is not counted."""
    taken: list[list[float]] = [[] for _ in sides]
    for _ in range(1 + ROUNDS):
        for side, times in zip(sides, taken, strict=True):
            began = time.perf_counter()
            side()
            times.append(time.perf_counter() - began)
    return [statistics.median(times[1:]) for times in taken]
