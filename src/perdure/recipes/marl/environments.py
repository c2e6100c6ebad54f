"""PettingZoo's parallel environments and Gymnasium's, as arrays with one row for each agent."""

import contextlib
import functools
import importlib
import json
import os
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

import perdure

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

MASK = "action_mask"


@dataclass(frozen=True)
class Spaces:
    """Agents that see or do less than the others are padded."""

    agents: int
    observation: int
    #: Choices of a discrete action, or numbers in a continuous one.
    action: int
    discrete: bool


@dataclass(frozen=True)
class View:
    observations: Floats  # [agent, observation]
    #: The legal choices, or the numbers of a continuous action that are used.
    allowed: Flags  # [agent, action]
    acting: Flags  # [agent]


@dataclass(frozen=True)
class Result:
    #: An agent that has just left is not acting, but has its last observation here.
    view: View
    rewards: Floats  # [agent]
    #: A true end, unlike a time limit.
    terminated: Flags  # [agent]
    infos: dict[Any, Any]


class _OneAgent:
    """A Gymnasium environment with the parallel interface."""

    def __init__(self, env: "gymnasium.Env[Any, Any]") -> None:
        self._env = env
        self.possible_agents = self.agents = ["agent"]
        self.close = env.close

    def observation_space(self, agent: str) -> Any:
        return self._env.observation_space

    def action_space(self, agent: str) -> Any:
        return self._env.action_space

    def reset(self, seed: int) -> list[dict[str, Any]]:
        self.agents = self.possible_agents
        return [{"agent": part} for part in self._env.reset(seed=seed)]

    def step(self, actions: dict[str, Any]) -> list[dict[str, Any]]:
        parts = self._env.step(actions["agent"])
        self.agents = [] if parts[2] or parts[3] else self.agents
        return [{"agent": part} for part in parts]


def _make(name: str, arguments: dict[str, Any]) -> Any:
    module, _, factory = name.partition(":")
    module = module.removesuffix(".py").replace("/", ".") if module.endswith(".py") else module
    is_python = all(part.isidentifier() for part in [*module.split("."), factory or "parallel_env"])
    if not is_python or name in gymnasium.registry:
        return _OneAgent(gymnasium.make(name, **arguments))
    env = getattr(importlib.import_module(module), factory or "parallel_env")(**arguments)
    if hasattr(env, "agent_iter"):
        raise TypeError("its agents take turns, and this recipe needs a parallel environment")
    return _OneAgent(env) if isinstance(env, gymnasium.Env) else env


class Team:
    """One environment, and all the agents in it."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self._env = env = _make(name, arguments)
        self._agents = list(env.possible_agents)
        self._actions = [env.action_space(agent) for agent in self._agents]
        self._sights = [_without_mask(env.observation_space(agent)) for agent in self._agents]
        kinds = {type(space) for space in self._actions}
        if kinds not in ({spaces.Discrete}, {spaces.Box}):
            found = " and ".join(sorted(kind.__name__ for kind in kinds))
            raise TypeError(f"its actions are {found}, and this recipe needs all Discrete or all Box")
        widths = [spaces.flatdim(space) for space in self._actions]
        self.shape = Spaces(
            len(self._agents), max(map(spaces.flatdim, self._sights)), max(widths), kinds == {spaces.Discrete}
        )
        self._usable = np.arange(self.shape.action) < np.array(widths)[:, None]
        self._acting = np.zeros(self.shape.agents, bool)

    def reset(self, seed: int) -> View:
        begun = self._env.reset(seed=seed)
        if isinstance(begun, dict):
            raise perdure.BadInput("The environment's reset must return (observations, infos), as PettingZoo's now do.")
        return self._view(*begun)

    def step(self, actions: NDArray[Any]) -> Result:
        """`actions` is [agent] of choices, or [agent, action] of numbers, with -1 and 1 for a Box's bounds."""
        chosen = {self._agents[i]: _as_action(self._actions[i], actions[i]) for i in np.flatnonzero(self._acting)}
        observations, rewards, terminated, _, infos = self._env.step(chosen)
        return Result(
            self._view(observations, infos),
            np.array([rewards.get(agent, 0) for agent in self._agents], np.float32),
            np.array([terminated.get(agent, False) for agent in self._agents], bool),
            infos,
        )

    def _view(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> View:
        flat = np.zeros((self.shape.agents, self.shape.observation), np.float32)
        allowed = self._usable.copy()
        for index, agent in enumerate(self._agents):
            if (seen := observations.get(agent)) is None:
                continue
            row = np.asarray(spaces.flatten(self._sights[index], seen))
            flat[index, : len(row)] = row
            mask = (seen if isinstance(seen, dict) and MASK in seen else infos.get(agent, {})).get(MASK)
            if self.shape.discrete and mask is not None and np.any(mask):
                allowed[index, : len(mask)] = mask
        self._acting = np.array([agent in self._env.agents for agent in self._agents], bool)
        return View(flat, allowed, self._acting)

    def close(self) -> None:
        self._env.close()


def _without_mask(space: Any) -> Any:
    if isinstance(space, spaces.Dict) and MASK in space.spaces:
        return spaces.Dict({key: part for key, part in space.spaces.items() if key != MASK})
    return space


def _as_action(space: Any, action: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return int(space.start + action)
    action = action[: space.low.size].reshape(space.shape)
    if space.is_bounded():
        action = space.low + (action + 1) / 2 * (space.high - space.low)
    return np.clip(action, space.low, space.high).astype(space.dtype)


def check_environment(name: str, arguments: dict[str, Any]) -> None:
    _check(name, json.dumps(arguments))


@functools.cache
def _check(name: str, arguments: str) -> None:
    try:
        with contextlib.closing(Team(name, json.loads(arguments))):
            pass
    except (ImportError, AttributeError, TypeError, AssertionError, gymnasium.error.Error) as error:
        raise ValueError(
            f'the environment "{name}" cannot be used: {str(error).rstrip(".")}. "env" takes a module such as '
            '"mpe2.simple_spread_v4", a "module:factory", or a Gymnasium id such as "CartPole-v1"'
        ) from None
