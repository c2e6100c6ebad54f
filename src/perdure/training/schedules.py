"""Learning-rate schedules, as pure functions of the step.

Each function takes `step`, from 1 to `total`, and returns a factor to multiply the learning rate by. So a schedule has
no state to save, and it never overwrites a learning rate that you have steered.

```python
group["lr"] = run.config.lr * perdure.schedules.cosine(step, run.config.steps)
```
"""

import math

__all__ = ["constant", "cosine", "step", "warmup_cosine"]


def constant(step: int, total: int) -> float:
    """Return 1 at every step."""
    return 1.0


def step(step: int, total: int, *, stages: int = 3, factor: float = 0.1) -> float:
    """Return the factor of a step decay, which starts at 1.

    - `stages`: the number of stages of equal length that the `total` steps are divided into.
    - `factor`: what the learning rate is multiplied by at the start of each new stage.
    """
    return factor ** min((step - 1) * stages // total, stages - 1)


def cosine(step: int, total: int, *, floor: float = 0.0) -> float:
    """Return the factor of a cosine decay, which starts at 1.

    - `floor`: the final factor. It is reached just after the last step, so no step has a learning rate of zero.
    """
    return floor + (1 - floor) * (1 + math.cos(math.pi * min((step - 1) / total, 1))) / 2


def warmup_cosine(step: int, total: int, *, warmup: int, floor: float = 0.0) -> float:
    """Return the factor of a linear warmup followed by a cosine decay over the remaining steps.

    - `warmup`: the step at which the factor reaches 1. The factor is already above zero at step 1.
    - `floor`: the final factor, as for `cosine`.
    """
    if step <= warmup:
        return step / warmup
    return cosine(step - warmup, total - warmup, floor=floor) if total > warmup else floor
