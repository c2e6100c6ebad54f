import numpy as np
import pytest
import torch

from perdure.recipes.ataxx.board import ACTIONS, NAMED, NAMES, SOURCE
from perdure.recipes.ataxx.ladder import Opponent
from perdure.recipes.ataxx.matches import Match, numbered_keys, openings, varied_openings
from perdure.recipes.ataxx.network import Network, Shape
from perdure.recipes.ataxx.notation import START, after_move, parse_fen
from perdure.recipes.ataxx.states import THEM, TRACE, US, Ataxx
from perdure.recipes.selfplay import Gate
from perdure.recipes.selfplay.search import Search

GAME = Ataxx()
SMALL = "-------/-------/-------/x2o---/4---/4---/o2x--- x"


def untrained(kind="conv"):
    torch.manual_seed(0)
    return Network(Shape(kind, 8, 1, 2, 16))


def flat(states):
    return np.zeros((len(states), ACTIONS), np.float32), np.zeros(len(states), np.float32)


@pytest.mark.parametrize("exploration", [None, "puct", "gumbel"])
def test_600_simulations_are_600_new_nodes_in_full_batches(exploration):
    network, batches = untrained(), []

    def judge(states):
        batches.append(states[:, TRACE].tolist())
        return network.judge(states)

    search = Search(GAME, judge, 600, exploration)
    search(openings(GAME, [START], 80, numbered_keys(0, 0, 8), jumps=True), np.arange(8))
    leaves = [leaf for batch in batches[1:] for leaf in batch]
    assert len(batches) == 601
    assert 8 * 600 >= search.nodes >= len(leaves) == len(set(leaves)) > 8 * 590  # A few leaves end their game.


def winning_moves(state, plies):
    """By brute force, those that win within that many plies."""

    def value(state, plies):
        actions, (count,), (result,) = GAME.moves(state[None])
        if not count or not plies:
            return result
        reached = GAME.after(np.tile(state, (count, 1)), actions[0, :count].astype(np.int64))
        return max(-value(after, plies - 1) for after in reached)

    actions, (count,), _ = GAME.moves(state[None])
    return {a for a in actions[0, :count].tolist() if value(GAME.after(state[None], np.array([a]))[0], plies - 1) == -1}


def test_a_random_network_finds_forced_wins():
    endings = np.concatenate(
        [openings(GAME, [SMALL], plies, numbered_keys(plies, 0, 150), jumps=True) for plies in (16, 22, 28)]
    )
    deep = np.array([state for state in endings if not winning_moves(state, 1) and winning_moves(state, 3)])
    assert len(deep) >= 5
    choice = Search(GAME, untrained().judge, 1000)(deep, np.arange(len(deep)))
    assert choice.values.tolist() == [1] * len(deep)
    for state, action in zip(deep, choice.actions, strict=True):
        assert any(action in winning_moves(state, plies) for plies in (3, 5, 7))

    wipe_out = parse_fen("xxx4/xxx4/7/3o3/3o3/7/7 x")
    (action,) = Search(GAME, untrained().judge, 64)(wipe_out[None], np.array([0])).actions
    assert after_move(wipe_out, NAMES[action])[US] == 0


@pytest.mark.parametrize(
    ("player", "moves"), [(Search(GAME, flat, 8), 16), (Search(GAME, flat, 8, "gumbel"), 16), (Opponent("hard"), 2)]
)
def test_ties_do_not_collapse_the_openings(player, moves):
    _, counts = np.unique(player(np.tile(parse_fen(START), (1600, 1)), np.arange(1600)).actions, return_counts=True)
    assert len(counts) == moves
    assert counts.min() > 0.7 * counts.mean()


@pytest.mark.parametrize("kind", ["conv", "transformer"])
def test_a_network_sees_the_clock_and_the_repetitions_and_not_the_colour(kind):
    again = parse_fen(START)
    for move in ["a7c7", "a1c1", "c7a7", "c1a1"]:
        again = after_move(again, move)
    fens = ["x5o/7/7/7/7/7/o5x x 0", "o5x/7/7/7/7/7/x5o o 0", "x5o/7/7/7/7/7/o5x x 4"]
    as_x, as_o, later, repeated = (untrained(kind).judge(s[None])[1][0] for s in [*map(parse_fen, fens), again])
    assert as_x == as_o
    assert len({as_x, later, repeated}) == 3


def shuffler(states):
    """It loves to jump between a7 and c7, and knows who is ahead."""
    logits, lead = flat(states)[0], np.bitwise_count(states[:, US]).astype(int) - np.bitwise_count(states[:, THEM])
    logits[:, SOURCE >= 0] = 2
    logits[:, [NAMED["a7c7"], NAMED["c7a7"]]] = 8
    return logits, (0.8 * np.sign(lead)).astype(np.float32)


def test_one_search_tells_positions_apart_by_their_clocks():
    search = Search(GAME, shuffler, 200)
    early, late = (
        search(parse_fen(f"x6/7/7/7/7/7/xxx3o x {clock}")[None], np.array([0])).actions[0] for clock in (0, 99)
    )
    assert (NAMES[early], SOURCE[late]) == ("a7c7", -1)


def test_a_network_that_would_shuffle_one_piece_does_not_throw_away_its_lead():
    state = parse_fen("x6/7/7/7/7/7/xxx3o o")
    for move in ["g1g3", "a7c7", "g3g1", "c7a7", "g1g3", "a7c7", "g3g1"]:
        state = after_move(state, move)
    usual, wary = (Search(Ataxx(threefold=rule), shuffler, 32)(state[None], np.array([0])) for rule in (False, True))
    assert NAMES[usual.actions[0]] == "c7a7" != NAMES[wary.actions[0]]


def test_a_model_is_seldom_promoted_over_its_own_copy():
    game, network, pairs = Ataxx(max_ply=60), untrained(), 20
    players = {name: Search(game, network.judge, 1, "gumbel") for name in ("model", "copy")}
    match = Match(game)
    match.begin("model", ["copy"], varied_openings(game, [SMALL], 5, 0, 200 * pairs), 0)
    assert match.advance(players.get, 60) == 0
    played, gates = match.pairs("copy"), [Gate() for _ in range(200)]
    for n, pair in enumerate(played):
        gates[n % 200].add(pair)
    assert sum(gate.verdict == "promoted" for gate in gates) <= 10
    assert sum(np.mean(gate.scores) >= 0.55 for gate in gates) > 30  # What a plain threshold would have let through.
