"""How well a model predicts games that it has never seen, and how often its prediction is legal."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from perdure.recipes.chess.data import Batch
from perdure.recipes.chess.generator import Generator, Stream


class Validation(NamedTuple):
    #: Each is a mean over tokens, but for `legal_games`.
    metrics: dict[str, float]
    #: The legal share after 0, 1, 2 and more moves, as far as any game went.
    legal_by_ply: NDArray[np.float64]


@torch.no_grad()
def validate(
    logits_of: Callable[[Batch], Tensor], generator: Generator, seed: int, games: int, size: int = 16
) -> Validation:
    """`size`, the games at a time, is no setting of a run, so not even the rounding depends on its batch size."""
    sums: Counter[str] = Counter()
    seen, right = np.zeros((2, 1 + generator.max_ply))
    clean = 0
    for first in range(0, games, size):
        some = generator.games(seed, first, min(size, games - first), stream=Stream.VALIDATION, legal=True)
        batch = Batch.of(some)
        logits = logits_of(batch).float()
        targets = batch.targets.to(logits.device)
        likeliest = logits.topk(5).indices
        hits = likeliest == targets[:, None]
        losses = F.cross_entropy(logits, targets, reduction="none").double()
        sums.update({"loss": losses.sum().item(), "top1": hits[:, 0].sum().item(), "top5": hits.sum().item()})

        top = likeliest[:, 0].cpu().numpy()
        game, ply = np.divmod(batch.positions.numpy(), len(seen))
        legal = some.legal[game, ply, top >> 3] >> (top & 7) & 1
        np.add.at(seen, ply, 1)
        np.add.at(right, ply, legal)
        clean += len(some.lengths) - len(np.unique(game[legal == 0]))

    means = {name: total / float(seen.sum()) for name, total in sums.items()}
    means["perplexity"] = math.exp(min(means["loss"], 700))
    means |= {"legal": float(right.sum() / seen.sum()), "legal_games": clean / games}
    return Validation({f"val/{name}": mean for name, mean in means.items()}, right[seen > 0] / seen[seen > 0])
