"""The time for which a driver has been watching."""

from collections.abc import Callable

#: A driver reads its clock several times a second. A longer gap than this counts as this long.
LONGEST_GAP_SECONDS = 2.0


class WatchingClock:
    """A clock that stops while the driver is blocked, for example by a stalled file server.

    Workers cannot write their heartbeats then either, and must not be taken for hung or dead once the server is back.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._read_at = clock()
        self._missed = 0.0

    def __call__(self) -> float:
        before, self._read_at = self._read_at, self._clock()
        self._missed += max(0.0, self._read_at - before - LONGEST_GAP_SECONDS)
        return self._read_at - self._missed
