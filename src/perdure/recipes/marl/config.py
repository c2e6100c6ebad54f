"""The recipe's config."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

import perdure
from perdure.recipes.fields import Count, Share
from perdure.recipes.marl.checks import OPENERS, check_environments
from perdure.recipes.marl.environments import Environments


@dataclass(frozen=True)
class Config:
    """The settings of the `marl` recipe."""

    #: A module with `parallel_env`, a "module:factory", or a Gymnasium id. With None, evaluation uses `batched_env`.
    env: str | None = "mpe2.simple_spread_v4"
    #: The keyword arguments for both `env` and `batched_env`.
    env_args: dict[str, Any] = field(default_factory=dict)
    #: The number of training steps. A step plays `episodes` whole episodes, and then learns from them.
    steps: Count = 1000
    #: The number of episodes in each step.
    episodes: Annotated[int, Field(ge=1, le=4096)] = 32
    #: An episode is cut off after this many environment steps, as if by a time limit.
    max_length: Count = 10_000
    #: The width of the two hidden layers of the actor and of the critic.
    hidden: Annotated[int, Field(ge=1, le=8192)] = 64
    #: The discount factor.
    gamma: Share = 0.99
    #: The lambda of generalized advantage estimation.
    gae_lambda: Share = 0.95
    #: Whether the learning rate decays to 0 on a cosine over the run.
    anneal: bool = True

    #: The learning rate. Steerable.
    lr: float = perdure.steerable(5e-4, min=0.0, max=1.0)
    #: PPO's clipping range for the probability ratio. Steerable.
    clip: float = perdure.steerable(0.2, min=0.0, max=10.0)
    #: The weight of the entropy bonus. Steerable.
    entropy: float = perdure.steerable(0.01, min=0.0, max=10.0)
    #: The number of passes over each step's episodes. Steerable.
    epochs: int = perdure.steerable(10, min=1, max=1000)
    #: The number of updates in each pass. Steerable.
    minibatches: int = perdure.steerable(4, min=1, max=1000)

    #: A "module:factory" or Gymnasium id of the same task that steps many episodes at once. Training uses it.
    batched_env: str | None = None

    def __post_init__(self) -> None:
        # So that a wrong one is refused before anything trains.
        check_environments(self.env, self.batched_env, self.env_args)

    def open_environments(self, key: str, count: int) -> Environments:
        """Open `count` copies of the environment that the field `key`, "env" or "batched_env", names."""
        return OPENERS[key](getattr(self, key), self.env_args, count)
