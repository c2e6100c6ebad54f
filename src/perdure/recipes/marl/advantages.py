"""Generalised advantage estimation (Schulman and others, 2016)."""

import torch
from torch import Tensor


def advantages(
    rewards: Tensor, values: Tensor, acting: Tensor, terminated: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """All are [time, ...], and `values` has one more moment: that after the last action. Zero where none acted.

    An agent that stops acting without having terminated has met a time limit, so the value of what it last saw counts.
    """
    errors = (rewards + gamma * values[1:] * ~terminated - values[:-1]) * acting
    carried = gamma * gae_lambda * (acting & ~terminated)
    result, later = torch.empty_like(errors), torch.zeros_like(errors[0])
    for moment in reversed(range(len(errors))):
        result[moment] = later = errors[moment] + carried[moment] * later
    return result
