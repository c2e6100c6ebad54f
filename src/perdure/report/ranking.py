"""The groups in order, and the comparisons between them."""

import dataclasses
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from perdure.config.goal import Goal
from perdure.errors import BadInput
from perdure.formatting import suggest
from perdure.report.groups import Choices, Group, fill_groups
from perdure.report.statistics import LEVEL, Difference, compare, holm, probability_higher
from perdure.results.groups import Members, rank_key
from perdure.store.exactness import DOUBTS

#: With more groups than this, only the first is compared with the others.
MAX_ALL_PAIRS = 50


@dataclass(frozen=True)
class Comparison:
    a: Group
    b: Group
    tested: Difference
    #: That a run of `a` is better than one of `b`.
    probability: float
    #: After Holm's adjustment.
    p: float | None = None
    better: Group | None = None

    @property
    def verdict(self) -> str:
        if self.p is None:
            is_constant = self.a.sample.is_constant and self.b.sample.is_constant
            return "no spread" if is_constant else "too few runs"
        return "not distinguishable" if self.better is None else "better" if self.better is self.a else "worse"


@dataclass(frozen=True)
class Ranking:
    goal: Goal | None
    choices: Choices
    groups: list[Group]
    comparisons: list[Comparison]
    #: The tests that the adjustment is for.
    family: int

    @property
    def headline(self) -> list[Comparison]:
        """Those with the baseline, or else with the first."""
        return [c for c in self.comparisons if self.choices.baseline is not None or c.a is self.groups[0]]

    @property
    def sources(self) -> Counter[str]:
        """How many runs take their value from each."""
        return Counter(source for group in self.groups for source in group.sources.values())

    @property
    def usual_source(self) -> str | None:
        return next((source for source, _ in self.sources.most_common(1)), None)

    def json(self) -> dict[str, Any]:
        return {
            "metric": self.goal and self.goal.metric,
            "direction": self.goal and ("max" if self.goal.maximise else "min"),
            "source": "mixed" if len(self.sources) > 1 else self.usual_source,
            "groups": [group_json(group) for group in self.groups],
            "comparisons": [comparison_json(comparison) for comparison in self.comparisons],
        }


def group_json(group: Group) -> dict[str, Any]:
    counts = {"name": group.name, "planned": len(group.members.runs), "n": len(group.values)}
    named = {"missing": list(group.missing), "diverged": group.diverged, "stale": group.stale, "steered": group.steered}
    named |= {kind.name.lower(): group.with_exactness(kind) for kind in DOUBTS}
    each = {
        "folds": group.members.folds if group.sample.overlap else None,
        "values": group.values,
        "sources": group.sources,
    }
    return counts | vars(group.estimate) | named | each


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    tested = vars(comparison.tested) | {"p": comparison.p, "p_unadjusted": comparison.tested.p}
    verdict = {"probability": comparison.probability, "verdict": comparison.verdict}
    return {"a": comparison.a.name, "b": comparison.b.name} | tested | verdict


def rank(everyone: list[Members], goal: Goal | None, choices: Choices) -> Ranking:
    sign = 1 if goal is None or goal.maximise else -1
    groups = fill_groups(everyone, goal.metric if goal else None, choices)
    groups.sort(key=lambda g: rank_key(g.estimate.mean, goal, whole=g.whole, planned=g.members.planned))
    pairs, family = _pairs(groups, choices.baseline)
    comparisons = [
        Comparison(a, b, compare(a.sample, b.sample), probability_higher(*(a.sample, b.sample)[::sign]))
        for a, b in pairs
    ]
    tests = {index: c.tested.p for index, c in enumerate(comparisons) if c.tested.p is not None}
    for index, p in zip(tests, holm(list(tests.values()), family), strict=True):
        comparison = comparisons[index]
        ahead = comparison.a if sign * comparison.tested.difference > 0 else comparison.b
        comparisons[index] = dataclasses.replace(comparison, p=p, better=ahead if p < 1 - LEVEL else None)
    return Ranking(goal, choices, groups, comparisons, family)


def _pairs(groups: list[Group], baseline: str | None) -> tuple[list[tuple[Group, Group]], int]:
    """The first was chosen by looking at the results, so comparing with it is adjusted for all pairs."""
    valued, testable = [group for group in groups if group.values], sum(len(group.values) > 1 for group in groups)
    if baseline is not None:
        named = {group.name: group for group in groups}
        if baseline not in named and groups:
            raise BadInput(f'--baseline: there is no group "{baseline}". {suggest(baseline, named)}')
        fixed = named.get(baseline)
        return [(g, fixed) for g in valued if fixed and fixed.values and g is not fixed], max(testable - 1, 0)
    most = None if len(valued) <= MAX_ALL_PAIRS else len(valued) - 1
    return list(itertools.islice(itertools.combinations(valued, 2), most)), math.comb(testable, 2)
