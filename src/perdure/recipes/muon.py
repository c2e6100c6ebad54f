"""Muon (Jordan and others, 2024) for a network's hidden matrices, and AdamW for its other parameters.

torch.optim.Muon takes no convolutions, and computes in bf16, which is many times slower on most CPUs.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

MOMENTUM = 0.95
#: Of the Newton-Schulz iteration: the coefficients of its odd polynomial, and how often that is applied.
COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
#: The root mean square of AdamW's usual update. Muon's is scaled to it, so that one learning rate suits both.
SIZE = 0.2
#: AdamW's own defaults.
BETAS = 0.9, 0.999


def orthogonalised(matrices: Tensor) -> Tensor:
    """[matrix, row, column], each with its singular values moved close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    first, third, fifth = COEFFICIENTS
    for _ in range(ITERATIONS):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=third, alpha=fifth), x, beta=first)
    return x


class Muon(torch.optim.Optimizer):
    """There is one parameter group. The tensors in `hidden` that have two dimensions or more get Muon's update."""

    def __init__(self, model: nn.Module, hidden: Iterable[Tensor], betas: tuple[float, float] = BETAS) -> None:
        parameters, self._matrices = list(model.parameters()), {each for each in hidden if each.ndim > 1}
        # With "fused", torch loads each count of steps onto its parameter's device.
        super().__init__(parameters, {"lr": 1e-3, "weight_decay": 0.0, "betas": betas, "fused": True})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        others, by_shape = list[Tensor](), defaultdict[torch.Size, list[Tensor]](list)
        for parameter in (each for each in group["params"] if each.grad is not None):
            (by_shape[parameter.shape] if parameter in self._matrices else others).append(parameter)
        for alike in by_shape.values():
            self._step_matrices(alike, group["lr"], group["weight_decay"])
        if others:
            self._step_others(others, group)

    def _step_matrices(self, alike: list[Any], rate: float, decay: float) -> None:
        directions = []
        for parameter in alike:
            if not (state := self.state[parameter]):
                state["momentum"] = torch.zeros_like(parameter)
            directions.append(parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM), MOMENTUM))
        updates = orthogonalised(torch.stack(directions).flatten(2))
        scale = SIZE * max(updates.shape[1:]) ** 0.5
        for parameter, update in zip(alike, updates, strict=True):
            parameter.mul_(1 - rate * decay).sub_(update.reshape(parameter.shape), alpha=rate * scale)

    def _step_others(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in (each for each in parameters if not self.state[each]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.state[parameter].update(moments, step=torch.zeros((), device=parameter.device))
        means, squares, steps = (
            [self.state[each][name] for each in parameters] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], "eps": 1e-8}
        settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        gradients = [each.grad for each in parameters]
        adamw(parameters, gradients, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **settings)


def make_optimizer(
    name: Literal["adamw", "muon"], model: nn.Module, hidden: Iterable[Tensor], betas: tuple[float, float] = BETAS
) -> torch.optim.Optimizer:
    """AdamW for the whole model, or Muon for the matrices among `hidden` and AdamW for the rest."""
    if name == "muon":
        return Muon(model, hidden, betas)
    return torch.optim.AdamW(model.parameters(), betas=betas, fused=True)
