"""Positions and moves as text."""

import re

import numpy as np

import perdure
from perdure.recipes.ataxx.board import NAMED, NAMES, SIDE, SQUARES
from perdure.recipes.ataxx.rules import CLOCK_LIMIT
from perdure.recipes.ataxx.states import CLOCK, GAPS, THEM, TURN, US, Ataxx, state_of
from perdure.recipes.fen import board_of, clock_of, read_fen
from perdure.recipes.kernels import Integers, bitboard

START = "x5o/7/7/7/7/7/o5x x 0 1"
#: Some programs call the sides black and white.
_SPELLINGS = str.maketrans("XBbOWw", "xxxooo")


def parse_fen(fen: str) -> Integers:
    """The two move counters may be left out, and "startpos" is the start. Raises `BadInput`."""
    return read_fen(fen, START, _state)


def _state(fields: list[str]) -> Integers:
    if not 2 <= len(fields) <= 4:
        raise ValueError(f'it needs the board, the side to move and at most two counters, as in "{START}"')
    placement, mover, *counters = (field.translate(_SPELLINGS) for field in fields)
    if strange := re.search("[^-xo1-7/]", placement):
        raise ValueError(f"{strange[0]!r} is not allowed. Use x, o, - for a gap, and 1 to 7 for empty squares")
    board = board_of(placement, SIDE)
    if mover not in ("x", "o"):
        raise ValueError(f"the side to move is {mover!r:.20}, not x or o")
    turn = "xo".index(mover)
    us, them, gaps = (bitboard(n for n, on in enumerate(board) if on == mark) for mark in (mover, "ox"[turn], "-"))
    return state_of(us, them, gaps, turn, min(clock_of(counters), CLOCK_LIMIT))


def _ranks(state: Integers) -> list[str]:
    """From the top."""
    marks = {"xo"[state[TURN]]: state[US], "ox"[state[TURN]]: state[THEM], "-": state[GAPS]}
    board = "".join(next((mark for mark, bits in marks.items() if bits >> n & 1), ".") for n in range(len(SQUARES)))
    return [board[first : first + SIDE] for first in range(0, len(board), SIDE)][::-1]


def fen_of(state: Integers) -> str:
    """Without the number of the move."""
    placement = re.sub(r"\.+", lambda run: str(len(run[0])), "/".join(_ranks(state)))
    return f"{placement} {'xo'[state[TURN]]} {state[CLOCK]}"


def picture(state: Integers) -> str:
    lines = [f"{SIDE - n}  {' '.join(rank)}" for n, rank in enumerate(_ranks(state))]
    return "\n".join([*lines, "   a b c d e f g"])


def legal_moves(state: Integers) -> list[str]:
    moves = Ataxx().moves(state[None])
    return sorted((NAMES[action] for action in moves.actions[0, : moves.counts[0]]), key=lambda name: (len(name), name))


def after_move(state: Integers, move: str) -> Integers:
    """Raises `BadInput`."""
    action, legal = NAMED.get(move.lower()), legal_moves(state)
    if action is None:
        raise perdure.BadInput(f"{move!r:.20} is not a move. Write a clone as b2, a jump as a1c3, a pass as 0000.")
    if not legal:
        raise perdure.BadInput(f"{move} comes after the game's end.")
    if NAMES[action] not in legal or (
        len(move) > len(NAMES[action]) and not state[US] >> SQUARES.index(move[:2].lower()) & 1
    ):
        raise perdure.BadInput(f"{move} is illegal. {'xo'[state[TURN]]} can play: {' '.join(legal)}")
    reached: Integers = Ataxx().after(state[None], np.array([action]))[0]
    return reached
