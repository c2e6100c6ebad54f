"""Intervals and tests on runs' values. Nothing here knows of a campaign."""

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy import special, stats

LEVEL = 0.95

#: A run's fold and seed.
Place = tuple[int | None, int]


@dataclass(frozen=True)
class Sample:
    values: Mapping[Place, float]
    #: The count of folds that its runs are spread over. None without folds, or if all were planned on one.
    folds: int | None = None

    @property
    def overlap(self) -> float:
        """The size of a test fold over that of its training set: Nadeau and Bengio's (2003) correction."""
        return 1 / (self.folds - 1) if self.folds and self.folds > 1 else 0.0


@dataclass(frozen=True)
class Estimate:
    """One run gives no interval, and none gives nothing."""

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


def _error(values: Sequence[float], overlap: float) -> float:
    return statistics.stdev(values) * math.sqrt(1 / len(values) + overlap)


def _reach(error: float, freedom: float) -> float:
    return float(special.stdtrit(freedom, (1 + LEVEL) / 2)) * error


def estimate(sample: Sample) -> Estimate:
    values = list(sample.values.values())
    if not values:
        return Estimate()
    mean, median, iqm = statistics.fmean(values), statistics.median(values), float(stats.trim_mean(values, 0.25))
    if len(values) == 1:
        return Estimate(mean, None, None, median, iqm)
    reach = _reach(_error(values, sample.overlap), len(values) - 1)
    return Estimate(mean, mean - reach, mean + reach, median, iqm)


def compare(a: Sample, b: Sample) -> Difference:
    """`a` less `b`, paired by fold and seed. With fewer than two pairs it is Welch's test."""
    shared = [place for place in a.values if place in b.values] if a.folds == b.folds else []
    if len(shared) >= 2:
        gaps = [a.values[place] - b.values[place] for place in shared]
        return _tested(statistics.fmean(gaps), _error(gaps, a.overlap), len(gaps) - 1, len(gaps))
    first, second = list(a.values.values()), list(b.values.values())
    difference = statistics.fmean(first) - statistics.fmean(second)
    if min(len(first), len(second)) < 2:
        return Difference(difference)
    errors = _error(first, a.overlap), _error(second, b.overlap)
    error = math.hypot(*errors)
    shares = [(part / error) ** 2 if error else 0.5 for part in errors]
    return _tested(difference, error, 1 / (shares[0] ** 2 / (len(first) - 1) + shares[1] ** 2 / (len(second) - 1)), 0)


def _tested(difference: float, error: float, freedom: float, pairs: int) -> Difference:
    p = 2 * float(special.stdtr(freedom, -abs(difference) / error)) if error else float(difference == 0)
    reach = _reach(error, freedom)
    return Difference(difference, difference - reach, difference + reach, p, pairs)


def holm(ps: Sequence[float], family: int | None = None) -> list[float]:
    """Holm's (1979) adjustment. `family` also counts tests that are not listed, as if they had found nothing."""
    adjusted, highest = [1.0] * len(ps), 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, ((family or len(ps)) - rank) * ps[index]))
    return adjusted


def probability_higher(a: Sample, b: Sample) -> float:
    """That a run of `a` scores above one of `b` on the same fold, with a tie as half (Agarwal and others, 2021)."""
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
