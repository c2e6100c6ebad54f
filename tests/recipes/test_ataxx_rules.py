import itertools
import random
from collections import Counter

import ataxx
import numpy as np
import pytest

import perdure
from perdure.recipes.ataxx import alphabeta, ladder
from perdure.recipes.ataxx.board import NAMES, TURNED_ACTION
from perdure.recipes.ataxx.inputs import legal_masks, turned
from perdure.recipes.ataxx.matches import numbered_keys, openings, varied_openings
from perdure.recipes.ataxx.notation import START, after_move, fen_of, legal_moves, parse_fen
from perdure.recipes.ataxx.states import CLOCK, GAPS, REPEATS, SEEN, THEM, TURN, US, Ataxx, ways_from

GAPPED = "x5o/7/2-1-2/7/2-1-2/7/o5x x 0 1"


@pytest.mark.parametrize(
    ("fen", "counts"),
    [
        (START, [16, 256, 6460, 155888, 4752668]),
        (GAPPED, [14, 196, 4184, 86528, 2266352]),
        ("7/7/7/7/ooooooo/ooooooo/xxxxxxx x 0 1", [1, 75, 249, 14270, 452980]),
        ("7/7/7/7/-------/-------/x5o x 0 1", [2, 4, 13, 30, 73]),
        ("x5o/7/7/7/7/7/o5x x 100 1", [0, 0, 0, 0, 0]),
    ],
)
def test_perft(fen, counts):
    assert [ways_from(parse_fen(fen), depth) for depth in range(6)] == [1, *counts]


def test_the_perft_command_prints_the_count_alone(project):
    assert project.cli("ataxx", "perft", START, 6).stdout == "141865520\n"
    assert "2 ranks, not 7" in project.cli("ataxx", "perft", "7/7 x", 4, status=2).stderr


def scattered(generator):
    squares = generator.choices("xo-1", [1, 1, generator.choice([0, 1, 4, 8]), generator.choice([1, 3])], k=49)
    ranks = "/".join("".join(squares[n : n + 7]) for n in range(0, 49, 7))
    return f"{ranks} {generator.choice('xo')} {generator.choice([0, 0, 97])} 1"


def test_every_move_position_and_result_is_that_of_python_ataxx():
    generator, endings = random.Random(0), Counter()
    for fen in [START, GAPPED] * 50 + [scattered(generator) for _ in range(900)]:
        board, state = ataxx.Board(fen), parse_fen(fen)
        while moves := sorted(map(str, board.legal_moves())):
            assert sorted(legal_moves(state)) == moves, board.get_fen()
            move = generator.choice(moves)
            endings["passes"] += move == "0000"
            board.makemove(ataxx.Move.from_san(move))
            state = after_move(state, move)
        assert (legal_moves(state), fen_of(state)) == ([], board.get_fen().rpartition(" ")[0])
        for_x = Ataxx().moves(state[None]).results[0] * (1 - 2 * state[TURN])
        assert board.result() == ("1/2-1/2", "1-0", "0-1")[for_x], board.get_fen()
        endings["clock" if state[CLOCK] == 100 else board.result() if state[US] else "wiped out"] += 1
    assert min(endings[kind] for kind in ("passes", "clock", "1-0", "0-1", "1/2-1/2", "wiped out")) > 0, endings


def test_the_third_repetition_and_the_cap_are_draws_only_if_asked_for():
    states = list(itertools.accumulate(["a7c7", "a1c1", "c7a7", "c1a1"] * 2, after_move, initial=parse_fen(START)))
    assert [state[REPEATS] for state in states] == [0, 0, 0, 0, 1, 1, 1, 1, 2]
    for game, going in [(Ataxx(), 9), (Ataxx(threefold=True), 8), (Ataxx(max_ply=5), 5)]:
        moves = game.moves(np.array(states))
        assert ((moves.counts > 0).tolist(), moves.results.any()) == ([n < going for n in range(9)], False)


def test_playing_and_turning_the_board_commute():
    states = openings(Ataxx(), ["x5o/7/2-4/7/7/1-5/o5x x"], 30, numbered_keys(0, 0, 20), jumps=True)
    actions, images = ladder.Opponent("random")(states, np.arange(20)).actions, set()
    for symmetry, image_of in enumerate(TURNED_ACTION):
        same = np.full(20, symmetry)
        assert np.array_equal(legal_masks(turned(states, same))[:, image_of] & legal_masks(states), legal_masks(states))
        one, other = (
            turned(Ataxx().after(states, actions), same),
            Ataxx().after(turned(states, same), image_of[actions]),
        )
        assert np.array_equal(one[:, :SEEN], other[:, :SEEN])
        images.add(one[0, GAPS])
    assert len(images) == 8


@pytest.mark.parametrize(
    ("fen", "message"),
    [
        ("", "needs the board"),
        ("x5o/7/7/7/7/7/o5x", "needs the board"),
        ("x5o/7/7/7/7/7/o6x x 0 1", "rank 1 has 8 squares, not 7"),
        ("x5o/7/7/3q3/7/7/o5x x 0 1", "'q' is not allowed"),
        ("x5o/7/7/7/7/7/o5x y 0 1", "side to move"),
        ("x5o/7/7/7/7/7/o5x x -1 1", "move counters"),
    ],
)
def test_a_malformed_fen_is_named(fen, message):
    with pytest.raises(perdure.BadInput, match=message):
        parse_fen(fen)


def test_moves_are_read_as_other_programs_spell_them():
    start = parse_fen("B5W/7/7/7/7/7/W5B b")
    assert {fen_of(after_move(start, move)) for move in ("b6", "B6", "a7b6")} == {"x5o/1x5/7/7/7/7/o5x o 0"}
    for move, message in [("c5b6", "illegal"), ("0000", "illegal"), ("a1a3", "x can play: a6 b6"), ("a7d7", "not a")]:
        with pytest.raises(perdure.BadInput, match=message):
            after_move(start, move)


def described(level, board, move):
    """The scores that the level may give, worked out slowly on python-ataxx's board."""

    def around(move, reach):
        span = range(-reach, reach + 1)
        return [board.get(move.to_x + x, move.to_y + y) for x in span for y in span if x or y]

    def centrality(move):
        return 6 - abs(move.to_x - 3) - abs(move.to_y - 3)

    def gains():
        moves = [move for move in board.legal_moves() if str(move) != "0000"]
        return [(gain(move), move) for move in moves]

    def gain(move):
        return 2 * around(move, 1).count(1 - board.turn) + 1.15 * move.is_single() + 0.05 * centrality(move)

    def mobility(side):
        squares = [ataxx.Move(x, y, x, y) for x in range(7) for y in range(7) if board.get(x, y) == side]
        return sum(around(square, 2).count(ataxx.EMPTY) for square in squares)

    def line(reply_gain, reply):
        board.makemove(reply)
        answer = max((gain for gain, _ in gains()), default=-2.5)
        board.undo()
        return reply_gain - 0.55 * answer

    us, b, clone = board.turn, gain(move), move.is_single()
    board.makemove(move)
    replies = sorted(gains(), key=lambda pair: -pair[0])
    r, m = replies[0][0] if replies else -2, mobility(us) - mobility(1 - us)
    edge = bool({move.to_x, move.to_y} & {0, 6})
    scores = {
        "easy": [b],
        "hard": [b - 0.65 * r + 0.12 * m],
        "gambit": [b - 0.58 * r + 0.46 * around(move, 2).count(1 - us) + (-0.12 if clone else 0.55) + 0.35 * edge],
        "sentinel": [
            b
            - 0.56 * r
            + 0.34 * m
            + 0.36 * around(move, 1).count(us)
            + 0.18 * centrality(move)
            + (0.4 if clone else -0.06)
        ],
        "apex": [b + 3 + 0.2 * m],
    }[level]
    if level == "apex" and replies:
        third = replies[:3][-1][0]
        lines = [(gain > third + 1e-9, line(gain, reply)) for gain, reply in replies if gain > third - 1e-9]
        sure = max((value for certain, value in lines if certain), default=-np.inf)
        scores = [b + 0.2 * m - 0.92 * max(sure, value) for _, value in lines]
    board.undo()
    return scores


@pytest.mark.parametrize("level", ["easy", "hard", "gambit", "sentinel", "apex"])
def test_each_level_scores_moves_as_described(level):
    states = [openings(Ataxx(), [GAPPED], plies, numbered_keys(plies, 0, 2), jumps=True) for plies in (9, 60)]
    states = np.concatenate([*states, [parse_fen("7/7/7/7/7/x6/2o4 x")]])
    moves, counts, _ = Ataxx().moves(states)
    scores = ladder.scored(ladder.LEVELS.index(level), states, np.arange(len(states)), moves, counts)
    for row, state in enumerate(states):
        for action, score in zip(moves[row, : counts[row]], scores[row], strict=False):
            allowed = described(level, ataxx.Board(fen_of(state)), ataxx.Move.from_san(NAMES[action]))
            assert min(abs(score - one) for one in allowed) < 1e-9


@pytest.mark.parametrize(("level", "temperature"), [("random", np.inf), ("easy", 0.85), ("normal", 0.35)])
def test_the_lower_levels_draw_from_their_softmax(level, temperature):
    actions = ladder.Opponent(level)(np.tile(parse_fen(START), (20_000, 1)), np.arange(20_000)).actions
    moves = legal_moves(parse_fen(START))
    weights = np.exp([described("easy", ataxx.Board(), ataxx.Move.from_san(move))[0] / temperature for move in moves])
    seen = Counter(map(NAMES.get, actions))
    assert [seen[move] / 20_000 for move in moves] == pytest.approx(weights / weights.sum(), abs=0.01)


def test_openings_differ_and_leave_a_game_to_play():
    states = varied_openings(Ataxx(), [START], 6, 0, 500)
    assert len({fen_of(state) for state in states}) == 500
    assert set(np.bitwise_count(states[:, US] | states[:, THEM])) == {10}
    assert Ataxx().moves(openings(Ataxx(), ["7/7/7/7/7/x6/2o4 x"], 30, np.arange(200), jumps=True)).counts.all()


def minimax(board, depth):
    """On python-ataxx's rules, with no pruning."""
    lead = (board.count()[0] - board.count()[1]) * (1 if board.turn == ataxx.BLACK else -1)
    if board.gameover():
        by_pieces = ataxx.Board(" ".join(board.get_fen().split()[:2])).gameover()
        return by_pieces * int(np.sign(lead)) * (alphabeta.WIN + depth)
    return max(-minimax(after, depth - 1) for _, after in children(board)) if depth else lead


def children(board):
    for move in board.legal_moves():
        (after := ataxx.Board(board.get_fen())).makemove(move)
        yield str(move), after


@pytest.mark.parametrize(
    ("fen", "depth", "plies"),
    [
        (GAPPED, 1, range(0, 160, 8)),
        (GAPPED, 2, (0, 9, 150)),
        ("-------/-------/-------/-------/x2o---/4---/o2x--- x 0", 3, range(0, 24, 3)),
        ("-------/-------/-------/-------/-------/x4o-/-1-2-- x 96", 4, range(12)),
        ("-------/-------/-------/-------/-------/x3o--/--1---- x 0", 6, range(6)),
        ("-------/-------/-------/-------/-------/-------/x4o- x 0", 8, range(3)),
    ],
)
def test_alpha_beta_gives_the_scores_of_minimax(fen, depth, plies):
    for ply in plies:
        (state,) = openings(Ataxx(), [fen], ply, numbered_keys(depth, ply, 1), jumps=True)
        (moves,), (found,), _ = Ataxx().moves(state[None])
        true = {name: -minimax(after, depth - 1) for name, after in children(ataxx.Board(fen_of(state)))}
        for margin in (0, 2):
            scores = alphabeta.move_scores(*state[[US, THEM, GAPS, CLOCK]], moves[:found], depth, margin)
            near = {NAMES[move]: score for move, score in zip(moves, scores, strict=False) if score > -np.inf}
            assert near == {name: score for name, score in true.items() if score >= max(true.values()) - margin}


def test_a_depth_level_draws_among_its_best_moves_and_values_the_position():
    states = np.tile(parse_fen(START), (200, 1))
    choice = ladder.Opponent("depth-2")(states, numbered_keys(0, 0, 200))
    assert {NAMES[action] for action in choice.actions} == {"a6", "b6", "b7", "f1", "f2", "g2"}
    assert (choice.values == 0).all()
    assert choice.policy.sum(1) == pytest.approx(1)
