"""Learning-rate schedules, as pure functions of the step (from 1 to `total`).

Each gives a factor for the rate that was set, so a schedule has no state to save and never undoes a change of rate:

    group["lr"] = run.config.lr * perdure.schedules.cosine(step, run.config.steps)
"""

import math

__all__ = ["constant", "cosine", "step", "warmup_cosine"]


def constant(step: int, total: int) -> float:
    return 1.0


def step(step: int, total: int, *, stages: int = 3, factor: float = 0.1) -> float:
    """Equal stages, each at `factor` times the one before."""
    return factor ** min((step - 1) * stages // total, stages - 1)


def cosine(step: int, total: int, *, floor: float = 0.0) -> float:
    """From 1 at the first step. It reaches `floor` just after the last, so no step is spent at a rate of zero."""
    return floor + (1 - floor) * (1 + math.cos(math.pi * min((step - 1) / total, 1))) / 2


def warmup_cosine(step: int, total: int, *, warmup: int, floor: float = 0.0) -> float:
    """A straight rise that begins above zero and reaches 1 at step `warmup`, then a cosine over the rest."""
    if step <= warmup:
        return step / warmup
    return cosine(step - warmup, total - warmup, floor=floor) if total > warmup else floor
