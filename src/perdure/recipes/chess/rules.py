"""Legal moves, and how a game ends. A move is its token."""

from typing import NamedTuple

import numpy as np

from perdure.recipes.chess import tokens
from perdure.recipes.chess.attacks import BETWEEN, KING, KNIGHT, PAWN, THROUGH, diagonal, straight
from perdure.recipes.chess.tokens import PARTS, PROMOTIONS
from perdure.recipes.kernels import (
    Integers,
    bitboard,
    count,
    inlined,
    kernel,
    lowest,
    nth_square,
    shift_down,
    without_lowest,
)

RANKS = np.array([bitboard(range(8 * rank, 8 * rank + 8)) for rank in range(8)])
_NOT_A, _NOT_H = (~bitboard(range(file, 64, 8)) for file in (0, 7))
_DARK = bitboard(square for square in range(64) if (square + square // 8) % 2 == 0)
#: The rows of a game's history: enough of each position to tell it from any other with the same pawns.
HISTORY = (tokens.MAX_PLY + 1, 6)


class Position(NamedTuple):
    #: The pieces of the side to move, and of the other.
    us: int
    them: int
    pawns: int
    knights: int
    #: Bishops and queens, and rooks and queens.
    diagonals: int
    straights: int
    kings: int
    #: The rooks that may still castle.
    castling: int
    #: The square behind a pawn that has just gone two, or none.
    passant: int
    #: 0 if White is to move, and 1 if Black.
    side: int
    #: Plies since a capture or a pawn's move.
    clock: int


@inlined
def checkers(p: Position) -> int:
    king, occupied = lowest(p.kings & p.us) & 63, p.us | p.them
    leapers = int(PAWN[p.side, king] & p.pawns | KNIGHT[king] & p.knights)
    return p.them & (leapers | diagonal(king, occupied) & p.diagonals | straight(king, occupied) & p.straights)


@inlined
def _attacked(p: Position) -> int:
    """By the other side. The king is lifted, or it could step back along the line of a check."""
    occupied, pawns = (p.us & ~p.kings) | p.them, p.pawns & p.them
    sideways = shift_down(pawns & _NOT_A, 1) | (pawns & _NOT_H) << 1
    attacked = (sideways << 8 if p.side else shift_down(sideways, 8)) | KING[lowest(p.kings & p.them) & 63]
    pieces = p.knights & p.them
    while pieces:
        attacked |= KNIGHT[lowest(pieces)]
        pieces = without_lowest(pieces)
    pieces = p.diagonals & p.them
    while pieces:
        attacked |= diagonal(lowest(pieces), occupied)
        pieces = without_lowest(pieces)
    pieces = p.straights & p.them
    while pieces:
        attacked |= straight(lowest(pieces), occupied)
        pieces = without_lowest(pieces)
    return int(attacked)


@inlined
def _pinned(p: Position, king: int) -> int:
    pinned = 0
    snipers = p.them & (diagonal(king, p.them) & p.diagonals | straight(king, p.them) & p.straights)
    while snipers:
        shield = BETWEEN[king, lowest(snipers)] & p.us
        pinned |= 0 if without_lowest(shield) else shield
        snipers = without_lowest(snipers)
    return pinned


@inlined
def _passers(p: Position) -> int:
    """The pawns that may capture en passant. Two pawns leave a rank at once, so each capture is simply tried."""
    if not p.passant:
        return 0
    legal, pawns = 0, PAWN[1 - p.side, lowest(p.passant)] & p.pawns & p.us
    while pawns:
        if not checkers(turned(after(p, 1 + 64 * lowest(pawns) + lowest(p.passant)))):
            legal |= 1 << lowest(pawns)
        pawns = without_lowest(pawns)
    return legal


@inlined
def _castles(p: Position, king: int, attacked: int) -> int:
    targets, rooks = 0, p.castling & p.us
    while rooks:
        rook = lowest(rooks)
        target = king + 2 if rook > king else king - 2
        if not (BETWEEN[king, rook] & (p.us | p.them) or (BETWEEN[king, target] | 1 << target | 1 << king) & attacked):
            targets |= 1 << target
        rooks = without_lowest(rooks)
    return targets


@inlined
def _promoting(p: Position) -> int:
    return int(p.pawns & p.us & RANKS[1 if p.side else 6])


@kernel
def generate(p: Position, targets: Integers) -> int:
    """Count the legal moves, and write where each of the mover's pieces may go, by its square, into `targets`."""
    king, occupied, attacked = lowest(p.kings & p.us) & 63, p.us | p.them, _attacked(p)
    allowed = ~p.us
    if attacked & 1 << king:
        checking = checkers(p)
        allowed = 0 if without_lowest(checking) else checking | BETWEEN[king, lowest(checking) & 63]
    pinned, passers, promoting = _pinned(p, king), _passers(p), _promoting(p)

    targets[king] = KING[king] & ~p.us & ~attacked | _castles(p, king, attacked)
    moves = count(targets[king])
    pieces = p.us & ~p.kings
    while pieces:
        square = lowest(pieces)
        piece = 1 << square
        # Every kind of move is worked out, and the wrong kinds are masked: branches on random games cost more.
        push = (shift_down(piece, 8) if p.side else piece << 8) & ~occupied
        push |= (shift_down(push, 8) & RANKS[4] if p.side else push << 8 & RANKS[3]) & ~occupied
        reach = (push | PAWN[p.side, square] & p.them) & -(p.pawns >> square & 1)
        reach |= KNIGHT[square] & -(p.knights >> square & 1)
        reach |= diagonal(square, occupied) & -(p.diagonals >> square & 1)
        reach |= straight(square, occupied) & -(p.straights >> square & 1)
        reach &= allowed & (THROUGH[king, square] if pinned & piece else -1)
        reach |= p.passant if passers & piece else 0
        targets[square] = reach
        moves += count(reach) << (2 if promoting & piece else 0)
        pieces = without_lowest(pieces)
    return moves


@inlined
def nth_move(p: Position, targets: Integers, n: int) -> int:
    """One of the moves that `generate` counted."""
    pieces, promoting = p.us, _promoting(p)
    while True:
        source = lowest(pieces) & 63
        shift = 2 if promoting & 1 << source else 0
        moves = count(targets[source]) << shift
        if n < moves:
            target = nth_square(targets[source], n >> shift) & 63
            return int(PROMOTIONS[source, target] + (n & 3)) if shift else 1 + 64 * source + target
        n -= moves
        pieces = without_lowest(pieces)


@inlined
def turned(p: Position) -> Position:
    """With the other side to move."""
    return Position(p.them, p.us, p.pawns, p.knights, p.diagonals, p.straights, p.kings, p.castling, 0, 1 - p.side, 0)


@inlined
def _moved(kind: int, source: int, target: int) -> int:
    return kind & ~(1 << source | 1 << target) | (kind >> source & 1) << target


@inlined
def after(p: Position, move: int) -> Position:
    """The move must be legal."""
    source, target, promotion = (move - 1) >> 6, (move - 1) & 63, 0
    if move >= tokens.FIRST_PROMOTION:
        source, target, promotion = PARTS[move, 0] & 63, PARTS[move, 1] & 63, PARTS[move, 2] & 7
    left, reached = 1 << source, 1 << target
    us, them = p.us ^ left ^ reached, p.them & ~reached
    pawns, knights = _moved(p.pawns, source, target), _moved(p.knights, source, target)
    diagonals, straights = _moved(p.diagonals, source, target), _moved(p.straights, source, target)
    castling = p.castling & ~(left | reached | (p.us if p.kings & left else 0))
    passant = 1 << (source + target >> 1) if bool(p.pawns & left) & (abs(source - target) == 16) else 0
    if promotion:
        pawns ^= reached
        straights |= reached if promotion <= 2 else 0
        diagonals |= reached if promotion & 1 else 0
        knights |= reached if promotion == 4 else 0
    elif reached & p.passant and p.pawns & left:
        taken = 1 << (source & 56 | target & 7)
        pawns, them = pawns ^ taken, them ^ taken
    elif abs(source - target) == 2 and p.kings & left:
        rook = 1 << (source + target >> 1) | 1 << (source | 7 if target > source else source & 56)
        straights, us = straights ^ rook, us ^ rook
    clock = 0 if p.pawns & left | p.them & reached else p.clock + 1
    kings = _moved(p.kings, source, target)
    return Position(them, us, pawns, knights, diagonals, straights, kings, castling, passant, 1 - p.side, clock)


@inlined
def _is_fivefold(p: Position, history: Integers, ply: int) -> bool:
    rights = p.castling | (p.passant if _passers(p) else 0)
    history[ply, 0], history[ply, 1], history[ply, 2] = p.us, p.them, p.knights
    history[ply, 3], history[ply, 4], history[ply, 5] = p.diagonals, p.straights, rights
    if p.clock < 16:  # Each return to a position takes four plies.
        return False
    times = 1
    for earlier in range(ply - 4, max(ply - p.clock, 0) - 1, -2):
        differing = 0
        for column in range(HISTORY[1]):
            differing |= history[earlier, column] ^ history[ply, column]
        times += differing == 0
    return times >= 5


@inlined
def _lacks_material(p: Position) -> bool:
    if p.pawns | p.straights:
        return False
    if p.knights:
        return count(p.knights | p.diagonals) == 1
    return not (p.diagonals & _DARK and p.diagonals & ~_DARK)


@inlined
def ending(p: Position, moves: int, history: Integers, ply: int, max_ply: int) -> int:
    """The outcome's token, or 0 while the game goes on. Call it at every ply: it adds the position to `history`."""
    if moves == 0:
        return (tokens.WHITE_MATES if p.side else tokens.BLACK_MATES) if checkers(p) else tokens.STALEMATE
    if ply >= max_ply:
        return tokens.PLY_LIMIT
    return tokens.DRAW_BY_RULE if p.clock >= 150 or _is_fivefold(p, history, ply) or _lacks_material(p) else 0


@kernel
def count_leaves(start: Position, depth: int) -> int:
    """Perft, to a depth of at least 1."""
    leaves, targets, waiting = 0, np.zeros(64, np.int64), [(start, depth)]
    while waiting:
        p, left = waiting.pop()
        moves = generate(p, targets)
        if left == 1:
            leaves += moves
        else:
            for n in range(moves):
                waiting.append((after(p, nth_move(p, targets, n)), left - 1))
    return leaves
