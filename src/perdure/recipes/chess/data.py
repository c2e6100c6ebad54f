"""Games as batches, made while the step before them trains."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perdure.recipes.chess.generator import Games, Generator


class Batch(NamedTuple):
    #: [game, 1 + max_ply]
    sequences: Tensor
    #: The places that have a loss, counted through the whole batch: one before each move, and one after the last.
    positions: Tensor
    targets: Tensor

    @classmethod
    def of(cls, games: Games) -> "Batch":
        sequences = games.tokens.astype(np.int64)
        positions = np.flatnonzero(np.arange(sequences.shape[1]) <= games.lengths[:, None])
        targets = np.pad(sequences[:, 1:], [(0, 0), (0, 1)]).ravel()[positions]
        return cls(*map(torch.from_numpy, (sequences, positions, targets)))


class Feed:
    """Each `next` gives a rank's share of one step's batches. Its state is the number of games given to all ranks."""

    def __init__(
        self, generator: Generator, seed: int, size: int, batches: int, threads: int, rank: int = 0, ranks: int = 1
    ) -> None:
        self._share = range(size * rank // ranks, size * (rank + 1) // ranks)
        self._generator, self._seed, self._size, self._batches, self._threads = generator, seed, size, batches, threads
        self._pool = ThreadPoolExecutor(1)
        self._begin(0)

    def _begin(self, games: int) -> None:
        self.games = games
        self._coming = self._pool.submit(self._make, games)

    def _make(self, first: int) -> list[Batch]:
        starts, count = (
            range(first + self._share.start, first + self._size * self._batches, self._size),
            len(self._share),
        )
        return [Batch.of(self._generator.games(self._seed, at, count, threads=self._threads)) for at in starts]

    def __next__(self) -> list[Batch]:
        ready = self._coming.result()
        self._begin(self.games + self._size * self._batches)
        return ready

    def state_dict(self) -> dict[str, int]:
        return {"games": self.games}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._begin(state["games"])

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
