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
    """Two games from the same opening, in which the candidate plays each colour once."""

    #: The candidate's score in each game: 1 for a win, 0.5 for a draw and 0 for a loss.
    scores: Sequence[float]
    #: A value that identifies each game, such as its moves as a list or as text, or a hash of them.
    games: Sequence[Any]


class Gate:
    """A sequential test that decides whether a candidate player is better than the champion.

    Add pairs of games until there is a verdict. Add them in the order in which they started, not the order in which
    they finished, because a game's length says something about its result. If the test lasts longer than one step,
    pass the gate to `run.steps`.

    - `alpha`: the highest chance of promoting a candidate that is no better than the champion.
    - `beta`: the highest chance of rejecting a candidate whose true score is at least 0.5 + `margin`.
    - `margin`: how far above 0.5 a candidate's true score must be for `beta` to apply.

    Raises `BadInput` unless all three are strictly between 0 and 0.5.
    """

    def __init__(self, *, alpha: float = 0.05, beta: float = 0.05, margin: float = 0.1) -> None:
        if not (0 < alpha < 0.5 and 0 < beta < 0.5 and 0 < margin < 0.5):
            raise perdure.BadInput(f"alpha, beta and margin must be between 0 and 0.5, not {alpha}, {beta}, {margin}.")
        #: The highest chance of promoting a candidate that is no better than the champion.
        self.alpha = alpha
        #: The highest chance of rejecting a candidate whose true score is at least 0.5 + `margin`.
        self.beta = beta
        #: How far above 0.5 a candidate's true score must be for `beta` to apply.
        self.margin = margin
        self.reset()

    def reset(self) -> None:
        """Forget all games and the verdict, to test the next candidate."""
        #: The verdict so far: "promoted", "rejected" or "undecided".
        self.verdict: Verdict = "undecided"
        #: The candidate's mean score in each pair that counted.
        self.scores: list[float] = []
        #: How many pairs were left out because they repeated an earlier game, which is no new evidence.
        self.repeats = 0
        self._seen: set[str] = set()

    def add(self, pair: Pair) -> Verdict:
        """Add a pair of games, and return the verdict: `"promoted"`, `"rejected"` or `"undecided"`.

        Once the candidate is promoted or rejected, further pairs do not change the verdict.

        - `pair`: the two games and the candidate's scores in them.

        Raises `BadInput` unless the pair has two games, each with a score from 0 to 1.
        """
        if len(pair.scores) != 2 or len(pair.games) != 2 or not all(0 <= score <= 1 for score in pair.scores):
            raise perdure.BadInput(f"A pair needs two games, each with a score from 0 to 1, but got {pair!s:.200}.")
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
        """Return the gate's state, for a checkpoint."""
        seen = sorted(self._seen)
        return {"verdict": self.verdict, "scores": list(self.scores), "repeats": self.repeats, "seen": seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state that `state_dict` returned."""
        self.verdict, self.scores, self.repeats = state["verdict"], list(state["scores"]), state["repeats"]
        self._seen = set(state["seen"])


def _digest(game: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(game.tolist() if hasattr(game, "tolist") else game).encode())


def _wealth(scores: np.ndarray[Any, Any], fair: float) -> float:
    return float(np.prod(1 + np.outer(_BETS, scores / fair - 1), axis=1).mean())
