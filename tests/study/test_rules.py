"""The rules by which a study decides, in seeded simulations that train nothing."""

import math
import random
import statistics

import pytest
import simulated
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from perdure.config.goal import WORST
from perdure.config.search import Search
from perdure.config.space import read_space
from perdure.report.importance import importances
from perdure.report.statistics import Sample, compare, seeds_needed
from perdure.store.layout import CampaignFolder
from perdure.study import halving, sequential
from perdure.study.decisions import Decisions
from perdure.study.halving import Standing
from perdure.study.samplers import Sampler

LOSSES = st.sampled_from([0.0, 1.0, 2.0, 3.0, WORST])
SPACE_X = "{ low = -1.0, high = 1.0 }"
SPACE = {"lr": {"low": 1e-5, "high": 0.1, "log": True}, "n": {"low": 1, "high": 4}, "kind": ["a", "b", [1, 2]]}


@given(st.lists(st.tuples(st.none() | LOSSES, st.booleans()), max_size=12), LOSSES)
def test_an_early_answer_is_the_one_that_all_the_results_would_give(earlier, loss):
    """None stands for a trial that stops before this rung."""
    whole = [Standing([], is_stopped=True) if each is None else Standing([each]) for each, _ in earlier]
    so_far = [each if has_arrived else Standing() for each, (_, has_arrived) in zip(whole, earlier, strict=True)]
    reached = [each for each, _ in earlier if each is not None]
    expected = loss != WORST and sum(each <= loss for each in reached) < max(1, (len(reached) + 1) // 3)
    assert halving.goes_on(whole, 0, loss) == expected
    assert halving.goes_on(so_far, 0, loss) in (None, expected)


def test_a_proposal_sees_a_fixed_part_of_the_history():
    lags = halving.lags([2, 6, 18], 54, 8)
    assert lags == [3, 8, 24, 72]
    trials = [Standing([1.0, 2.0], passed=2) for _ in range(10)]
    assert halving.seen_by(10, trials, lags) == [[1.0, 2.0]] * 3 + [[1.0]] * 5 + [[]] * 2
    trials[2] = Standing([1.0], passed=1)
    assert halving.seen_by(10, trials, lags) is None


def proposals(sampler, count, seed=0):
    found = Sampler(Search(sampler=sampler, seed=seed), read_space(SPACE, ""))
    for _ in range(count):
        losses = [[abs(math.log10(lr) + 3)] for lr, *_ in found.points]
        found.add(found.propose(halving.places(losses)))
    return found.points


@pytest.mark.parametrize("sampler", ["random", "sobol", "tpe"])
def test_proposals_repeat_are_short_and_cover_the_space(sampler):
    points = proposals(sampler, 48)
    assert points == proposals(sampler, 48) != proposals(sampler, 48, seed=1)
    assert all(1e-5 <= lr <= 0.1 and lr == float(f"{lr:.3g}") for lr, *_ in points)
    assert ({n for _, n, _ in points}, {str(kind) for *_, kind in points}) == ({1, 2, 3, 4}, {"a", "b", "[1, 2]"})
    distance = statistics.median(abs(math.log10(lr) + 3) for lr, *_ in points[24:])
    assert (distance < 0.7) == (sampler == "tpe")


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_arrival_changes_a_search(seed):
    text = f"goal = 'min x'\nsearch = {{ trials = 40, seed = {seed}, width = 3, rungs = [1, 3], space.x = {SPACE_X} }}"
    dice = random.Random(seed)

    def history(slots):
        def curve(config, seed):
            pace = dice.lognormvariate(0, 2)
            return {
                step: (round(abs(config["x"]) + math.sin(config["x"] * 99) / step, 1), pace * step)
                for step in (1, 3, 9)
            }

        return [planned.trial for _, planned in simulated.search(text, curve, slots)[0].variants()]

    assert history(1) == history(2) == history(8) == history(64)


def test_the_best_trial_is_lucky_and_its_confirmed_value_is_not():
    dice = random.Random(0)
    searched, confirmed = zip(*(simulated.luck(dice) for _ in range(200)), strict=True)
    assert statistics.fmean(searched) > 1
    assert abs(statistics.fmean(confirmed)) < 3 * stats.sem(confirmed) < 0.12


@pytest.mark.parametrize("groups", [2, 5])
def test_among_equal_groups_a_winner_is_named_at_most_one_time_in_twenty(groups):
    noise = random.Random(0).gauss
    assert sum(simulated.race([0] * groups, noise)[0] is not None for _ in range(400)) <= 20


def test_a_difference_that_never_varies_is_found_by_its_sign():
    assert (simulated.race([0, 1], lambda: 0), simulated.race([1, 1], lambda: 0)) == ((1, 12), (None, 40))


def test_a_group_that_is_better_is_found():
    noise = random.Random(0).gauss
    winners = [simulated.race([0, 2, 0], noise)[0] for _ in range(200)]
    assert (set(winners) <= {1, None}, winners.count(1) >= 180) == (True, True)


def test_an_interval_holds_at_every_look_and_agrees_with_the_test():
    dice, misses = random.Random(0), 0
    for _ in range(500):
        gaps, missed = [dice.gauss(0, 1) for _ in range(20)], False
        for count in range(2, 21):
            reach = sequential.reach(gaps[:count])
            is_outside = reach is not None and abs(statistics.fmean(gaps[:count])) > reach
            assert is_outside == (sequential.log_evidence(gaps[:count], [0] * count) > math.log(20))
            missed |= is_outside
        misses += missed
    assert 0 < misses <= 25


def test_the_seeds_needed_give_a_t_test_its_power():
    gaps = [0.5 + each for each in (-1, 1, -1, 1, 0)]  # Their standard deviation is 1.
    tested = compare(*(Sample({(None, seed): seed + gap * side for seed, gap in enumerate(gaps)}) for side in (1, 0)))
    seeds = seeds_needed(tested, 0.05)

    def power(count):
        return stats.nct.sf(stats.t.ppf(0.975, count - 1), count - 1, 0.5 * math.sqrt(count))

    assert power(seeds - 1) < 0.8 <= power(seeds)


def test_only_settings_that_matter_are_said_to():
    dice = random.Random(0)
    settings = [{"a": dice.random(), "b": dice.random(), "c": dice.choice("xyz")} for _ in range(80)]
    shares = importances(settings, [2 * each["a"] + (each["c"] == "y") + dice.gauss(0, 0.1) for each in settings])
    assert (list(shares), shares["b"] < 0.03) == (["a", "c", "b"], True)
    assert importances(settings, [dice.random() for _ in settings]) == {}
    assert importances(settings[:5], [0, 1, 2, 3, 4]) is None


def test_of_two_drivers_decisions_the_first_counts(tmp_path):
    first, second = (Decisions(CampaignFolder(tmp_path), "key") for _ in range(2))
    first.add("0", [1])
    second.add("0", [1])
    second.add("0@2", False)
    assert (first.commit(), second.commit()) == (True, True)
    first.add("0@2", True)
    first.add("1", [2])
    assert (first.commit(), first.get("0@2"), first.get("1")) == (False, False, None)
