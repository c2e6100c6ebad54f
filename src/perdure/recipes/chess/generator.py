"""Uniformly random games, written straight into arrays of tokens."""

import enum
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import perdure
from perdure.recipes.chess import tokens
from perdure.recipes.chess.fen import START, parse_fen
from perdure.recipes.chess.rules import HISTORY, Position, after, checkers, ending, generate, nth_move
from perdure.recipes.kernels import Integers, below, inlined, kernel, key_of, keyed, uniform

#: Discarding is refused unless it keeps one game in this many.
RAREST = 1000
_SET_BYTES = -(-tokens.VOCABULARY // 8)


class Stream(enum.IntEnum):
    TRAINING = 0
    VALIDATION = 1


class Games(NamedTuple):
    #: [game, 1 + max_ply]: the outcome, the moves, and padding.
    tokens: NDArray[np.int16]
    #: [game]: the number of moves.
    lengths: NDArray[np.int16]
    outcomes: NDArray[np.int16]
    #: [game, ply, byte], if asked for: bit `t % 8` of byte `t // 8` says whether token `t` may follow that many moves.
    legal: NDArray[np.uint8]


@dataclass(frozen=True)
class Generator:
    """Game number `i` depends on the options, the seed, the stream and `i`, and on nothing else."""

    max_ply: int = tokens.DEFAULT_PLY
    #: The chance of taking a mate in one, where there is any.
    mate_boost: float = 0.0
    #: Keep only the games that end by themselves.
    discard_ply_limit: bool = False
    #: Begin with padding in the outcome's place, so that the model is not told how the game will end.
    no_outcome_token: bool = False

    def __post_init__(self) -> None:
        if not (1 <= self.max_ply <= tokens.MAX_PLY and 0 <= self.mate_boost <= 1):
            raise perdure.BadInput(f"max_ply must be from 1 to {tokens.MAX_PLY}, and mate_boost from 0 to 1")
        if self.discard_ply_limit and not _enough_end(self.max_ply, self.mate_boost):
            raise perdure.BadInput(
                f"discard_ply_limit would leave almost no games: under 1 in {RAREST:,} ends within {self.max_ply} "
                "plies. Raise max_ply or mate_boost, or keep the games that reach the limit"
            )

    def games(
        self,
        seed: int,
        first: int,
        count: int,
        *,
        stream: Stream = Stream.TRAINING,
        legal: bool = False,
        threads: int = 1,
    ) -> Games:
        """Games `first` to `first + count - 1`."""
        sequences = np.zeros((count, 1 + self.max_ply), np.int16)
        lengths = np.zeros(count, np.int16)
        sets = np.zeros((count, 1 + self.max_ply if legal else 0, _SET_BYTES), np.uint8)
        options = _start(), key_of(seed, stream), float(self.mate_boost), self.discard_ply_limit

        def fill(part: int) -> None:
            rows = slice(count * part // threads, count * (part + 1) // threads)
            _fill(*options, first + rows.start, sequences[rows], lengths[rows], sets[rows])

        if threads == 1:
            fill(0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(fill, range(threads)))
        outcomes = sequences[:, 0].copy()
        if self.no_outcome_token:
            sequences[:, 0] = tokens.PADDING
        return Games(sequences, lengths, outcomes, sets)


@functools.cache
def _start() -> Position:
    return parse_fen(START)


@functools.cache
def _enough_end(max_ply: int, mate_boost: float) -> bool:
    ended, wanted = 0, 20
    for part in range(wanted):
        games = Generator(max_ply, mate_boost).games(0, part * RAREST, RAREST)
        ended += int(np.count_nonzero(games.outcomes != tokens.PLY_LIMIT))
        if ended >= wanted:
            return True
    return False


@kernel
def _mate_in_one(p: Position, targets: Integers, moves: int, replies: Integers, key: int) -> int:
    """One of the mating moves, each as likely as another, or 0."""
    chosen, mates = 0, 0
    for n in range(moves):
        move = nth_move(p, targets, n)
        reached = after(p, move)
        if checkers(reached) and generate(reached, replies) == 0:
            mates += 1
            chosen = move if below(keyed(key, mates), mates) == 0 else chosen
    return chosen


@inlined
def _mark(p: Position, targets: Integers, moves: int, legal: NDArray[np.uint8]) -> None:
    for n in range(moves):
        move = nth_move(p, targets, n)
        legal[move >> 3] |= 1 << (move & 7)


@kernel
def _play(
    p: Position, key: int, mate_boost: float, sequence: NDArray[np.int16], legal: NDArray[np.uint8], history: Integers
) -> int:
    targets, replies = np.empty(64, np.int64), np.empty(64, np.int64)
    sequence[:], legal[:] = tokens.PADDING, 0
    for ply in range(len(sequence)):
        moves = generate(p, targets)
        sequence[0] = ending(p, moves, history, ply, len(sequence) - 1)
        if sequence[0]:
            break
        if len(legal):
            _mark(p, targets, moves, legal[ply])
        random = keyed(key, ply)
        move = nth_move(p, targets, below(random, moves))
        if mate_boost and uniform(keyed(random, 0)) < mate_boost:
            move = _mate_in_one(p, targets, moves, replies, random) or move
        sequence[1 + ply] = move
        p = after(p, move)
    if len(legal):
        legal[ply, 0] = 1 << tokens.PADDING
    return ply


@kernel
def _fill(
    start: Position,
    stream: int,
    mate_boost: float,
    discard: bool,
    first: int,
    sequences: NDArray[np.int16],
    lengths: NDArray[np.int16],
    legal: NDArray[np.uint8],
) -> None:
    history = np.empty(HISTORY, np.int64)
    for row in range(len(sequences)):
        game, tries = keyed(stream, first + row), 0
        while tries == 0 or (discard and sequences[row, 0] == tokens.PLY_LIMIT):
            lengths[row] = _play(start, keyed(game, tries), mate_boost, sequences[row], legal[row], history)
            tries += 1
