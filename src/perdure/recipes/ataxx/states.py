"""Games as rows of whole numbers. A row has all that the rest of its game depends on, its repetitions included."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from perdure.recipes.ataxx.board import MOST_MOVES
from perdure.recipes.ataxx.rules import CLOCK_LIMIT, finished, generate, is_clone, perft, played
from perdure.recipes.kernels import Integers, count, inlined, kernel, keyed
from perdure.recipes.selfplay.search import Moves

# The columns. US is to move, and is x if TURN is 0. REPEATS is how often the position has stood before, and TRACE is
# a hash of the game so far. From HISTORY on come hashes of the positions since the last clone, each at its clock.
US, THEM, GAPS, CLOCK, REPEATS, TURN, PLY, TRACE, HISTORY = range(9)
#: The first columns are all that a network sees.
SEEN = REPEATS + 1
#: Above any game's length, since each clone fills a square.
LONGEST = 5000


@dataclass(frozen=True)
class Ataxx:
    """Standard Ataxx, unless it has one of the two further draws."""

    max_ply: int = LONGEST
    threefold: bool = False

    def moves(self, states: Integers) -> Moves:
        return Moves(*_moves(states, self.max_ply, self.threefold))

    def after(self, states: Integers, actions: Integers) -> Integers:
        return _after(states, actions)


def state_of(us: int, them: int, gaps: int, turn: int, clock: int) -> Integers:
    state = np.zeros(HISTORY + CLOCK_LIMIT, np.int64)
    state[[US, THEM, GAPS, TURN, CLOCK, TRACE]] = us, them, gaps, turn, clock, hash((us, them, gaps, turn, clock))
    return state


def ways_from(state: Integers, depth: int, stop: Callable[[], bool] = lambda: False) -> int:
    """Perft, cut short if `stop` says so. A deep count is made in parts, since compiled code does not hear Ctrl-C."""
    if depth <= 5:
        return perft(state[US], state[THEM], state[GAPS], state[CLOCK], depth)
    actions, (moves,), _ = Ataxx().moves(state[None])
    reached = _after(np.tile(state, (moves, 1)), actions[0, :moves].astype(np.int64))
    return sum(ways_from(after, depth - 1, stop) for after in reached if not stop())


@inlined
def _code(us: int, them: int) -> int:
    return keyed(keyed(us, 0), them)


@kernel
def _moves(states: Integers, max_ply: int, threefold: bool) -> tuple[NDArray[np.int16], Integers, Integers]:
    actions = np.zeros((len(states), MOST_MOVES), np.int16)
    counts, results = np.zeros(len(states), np.int64), np.zeros(len(states), np.int64)
    for row in range(len(states)):
        s = states[row]
        if finished(s[US], s[THEM], s[GAPS]):
            results[row] = np.sign(count(s[US]) - count(s[THEM]))
        elif s[CLOCK] < CLOCK_LIMIT and s[PLY] < max_ply and not (threefold and s[REPEATS] >= 2):
            counts[row] = generate(s[US], s[THEM], s[GAPS], actions[row])
    return actions, counts, results


@kernel
def _after(states: Integers, actions: Integers) -> Integers:
    reached = np.zeros_like(states)
    for row in range(len(states)):
        s, r, action = states[row], reached[row], actions[row]
        r[THEM], r[US] = played(s[US], s[THEM], action)
        r[GAPS], r[TURN], r[PLY], r[TRACE] = s[GAPS], 1 - s[TURN], s[PLY] + 1, keyed(s[TRACE], action)
        if not is_clone(action):
            r[CLOCK] = s[CLOCK] + 1
            for clock in range(s[CLOCK]):
                r[HISTORY + clock] = s[HISTORY + clock]
            r[HISTORY + s[CLOCK]] = _code(s[US], s[THEM])
            for clock in range(r[CLOCK] % 2, r[CLOCK], 2):
                r[REPEATS] += r[HISTORY + clock] == _code(r[US], r[THEM])
    return reached
