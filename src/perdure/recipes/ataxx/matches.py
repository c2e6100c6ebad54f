"""Many games side by side, a ply at a time, so that whoever plays them can stop between any two plies."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from perdure.recipes.ataxx.board import KINDS
from perdure.recipes.ataxx.notation import parse_fen
from perdure.recipes.ataxx.states import GAPS, PLY, THEM, TRACE, TURN, US, Ataxx
from perdure.recipes.kernels import Integers, kernel, keyed
from perdure.recipes.selfplay import Pair, Tally
from perdure.recipes.selfplay.search import Choice

#: From states and their keys.
Player = Callable[[Integers, Integers], Choice]
#: By name.
Players = Callable[[str], Player]


@kernel
def keys_of(keys: Integers, numbers: Integers) -> Integers:
    return np.array([keyed(keys[n], numbers[n]) for n in range(len(keys))], np.int64)


def numbered_keys(key: int, first: int, count: int) -> Integers:
    return keys_of(np.full(count, key), np.arange(first, first + count))


def openings(game: Ataxx, starts: Sequence[str], plies: int, keys: Integers, *, jumps: bool = False) -> Integers:
    """For each key, one of the starts after that many random plies, less any that would end the game.

    Without `jumps` they are clones wherever there is one: random jumps so early often lose the game outright.
    """
    drawn = (keys % len(starts)).tolist()
    parsed = {number: parse_fen(starts[number]) for number in set(drawn)}  # A whole book would take most of a step.
    states: Integers = np.stack([parsed[number] for number in drawn])
    rows = np.arange(len(keys))
    for ply in range(plies):
        moves, counts, _ = game.moves(states)
        clones = np.count_nonzero((moves % KINDS == 0) & (np.arange(moves.shape[1]) < counts[:, None]), axis=1)
        among = counts if jumps else np.where(clones, clones, counts)  # Clones come first.
        reached = game.after(states, moves[rows, keys_of(keys, np.full(len(keys), -1 - ply)) % among].astype(np.int64))
        states = np.where(game.moves(reached).counts[:, None] > 0, reached, states)
    return states


def varied_openings(game: Ataxx, starts: Sequence[str], plies: int, key: int, count: int) -> Integers:
    """All different, as far as there are enough."""
    drawn = openings(game, starts, plies, numbered_keys(key, 0, 3 * count))
    firsts = np.sort(np.unique(drawn[:, [US, THEM, GAPS]], axis=0, return_index=True)[1])
    return drawn[np.resize(firsts, count)]


def moves_by_player(
    game: Ataxx, states: Integers, seats: Sequence[Sequence[str]], keys: Integers, players: Players
) -> Iterator[tuple[str, Integers, Choice]]:
    """Ask each player once for all the games in which it is to move. Gives its name, their rows, and its choices."""
    waiting: dict[str, list[int]] = {}
    for row in np.flatnonzero(game.moves(states).counts).tolist():
        waiting.setdefault(seats[row][states[row, TURN]], []).append(row)
    for name, rows in waiting.items():
        yield name, np.array(rows), players(name)(states[rows], keys_of(keys[rows], states[rows, PLY]))


class Match:
    """One player against some opponents. It meets each from every opening, first as x and then as o."""

    def __init__(self, game: Ataxx) -> None:
        self._game = game
        self.clear()

    def clear(self) -> None:
        self.begin("", [], parse_fen("startpos")[None], 0)

    def begin(self, player: str, opponents: Sequence[str], starts: Integers, key: int) -> None:
        self.opponents = list(opponents)
        self._states = np.tile(starts.repeat(2, axis=0), (len(opponents), 1))
        self._seats = [seats for other in opponents for _ in starts for seats in ([player, other], [other, player])]
        self._keys = numbered_keys(key, 0, len(self._states))

    def advance(self, players: Players, plies: int) -> int:
        """Returns how many games are still going."""
        for _ in range(plies):
            for _, rows, choice in moves_by_player(self._game, self._states, self._seats, self._keys, players):
                self._states[rows] = self._game.after(self._states[rows], choice.actions)
        return int(np.count_nonzero(self._game.moves(self._states).counts))

    def pairs(self, opponent: str) -> list[Pair]:
        """Once all games are over."""
        states = np.split(self._states, len(self.opponents))[self.opponents.index(opponent)]
        ours = np.where(states[:, TURN] == np.arange(len(states)) % 2, 1, -1)
        scores = (1 + ours * self._game.moves(states).results) / 2
        return list(map(Pair, scores.reshape(-1, 2).tolist(), states[:, TRACE].reshape(-1, 2).tolist()))

    def tally(self, opponent: str) -> Tally:
        scores = [score for pair in self.pairs(opponent) for score in pair.scores]
        return Tally(*(scores.count(score) for score in (1, 0.5, 0)))

    def state_dict(self) -> dict[str, Any]:
        return {"opponents": self.opponents, "states": self._states, "seats": self._seats, "keys": self._keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.opponents, self._seats = state["opponents"], state["seats"]
        self._states, self._keys = state["states"].copy(), state["keys"].copy()
