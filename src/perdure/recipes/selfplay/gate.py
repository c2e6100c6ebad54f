"""Whether a candidate is better than the champion: a sequential test on pairs of games.

Two gamblers bet on each pair. One gains if the candidate scores over a half, and the other if it scores under a half
plus the margin. By Ville's inequality, one whose bets are at best fair ever multiplies its stake by 1 / p with a chance
of at most p. So the error rates hold after any number of looks, and for any share of draws.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

import perdure

Verdict = Literal["promoted", "rejected", "undecided"]

#: Each gambler spreads its stake over these shares of the largest bet that cannot ruin it.
_BETS = np.array([0.2, 0.4, 0.6, 0.8])


class Pair(NamedTuple):
    """One opening, played with each colour."""

    #: The candidate's: 1 for a win, 0.5 for a draw and 0 for a loss.
    scores: Sequence[float]
    #: What tells each game from others, such as its moves in a list or as text, or a hash of them.
    games: Sequence[Any]


class Gate:
    """A candidate that is no better is promoted with a chance of at most `alpha`. One that would score at least
    0.5 + `margin` is rejected with a chance of at most `beta`. Pass it to `run.steps` if it lasts beyond a step.

    Add pairs in the order in which they began, since that in which they end says something of their results.
    """

    def __init__(self, *, alpha: float = 0.05, beta: float = 0.05, margin: float = 0.1) -> None:
        if not (0 < alpha < 0.5 and 0 < beta < 0.5 and 0 < margin < 0.5):
            raise perdure.BadInput(f"alpha, beta and margin must be between 0 and 0.5, not {alpha}, {beta}, {margin}.")
        self.alpha, self.beta, self.margin = alpha, beta, margin
        self.reset()

    def reset(self) -> None:
        """For the next candidate."""
        self.verdict: Verdict = "undecided"
        #: The mean score of each pair that counted.
        self.scores: list[float] = []
        #: Pairs that were left out, because a game that is played again is no new evidence.
        self.repeats = 0
        self._seen: set[str] = set()

    def add(self, pair: Pair) -> Verdict:
        """Once there is a verdict, further pairs do not change it."""
        if len(pair.scores) != 2 or len(pair.games) != 2 or not all(0 <= score <= 1 for score in pair.scores):
            raise perdure.BadInput(f"A pair has two games, each with a score from 0 to 1, unlike {pair!s:.200}.")
        games = [_digest(game) for game in pair.games]
        if self._seen.intersection(games):
            self.repeats += 1
        elif self.verdict == "undecided":
            self.scores.append(float(sum(pair.scores)) / 2)
            scores = np.array(self.scores)
            if _wealth(scores, 0.5) >= 1 / self.alpha:
                self.verdict = "promoted"
            elif _wealth(1 - scores, 0.5 - self.margin) >= 1 / self.beta:
                self.verdict = "rejected"
        self._seen.update(games)
        return self.verdict

    def state_dict(self) -> dict[str, Any]:
        seen = sorted(self._seen)
        return {"verdict": self.verdict, "scores": list(self.scores), "repeats": self.repeats, "seen": seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.verdict, self.scores, self.repeats = state["verdict"], list(state["scores"]), state["repeats"]
        self._seen = set(state["seen"])


def _digest(game: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(game.tolist() if hasattr(game, "tolist") else game).encode())


def _wealth(scores: np.ndarray[Any, Any], fair: float) -> float:
    return float(np.prod(1 + np.outer(_BETS, scores / fair - 1), axis=1).mean())
