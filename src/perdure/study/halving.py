"""Successive halving whose every answer is the same in whatever order the results arrive. It reads no file.

A trial's levels are its rungs and then its end. It goes on past a rung if it is in the best third of the trials up to
itself that have reached that rung, and a tie goes to the earlier trial. Losses are lower if they are better.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from perdure.config.goal import WORST

#: One trial in this many continues past a rung.
SHARE = 3


@dataclass
class Standing:
    #: At each level that it has reached.
    losses: list[float] = field(default_factory=list)
    #: How many rungs it has continued past.
    passed: int = 0
    is_stopped: bool = False

    def is_known_at(self, level: int) -> bool:
        """Whether it has a loss there, or never will."""
        return self.is_stopped or level < len(self.losses)

    @property
    def awaits_loss(self) -> bool:
        return not self.is_known_at(self.passed)


def bars(earlier: Sequence[Standing], level: int) -> tuple[float | None, float]:
    """For the trial after `earlier`: the loss below which it surely continues, and from which it surely stops.

    The first takes each missing loss to be better than its own, and the second takes each to be worse.
    """
    known = sorted(each.losses[level] for each in earlier if level < len(each.losses))
    missing = sum(not each.is_known_at(level) for each in earlier)
    places = max(1, (len(known) + missing + 1) // SHARE)

    def loss_in(place: int) -> float:
        return known[place - 1] if place <= len(known) else WORST

    return loss_in(places - missing) if places > missing else None, loss_in(places)


def goes_on(earlier: Sequence[Standing], level: int, loss: float) -> bool | None:
    """None while the losses that are missing could change the answer."""
    sure, hopeless = bars(earlier, level)
    if sure is not None and loss < sure:
        return True
    return False if loss >= hopeless else None


def lags(rungs: Sequence[int], steps: int, width: int) -> list[int]:
    """For each level: proposal i sees trial j's loss there exactly if j <= i - lag.

    It is how many trials `width` slots would get through while one trial takes that level's steps.
    """
    ends = [*rungs, max([steps, *rungs])]
    scale = SHARE ** len(rungs)
    usual = sum((end - start) * scale // SHARE**k for k, (start, end) in enumerate(zip([0, *rungs], ends, strict=True)))
    return [-(-width * end * scale // usual) for end in ends]


def seen_by(number: int, trials: Sequence[Standing], lag: Sequence[int]) -> list[list[float]] | None:
    """The losses of each earlier trial that this proposal sees. None while one of them is missing."""
    seen = []
    for earlier in reversed(range(number)):
        levels = bisect.bisect_right(lag, number - earlier)
        if levels and not trials[earlier].is_known_at(levels - 1):
            return None
        seen.append(trials[earlier].losses[:levels])
    return seen[::-1]


def places(losses: Sequence[Sequence[float]]) -> list[float | None]:
    """For each trial, about what share of all trials is better. None for one that has no loss yet.

    Those at a level are about the best third of the level before, so trials that have come different ways compare.
    """
    levels = max(map(len, losses), default=0)
    ranked = [sorted(each[level] for each in losses if level < len(each)) for level in range(levels)]

    def place(own: Sequence[float]) -> float:
        others = ranked[len(own) - 1]
        middle = (bisect.bisect_left(others, own[-1]) + bisect.bisect_right(others, own[-1])) / 2
        return 1.0 if own[-1] == WORST else middle / len(others) / math.pow(SHARE, len(own) - 1)

    return [place(own) if own else None for own in losses]


def best_first(losses: Sequence[float]) -> tuple[int, float]:
    """A key to sort trials by: how far each has come, and then its loss there."""
    return -len(losses), losses[-1]
