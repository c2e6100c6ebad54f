"""The squares that each piece attacks."""

import numpy as np

from perdure.recipes.kernels import Integers, bitboard, inlined, leading_zeros, lowest

# As (files, ranks). The first four lead to higher squares, and each of the others is the reverse of one of them.
_DIRECTIONS = [(1, 0), (0, 1), (1, 1), (-1, 1), (-1, 0), (0, -1), (-1, -1), (1, -1)]


def _walk(square: int, files: int, ranks: int) -> list[int]:
    path = [(square % 8 + files * n, square // 8 + ranks * n) for n in range(1, 8)]
    return [8 * rank + file for file, rank in path if 0 <= file < 8 and 0 <= rank < 8]


def _leaps(steps: list[tuple[int, int]]) -> Integers:
    return np.array([bitboard(end for step in steps for end in _walk(square, *step)[:1]) for square in range(64)])


KING = _leaps(_DIRECTIONS)
KNIGHT = _leaps([(files, ranks) for files in (-2, -1, 1, 2) for ranks in (-2, -1, 1, 2) if abs(files) != abs(ranks)])
#: [side, square], with White as side 0.
PAWN = np.stack([_leaps([(-1, ranks), (1, ranks)]) for ranks in (1, -1)])
RAYS = np.array([[bitboard(_walk(square, *direction)) for direction in _DIRECTIONS] for square in range(64)])

#: [a, b], for squares on one line: those strictly between them, and those from a through b to the edge.
BETWEEN, THROUGH = np.zeros((2, 64, 64), np.int64)
for _square in range(64):
    for _path in (_walk(_square, *direction) for direction in _DIRECTIONS):
        for _distance, _end in enumerate(_path):
            BETWEEN[_square, _end], THROUGH[_square, _end] = bitboard(_path[:_distance]), bitboard(_path)

_H8 = bitboard([63])


@inlined
def _line(square: int, direction: int, occupied: int) -> int:
    """Both ways from a square, as far as the first piece. If there is none, a corner stands in for it."""
    up, down = RAYS[square, direction], RAYS[square, direction + 4]
    up ^= RAYS[lowest(up & occupied | _H8), direction]
    down ^= RAYS[63 - leading_zeros(down & occupied | 1), direction + 4]
    return int(up | down)


@inlined
def straight(square: int, occupied: int) -> int:
    return _line(square, 0, occupied) | _line(square, 1, occupied)


@inlined
def diagonal(square: int, occupied: int) -> int:
    return _line(square, 2, occupied) | _line(square, 3, occupied)
