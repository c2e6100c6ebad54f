"""Results between named players, and Elo ratings fitted to all of them at once."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import perdure

MAX_PLAYERS = 2000
#: The table of results shows the best of them.
MAX_SHOWN = 40
_Z = 1.959964
_ELO = 400 / math.log(10)


class Tally(NamedTuple):
    wins: int = 0
    draws: int = 0
    losses: int = 0

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def score(self) -> float:
        return (self.wins + self.draws / 2) / self.games if self.games else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%. It takes a draw for half a win, so with many draws it is wider than it need be."""
        if not self.games:
            return 0.0, 1.0
        points, n = self.wins + self.draws / 2, self.games
        middle, half = points + _Z**2 / 2, _Z * math.sqrt(points * (n - points) / n + _Z**2 / 4)
        return max(0.0, (middle - half) / (n + _Z**2)), min(1.0, (middle + half) / (n + _Z**2))


class Rating(NamedTuple):
    elo: float
    #: The 95% interval of the difference from the anchor.
    low: float
    high: float


class League:
    """Pass it to `run.steps`. The player `anchor` is rated 0."""

    def __init__(self, anchor: str) -> None:
        self.anchor = anchor
        self._tallies: dict[str, dict[str, Tally]] = {anchor: {}}

    def record(self, player: str, opponent: str, tally: Tally) -> None:
        """Add games, as `player` saw them."""
        if player == opponent or not all(number >= 0 and number % 1 == 0 for number in tally):
            raise perdure.BadInput(f"A result needs two players and whole numbers: {player}, {opponent}, {tally}.")
        if len(self._tallies.keys() | {player, opponent}) > MAX_PLAYERS:
            raise perdure.BadInput(f"A league may have {MAX_PLAYERS:,} players.")
        if sum(tally):
            total = [old + int(new) for old, new in zip(self.between(player, opponent), tally, strict=True)]
            self._tallies.setdefault(player, {})[opponent] = Tally(*total)
            self._tallies.setdefault(opponent, {})[player] = Tally(*reversed(total))

    def between(self, player: str, opponent: str) -> Tally:
        return self._tallies.get(player, {}).get(opponent, Tally())

    def ratings(self) -> dict[str, Rating]:
        """The likeliest under the Bradley-Terry model, best first, for the players that games link to the anchor.

        Each two who have met are given one more draw, so that a perfect score has a finite rating.
        """
        names = self._linked()
        if strangers := sorted(self._tallies.keys() - names):
            warnings.warn(
                f"There is no rating for {', '.join(strangers):.200}: no games link them to {self.anchor}.",
                stacklevel=2,
            )
        index = {name: n for n, name in enumerate(names)}
        points = np.zeros((len(names), len(names)))
        for name in names:
            for opponent, tally in self._tallies[name].items():
                points[index[name], index[opponent]] = tally.wins + (tally.draws + 1) / 2
        strengths, errors = _fitted(points)
        rated = zip(names, (_ELO * strengths).tolist(), (_Z * _ELO * errors).tolist(), strict=True)
        return {name: Rating(elo, elo - half, elo + half) for name, elo, half in sorted(rated, key=lambda r: -r[1])}

    def _linked(self) -> list[str]:
        found = [self.anchor]
        for name in found:
            found += sorted(self._tallies[name].keys() - found)
        return found

    def save_figures(self, folder: Path, times: Mapping[str, float], unit: str = "step") -> None:
        """For the report: the ratings of the players in `times` against those times, and the table of results."""
        ratings = self.ratings()
        timed = sorted(ratings.keys() & times, key=lambda name: (times[name], name))
        x = [times[name] for name in timed]
        if timed:
            y, low, high = zip(*(ratings[name] for name in timed), strict=True)
            lines = {"rating": {"x": x, "y": y, "low": low, "high": high}}
            perdure.save_figure(folder, "Rating over time", lines=lines, x=unit, y=f"Elo above {self.anchor}")
        best = list(ratings)[:MAX_SHOWN]
        cells = {"rows": best, "columns": best, "values": [[self.between(a, b).score for b in best] for a in best]}
        perdure.save_figure(folder, "Scores between members", cells=cells, x="opponent", y="player")

    def state_dict(self) -> dict[str, Any]:
        return {name: {other: list(tally) for other, tally in met.items()} for name, met in self._tallies.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tallies = {name: {other: Tally(*tally) for other, tally in met.items()} for name, met in state.items()}


def _fitted(points: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Strengths and their standard errors, with the first held at 0, by Newton's method."""
    strengths, games = np.zeros(len(points)), points + points.T

    def misfit(strengths: NDArray[np.float64]) -> float:
        return float((points * np.logaddexp(0, strengths - strengths[:, None])).sum())

    for _ in range(200):
        chances = (1 + np.tanh((strengths[:, None] - strengths) / 2)) / 2
        weights = games * chances * (1 - chances)
        curvature = (np.diag(weights.sum(1)) - weights)[1:, 1:]
        step = np.append(0, np.linalg.solve(curvature, (points - games * chances).sum(1)[1:]))
        while np.abs(step).max() > 1e-4 and misfit(strengths + step) > misfit(strengths):
            step /= 2
        strengths += step
        if np.abs(step).max() < 1e-8:
            break
    return strengths, np.sqrt(np.append(0, np.linalg.inv(curvature).diagonal()))
