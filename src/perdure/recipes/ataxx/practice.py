"""The games that the network learns from."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from perdure.recipes.ataxx.config import Config
from perdure.recipes.ataxx.matches import Players, moves_by_player, numbered_keys, openings
from perdure.recipes.ataxx.replay import KEPT_MOVES, POSITION, Positions, ReplayBuffer
from perdure.recipes.ataxx.rules import finished
from perdure.recipes.ataxx.states import GAPS, PLY, SEEN, THEM, US
from perdure.recipes.kernels import Integers, kernel, key_of
from perdure.recipes.selfplay.search import Choice

#: From a game's own generator, the names of its x and its o.
Seating = Callable[[np.random.Generator], list[str]]


class Practice:
    """`games` games are always in progress. One that ends goes whole into `training` or `validation`."""

    def __init__(self, config: Config, seed: int) -> None:
        self._config, self._game, self._key = config, config.game(), key_of(seed, 1)
        self.training, self.validation = ReplayBuffer(config.buffer), ReplayBuffer(config.validation_positions)
        self.begun = 0
        self._counts: Counter[str] = Counter()
        self._keys = np.zeros(config.games, np.int64)
        self._states = openings(self._game, config.starts, 0, self._keys)
        self._seats: list[list[str]] = []
        self._record = np.zeros((config.games, config.max_ply), POSITION)

    def restart(self, seating: Seating) -> None:
        """Drop the games in progress."""
        self._seats = [[] for _ in self._keys]
        self._begin(np.arange(len(self._keys)), seating)

    def _begin(self, rows: Integers, seating: Seating) -> None:
        self._keys[rows] = numbered_keys(self._key, self.begun, len(rows))
        self._states[rows] = openings(self._game, self._config.starts, self._config.opening_plies, self._keys[rows])
        self._record[rows] = 0
        self.begun += len(rows)
        for row in rows:
            self._seats[row] = seating(np.random.default_rng(self._keys[row].view(np.uint64)))

    def advance(self, players: Players, seating: Seating, teachers: Collection[str]) -> None:
        """Play a ply in every game. Only the moves of `teachers` are learnt from."""
        for name, rows, choice in moves_by_player(self._game, self._states, self._seats, self._keys, players):
            if name in teachers:
                self._record[rows, self._states[rows, PLY]] = _positions(self._states[rows], choice)
            self._states[rows] = self._game.after(self._states[rows], choice.actions)
        _, counts, results = self._game.moves(self._states)
        if len(ended := np.flatnonzero(counts == 0)):
            for row in ended.tolist():
                self._keep(row, results[row])
            self._begin(ended, seating)

    def _keep(self, row: int, result: int) -> None:
        state = self._states[row]
        record = self._record[row, : state[PLY]]
        taught = record["policy"][:, 0] > 0
        record["value"] = _returns(np.where(taught, record["value"], np.nan), result, self._config.td_lambda)
        held_out = (self._keys[row] >> 16) % 10_000 < 10_000 * self._config.val_fraction
        (self.validation if held_out else self.training).add(record[taught])
        stalled = not finished(state[US], state[THEM], state[GAPS])
        self._counts.update(games=1, plies=int(state[PLY]), stalled=int(stalled))

    def take_figures(self) -> dict[str, float]:
        """Of the games that ended since the last call: their number, their length, and the share that a rule drew."""
        counts, self._counts = self._counts, Counter()
        return {name: total / (1 if name == "games" else counts["games"]) for name, total in counts.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "training": self.training.state_dict(),
            "validation": self.validation.state_dict(),
            "begun": self.begun,
            "counts": dict(self._counts),
            "keys": self._keys,
            "states": self._states,
            "seats": self._seats,
            "record": self._record[self._played()].view(np.uint8),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.training.load_state_dict(state["training"])
        self.validation.load_state_dict(state["validation"])
        self.begun, self._counts, self._seats = state["begun"], Counter(state["counts"]), state["seats"]
        self._keys[:], self._states[:], self._record[:] = state["keys"], state["states"], 0
        self._record[self._played()] = state["record"].view(POSITION)

    def _played(self) -> np.ndarray[Any, Any]:
        return np.arange(self._config.max_ply) < self._states[:, PLY, None]


def _positions(states: Integers, choice: Choice) -> Positions:
    likeliest = np.argsort(-choice.policy, axis=1, kind="stable")[:, :KEPT_MOVES]
    positions = np.zeros(len(states), POSITION)
    positions["state"], positions["value"] = states[:, :SEEN], choice.values
    positions["moves"] = np.take_along_axis(choice.moves, likeliest, 1)
    positions["policy"] = np.take_along_axis(choice.policy, likeliest, 1)
    return positions


@kernel
def _returns(values: np.ndarray[Any, Any], result: int, td_lambda: float) -> np.ndarray[Any, Any]:
    """For each ply's mover: the search's later values and at last the result, with weights that fall by `td_lambda`."""
    returns, later = np.empty(len(values)), float(result)
    for ply in range(len(values) - 1, -1, -1):
        later = -later if np.isnan(values[ply]) else (1 - td_lambda) * values[ply] - td_lambda * later
        returns[ply] = later
    return returns
