"""The metric that a campaign optimises."""

import math
from dataclasses import dataclass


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

    def __str__(self) -> str:
        return f"{'max' if self.maximise else 'min'} {self.metric}"
