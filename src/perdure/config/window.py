"""The final window: which steps are evaluated, and by what."""

import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction

from perdure.config.identity import ID_LENGTH
from perdure.config.values import canonical
from perdure.errors import BadInput

#: Without `every`, a window has at most this many snapshots.
USUAL_SNAPSHOTS = 50
MAX_SNAPSHOTS = 100_000
MAX_EPISODES = 100_000


def window_steps(total: int, fraction: float, every: int | None) -> range:
    """The window's steps, counted back so that the last step is always included."""
    # As it was written: in binary, 0.07 of 100 steps is a little over 7.
    span = math.ceil(total * Fraction(repr(fraction)))
    return range(total, total - span, -(every or max(1, math.ceil(span / USUAL_SNAPSHOTS))))[::-1]


def check_size(steps: range) -> range:
    if len(steps) > MAX_SNAPSHOTS:
        raise BadInput(
            f'The window has {len(steps):,} snapshots, and {MAX_SNAPSHOTS:,} is the limit. Raise "every", or make the '
            "window smaller."
        )
    return steps


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    function: str | None = None
    #: Only for checkpoints that another trainer wrote.
    command: list[str] | None = None
    episodes: int
    seed: int
    window: float
    every: int | None

    def steps(self, total: int) -> range:
        return window_steps(total, self.window, self.every)

    def identity(self) -> dict[str, object]:
        """Without the window, so that a wider one keeps the scores of a narrower."""
        return {"function": self.function, "command": self.command, "episodes": self.episodes, "seed": self.seed}

    def hashed(self, *settings: object) -> str:
        return hashlib.sha256(canonical([self.identity(), *settings]).encode()).hexdigest()[:ID_LENGTH]
