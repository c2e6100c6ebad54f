"""Timing for sides that take turns, so that a change in the machine's load falls on them all."""

import statistics
import time
from collections.abc import Callable

ROUNDS = 7


def seconds(*sides: Callable[[], object]) -> list[float]:
    """The median for each side, after a first round that is not counted."""
    taken: list[list[float]] = [[] for _ in sides]
    for _ in range(1 + ROUNDS):
        for side, times in zip(sides, taken, strict=True):
            began = time.perf_counter()
            side()
            times.append(time.perf_counter() - began)
    return [statistics.median(times[1:]) for times in taken]
