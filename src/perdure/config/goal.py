"""The metric that a campaign optimises."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

#: Squares of larger values would overflow.
MAX_VALUE = 1e150
WORST = math.inf


def mean_loss(losses: Sequence[float]) -> float:
    """The same in any order, so that a worker and a driver agree."""
    return math.fsum(losses) / len(losses)


@dataclass(frozen=True)
class Goal:
    metric: str
    maximise: bool

    @classmethod
    def parse(cls, text: str) -> "Goal":
        words = text.split(maxsplit=1)
        if len(words) != 2 or words[0] not in ("max", "min"):
            raise ValueError('it should be "max" or "min" and then a metric, such as "max val/accuracy"')
        return cls(words[1].strip(), words[0] == "max")

    def improves(self, score: float, best: float | None) -> bool:
        """A tie is no improvement, and neither is NaN."""
        if math.isnan(score):
            return False
        return best is None or (score > best if self.maximise else score < best)

    def loss(self, value: float | None) -> float:
        """The value as a loss, so that lower is better. A missing, NaN or huge value is the worst."""
        if value is None or not abs(value) < MAX_VALUE:
            return WORST
        return -value if self.maximise else value

    def value(self, loss: float) -> float | None:
        return None if loss == WORST else -loss if self.maximise else loss

    def __str__(self) -> str:
        return f"{'max' if self.maximise else 'min'} {self.metric}"
