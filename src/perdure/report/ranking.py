"""The groups in order, and the comparisons between them."""

import dataclasses
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from perdure.config.goal import Goal
from perdure.errors import BadInput
from perdure.formatting import suggest
from perdure.report.campaigns import Campaigns
from perdure.report.groups import Choices, Group, fill_groups
from perdure.report.searches import SearchResult
from perdure.report.statistics import (
    LEVEL,
    Difference,
    compare,
    compare_at_any_look,
    holm,
    probability_higher,
    seeds_needed,
)
from perdure.results.groups import Members, by_goal, rank_key
from perdure.results.studies import by_search
from perdure.store.exactness import DOUBTS
from perdure.store.plan import PlannedRace

#: With more groups than this, only the first is compared with the others.
MAX_ALL_PAIRS = 50


@dataclass(frozen=True)
class Comparison:
    a: Group
    b: Group
    tested: Difference
    #: The probability that a run of `a` is better than a run of `b`.
    probability: float
    #: After Holm's adjustment.
    p: float | None = None
    better: Group | None = None
    #: If it is undecided on a fixed list of seeds: about how many it would take. 0 for too many.
    seeds_needed: int | None = None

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
    #: The number of tests that `p` is adjusted for.
    family: int
    searches: list[SearchResult] = field(default_factory=list)
    #: Set if the comparisons are the ones that decided how many seeds to add.
    race: PlannedRace | None = None
    #: The groups that have its metric, but another goal.
    apart: list[str] = field(default_factory=list)
    #: What the plan still lacks, in sentences.
    to_come: list[str] = field(default_factory=list)

    @property
    def holds_at_any_look(self) -> bool:
        return any(group.members.race for group in self.groups)

    @property
    def headline(self) -> list[Comparison]:
        """The comparisons with the baseline, or else with the first group."""
        return [c for c in self.comparisons if self.choices.baseline is not None or self.race or c.a is self.groups[0]]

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
            "searches": [search.json() for search in self.searches],
            "seeds": self.race and _race_json(self.race),
            "to_come": self.to_come,
        }


def _race_json(race: PlannedRace) -> dict[str, Any]:
    is_shown = len(race.left) == 1 and any(dropped.by for dropped in race.dropped.values())
    dropped = {name: vars(each) for name, each in race.dropped.items()}
    return {"best": race.left[0] if is_shown else None, "left": race.left, "dropped": dropped, "judged": race.seeds}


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
    verdict = {
        "probability": comparison.probability,
        "verdict": comparison.verdict,
        "seeds_needed": comparison.seeds_needed or None,
    }
    return {"a": comparison.a.name, "b": comparison.b.name} | tested | verdict


def rankings_of(campaign: Campaigns, choices: Choices) -> list[Ranking]:
    """One for each goal that its experiments have, unless a metric has been chosen."""
    everyone = campaign.members
    parts = by_goal(everyone, campaign.goal) if choices.metric is None else {None: everyone}
    named = (some for some in parts.values() if any(members.name == choices.baseline for members in some))
    has_baseline = next(named, next(iter(parts.values())))
    rankings = [
        rank(
            some,
            goal or campaign.goal_for(choices.metric),
            choices if some is has_baseline else dataclasses.replace(choices, baseline=None),
        )
        for goal, some in parts.items()
    ]
    for index, (ranking, some) in enumerate(zip(rankings, parts.values(), strict=True)):
        names, metric = {members.name for members in some}, ranking.goal.metric if ranking.goal else ""
        others = (each for each in everyone if each.name not in names and each.is_ranked)
        apart = [each.name for each in others if any(run.value(metric) is not None for run in each.runs)]
        rankings[index] = dataclasses.replace(ranking, apart=apart)
    return [dataclasses.replace(rankings[0], to_come=campaign.to_come), *rankings[1:]]


def rank(everyone: list[Members], goal: Goal | None, choices: Choices) -> Ranking:
    sign = 1 if goal is None or goal.maximise else -1
    groups = fill_groups([members for members in everyone if members.is_ranked], goal.metric if goal else None, choices)
    groups.sort(key=lambda g: rank_key(g.members, g.estimate.mean, goal, whole=g.whole))
    named, races = {group.name: group for group in groups}, [group.members.race for group in groups]
    searches = [SearchResult.of(some, named) for some in by_search(everyone).values() if some[0].goal in (goal, None)]
    test = compare_at_any_look if any(races) else compare

    def compared(a: Group, b: Group) -> Comparison:
        return Comparison(a, b, test(a.sample, b.sample), probability_higher(*(a.sample, b.sample)[::sign]))

    def judged(comparison: Comparison, p: float) -> Comparison:
        ahead = comparison.a if sign * comparison.tested.difference > 0 else comparison.b
        return dataclasses.replace(comparison, p=p, better=ahead if p < 1 - LEVEL else None)

    race = next((each for each in races if each and each.goal == str(goal) and len(each.groups) > 1), None)
    if race is not None and choices.baseline is None and all(each in (race, None) for each in races):
        family, comparisons = len(race.groups) - 1, [compared(a, b) for a, b in _race_pairs(race, named)]
        comparisons = [c if c.tested.p is None else judged(c, min(1.0, family * c.tested.p)) for c in comparisons]
        return Ranking(goal, choices, groups, comparisons, family, searches, race)
    pairs, family = _pairs(groups, choices.baseline)
    comparisons = [compared(a, b) for a, b in pairs]
    tests = {index: c.tested.p for index, c in enumerate(comparisons) if c.tested.p is not None}
    for index, p in zip(tests, holm(list(tests.values()), family), strict=True):
        comparison = comparisons[index] = judged(comparisons[index], p)
        is_by_seeds = comparison.tested.pairs and len({fold for fold, _ in comparison.a.sample.values}) == 1
        if comparison.better is None and is_by_seeds and not any(races) and not comparison.a.sample.overlap:
            needed = seeds_needed(comparison.tested, (1 - LEVEL) / family) or 0
            comparisons[index] = dataclasses.replace(comparison, seeds_needed=needed)
    return Ranking(goal, choices, groups, comparisons, family, searches)


def _race_pairs(race: PlannedRace, named: dict[str, Group]) -> list[tuple[Group, Group]]:
    """The first with each other that is left, and each that was dropped with the one that beat it."""
    left = [name for name in named if name in race.left]
    pairs = [(left[0], other) for other in left[1:]]
    pairs += [(by, name) for name in named if name in race.dropped and (by := race.dropped[name].by)]
    return [(named[a], named[b]) for a, b in pairs if a in named and named[a].values and named[b].values]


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
