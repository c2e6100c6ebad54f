"""The newest positions, to learn from."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from perdure.recipes.ataxx.board import TURNED_ACTION
from perdure.recipes.ataxx.inputs import legal_masks, planes_of, turned
from perdure.recipes.ataxx.states import SEEN
from perdure.recipes.kernels import Integers

#: A policy is kept as this many of its likeliest moves.
KEPT_MOVES = 32
POSITION = np.dtype(
    [
        ("state", np.int64, SEEN),
        ("moves", np.int16, KEPT_MOVES),
        ("policy", np.float16, KEPT_MOVES),
        ("value", np.float32),
    ]
)
Positions = NDArray[Any]


class Batch(NamedTuple):
    planes: Tensor
    #: [position, action], from the board and not from the policy, which leaves out legal moves.
    legal: Tensor
    moves: Tensor
    policy: Tensor
    values: Tensor

    @classmethod
    def of(cls, positions: Positions, symmetries: Integers, device: torch.device) -> "Batch":
        states = turned(positions["state"].copy(), symmetries)
        moves, policy = TURNED_ACTION[symmetries[:, None], positions["moves"]], positions["policy"].astype(np.float32)
        policy /= policy.sum(1, keepdims=True)
        parts = planes_of(states), legal_masks(states), moves, policy, positions["value"].copy()
        return cls(*(torch.from_numpy(part).to(device) for part in parts))

    def losses(self, logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of the policy and of the value."""
        surprise = -logits.float().masked_fill(~self.legal, -1e9).log_softmax(1).gather(1, self.moves)
        return (self.policy * surprise).sum(1).mean(), F.mse_loss(values.float(), self.values)


class ReplayBuffer:
    def __init__(self, size: int) -> None:
        self._ring = np.zeros(size, POSITION)
        #: How many it has been given in all.
        self.added = 0

    @property
    def positions(self) -> Positions:
        return self._ring[: self.added]

    def add(self, positions: Positions) -> None:
        places = (self.added + np.arange(len(positions))) % len(self._ring)
        self._ring[places[-len(self._ring) :]] = positions[-len(self._ring) :]
        self.added += len(positions)

    def sample(self, size: int, key: int, device: torch.device, share: slice = slice(None)) -> Batch:
        """Each position under one of the board's 8 symmetries."""
        random = np.random.default_rng(key)
        positions, symmetries = random.choice(self.positions, size), random.integers(len(TURNED_ACTION), size=size)
        return Batch.of(positions[share], symmetries[share], device)

    def state_dict(self) -> dict[str, Any]:
        return {"positions": self.positions.view(np.uint8), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.positions[:] = state["positions"].view(POSITION)
