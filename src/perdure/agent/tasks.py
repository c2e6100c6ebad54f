"""The tuning environment's tasks."""

from dataclasses import dataclass
from typing import Literal

from perdure.errors import BadInput
from perdure.formatting import suggest

MAX_ACTIONS = 15
MAX_EPOCHS_PER_CALL = 20


@dataclass(frozen=True)
class TuningTask:
    name: str
    difficulty: Literal["easy", "medium", "hard"]
    data: str
    model: str
    #: None uses all that there is.
    train_size: int | None
    val_size: int | None
    epochs: int
    seed: int
    target: float
    #: The test accuracies that count as 0 and as 1.
    scale: tuple[float, float]

    def describe(self) -> str:
        also = {
            "easy": "",
            "medium": " A gap between training and validation accuracy at the best epoch lowers the score.",
            "hard": (
                " Training past the best epoch lowers the score, and so does an unsteady validation loss at the end."
            ),
        }
        return (
            f"Train the best {self.model} that you can on {self.data}, aiming for a validation accuracy of "
            f"{self.target}. You have {self.epochs} epochs and {MAX_ACTIONS} actions; after the last action the model "
            "is submitted for you. The score, from 0 to 1, is based on the weights with the best validation "
            f"accuracy, measured on unseen test data.{also[self.difficulty]}"
        )


TASKS = {
    task.name: task
    for task in (
        TuningTask("easy_digits", "easy", "digits", "mlp", None, None, 60, 7, 0.97, (0.90, 0.985)),
        TuningTask("easy_mnist", "easy", "mnist", "mlp", 4000, 1000, 100, 42, 0.96, (0.88, 0.975)),
        TuningTask("medium_fashion", "medium", "fashion", "cnn", 6500, 1500, 80, 123, 0.87, (0.75, 0.90)),
        TuningTask("hard_cifar", "hard", "cifar10", "deep_cnn", 8000, 2000, 60, 456, 0.65, (0.40, 0.68)),
    )
}


def task_named(name: object) -> TuningTask:
    if not isinstance(name, str) or name not in TASKS:
        raise BadInput(f'There is no task "{name!s:.80}". {suggest(str(name), TASKS)}')
    return TASKS[name]
