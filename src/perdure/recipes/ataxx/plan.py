"""What each step of a run does.

A round of matches is given the steps that its longest possible game needs, so that the number of steps is known at the
start. The steps that the round does not need do nothing.
"""

import bisect
from typing import Literal, NamedTuple

from perdure.recipes.ataxx.config import Config

Stage = Literal["warm-up", "self-play", "ladder", "gate"]

#: About how many simulations a step of a match spends on each game.
_SIMULATIONS_A_STEP = 128


class Span(NamedTuple):
    stage: Stage
    #: The warm-up and its tournament are iteration 0.
    iteration: int
    #: Of the gate, from 1.
    round: int
    first: int
    last: int


class StepPlan:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._spans: list[Span] = []
        self.steps = 0
        self.learning_steps = config.warmup_steps + config.iterations * config.iteration_steps
        self.match_plies = max(1, _SIMULATIONS_A_STEP // config.evaluation_simulations)
        for iteration in range(0 if config.warmup_steps else 1, 1 + config.iterations):
            if iteration:
                self._add("self-play", iteration, 0, config.iteration_steps)
            else:
                self._add("warm-up", 0, 0, config.warmup_steps)
            if iteration % config.evaluate_every == 0 or iteration == config.iterations:
                for number in range(1 + config.gate_rounds):
                    self._add("gate" if number else "ladder", iteration, number, -(-config.max_ply // self.match_plies))

    def _add(self, stage: Stage, iteration: int, number: int, steps: int) -> None:
        self._spans.append(Span(stage, iteration, number, self.steps + 1, self.steps + steps))
        self.steps += steps

    def at(self, step: int) -> Span:
        return self._spans[bisect.bisect_left(self._spans, step, key=lambda span: span.last)]

    def learnt(self, step: int) -> int:
        """How many of the steps up to this one are warm-up or self-play steps."""
        span = self.at(step)
        by_its_end = self._config.warmup_steps + span.iteration * self._config.iteration_steps
        return by_its_end - (span.last - step if span.stage in ("warm-up", "self-play") else 0)
