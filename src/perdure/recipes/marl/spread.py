"""The particle environment simple_spread (Lowe and others, 2017), for many episodes at once."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from perdure.recipes.marl.environments import Flags, Floats

Doubles = NDArray[np.float64]

TIME_STEP, DAMPING, RADIUS = 0.1, 0.25, 0.15
#: Agents that overlap push each other apart with this stiffness. It sets in smoothly, over the margin.
STIFFNESS, MARGIN = 100.0, 1e-3
#: By action: nothing, left, right, down and up.
FORCES = 5.0 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


class SimpleSpread:
    """A batched NumPy version of mpe2's `simple_spread_v4`, in which `N` agents must cover `N` landmarks.

    In a campaign file: `batched_env = "perdure.recipes.marl:SimpleSpread"`. Arrays have the shape
    [episode, agent, ...].

    - `num_envs`: how many episodes are played at once.
    - `N`: the number of agents, and of landmarks.
    - `local_ratio`: the weight of an agent's own collisions in its reward, from 0 to 1. The shared penalty for the
      distance to the landmarks has the remaining weight.
    - `max_cycles`: the number of steps in an episode.
    - `continuous_actions`: whether an action is five numbers from 0 to 1, instead of one of five choices.

    Raises `ValueError` if `N`, `max_cycles` or `local_ratio` is out of range.
    """

    def __init__(
        self,
        num_envs: int,
        N: int = 3,
        local_ratio: float = 0.5,
        max_cycles: int = 25,
        continuous_actions: bool = False,
    ) -> None:
        if N < 1 or max_cycles < 1 or not 0 <= local_ratio <= 1:
            raise ValueError("N and max_cycles must be at least 1, and local_ratio from 0 to 1")
        #: How many episodes are played at once.
        self.num_envs = num_envs
        #: The number of agents in each episode.
        self.num_agents = N
        #: The observation space of one agent.
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (6 * N,))
        #: The action space of one agent.
        self.single_action_space = spaces.Box(0, 1, (5,)) if continuous_actions else spaces.Discrete(5)
        self._local_ratio, self._max_cycles, self._is_continuous = local_ratio, max_cycles, continuous_actions
        #: [agent, other]
        self._others = np.nonzero(~np.eye(N, dtype=bool))[1].reshape(N, N - 1)

    def reset(self, *, seed: int) -> tuple[Floats, dict[str, Any]]:
        """Start new episodes, and return the observations and an empty info dict.

        - `seed`: episode `i` starts as mpe2's environment does with the seed `seed + i`.
        """
        size = 2, self.num_agents, 2
        drawn = [np.random.default_rng(seed + episode).uniform(-1, 1, size) for episode in range(self.num_envs)]
        self._positions, self._landmarks = np.stack(drawn, 1)
        self._velocities, self._cycles = np.zeros_like(self._positions), 0
        return self._observations(*self._offsets()), {}

    def step(self, actions: NDArray[Any]) -> tuple[Floats, Doubles, Flags, Flags, dict[str, Any]]:
        """Advance all episodes, and return observations, rewards, terminations, truncations and an empty info dict.

        - `actions`: shape [episode, agent], or [episode, agent, 5] with `continuous_actions`.
        """
        forces = (
            5.0 * (actions[..., 2::2] - actions[..., 1::2]).astype(float) if self._is_continuous else FORCES[actions]
        )
        _, to_others = self._offsets()
        apart = _lengths(to_others)[..., None]
        overlap = MARGIN * np.logaddexp(0, (2 * RADIUS - apart) / MARGIN)
        forces -= (STIFFNESS * to_others / apart * overlap).sum(2)
        self._positions += TIME_STEP * self._velocities
        self._velocities = (1 - DAMPING) * self._velocities + TIME_STEP * forces
        self._cycles += 1

        to_landmarks, to_others = self._offsets()
        uncovered = _lengths(to_landmarks).min(1).sum(1, keepdims=True)
        collisions = (_lengths(to_others) < 2 * RADIUS).sum(2)
        rewards = -(1 - self._local_ratio) * uncovered - self._local_ratio * collisions
        terminated, truncated = np.zeros(rewards.shape, bool), np.full(rewards.shape, self._cycles >= self._max_cycles)
        return self._observations(to_landmarks, to_others), rewards, terminated, truncated, {}

    def close(self) -> None:
        """Do nothing, since this environment has no resources to release."""

    def _offsets(self) -> tuple[Doubles, Doubles]:
        """[episode, agent, target, 2]: from each agent to the landmarks, and to the other agents."""
        own = self._positions[:, :, None]
        return self._landmarks[:, None] - own, self._positions[:, self._others] - own

    def _observations(self, to_landmarks: Doubles, to_others: Doubles) -> Floats:
        """The zeros are the other agents' messages, which this task does not use."""
        parts = self._velocities, self._positions, to_landmarks, to_others, np.zeros_like(to_others)
        flat = [part.reshape(self.num_envs, self.num_agents, -1) for part in parts]
        return np.concatenate(flat, 2, dtype=np.float32)


def _lengths(offsets: Doubles) -> Doubles:
    return np.sqrt(offsets[..., 0] ** 2 + offsets[..., 1] ** 2)
