"""What a search has found: its best trials, their confirmed values beside its own, and which settings mattered."""

import functools
from dataclasses import dataclass
from typing import Any

from perdure.config.goal import WORST, Goal
from perdure.report.groups import Group
from perdure.report.importance import importances
from perdure.results.groups import Members
from perdure.results.studies import trial_state
from perdure.store.plan import PlannedSearch, Trial
from perdure.study.halving import best_first, places


@dataclass(frozen=True)
class JudgedTrial:
    members: Members
    trial: Trial
    #: The trial's final value in the search. None if it did not get that far.
    value: float | None
    confirming: Group | None

    @property
    def confirmed(self) -> float | None:
        """None unless all its confirmation runs count, since a mean of only the remaining runs may be biased."""
        return self.confirming.estimate.mean if self.confirming and self.confirming.whole else None


@dataclass(frozen=True)
class SearchResult:
    search: PlannedSearch
    goal: Goal | None
    trials: list[JudgedTrial]

    @classmethod
    def of(cls, members: list[Members], groups: dict[str, Group]) -> "SearchResult":
        """`groups` has the ranked ones, by name."""
        search = members[0].search
        assert search is not None
        pairs = [(each, each.trial) for each in members if each.trial]
        confirming = {trial.number: groups.get(each.name) for each, trial in pairs if trial.confirms}
        trials = [
            JudgedTrial(each, trial, next(iter(trial.scores[len(search.rungs) :]), None), confirming.get(trial.number))
            for each, trial in pairs
            if not trial.confirms
        ]
        return cls(search, members[0].goal, trials)

    def _losses(self, judged: JudgedTrial) -> list[float]:
        return list(map(self.goal.loss, judged.trial.scores)) if self.goal else []

    @functools.cached_property
    def ranked(self) -> list[JudgedTrial]:
        """Those that have a value, in the search's own order: by how far they came, and then by their value there."""
        scored = [(losses, each) for each in self.trials if (losses := self._losses(each)) and losses[-1] != WORST]
        return [each for _, each in sorted(scored, key=lambda pair: best_first(pair[0]))]

    @property
    def best(self) -> JudgedTrial | None:
        """The best trial. With `confirm`, only the confirmation runs decide."""
        if self.goal is None or not self.search.is_confirmed:
            return next(iter(self.ranked), None)
        loss = self.goal.loss
        return min(
            (each for each in self.ranked if each.confirmed is not None),
            key=lambda each: loss(each.confirmed),
            default=None,
        )

    @functools.cached_property
    def importances(self) -> dict[str, float] | None:
        """It explains each trial's place among the others, which pruned and diverged trials have too."""
        found = zip(self.trials, places([self._losses(each) for each in self.trials]), strict=True)
        placed = [(each.trial.values, place) for each, place in found if place is not None]
        return importances([values for values, _ in placed], [place for _, place in placed])

    def json(self) -> dict[str, Any]:
        trials = [
            {
                "trial": each.trial.number,
                "name": each.members.name,
                "state": trial_state(each.members),
                "settings": each.trial.values,
                "scores": each.trial.scores,
                "pruned_at": each.trial.pruned_at,
                "value": each.value,
                "confirmed": each.confirmed,
            }
            for each in self.trials
        ]
        about = {"name": self.search.name, "sampler": self.search.sampler, "rungs": self.search.rungs}
        best = self.best and self.best.trial.number
        return about | {"best": best, "importance": self.importances, "trials": trials}
