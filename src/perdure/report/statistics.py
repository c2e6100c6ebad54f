"""Intervals and tests on runs' values. Nothing here knows of a campaign."""

import bisect
import dataclasses
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy import special

from perdure.results.values import differences_vary, has_spread
from perdure.study import sequential

LEVEL = 0.95
POWER = 0.8
MAX_NEEDED = 1000

#: A run's fold and seed.
Place = tuple[int | None, int]


@dataclass(frozen=True)
class Sample:
    values: Mapping[Place, float]
    #: The count of folds. Fold 0 of 5 is not fold 0 of 10.
    folds: int | None = None
    #: Whether all its runs were planned on a single fold, and so describe only that fold.
    one_fold: bool = False

    @property
    def overlap(self) -> float:
        """The size of a test fold over that of its training set: Nadeau and Bengio's (2003) correction."""
        return 1 / (self.folds - 1) if self.folds and self.folds > 1 and not self.one_fold else 0.0

    @property
    def is_constant(self) -> bool:
        """Several runs with one value say no more about the spread than one run does."""
        return len(self.values) > 1 and not has_spread(list(self.values.values()))


@dataclass(frozen=True)
class Estimate:
    """With one run there is no interval, and with no runs every field is None."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None
    median: float | None = None
    #: The mean of the middle half.
    iqm: float | None = None


@dataclass(frozen=True)
class Difference:
    difference: float
    low: float | None = None
    high: float | None = None
    #: Two-sided, and not adjusted.
    p: float | None = None
    #: 0 if the runs could not be paired.
    pairs: int = 0


class _Error(NamedTuple):
    """A mean's standard error."""

    size: float
    freedom: float

    @property
    def reach(self) -> float:
        return float(special.stdtrit(self.freedom, (1 + LEVEL) / 2)) * self.size


def _deviation(values: Collection[float]) -> float:
    """`statistics.stdev` takes fifty times as long, and a report has thousands of comparisons."""
    mean = statistics.fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def _error(sample: Sample) -> _Error | None:
    """None with too few runs, or without any spread.

    It is not known whether each seed has its own split of the data. If so, the runs are the units of the correction.
    If not, seeds on one fold are near copies, and the folds' means are. So the more cautious of the two is taken.
    """
    units = [list(sample.values.values())]
    units += [list(map(statistics.fmean, _by_fold(sample).values()))] if sample.overlap else []
    if len(units[-1]) < 2 or sample.is_constant:
        return None
    errors = (_Error(_deviation(each) * math.sqrt(1 / len(each) + sample.overlap), len(each) - 1) for each in units)
    return max(errors, key=lambda error: error.reach)


def estimate(sample: Sample) -> Estimate:
    values = list(sample.values.values())
    if not values:
        return Estimate()
    mean, median, cut = statistics.fmean(values), statistics.median(values), len(values) // 4
    iqm = statistics.fmean(sorted(values)[cut : len(values) - cut])
    if (error := _error(sample)) is None:
        return Estimate(mean, None, None, median, iqm)
    return Estimate(mean, mean - error.reach, mean + error.reach, median, iqm)


def compare(a: Sample, b: Sample) -> Difference:
    """`a` minus `b`, paired by fold and seed. With fewer than two pairs, Welch's test is used.

    It is also used if all pairs differ by the same amount, which is common with accuracies and would give a p of 0.
    """
    gaps = {place: a.values[place] - b.values[place] for place in a.values if place in b.values and a.folds == b.folds}
    gaps_vary = bool(gaps) and differences_vary(gaps.values(), (*a.values.values(), *b.values.values()))
    if gaps_vary and not (a.is_constant or b.is_constant):
        paired = Sample(gaps, a.folds, a.one_fold or b.one_fold)
        return _tested(statistics.fmean(gaps.values()), _error(paired), len(gaps))
    difference = statistics.fmean(a.values.values()) - statistics.fmean(b.values.values())
    first, second = _error(a), _error(b)
    if first is not None and second is not None:
        size = math.hypot(first.size, second.size)
        freedom = 1 / sum((error.size / size) ** 4 / error.freedom for error in (first, second))
        return _tested(difference, _Error(size, freedom), 0)
    if (error := first or second) is not None and (a.is_constant or b.is_constant):
        # The constant group counts as one run, which is taken to vary as the other's runs do.
        one_run = _deviation((b if a.is_constant else a).values.values())
        return _tested(difference, _Error(math.hypot(error.size, one_run), error.freedom), 0)
    return Difference(difference)


def _by_seed(sample: Sample) -> dict[int, float]:
    """The mean of each seed that has all its folds."""
    folds = len(_by_fold(sample))
    seeds: dict[int, list[float]] = {}
    for (_, seed), value in sample.values.items():
        seeds.setdefault(seed, []).append(value)
    return {seed: statistics.fmean(values) for seed, values in seeds.items() if len(values) == folds}


def estimate_at_any_look(sample: Sample) -> Estimate:
    """For a group whose results have decided how many seeds it has. Student's interval would be too narrow."""
    found, means = estimate(sample), list(_by_seed(sample).values())
    if found.mean is None or len(means) < 2 or not has_spread(means) or (reach := sequential.reach(means)) is None:
        return dataclasses.replace(found, low=None, high=None)
    return dataclasses.replace(found, low=statistics.fmean(means) - reach, high=statistics.fmean(means) + reach)


def compare_at_any_look(a: Sample, b: Sample) -> Difference:
    """`a` minus `b` on the seeds that both have, by the sequential test that decided the number of seeds."""
    first, second = _by_seed(a), _by_seed(b)
    ours, theirs = ([each[seed] for seed in first if seed in second] for each in (first, second))
    if len(ours) < 2:
        return Difference(statistics.fmean(a.values.values()) - statistics.fmean(b.values.values()))
    gaps = [one - other for one, other in zip(ours, theirs, strict=True)]
    mean, evidence = statistics.fmean(gaps), sequential.log_evidence(ours, theirs)
    reach = sequential.reach(gaps) if differences_vary(gaps, ours + theirs) else None
    low, high = (None, None) if reach is None else (mean - reach, mean + reach)
    return Difference(mean, low, high, min(1.0, math.exp(-evidence)), len(gaps))


def seeds_needed(tested: Difference, level: float) -> int | None:
    """The seeds that a paired test at this level needs to reach POWER. None if over MAX_NEEDED.

    It takes the difference and its spread to be as measured.
    """
    assert tested.high is not None
    count = tested.pairs
    spread = (tested.high - tested.difference) / _Error(1, count - 1).reach * math.sqrt(count)

    def is_enough(seeds: int) -> bool:
        quantiles = special.stdtrit(seeds - 1, 1 - level / 2) + special.stdtrit(seeds - 1, POWER)
        return bool(quantiles * spread / math.sqrt(seeds) <= abs(tested.difference))

    needed = count + 1 + bisect.bisect_left(range(count + 1, MAX_NEEDED + 1), True, key=is_enough)
    return needed if needed <= MAX_NEEDED else None


def _tested(difference: float, error: _Error | None, pairs: int) -> Difference:
    if error is None:
        return Difference(difference, pairs=pairs)
    p = 2 * float(special.stdtr(error.freedom, -abs(difference) / error.size))
    return Difference(difference, difference - error.reach, difference + error.reach, p, pairs)


def holm(ps: Sequence[float], family: int | None = None) -> list[float]:
    """Holm's (1979) adjustment. `family` also counts tests that are not listed, as if they had found nothing."""
    adjusted, highest = [1.0] * len(ps), 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, ((family or len(ps)) - rank) * ps[index]))
    return adjusted


def probability_higher(a: Sample, b: Sample) -> float:
    """The probability that a run of `a` beats one of `b` on its fold. A tie is half (Agarwal and others, 2021)."""
    first, second = _by_fold(a), _by_fold(b)
    strata = [(first[fold], second[fold]) for fold in first if fold in second and a.folds == b.folds]
    chances = []
    for ours, theirs in strata or [(list(a.values.values()), list(b.values.values()))]:
        theirs = sorted(theirs)
        wins = sum(bisect.bisect_left(theirs, value) + bisect.bisect_right(theirs, value) for value in ours) / 2
        chances.append(wins / (len(ours) * len(theirs)))
    return statistics.fmean(chances)


def _by_fold(sample: Sample) -> dict[int | None, list[float]]:
    folds: dict[int | None, list[float]] = {}
    for (fold, _), value in sample.values.items():
        folds.setdefault(fold, []).append(value)
    return folds
