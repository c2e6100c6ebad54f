"""The gate, the ratings and the search, with no Ataxx in sight."""

import math
import random

import numpy as np
import pytest
from scipy.stats import binomtest

import perdure
from perdure.recipes.selfplay import Gate, League, Pair, Tally
from perdure.recipes.selfplay.search import Moves, Search


def gated(scores, **options):
    gate = Gate(**options)
    for n, pair in enumerate(scores):
        if gate.add(Pair(pair, (2 * n, 2 * n + 1))) != "undecided":
            break
    return gate


@pytest.mark.parametrize("chances", [(0.5, 0, 0.5), (0.1, 0.8, 0.1)])
def test_an_equal_is_seldom_promoted_and_a_better_one_seldom_rejected(chances):
    draw = np.random.default_rng(0).choice

    def verdicts(chances):
        return [gated(draw([0, 0.5, 1], (200, 2), p=chances)).verdict for _ in range(200)]

    assert verdicts(chances).count("promoted") <= 10
    better = verdicts(np.add(chances, (-0.1, 0, 0.1)))
    assert better.count("rejected") <= 10
    assert better.count("promoted") >= 150


def test_draws_promote_nobody():
    assert gated([(0.5, 0.5)] * 1000).verdict == "rejected"


def test_forty_games_that_are_two_games_repeated_count_once():
    gate = Gate()
    for _ in range(20):
        gate.add(Pair((1, 1), ("one game", np.arange(9))))
    assert (gate.verdict, len(gate.scores), gate.repeats) == ("undecided", 1, 19)
    assert gated([(1, 1)] * 20).verdict == "promoted"


def test_a_gate_goes_on_from_its_state():
    first, second = gated([(1, 1)] * 5), Gate()
    second.load_state_dict(first.state_dict())
    assert [second.add(Pair((1, 1), games)) for games in ("ab", (0, 1), "cd")] == ["undecided", "undecided", "promoted"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: Gate(alpha=0),
        lambda: Gate().add(Pair((1, -1), "ab")),
        lambda: Gate().add(Pair((math.nan, 1), "ab")),
        lambda: League("a").record("a", "a", Tally(1)),
        lambda: League("a").record("a", "b", Tally(-1)),
    ],
)
def test_nonsense_is_refused(call):
    with pytest.raises(perdure.BadInput):
        call()


def test_a_scores_interval_is_wilsons():
    for wins, losses in [(81, 182), (0, 20)]:
        assert Tally(wins, 0, losses).interval == pytest.approx(
            binomtest(wins, wins + losses).proportion_ci(method="wilson"), abs=1e-6
        )


def league_of(results):
    league = League("a")
    for result in results:
        league.record(*result)
    return league


def test_ratings_are_the_same_in_any_order_and_their_intervals_hold_the_truth():
    truth, generator, covered = {"a": 0, "b": 150, "c": 400, "d": -100}, np.random.default_rng(0), []
    for _ in range(100):
        results = []
        for one, other in ["ab", "bc", "ca", "db", "ba"]:
            wins = generator.binomial(60, 1 / (1 + 10 ** ((truth[other] - truth[one]) / 400)))
            results.append((one, other, Tally(wins, 0, 60 - wins)))
        ratings = league_of(results).ratings()
        assert ratings == league_of(random.Random(0).sample(results, 5)).ratings()
        assert ratings["a"] == (0, 0, 0)
        covered += [ratings[name].low < truth[name] < ratings[name].high for name in "bcd"]
    assert 0.91 < np.mean(covered) < 0.99


def test_perfect_scores_have_finite_ratings_and_strangers_none():
    chain = [(f"p{n + 1}", f"p{n}" if n else "a", Tally(1000)) for n in range(30)]
    with pytest.warns(UserWarning, match="no rating for y, z"):
        ratings = league_of([*chain, ("y", "z", Tally(1, 2, 3))]).ratings()
    assert (len(ratings), next(iter(ratings))) == (31, "p30")
    assert ratings["p30"].elo == pytest.approx(30 * 400 * math.log10(1000.5 / 0.5))


class Nim:
    """Take 1 to 3 from the heap. Whoever takes the last one wins."""

    def moves(self, states):
        actions = np.tile(np.arange(3, dtype=np.int16), (len(states), 1))
        return Moves(actions, np.minimum(states[:, 0], 3), np.full(len(states), -1))

    def after(self, states, actions):
        return states - 1 - actions[:, None]


def ignorant(states):
    return np.zeros((len(states), 3), np.float32), np.zeros(len(states), np.float32)


@pytest.mark.parametrize("exploration", [None, "puct", "gumbel"])
def test_the_search_solves_another_game(exploration):
    heaps = np.array([1, 2, 3, 5, 6, 7, 9, 10, 11, 4, 8])
    choice = Search(Nim(), ignorant, 2000, exploration)(heaps[:, None], heaps)
    assert (1 + choice.actions[:9]).tolist() == (heaps[:9] % 4).tolist()
    assert choice.values[1:].tolist() == [1] * 8 + [-1] * 2


@pytest.mark.parametrize("exploration", [None, "puct", "gumbel"])
def test_the_search_follows_the_values_against_the_prior(exploration):
    def wise(states):
        return np.tile(np.float32([1, 0, 0]), (len(states), 1)), np.where(states[:, 0] % 4, 0.9, -0.9).astype("f")

    heaps = np.arange(1002, 1100, 4)
    choice = Search(Nim(), wise, 6 if exploration == "gumbel" else 12, exploration)(heaps[:, None], heaps)
    assert np.mean(choice.actions == 1) > (0.8 if exploration else 0.99)
    assert choice.policy[choice.moves == 1].mean() > 0.5


def test_the_visits_are_those_of_a_plain_recursive_puct():
    random = np.random.default_rng(0)
    logits, values = random.normal(size=(1000, 3)).astype("f"), random.uniform(-1, 1, 1000).astype("f")

    def visit(node, heap, caution):
        if node:
            prior, weight = np.exp(logits[heap]) / np.exp(logits[heap]).sum(), 1.5 * len(node["seen"]) ** 0.5
            guess = np.mean(node["seen"]) - caution * (prior @ list(map(bool, node["children"]))) ** 0.5
            scores = [
                weight * p / (1 + len(child["seen"])) - np.mean(child["seen"]) if child else weight * p + guess
                for p, child in zip(prior, node["children"], strict=True)
            ]
            node["seen"].append(-visit(node["children"][np.argmax(scores)], heap - 1 - np.argmax(scores), 0.2))
        else:
            node.update(seen=[values[heap]], children=[{}, {}, {}])
        return node["seen"][-1]

    heaps = np.arange(500, 1000, 100)
    choice = Search(Nim(), lambda states: (logits[states[:, 0]], values[states[:, 0]]), 100)(heaps[:, None], heaps)
    for heap, moves, policy in zip(heaps, choice.moves, choice.policy, strict=True):
        root = {}
        for _ in range(101):
            visit(root, heap, 0)
        assert np.round(100 * policy).tolist() == [len(root["children"][move].get("seen", [])) for move in moves]


def test_a_network_that_gives_nan_is_a_divergence():
    with pytest.raises(perdure.Diverged):
        Search(Nim(), lambda states: [part * np.nan for part in ignorant(states)], 4)(np.array([[9]]), np.array([0]))
