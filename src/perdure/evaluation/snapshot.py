"""What an evaluator function is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from perdure.errors import BadInput
from perdure.training.checkpoint.snapshots import Snapshot

ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True, kw_only=True)
class WindowSnapshot(Snapshot, Generic[ConfigT]):
    """One snapshot of a run's final window, and how to evaluate it."""

    #: As it was at this step, after any steering.
    config: ConfigT = field(repr=False)
    fold: int | None
    folds: int | None
    #: None for another trainer's checkpoint.
    run_seed: int | None
    #: The evaluation's own, which are the same for every snapshot of every run.
    episodes: int
    seed: int
    device: torch.device
    path: Path

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The model's flat state dict."""
        if self.run_seed is None:
            raise BadInput("Perdure does not open another trainer's checkpoint. Load it yourself, from snapshot.path.")
        return super().weights

    def __getattr__(self, name: str) -> Any:
        """The other state that the snapshot holds, by its name."""
        try:
            return vars(self)["state"][name]
        except KeyError:
            raise AttributeError(f'A snapshot has no "{name}".') from None
