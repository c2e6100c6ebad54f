"""The rules, on bitboards of the mover's pieces, the other side's, and the gaps."""

import numpy as np
from numpy.typing import NDArray

from perdure.recipes.ataxx.board import (
    ALL,
    FAR,
    JUMP,
    KINDS,
    MOST_MOVES,
    NEAR,
    NOT_FILE_A,
    NOT_FILE_G,
    PASS,
    SIDE,
    SOURCE,
)
from perdure.recipes.kernels import count, inlined, kernel, lowest, without_lowest

#: The game is drawn after this many plies without a clone.
CLOCK_LIMIT = 100
#: Of a perft.
MAX_DEPTH = 12


@inlined
def spread(bits: int) -> int:
    """With all their neighbours."""
    bits |= (bits & NOT_FILE_A) >> 1 | (bits & NOT_FILE_G) << 1
    return (bits | bits >> SIDE | bits << SIDE) & ALL


@inlined
def vacant(us: int, them: int, gaps: int) -> int:
    return ALL & ~(us | them | gaps)


@inlined
def finished(us: int, them: int, gaps: int) -> bool:
    """Whether the pieces decide the game: a side has none, or nobody can move."""
    return us == 0 or them == 0 or spread(spread(us | them)) & vacant(us, them, gaps) == 0


@inlined
def is_clone(action: int) -> bool:
    return action % KINDS == 0 and action != PASS


@inlined
def played(us: int, them: int, action: int) -> tuple[int, int]:
    """The mover's pieces and the other side's, after the move."""
    if action == PASS:
        return us, them
    target, source = action // KINDS, SOURCE[action]
    flipped = NEAR[target] & them
    return us ^ flipped ^ 1 << target ^ (1 << source if source >= 0 else 0), them ^ flipped


@inlined
def generate(us: int, them: int, gaps: int, moves: NDArray[np.int16]) -> int:
    """Write the moves of a game that is not over, and return their number."""
    empty, found = vacant(us, them, gaps), 0
    clones = spread(us) & empty
    while clones:
        moves[found] = KINDS * lowest(clones)
        clones, found = without_lowest(clones), found + 1
    while us:
        source = lowest(us)
        targets, us = FAR[source] & empty, without_lowest(us)
        while targets:
            moves[found] = JUMP[lowest(targets), source]
            targets, found = without_lowest(targets), found + 1
    if not found:
        moves[0] = PASS
    return max(found, 1)


@inlined
def pairs(pieces: int, empty: int, reach: NDArray[np.int64]) -> int:
    """How many pairs there are of a piece and an empty square in its `reach`."""
    found = 0
    while pieces:
        found += count(reach[lowest(pieces)] & empty)
        pieces = without_lowest(pieces)
    return found


@kernel
def perft(us: int, them: int, gaps: int, clock: int, depth: int) -> int:
    """The number of ways to play `depth` plies."""
    if depth == 0:
        return 1
    moves, stack = np.empty((depth, MOST_MOVES), np.int16), np.empty((depth, 4), np.int64)
    ways, level = 0, -1
    while True:
        if clock < CLOCK_LIMIT and not finished(us, them, gaps):
            if level == depth - 2:
                empty = vacant(us, them, gaps)
                ways += max(1, count(spread(us) & empty) + pairs(us, empty, FAR))
            else:
                level += 1
                stack[level, 0], stack[level, 1], stack[level, 2] = us, them, clock
                stack[level, 3] = generate(us, them, gaps, moves[level])
        while level >= 0 and stack[level, 3] == 0:
            level -= 1
        if level < 0:
            return ways
        stack[level, 3] -= 1
        action = moves[level, stack[level, 3]]
        them, us = played(stack[level, 0], stack[level, 1], action)
        clock = 0 if is_clone(action) else stack[level, 2] + 1
