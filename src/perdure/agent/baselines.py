"""The baseline agents, which need no network, and the function through which any agent acts."""

import math
from collections.abc import Callable
from typing import Any

from perdure.agent.episode import STATUS, Answer, Episode
from perdure.agent.tasks import MAX_EPOCHS_PER_CALL

#: Takes an action, and gives its final answer.
Act = Callable[..., Answer]


def acting(episode: Episode, tell: Callable[[str, dict[str, Any], Answer], None]) -> Act:
    def act(name: str, /, **arguments: Any) -> Answer:
        answer = episode.call(name, arguments)
        while answer.get("pending"):
            answer = episode.call(STATUS, {})
        tell(name, arguments, answer)
        return answer

    return act


def leave_defaults(episode: Episode, act: Act) -> Answer:
    """Spends the whole budget, and changes nothing."""
    status = episode.status()
    while status["remaining_budget"] and not status["is_diverged"]:
        status = act("run_epochs", num_epochs=min(MAX_EPOCHS_PER_CALL, status["remaining_budget"]))
    return act("submit_model")


def follow_rules(episode: Episode, act: Act) -> Answer:
    """Uses the same starting settings for every task, and adds regularisation whenever the model overfits."""
    dropout, strength, rounds = 0.2, 0.4, 6
    status = act(
        "configure_training",
        optimizer="adamw",
        learning_rate=0.003,
        weight_decay=0.05,
        lr_schedule="warmup_cosine",
        warmup_epochs=3,
        dropout=dropout,
        augmentation=True,
        augmentation_strength=strength,
    )
    while status["remaining_budget"] and not status["is_diverged"]:
        status = act("run_epochs", num_epochs=min(math.ceil(status["max_epochs"] / rounds), status["remaining_budget"]))
        gap = 0 if status["is_diverged"] else status["train_accuracy"] - status["val_accuracy"]
        if status["remaining_budget"] and (status["convergence_signal"] == "overfitting" or gap > 0.03):
            dropout, strength = min(0.6, round(dropout + 0.1, 1)), min(1.0, round(strength + 0.2, 1))
            status = act("configure_training", dropout=dropout, augmentation_strength=strength)
    return act("submit_model")
