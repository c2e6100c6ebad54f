"""Whole episodes, played side by side so that the actor is asked once for all of them."""

import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perdure.recipes.marl.environments import Team, View
from perdure.recipes.marl.networks import Actor


@dataclass(frozen=True)
class Episodes:
    """Those that end early are padded."""

    observations: Tensor  # [time + 1, episode, agent, observation]
    allowed: Tensor  # [time, episode, agent, action]
    actions: Tensor  # [time, episode, agent], and [..., action] if continuous
    rewards: Tensor  # [time, episode, agent]
    acting: Tensor  # [time, episode, agent]
    terminated: Tensor  # [time, episode, agent]
    #: For each episode, each agent's last `info`.
    infos: list[dict[Any, Any]]

    def returns(self) -> Tensor:
        """[episode]: the mean over the agents that took part."""
        return self.rewards.double().sum((0, 2)) / self.acting.any(0).sum(-1).clamp(min=1)

    def lengths(self) -> Tensor:
        return self.acting.any(-1).sum(0)


def play(teams: Sequence[Team], seeds: Sequence[int], actor: Actor, max_length: int, *, explore: bool) -> Episodes:
    """One episode for each seed. Nothing of an earlier episode is left after `reset`, so no state needs saving."""
    device = actor.moments.mean.device
    views = [team.reset(seed) for team, seed in zip(teams, seeds, strict=True)]
    infos: list[dict[Any, Any]] = [{} for _ in teams]
    columns: dict[str, list[Tensor]] = defaultdict(list)
    while True:
        observations, allowed, acting = (_stacked(views, name) for name in ("observations", "allowed", "acting"))
        columns["observations"].append(observations)
        if not acting.any() or len(columns["actions"]) == max_length:
            return Episodes(**{name: torch.stack(rows).to(device) for name, rows in columns.items()}, infos=infos)
        actions = actor.act(observations.to(device), allowed.to(device), explore=explore).cpu()
        rewards, terminated = np.zeros(acting.shape, np.float32), np.zeros(acting.shape, bool)
        for index, (team, chosen) in enumerate(zip(teams, actions.numpy(), strict=True)):
            if views[index].acting.any():
                result = team.step(chosen)
                views[index], rewards[index], terminated[index] = result.view, result.rewards, result.terminated
                infos[index] |= result.infos
        columns["rewards"].append(torch.from_numpy(rewards))
        columns["terminated"].append(torch.from_numpy(terminated))
        for name, row in (("allowed", allowed), ("actions", actions), ("acting", acting)):
            columns[name].append(row)


def _stacked(views: list[View], name: str) -> Tensor:
    return torch.from_numpy(np.stack([getattr(view, name) for view in views]))


def final_numbers(infos: Mapping[Any, Any]) -> dict[str, float]:
    """Each finite number in the agents' last `info`, as its mean over the agents that have it."""
    found = defaultdict(list)
    for info in infos.values():
        for name, value in info.items() if isinstance(info, Mapping) else ():
            if isinstance(value, numbers.Real | np.bool_) and np.isfinite(float(value)):
                found[str(name)].append(float(value))
    return {name: sum(values) / len(values) for name, values in found.items()}
