"""The board's geometry and the 834 actions. Squares run from a1 = 0 and b1 = 1 to g7 = 48."""

import numpy as np

SIDE = 7
SQUARES = [file + rank for rank in "1234567" for file in "abcdefg"]
AREA = len(SQUARES)
#: An action is KINDS x its target + its kind: 0 for a clone, or which of the 16 directions a jump came from.
KINDS = 17
PASS = AREA * KINDS
ACTIONS = PASS + 1
#: A bound: there are 240 pairs of squares that are two apart, and 48 squares to clone to.
MOST_MOVES = 288

_RANK, _FILE = np.divmod(np.arange(AREA), SIDE)
_APART = np.maximum(abs(_RANK[:, None] - _RANK), abs(_FILE[:, None] - _FILE))
_BITS = 1 << np.arange(AREA)

ALL = int(_BITS.sum())
NOT_FILE_A, NOT_FILE_G = int(_BITS[_FILE > 0].sum()), int(_BITS[_FILE < SIDE - 1].sum())
EDGE = int(_BITS[(_FILE % (SIDE - 1) == 0) | (_RANK % (SIDE - 1) == 0)].sum())
#: [square]: bitboards of the squares that are one away, and two away.
NEAR, FAR = (_APART == 1) @ _BITS, (_APART == 2) @ _BITS
#: [square]: 6 less its Manhattan distance from the centre.
CENTRALITY = 6 - abs(_RANK - 3) - abs(_FILE - 3)

#: [action]: a jump's source, or -1.
SOURCE = np.full(ACTIONS, -1)
#: [target, source]: the jump's action.
JUMP = np.zeros((AREA, AREA), np.int16)
_DIRECTIONS = [(up, right) for up in range(-2, 3) for right in range(-2, 3) if 2 in (abs(up), abs(right))]
for _target, _source in np.argwhere(_APART == 2):
    _direction = _RANK[_source] - _RANK[_target], _FILE[_source] - _FILE[_target]
    JUMP[_target, _source] = KINDS * _target + 1 + _DIRECTIONS.index(_direction)
    SOURCE[JUMP[_target, _source]] = _source

#: The name of each move by its action number, as the Universal Ataxx Interface writes it: b2, a1c3 or 0000.
NAMES = {KINDS * target: name for target, name in enumerate(SQUARES)} | {PASS: "0000"}
NAMES |= {int(jump): SQUARES[SOURCE[jump]] + SQUARES[jump // KINDS] for jump in np.flatnonzero(SOURCE >= 0)}
#: By name. Some programs give a clone a source.
NAMED = {name: action for action, name in NAMES.items()} | {"pass": PASS}
NAMED |= {SQUARES[source] + SQUARES[target]: int(KINDS * target) for source, target in np.argwhere(_APART == 1)}

_GRID = np.arange(AREA).reshape(SIDE, SIDE)
#: [symmetry, square] and [symmetry, action]: where each goes. The first symmetry changes nothing.
TURNED_SQUARE = np.array([np.rot90(grid, turns).ravel() for grid in (_GRID, _GRID.T) for turns in range(4)])
_targets = TURNED_SQUARE[:, np.arange(PASS) // KINDS]
_turned = np.where(SOURCE[:PASS] < 0, KINDS * _targets, JUMP[_targets, TURNED_SQUARE[:, SOURCE[:PASS]]])
TURNED_ACTION = np.pad(_turned, [(0, 0), (0, 1)], constant_values=PASS)
