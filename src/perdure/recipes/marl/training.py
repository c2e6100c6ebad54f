"""The training loop: MAPPO (Yu and others, 2022)."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import perdure
from perdure.recipes.marl.advantages import advantages
from perdure.recipes.marl.config import Config
from perdure.recipes.marl.networks import Actor, Critic
from perdure.recipes.marl.rollouts import Episodes, play

MAX_GRADIENT_NORM = 10.0


class Samples(NamedTuple):
    """One row for each moment of an episode, with all its agents: [moment, agent, ...]."""

    observations: Tensor
    allowed: Tensor
    actions: Tensor
    acting: Tensor
    log_probabilities: Tensor
    advantages: Tensor
    #: The critic's targets, normalised.
    returns: Tensor


def train(run: perdure.Run[Config]) -> dict[str, int]:
    """Train agents with multi-agent PPO. In a campaign file: `train = "perdure.recipes.marl:train"`.

    - `run`: the run, which Perdure passes in.

    Returns `env_steps`, the total number of environment steps played.
    """
    config = run.config
    key = "batched_env" if config.batched_env else "env"
    with contextlib.closing(config.open_environments(key, config.episodes)) as environments:
        actor, critic = Actor(environments.shape, config.hidden), Critic(environments.shape, config.hidden)
        parameters = [*actor.to(run.device).parameters(), *critic.to(run.device).parameters()]
        optimizer = torch.optim.Adam(parameters, eps=1e-5)
        update = perdure.Updater(optimizer, clip=MAX_GRADIENT_NORM)
        totals = {"env_steps": 0}

        state: dict[str, Any] = {"model": actor, "critic": critic, "optimizer": optimizer, "totals": totals}
        # Each step resets the environments with seeds of its own, so they carry nothing.
        for step in run.steps(config.steps, ignore="environments", **state):
            config = run.config
            factor = perdure.schedules.cosine(step, config.steps) if config.anneal else 1.0
            optimizer.param_groups[0]["lr"] = config.lr * factor

            seeds = np.random.SeedSequence([run.seed, step]).generate_state(config.episodes).tolist()
            episodes = play(environments, seeds, actor, config.max_length, explore=True)
            samples = _samples(episodes, actor, critic, config)
            loss_of = functools.partial(_loss, actor, critic, config)
            for _ in range(config.epochs):
                for rows in torch.randperm(len(samples.acting)).chunk(config.minibatches):
                    update(loss_of, Samples(*(column[rows] for column in samples)))
            totals["env_steps"] += int(episodes.lengths().sum())
            run.log(
                {"train/return": episodes.returns().mean(), "train/length": episodes.lengths().double().mean()},
                **_diagnostics(actor, critic, samples),
                **totals,
            )
            # Last, so that the episodes were played and learnt from under one normalisation.
            actor.moments.update(samples.observations[samples.acting])
    return totals


@torch.no_grad()
def _samples(episodes: Episodes, actor: Actor, critic: Critic, config: Config) -> Samples:
    acting = episodes.acting
    values = critic.returns.undo(critic(actor.normalised(episodes.observations)))
    gains = advantages(episodes.rewards, values, acting, episodes.terminated, config.gamma, config.gae_lambda)
    returns = gains + values[:-1]
    critic.rescale(returns[acting])
    gains = (gains - gains[acting].mean()) / (gains[acting].std(correction=0) + 1e-8)
    live = acting.any(-1)
    played = episodes.observations[:-1][live], episodes.allowed[live], episodes.actions[live]
    return Samples(*played, acting[live], actor(*played)[0], gains[live], critic.returns(returns)[live])


def _loss(actor: Actor, critic: Critic, config: Config, batch: Samples) -> Tensor:
    log_probabilities, entropy = actor(batch.observations, batch.allowed, batch.actions)
    ratio = (log_probabilities - batch.log_probabilities).exp()
    gain = torch.min(ratio * batch.advantages, ratio.clamp(1 - config.clip, 1 + config.clip) * batch.advantages)
    error = critic(actor.normalised(batch.observations)) - batch.returns
    losses: Tensor = 0.5 * error**2 - gain - config.entropy * entropy
    return losses[batch.acting].mean()


@torch.no_grad()
def _diagnostics(actor: Actor, critic: Critic, samples: Samples) -> dict[str, Tensor]:
    """After the step's updates: how far the policy has moved, and how well the critic fits."""
    log_probabilities, entropy = actor(samples.observations, samples.allowed, samples.actions)
    change = log_probabilities - samples.log_probabilities
    error = critic(actor.normalised(samples.observations)) - samples.returns
    figures = {"entropy": entropy, "kl": change.expm1() - change, "value_error": error**2}
    return {name: values[samples.acting].mean() for name, values in figures.items()}
