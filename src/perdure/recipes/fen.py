"""What Forsyth-Edwards Notation has in common for any game."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import perdure

PositionT = TypeVar("PositionT")


def read_fen(fen: str, start: str, position_of: Callable[[list[str]], PositionT]) -> PositionT:
    """The word startpos is `start`. A `ValueError` from `position_of`, which gets the fields, becomes `BadInput`."""
    try:
        return position_of((start if fen.strip() == "startpos" else fen).split())
    except ValueError as error:
        raise perdure.BadInput(f"The FEN {fen!r:.120} cannot be used: {error}.") from None


def board_of(placement: str, side: int) -> str:
    """A mark or a dot for each square, from a1."""
    ranks = re.sub("[1-9]", lambda run: "." * int(run[0]), placement).split("/")[::-1]
    if len(ranks) != side:
        raise ValueError(f"it has {len(ranks)} ranks, not {side}")
    for number, rank in enumerate(ranks, 1):
        if len(rank) != side:
            raise ValueError(f"rank {number} has {len(rank)} squares, not {side}")
    return "".join(ranks)


def clock_of(counters: Sequence[str]) -> int:
    """The first of the two move counters, which may be left out."""
    if not all(re.fullmatch("[0-9]{1,6}", counter) for counter in counters):
        raise ValueError("its move counters are not whole numbers below a million")
    return int(counters[0]) if counters else 0
