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
#: How many of the best players the table of results shows.
MAX_SHOWN = 40
_Z = 1.959964
_ELO = 400 / math.log(10)


class Tally(NamedTuple):
    """The results of one player against one opponent."""

    #: How many games the player won.
    wins: int = 0
    #: How many games were drawn.
    draws: int = 0
    #: How many games the player lost.
    losses: int = 0

    @property
    def games(self) -> int:
        """The number of games."""
        return self.wins + self.draws + self.losses

    @property
    def score(self) -> float:
        """The mean score from 0 to 1, with a draw as half a win. NaN if there are no games."""
        return (self.wins + self.draws / 2) / self.games if self.games else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `score`, as `(low, high)`.

        A draw counts as half a win, so with many draws the interval is wider than necessary.
        """
        if not self.games:
            return 0.0, 1.0
        points, n = self.wins + self.draws / 2, self.games
        middle, half = points + _Z**2 / 2, _Z * math.sqrt(points * (n - points) / n + _Z**2 / 4)
        return max(0.0, (middle - half) / (n + _Z**2)), min(1.0, (middle + half) / (n + _Z**2))


class Rating(NamedTuple):
    """A player's Elo rating, relative to the league's anchor."""

    #: The Elo points above the anchor.
    elo: float
    #: The lower end of the 95% interval of `elo`.
    low: float
    #: The upper end of the 95% interval of `elo`.
    high: float


class League:
    """The results between named players, and Elo ratings fitted to all of those results at once.

    Pass the league to `run.steps`, so that it is saved with the run.

    - `anchor`: the name of the player whose rating is fixed at 0.
    """

    def __init__(self, anchor: str) -> None:
        #: The name of the player whose rating is fixed at 0.
        self.anchor = anchor
        self._tallies: dict[str, dict[str, Tally]] = {anchor: {}}

    def record(self, player: str, opponent: str, tally: Tally) -> None:
        """Add the results of games between two players. A new name adds a player to the league.

        - `player`, `opponent`: the names of the two players.
        - `tally`: the wins, draws and losses of `player`.

        Raises `BadInput` if the names are equal, if a count is not a whole number of at least 0, or if the league
        would have more than 2,000 players.
        """
        if player == opponent or not all(number >= 0 and number % 1 == 0 for number in tally):
            raise perdure.BadInput(f"A result needs two players and whole numbers: {player}, {opponent}, {tally}.")
        if len(self._tallies.keys() | {player, opponent}) > MAX_PLAYERS:
            raise perdure.BadInput(f"A league may have at most {MAX_PLAYERS:,} players.")
        if sum(tally):
            total = [old + int(new) for old, new in zip(self.between(player, opponent), tally, strict=True)]
            self._tallies.setdefault(player, {})[opponent] = Tally(*total)
            self._tallies.setdefault(opponent, {})[player] = Tally(*reversed(total))

    def between(self, player: str, opponent: str) -> Tally:
        """Return the total wins, draws and losses of `player` against `opponent`. All are 0 if they have not met."""
        return self._tallies.get(player, {}).get(opponent, Tally())

    def ratings(self) -> dict[str, Rating]:
        """Return each player's `Rating` by name, best first: the maximum-likelihood fit of a Bradley-Terry model.

        The fit adds one draw between every two players who have met, so that a perfect score has a finite rating.
        A player that no chain of games links to the anchor is left out, with a warning.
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
        """Save two figures for the run's page in the report: the ratings over time, and the scores between players.

        The table of scores shows the 40 highest rated players.

        - `folder`: where to save the figures, usually `run.folder`.
        - `times`: each player's position on the x axis, by name. Players that are not in it are not plotted.
        - `unit`: the label of the x axis.
        """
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
        """Return all recorded results, for a checkpoint."""
        return {name: {other: list(tally) for other, tally in met.items()} for name, met in self._tallies.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the results that `state_dict` returned."""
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
