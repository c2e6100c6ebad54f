"""An optimizer that follows the config from epoch to epoch."""

from collections.abc import Callable
from typing import Any

import torch

import perdure
from perdure.recipes.classify.config import Config
from perdure.recipes.muon import Muon


def learning_rate(config: Config, epoch: int) -> float:
    """The schedule scales the configured learning rate."""
    if config.lr_schedule == "warmup_cosine":
        return config.learning_rate * perdure.schedules.warmup_cosine(epoch, config.epochs, warmup=config.warmup_epochs)
    schedule: Callable[[int, int], float] = getattr(perdure.schedules, config.lr_schedule)
    return config.learning_rate * schedule(epoch, config.epochs)


class SteeredOptimizer:
    """Its moments survive every change but a change of optimizer."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        self._model, self._parameters = model, list(model.parameters())
        self._use(name)

    def _use(self, name: str) -> None:
        self._name = name
        self.current: torch.optim.Optimizer
        if name == "sgd":
            self.current = torch.optim.SGD(self._parameters, momentum=0.9)
        elif name == "muon":
            matrices = [each for each in self._parameters if each.ndim > 1]
            self.current = Muon(self._model, matrices[1:-1])
        else:
            self.current = (torch.optim.AdamW if name == "adamw" else torch.optim.Adam)(self._parameters, fused=True)

    def follow(self, config: Config, rate: float) -> torch.optim.Optimizer:
        if config.optimizer != self._name:
            self._use(config.optimizer)
        self.current.param_groups[0].update(lr=rate, weight_decay=config.weight_decay)
        return self.current

    def state_dict(self) -> dict[str, Any]:
        return {"name": self._name, **self.current.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._use(state["name"])
        self.current.load_state_dict(state)
