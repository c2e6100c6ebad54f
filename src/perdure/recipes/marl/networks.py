"""The actor that all agents share, and the critic that sees them all."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal

from perdure.recipes.marl.environments import Spaces


class Moments(nn.Module):
    """The mean and variance of all that it has been shown."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @property
    def spread(self) -> Tensor:
        return (self.variance + 1e-4).sqrt()

    def update(self, samples: Tensor) -> None:
        self.count += len(samples)
        share = float(len(samples) / self.count)
        shift = samples.mean(0) - self.mean
        self.variance.lerp_(samples.var(0, correction=0), share).add_(shift**2 * share * (1 - share))
        self.mean += shift * share

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.spread

    def undo(self, values: Tensor) -> Tensor:
        return values * self.spread + self.mean


def _perceptron(inputs: int, hidden: int, outputs: int, gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, scale in zip(layers, (math.sqrt(2), math.sqrt(2), gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def _with_identity(rows: Tensor) -> Tensor:
    """[..., agent, n] with each agent's own one-hot added, so that agents with one network can take roles."""
    agents = rows.shape[-2]
    return torch.cat([rows, torch.eye(agents, device=rows.device).expand(*rows.shape[:-1], agents)], -1)


class Actor(nn.Module):
    """It holds its own normaliser, so that its weights alone can play."""

    def __init__(self, shape: Spaces, hidden: int) -> None:
        super().__init__()
        self.discrete = shape.discrete
        self.moments = Moments(shape.observation)
        self.net = _perceptron(shape.observation + shape.agents, hidden, shape.action, 0.01)
        if not shape.discrete:
            self.log_std = nn.Parameter(torch.full((shape.action,), -0.5))

    def normalised(self, observations: Tensor) -> Tensor:
        seen: Tensor = self.moments(observations)
        return seen.clamp(-10, 10)

    def _outputs(self, observations: Tensor, allowed: Tensor) -> Tensor:
        outputs: Tensor = self.net(_with_identity(self.normalised(observations)))
        return outputs.masked_fill(~allowed, -1e9) if self.discrete else outputs

    @torch.no_grad()
    def act(self, observations: Tensor, allowed: Tensor, *, explore: bool) -> Tensor:
        """From [..., agent, observation] and [..., agent, action]."""
        outputs = self._outputs(observations, allowed)
        if not self.discrete:
            return outputs + self.log_std.exp() * torch.randn_like(outputs) if explore else outputs
        # The largest of the logits with Gumbel noise is a draw from their softmax.
        return (outputs - torch.empty_like(outputs).exponential_().log() if explore else outputs).argmax(-1)

    def forward(self, observations: Tensor, allowed: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each agent's action, and its policy's entropy: [..., agent] each."""
        outputs = self._outputs(observations, allowed)
        if self.discrete:
            choice: Distribution = Categorical(logits=outputs, validate_args=False)
            return choice.log_prob(actions), choice.entropy()
        normal: Distribution = Normal(outputs, self.log_std.exp(), validate_args=False)
        return (normal.log_prob(actions) * allowed).sum(-1), (normal.entropy() * allowed).sum(-1)


class Critic(nn.Module):
    """Each agent's value, in units of the returns' own spread, from what all agents see."""

    def __init__(self, shape: Spaces, hidden: int) -> None:
        super().__init__()
        self.returns = Moments()
        self.net = _perceptron(shape.agents * (shape.observation + 1), hidden, 1, 1.0)

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Take in new returns, and keep each value that it predicts: PopArt (van Hasselt and others, 2016)."""
        last = self.net[-1]
        assert isinstance(last, nn.Linear)
        spread, bias = self.returns.spread, self.returns.undo(last.bias)
        self.returns.update(returns)
        last.weight *= spread / self.returns.spread
        last.bias.copy_(self.returns(bias))

    def forward(self, normalised: Tensor) -> Tensor:
        joint = normalised.flatten(-2).unsqueeze(-2).expand(*normalised.shape[:-1], -1)
        values: Tensor = self.net(_with_identity(joint))
        return values.squeeze(-1)
