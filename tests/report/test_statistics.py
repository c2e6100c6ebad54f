"""Against figures worked out by hand, SciPy's own tests, and seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from perdure.report.statistics import Sample, compare, estimate, holm, probability_higher


def seeds(values, first=0):
    return Sample({(None, seed): float(value) for seed, value in enumerate(values, first)})


def folds(values):
    return Sample({(fold, 0): float(value) for fold, value in enumerate(values)}, len(values))


def test_one_to_five_have_the_textbook_interval_and_one_run_has_none():
    found = estimate(seeds([1, 2, 3, 4, 5]))
    assert (found.mean, round(found.low, 3), round(found.high, 3)) == (3, 1.037, 4.963)
    assert vars(estimate(seeds([7]))) == {"mean": 7, "low": None, "high": None, "median": 7, "iqm": 7}


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    found = estimate(seeds([100, 1, 2, 3, 4, 9, 20, -50]))
    assert (found.median, found.iqm) == (3.5, 4.5)


def test_folds_widen_intervals_and_weaken_tests():
    # The variance is 2.5 x (1/5 + 1/4) = 1.125, and t(0.975, 4) = 2.776445, so it reaches 2.944865 either side.
    assert estimate(folds([1, 2, 3, 4, 5])).high == pytest.approx(5.944865, abs=1e-5)
    # So t = 3 / sqrt(1.125) = sqrt(8). With 4 degrees of freedom p = 1 - t (t^2 + 6) / (t^2 + 4)^1.5 = 0.047421.
    found = compare(folds([11, 22, 33, 44, 55]), folds([10, 20, 30, 40, 50]))
    assert (found.difference, found.low, found.p) == pytest.approx((3, 0.055135, 0.047421), abs=1e-5)


def test_runs_are_paired_by_their_seed_and_not_by_their_order():
    a, b = [1.0, 5.2, 9.1, 3.3], [0.4, 4.9, 8.0, 3.1]
    backwards = Sample(dict(reversed(seeds([*b, 1000]).values.items())))
    found, theirs = compare(seeds(a), backwards), stats.ttest_rel(a, b)
    assert (found.pairs, found.p, found.low, found.high) == pytest.approx(
        (4, theirs.pvalue, *theirs.confidence_interval())
    )


def test_without_shared_seeds_it_is_welchs_test():
    a, b = [1.0, 5.2, 9.1, 3.3], [0.4, 0.9, 1.1]
    found, theirs = compare(seeds(a), seeds(b, first=10)), stats.ttest_ind(a, b, equal_var=False)
    assert (found.pairs, found.p, found.low, found.high) == pytest.approx(
        (0, theirs.pvalue, *theirs.confidence_interval())
    )


def test_no_spread_and_single_runs_give_an_answer():
    assert compare(seeds([1, 2]), seeds([1, 2])).p == 1
    assert compare(seeds([1, 1]), seeds([1, 1], first=5)).p is None
    assert vars(compare(seeds([3]), seeds([1, 2]))) == {
        "difference": 1.5,
        "low": None,
        "high": None,
        "p": None,
        "pairs": 0,
    }


@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_pairs_that_all_differ_by_the_same_amount_give_no_certainty(kind):
    a, b = kind([0.975, 0.95]), kind([0.95, 0.925])
    found = compare(seeds(a), seeds(b))
    assert (found.pairs, found.p) == pytest.approx((0, stats.ttest_ind(a, b, equal_var=False).pvalue), rel=1e-4)
    assert found.p > 0.25


def test_runs_with_one_value_have_no_interval_and_count_as_one_run():
    same = seeds([0.1 + 0.2, 0.3, 0.3])
    assert (estimate(same).low, compare(same, seeds([0.2] * 3)).p) == (None, None)
    others = [0.1, 0.2, 0.15]
    assert compare(same, seeds(others)).p == pytest.approx(stats.ttest_ind([0.3], others).pvalue)


def test_small_test_sets_do_not_give_false_verdicts():
    # Two seeds each of one method, scored on 40 examples, so that ties are common.
    draws = np.random.default_rng(0).binomial(40, 0.95, (4000, 2, 2)) / 40
    assert np.mean([(compare(seeds(a), seeds(b)).p or 1) < 0.05 for a, b in draws]) < 0.05


def test_holm_multiplies_in_order_and_never_goes_back_down():
    # In order: 0.005 x 4, 0.01 x 3, 0.03 x 2, and 0.04 x 1, which is raised to the 0.06 before it.
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.01, 0.3], family=10) == pytest.approx([0.1, 1])


def test_the_probability_of_improvement_counts_ties_as_half_and_stays_within_a_fold():
    a, b = [1, 2, 3, 3], [2, 3, 0]
    assert probability_higher(seeds(a), seeds(b)) == stats.mannwhitneyu(a, b).statistic / 12 == 7.5 / 12
    assert probability_higher(folds([1, 11, 21]), folds([0, 10, 20])) == 1


def coverage(samples, truth=0.0):
    return np.mean([found.low <= truth <= found.high for found in map(estimate, samples)])


@pytest.mark.parametrize("count", [3, 10])
def test_intervals_over_seeds_cover_the_truth_95_times_in_100(count):
    draws = np.random.default_rng(count).normal(0, 3, (2000, count))
    assert coverage(map(seeds, draws)) == pytest.approx(0.95, abs=0.015)  # Three standard errors.


def test_with_folds_that_share_their_data_only_the_corrected_interval_covers():
    # Five scores with a correlation of 1/5, which is what Nadeau and Bengio's correction supposes.
    generator = np.random.default_rng(0)
    draws = generator.normal(0, 0.2**0.5, (2000, 1)) + generator.normal(0, 0.8**0.5, (2000, 5))
    assert coverage(map(folds, draws)) == pytest.approx(0.95, abs=0.015)
    assert coverage(map(seeds, draws)) < 0.9


def repeated(rows):
    return Sample({(fold, seed): value for fold, row in enumerate(rows) for seed, value in enumerate(row)}, len(rows))


def test_seeds_that_copy_each_other_on_the_same_folds_add_no_certainty():
    once, copied = (estimate(repeated([[value] * count for value in (1.0, 2.0, 4.0)])) for count in (1, 5))
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))
    generator = np.random.default_rng(2)
    draws = generator.normal(0, 0.2**0.5, (2000, 1, 1)) + generator.normal(0, 0.8**0.5, (2000, 5, 1))
    draws = draws + generator.normal(0, 0.2, (2000, 5, 5))
    assert coverage(map(repeated, draws.tolist())) == pytest.approx(0.95, abs=0.015)


def test_seeds_that_split_the_data_anew_are_corrected_run_by_run():
    # The folds' means are equal. The runs have s^2 = 4/3, so it reaches t(0.975, 3) x sqrt(4/3 x (1/4 + 1)) = 4.1085.
    assert estimate(repeated([[1, 3], [3, 1]])).high == pytest.approx(2 + 4.1085, abs=1e-4)


def test_a_group_on_one_fold_is_paired_with_that_fold_of_another():
    full = repeated([[9.5, 9.7, 9.9], [1, 1, 1]])
    quick = Sample({(0, seed): value for seed, value in enumerate([9.0, 9.1, 9.2])}, 2, one_fold=True)
    found = compare(quick, full)
    assert (found.pairs, found.p) == pytest.approx((3, stats.ttest_rel([9.0, 9.1, 9.2], [9.5, 9.7, 9.9]).pvalue))
    assert probability_higher(quick, full) == 0


def test_among_equal_groups_a_winner_is_seldom_found():
    generator, raw, adjusted = np.random.default_rng(1), [], []
    for _ in range(400):
        groups = [seeds(row) for row in generator.normal(size=(5, 4)) + generator.normal(size=4)]
        ps = [compare(a, b).p for index, a in enumerate(groups) for b in groups[:index]]
        raw.append(min(ps) < 0.05)
        adjusted.append(min(holm(ps)) < 0.05)
    assert np.mean(raw) > 0.25
    assert np.mean(adjusted) < 0.05 + 0.033  # Three standard errors.
