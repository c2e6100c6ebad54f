"""Signals, rewards and scores, as pure functions of the epochs so far."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from perdure.agent.tasks import TuningTask


@dataclass(frozen=True)
class Epoch:
    train_loss: float
    val_loss: float
    train_accuracy: float
    val_accuracy: float

    @property
    def gap(self) -> float:
        return self.train_accuracy - self.val_accuracy


def best_epoch(epochs: Sequence[Epoch]) -> int:
    """The first with the highest validation accuracy, counted from 1; or 0."""
    return max(range(1, len(epochs) + 1), key=lambda number: epochs[number - 1].val_accuracy, default=0)


def best_accuracy(epochs: Sequence[Epoch]) -> float:
    return max((epoch.val_accuracy for epoch in epochs), default=0.0)


def trend(values: Sequence[float]) -> float:
    """The slope of a fitted line, in standard errors. It needs three values."""
    places = range(len(values))
    slope, intercept = statistics.linear_regression(places, values)
    residual = sum((value - intercept - slope * place) ** 2 for place, value in enumerate(values))
    error = math.sqrt(residual / (len(values) - 2) / (statistics.pvariance(places) * len(values)))
    return slope / max(error, 1e-12)


def convergence_signal(epochs: Sequence[Epoch], diverged: bool) -> str:
    if diverged:
        return "diverged"
    if len(epochs) < 3:
        return "warming_up" if epochs else "not_started"
    val, train = [epoch.val_loss for epoch in epochs[-5:]], [epoch.train_loss for epoch in epochs[-5:]]
    if max(val) - min(val) <= 0.005:
        return "plateaued"
    # Over five epochs, noise alone rises this steeply once in twenty times (Student's t with 3 degrees of freedom).
    if trend(val) > 2.353 and trend(train) < 0:
        return "overfitting"
    return "improving" if trend(val) < -1 else "stalling"


def step_reward(task: TuningTask, before: Sequence[Epoch], after: Sequence[Epoch], diverged: bool) -> float:
    """For one call of `run_epochs`."""
    reward = 0.3 * (best_accuracy(after) - best_accuracy(before)) - 0.2 * diverged
    if len(after) > len(before):
        lowest = min((epoch.val_loss for epoch in before), default=math.inf)
        reward += 0.05 * any(epoch.val_loss < lowest for epoch in after[len(before) :])
        reward -= 0.05 * max(0.0, after[-1].gap - 0.08)
        reward -= 0.02 * (task.difficulty == "hard" and len(after) - best_epoch(after) > 10)
    return reward


def score(task: TuningTask, epochs: Sequence[Epoch], test_accuracy: float) -> float:
    if not epochs:
        return 0.0
    low, high = task.scale
    accuracy, best = _clamped((test_accuracy - low) / (high - low)), best_epoch(epochs)
    if task.difficulty == "medium":
        return accuracy * (0.6 + 0.4 * _clamped(1 - epochs[best - 1].gap / 0.12))
    if task.difficulty == "hard":
        variance = statistics.pvariance(epoch.val_loss for epoch in epochs[-10:])
        return accuracy * (0.5 + 0.3 * _clamped(1 - (len(epochs) - best) / 60) + 0.2 * _clamped(1 - variance / 0.01))
    return accuracy


def _clamped(value: float) -> float:
    return min(1.0, max(0.0, value))
