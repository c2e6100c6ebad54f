"""The recipe's settings."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

import perdure
from perdure.recipes.fields import Count, Share
from perdure.recipes.marl.checks import OPENERS, check_environments
from perdure.recipes.marl.environments import Environments


@dataclass(frozen=True)
class Config:
    #: A module with `parallel_env`, a "module:factory", or a Gymnasium id. None to evaluate on `batched_env`.
    env: str | None = "mpe2.simple_spread_v4"
    env_args: dict[str, Any] = field(default_factory=dict)
    #: A step collects `episodes` whole episodes, and then learns from them.
    steps: Count = 1000
    episodes: Annotated[int, Field(ge=1, le=4096)] = 32
    #: An episode that goes on for this long is cut off, as by a time limit.
    max_length: Count = 10_000
    hidden: Annotated[int, Field(ge=1, le=8192)] = 64
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    #: Whether the rate falls to nothing over the run, on a cosine.
    anneal: bool = True

    lr: float = perdure.steerable(5e-4, min=0.0, max=1.0)
    clip: float = perdure.steerable(0.2, min=0.0, max=10.0)
    entropy: float = perdure.steerable(0.01, min=0.0, max=10.0)
    #: Passes over a step's episodes, and updates in each pass.
    epochs: int = perdure.steerable(10, min=1, max=1000)
    minibatches: int = perdure.steerable(4, min=1, max=1000)

    #: A "module:factory" or a Gymnasium id of the same task, that steps many episodes at once. Training then uses it.
    batched_env: str | None = None

    def __post_init__(self) -> None:
        # So that a wrong one is refused before anything trains.
        check_environments(self.env, self.batched_env, self.env_args)

    def open_environments(self, key: str, count: int) -> Environments:
        """Open `count` copies of the environment that the field `key`, "env" or "batched_env", names."""
        return OPENERS[key](getattr(self, key), self.env_args, count)
