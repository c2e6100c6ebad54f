"""Positions from Forsyth-Edwards Notation."""

import re

from perdure.recipes.chess.rules import RANKS, Position, checkers, turned
from perdure.recipes.chess.tokens import SQUARES
from perdure.recipes.fen import board_of, clock_of, read_fen
from perdure.recipes.kernels import bitboard

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"
#: For each right to castle, where its king and its rook stand.
_HOMES = {"K": (4, 7), "Q": (4, 0), "k": (60, 63), "q": (60, 56)}


def parse_fen(fen: str) -> Position:
    """The two move counters may be left out, and "startpos" is the start. Raises `BadInput`."""
    return read_fen(fen, START, _position)


def _position(fields: list[str]) -> Position:
    if not 4 <= len(fields) <= 6:
        raise ValueError(f'it has {len(fields)} of the 6 fields that "{START}" has')
    placement, mover, rights, passant, *counters = fields
    board = _board(placement)
    if mover not in ("w", "b"):
        raise ValueError(f"the side to move is {mover!r:.20}, not w or b")

    def pieces(letters: str) -> int:
        return bitboard(square for square, letter in enumerate(board) if letter in letters)

    side, colours = "wb".index(mover), (pieces("PNBRQK"), pieces("pnbrqk"))
    position = Position(
        us=colours[side],
        them=colours[1 - side],
        pawns=pieces("Pp"),
        knights=pieces("Nn"),
        diagonals=pieces("BQbq"),
        straights=pieces("RQrq"),
        kings=pieces("Kk"),
        castling=_castling(board, rights),
        passant=_passant(board, passant, side),
        side=side,
        clock=clock_of(counters),
    )
    if position.pawns & int(RANKS[0] | RANKS[7]):
        raise ValueError("a pawn is on the first or the last rank")
    if checkers(turned(position)) or max(abs(a - b) for a, b in _kings(board)) < 2:
        raise ValueError("the side that has just moved is in check")
    return position


def _kings(board: str) -> list[tuple[int, int]]:
    """Their ranks, and their files."""
    return list(zip(divmod(board.index("K"), 8), divmod(board.index("k"), 8), strict=True))


def _board(placement: str) -> str:
    """A letter or a dot for each square."""
    if stray := re.search("[^1-8/PNBRQKpnbrqk]", placement):
        raise ValueError(f"{stray[0]!r} is not a piece, or a count of empty squares")
    board = board_of(placement, 8)
    for king, colour in (("K", "White"), ("k", "Black")):
        if board.count(king) != 1:
            raise ValueError(f"{colour} has {board.count(king)} kings")
    return board


def _castling(board: str, rights: str) -> int:
    if rights == "-":
        return 0
    if not set(rights) <= set(_HOMES) or len(set(rights)) < len(rights):
        raise ValueError(f"the castling rights are {rights!r:.20}, not some of KQkq, or -")
    for right in rights:
        king, rook = _HOMES[right]
        if board[king] + board[rook] != ("KR" if right.isupper() else "kr"):
            raise ValueError(
                f"the castling right {right} needs a king on {SQUARES[king]} and its rook on {SQUARES[rook]}"
            )
    return bitboard(_HOMES[right][1] for right in rights)


def _passant(board: str, name: str, side: int) -> int:
    if name == "-":
        return 0
    if name in SQUARES and name[1] == "63"[side]:
        square = SQUARES.index(name)
        if board[square - 8 : square + 9 : 8] == ("p..", "..P")[side]:
            return bitboard([square])
    raise ValueError(f"the en passant square {name!r:.20} is not one that a pawn has just passed")
