"""What a network sees of a position, from the mover's side."""

import numpy as np
from numpy.typing import NDArray

from perdure.recipes.ataxx.board import ACTIONS, AREA, MOST_MOVES, TURNED_SQUARE
from perdure.recipes.ataxx.rules import CLOCK_LIMIT, generate, spread, vacant
from perdure.recipes.ataxx.states import CLOCK, GAPS, REPEATS, THEM, US
from perdure.recipes.kernels import Integers, count, kernel, lowest, without_lowest

PLANES = 12


@kernel
def planes_of(states: Integers) -> NDArray[np.float32]:
    """Return the network's input for a batch of positions, as a float32 array of shape [state, 49, 12].

    Eight planes mark sets of squares, and four have the same number on every square.

    - `states`: the positions, with one row of integers for each, in the recipe's own representation.
    """
    planes = np.empty((len(states), AREA, PLANES), np.float32)
    for row in range(len(states)):
        us, them, gaps = states[row, US], states[row, THEM], states[row, GAPS]
        empty, ours, theirs = vacant(us, them, gaps), spread(us), spread(them)
        sets = us, them, gaps, empty, ours & empty, spread(ours) & empty, theirs & empty, spread(theirs) & empty
        lead, room = (count(us) - count(them)) / 10, count(empty) / AREA
        numbers = lead, room, states[row, CLOCK] / CLOCK_LIMIT, min(states[row, REPEATS], 2) / 2
        for square in range(AREA):
            for plane in range(8):
                planes[row, square, plane] = sets[plane] >> square & 1
            for plane in range(4):
                planes[row, square, 8 + plane] = numbers[plane]
    return planes


@kernel
def legal_masks(states: Integers) -> NDArray[np.bool_]:
    """[state, action]"""
    masks, moves = np.zeros((len(states), ACTIONS), np.bool_), np.empty(MOST_MOVES, np.int16)
    for row in range(len(states)):
        for n in range(generate(states[row, US], states[row, THEM], states[row, GAPS], moves)):
            masks[row, moves[n]] = True
    return masks


@kernel
def turned(states: Integers, symmetries: Integers) -> Integers:
    result = states.copy()
    for row in range(len(states)):
        for column in (US, THEM, GAPS):
            bits, result[row, column] = states[row, column], 0
            while bits:
                result[row, column] |= 1 << TURNED_SQUARE[symmetries[row], lowest(bits)]
                bits = without_lowest(bits)
    return result
