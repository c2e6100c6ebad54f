"""PettingZoo's parallel environments and Gymnasium's, as arrays with one row for each agent."""

import contextlib
import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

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
    """Of one episode; or of several, along a first dimension."""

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


class Environments(Protocol):
    """Several episodes of one task, side by side."""

    shape: Spaces
    #: For each episode, each agent's last `info`.
    infos: list[dict[Any, Any]]

    def reset(self, seeds: Sequence[int]) -> View: ...

    def step(self, actions: NDArray[Any]) -> Result:
        """An episode that is over stays as it ended, with no reward."""

    def close(self) -> None: ...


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


def factory_of(name: str, default: str) -> Any:
    """None if the name is a Gymnasium id."""
    module, _, factory = name.partition(":")
    module = module.removesuffix(".py").replace("/", ".") if module.endswith(".py") else module
    is_python = all(part.isidentifier() for part in [*module.split("."), factory or default])
    if not is_python or name in gymnasium.registry:
        return None
    return getattr(importlib.import_module(module), factory or default)


def _make(name: str, arguments: dict[str, Any]) -> Any:
    if (factory := factory_of(name, "parallel_env")) is None:
        return _OneAgent(gymnasium.make(name, **arguments))
    env = factory(**arguments)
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
        self.infos: dict[Any, Any] = {}
        begun = self._env.reset(seed=seed)
        if isinstance(begun, dict):
            raise perdure.BadInput(
                "The environment's reset must return (observations, infos), as in current PettingZoo."
            )
        return self._view(*begun)

    def step(self, actions: NDArray[Any]) -> Result:
        """`actions` is [agent] of choices, or [agent, action] of numbers, with -1 and 1 for a Box's bounds."""
        chosen = {self._agents[i]: _as_action(self._actions[i], actions[i]) for i in np.flatnonzero(self._acting)}
        observations, rewards, terminated, _, infos = self._env.step(chosen)
        self.infos |= infos
        return Result(
            self._view(observations, infos),
            np.array([rewards.get(agent, 0) for agent in self._agents], np.float32),
            np.array([terminated.get(agent, False) for agent in self._agents], bool),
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


class Teams:
    """`Environments` that are stepped one after another."""

    def __init__(self, name: str, arguments: dict[str, Any], count: int) -> None:
        with contextlib.ExitStack() as stack:
            self._teams = [stack.enter_context(contextlib.closing(Team(name, arguments))) for _ in range(count)]
            self.close = stack.pop_all().close
        self.shape = self._teams[0].shape

    def reset(self, seeds: Sequence[int]) -> View:
        teams = self._teams[: len(seeds)]
        self._views = [team.reset(seed) for team, seed in zip(teams, seeds, strict=True)]
        self.infos = [team.infos for team in teams]
        return self._stacked()

    def step(self, actions: NDArray[Any]) -> Result:
        size = len(self._views), self.shape.agents
        rewards, terminated = np.zeros(size, np.float32), np.zeros(size, bool)
        for index, chosen in enumerate(actions):
            if self._views[index].acting.any():
                result = self._teams[index].step(chosen)
                self._views[index], rewards[index], terminated[index] = result.view, result.rewards, result.terminated
        return Result(self._stacked(), rewards, terminated)

    def _stacked(self) -> View:
        return View(*map(np.stack, zip(*(vars(view).values() for view in self._views), strict=True)))


def _without_mask(space: Any) -> Any:
    if isinstance(space, spaces.Dict) and MASK in space.spaces:
        return spaces.Dict({key: part for key, part in space.spaces.items() if key != MASK})
    return space


def _as_action(space: Any, action: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return int(space.start + action)
    return in_box(space, action[: space.low.size].reshape(space.shape))


def in_box(space: Any, action: Any) -> Any:
    """From numbers of which -1 and 1 stand for its bounds."""
    if space.is_bounded():
        action = space.low + (action + 1) / 2 * (space.high - space.low)
    return np.clip(action, space.low, space.high).astype(space.dtype)
