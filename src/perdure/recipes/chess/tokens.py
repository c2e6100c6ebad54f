"""The 4,278 tokens. Squares run from a1 = 0 and b1 = 1 to h8 = 63."""

import numpy as np

PADDING = 0
#: Before this, a token is 1 + 64 x source + target. From here on it is this + 4 x pair + piece.
FIRST_PROMOTION = 4097
WHITE_MATES, BLACK_MATES, STALEMATE, DRAW_BY_RULE, PLY_LIMIT = range(4273, 4278)
VOCABULARY = 4278
MAX_PLY = 512
DEFAULT_PLY = 255

SQUARES = [file + rank for rank in "12345678" for file in "abcdefgh"]
PROMOTED = "qrbn"
OUTCOMES = {
    "white-mates": WHITE_MATES,
    "black-mates": BLACK_MATES,
    "stalemate": STALEMATE,
    "draw-by-rule": DRAW_BY_RULE,
    "ply-limit": PLY_LIMIT,
}

# White's and then Black's: straight, capturing towards the a-file, and capturing towards the h-file.
_PAIRS = [
    (rank + file, rank + forward + file + sideways)
    for rank, forward in ((48, 8), (8, -8))
    for sideways in (0, -1, 1)
    for file in range(8)
    if 0 <= file + sideways < 8
]
_MOVES = [(source, target, 0) for source in range(64) for target in range(64)]
_MOVES += [(source, target, 1 + piece) for source, target in _PAIRS for piece in range(4)]

#: [token, 3]: a move's source, its target, and 0 or 1 + its promoted piece.
PARTS = np.zeros((VOCABULARY, 3), np.int8)
PARTS[1:WHITE_MATES] = _MOVES
#: [source, target]: the token of the promotion to a queen.
PROMOTIONS = np.zeros((64, 64), np.int16)
PROMOTIONS[tuple(zip(*_PAIRS, strict=True))] = np.arange(FIRST_PROMOTION, WHITE_MATES, 4)

#: The name of each token, by its number. A move's name is its UCI notation, such as e2e4.
NAMES = ["(end)"]
NAMES += [SQUARES[source] + SQUARES[target] + ("", *PROMOTED)[piece] for source, target, piece in _MOVES]
NAMES += [f"({outcome})" for outcome in OUTCOMES]
MOVES = {NAMES[token]: token for token in range(1, WHITE_MATES)}

_RANKS, _FILES = abs(np.subtract(np.divmod(PARTS[:, 0], 8), np.divmod(PARTS[:, 1], 8)))
_IS_IN_A_LINE = ((_RANKS == 0) != (_FILES == 0)) | ((_RANKS == _FILES) & (_RANKS > 0))
#: The tokens that can follow another: padding, and the 1,968 moves that some piece can make.
POSSIBLE = np.append(PADDING, np.flatnonzero(_IS_IN_A_LINE | (_RANKS * _FILES == 2)))
