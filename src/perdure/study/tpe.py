"""Optuna's TPE, asked again for each proposal, with a history that is given to it."""

from collections.abc import Container, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from perdure.config.space import Choices, Range, Space
from perdure.config.values import canonical


class _Storage(InMemoryStorage):
    """It has the earlier trials without copying them, which would take longer than the proposal itself."""

    earlier: Sequence[FrozenTrial] = ()

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self.earlier if states is None or trial.state in states]


class Tpe:
    def __init__(self, space: Space) -> None:
        self._dimensions = list(space.values())
        self._distributions = {str(index): _distribution(each) for index, each in enumerate(self._dimensions)}
        self._trials: list[FrozenTrial] = []
        optuna.logging.set_verbosity(optuna.logging.WARNING)

    def propose(self, points: Sequence[list[Any]], places: Sequence[float | None], seed: int) -> list[Any]:
        """A trial without a place counts as running, which makes TPE keep away from it."""
        self._trials += [self._trial(number, points[number]) for number in range(len(self._trials), len(points))]
        for trial, place in zip(self._trials, places, strict=True):
            trial.state, trial.value = TrialState.RUNNING if place is None else TrialState.COMPLETE, place
        storage = _Storage()
        storage.earlier = self._trials
        # On LCBench the multivariate kind, which is Optuna's default, settles too early, with rungs and without.
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, multivariate=False)
        study = optuna.create_study(storage=storage, sampler=sampler)
        params = study.ask(self._distributions).params
        return [
            each.values[params[name]] if isinstance(each, Choices) else each.rounded(params[name])
            for name, each in zip(self._distributions, self._dimensions, strict=True)
        ]

    def _trial(self, number: int, point: list[Any]) -> FrozenTrial:
        params = {
            name: list(map(canonical, each.values)).index(canonical(value)) if isinstance(each, Choices) else value
            for name, each, value in zip(self._distributions, self._dimensions, point, strict=True)
        }
        trial = optuna.trial.create_trial(state=TrialState.RUNNING, params=params, distributions=self._distributions)
        trial.number = number + 1  # The one that is asked for is the storage's first.
        return trial


def _distribution(dimension: Range | Choices) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.is_integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)
