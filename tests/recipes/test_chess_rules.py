"""The move generator, against published counts and python-chess."""

import functools
import random
import subprocess
import sys

import chess
import numpy as np
import pytest

import perdure
from perdure.recipes.chess import tokens
from perdure.recipes.chess.fen import START, parse_fen
from perdure.recipes.chess.game import ChessGame, perft
from perdure.recipes.chess.generator import Generator, Stream

KIWIPETE = "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq -"


@functools.cache
def uci(*move):
    return chess.Move(*move).uci()


def spelt(token_set):
    return {tokens.NAMES[token] for token in token_set}


def outcome_of(board, moves, max_ply=255):
    if not moves:
        return (4274 if board.turn == chess.WHITE else 4273) if board.is_check() else 4275
    if len(board.move_stack) == max_ply:
        return 4277
    repeated = board.halfmove_clock >= 8 and board.is_fivefold_repetition()
    return 4276 if board.is_seventyfive_moves() or repeated or board.is_insufficient_material() else 0


def test_tokens_have_their_published_numbers():
    assert len(set(tokens.NAMES)) == tokens.VOCABULARY == 4278
    numbers = {"a1a1": 1, "e2e4": 1 + 64 * 12 + 28, "h8h8": 4096, "a7a8q": 4097, "a7a8n": 4100, "b7a8q": 4129}
    numbers |= {"a7b8r": 4158, "a2a1q": 4185, "h2g1b": 4243, "g2h1n": 4272}
    assert {name: tokens.MOVES[name] for name in numbers} == numbers


@pytest.mark.parametrize(
    ("fen", "counts"),
    [
        (START, [1, 20, 400, 8902, 197_281, 4_865_609]),
        (KIWIPETE, [1, 48, 2039, 97_862, 4_085_603]),
        ("8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1", [1, 14, 191, 2812, 43_238, 674_624, 11_030_083]),
        ("r3k2r/Pppp1ppp/1b3nbN/nP6/BBP1P3/q4N2/Pp1P2PP/R2Q1RK1 w kq - 0 1", [1, 6, 264, 9467, 422_333, 15_833_292]),
        ("r2q1rk1/pP1p2pp/Q4n2/bbp1p3/Np6/1B3NBn/pPPP1PPP/R3K2R b KQ - 0 1", [1, 6, 264, 9467, 422_333]),
        ("rnbq1k1r/pp1Pbppp/2p5/8/2B5/8/PPP1NnPP/RNBQK2R w KQ - 1 8", [1, 44, 1486, 62_379, 2_103_487]),
        ("r4rk1/1pp1qppp/p1np1n2/2b1p1B1/2B1P1b1/P1NP1N2/1PP1QPPP/R4RK1 w - - 0 10", [1, 46, 2079, 89_890, 3_894_594]),
        ("r3k2r/8/8/8/8/8/8/R3K2R w KQkq - 0 1", [1, 26, 568, 13_744, 314_346, 7_594_526]),
        ("n1n5/PPPk4/8/8/8/8/4Kppp/5N1N b - - 0 1", [1, 24, 496, 9483, 182_838, 3_605_103]),
    ],
)
def test_perft_gives_the_published_counts(fen, counts):
    assert [perft(parse_fen(fen), depth) for depth in range(len(counts))] == counts


@pytest.mark.parametrize(("generator", "count"), [(Generator(), 1500), (Generator(512, mate_boost=0.1), 300)])
def test_every_legal_set_and_outcome_is_that_of_python_chess(generator, count):
    seen = set()
    for first in range(0, count, 100):
        games = generator.games(7, first, 100, legal=True)
        for sequence, length, sets in zip(games.tokens.tolist(), games.lengths, games.legal, strict=True):
            board, bits = chess.Board(), np.unpackbits(sets, axis=1, bitorder="little").view(bool)
            for ply in range(length):
                moves = {uci(move.from_square, move.to_square, move.promotion): move for move in board.legal_moves}
                assert spelt(bits[ply].nonzero()[0].tolist()) == moves.keys(), board.fen()
                assert not outcome_of(board, moves, generator.max_ply)
                board.push(moves[tokens.NAMES[sequence[1 + ply]]])
            assert sequence[0] == outcome_of(board, list(board.legal_moves), generator.max_ply)
            assert np.argwhere(bits[length:]).tolist() == [[0, tokens.PADDING]]
            assert not any(sequence[1 + length :])
            seen.add(sequence[0])
    assert seen == set(range(4273, 4278))


@pytest.mark.parametrize(
    ("fen", "rule"),
    [
        ("r3k2r/8/8/8/8/8/8/R3K2R w KQkq - 0 1", "is_fivefold_repetition"),  # Lost rights make another position.
        ("4k3/8/8/8/3pP3/8/8/4K3 b - e3 0 1", "is_fivefold_repetition"),  # So does a lost capture en passant,
        ("8/8/8/8/k2pP2R/8/8/4K3 b - e3 0 1", "is_fivefold_repetition"),  # unless it was illegal.
        ("4k3/8/8/8/8/8/8/RB2K3 w - - 140 90", "is_seventyfive_moves"),
        ("8/8/3nk3/3b4/3BN3/3K4/8/8 w - - 0 1", "is_insufficient_material"),
        ("8/8/3bk3/3b4/3BB3/3K4/8/8 w - - 0 1", "is_insufficient_material"),
    ],
)
def test_the_draws_that_random_games_seldom_reach_come_when_python_chess_says(fen, rule):
    chance, reached = random.Random(0), 0
    for _ in range(15):
        game, board = ChessGame(fen=fen), chess.Board(fen)
        while not game.outcome:
            moves = list(board.legal_moves)
            assert spelt(game.legal) == {move.uci() for move in moves}
            if rule == "is_fivefold_repetition" and len(board.move_stack) >= 2:
                back = chess.Move(board.move_stack[-2].to_square, board.move_stack[-2].from_square)
                moves = [back] if back in moves else moves
            elif rule == "is_insufficient_material":
                moves = list(board.generate_legal_captures()) or moves
            board.push(chance.choice(moves))
            game.play(board.peek().uci())
            assert game.outcome == outcome_of(board, list(board.legal_moves)), board.fen()
        reached += getattr(board, rule)()
    assert reached


def test_the_statistics_are_those_of_uniformly_random_games():
    plain, boosted = Generator().games(0, 0, 8000), Generator(mate_boost=1).games(0, 0, 4000)
    assert plain.lengths.mean() == pytest.approx(238, abs=2)
    assert np.mean(plain.outcomes == tokens.PLY_LIMIT) == pytest.approx(0.80, abs=0.03)
    assert np.mean(plain.outcomes <= tokens.BLACK_MATES) == pytest.approx(0.13, abs=0.015)
    assert boosted.lengths.mean() == pytest.approx(135, abs=4)
    assert np.mean(boosted.outcomes <= tokens.BLACK_MATES) == pytest.approx(0.79, abs=0.03)
    openings = np.unique(plain.tokens[:, 1], return_counts=True)[1]
    assert len(openings) == 20
    assert np.sum((openings - 400) ** 2 / 400) < 44  # Chi-squared, at p = 0.001.

    some = Generator().games(0, 0, 300, legal=True)
    choices = np.array([np.unpackbits(sets, axis=1).sum(1) for sets in some.legal])
    assert np.mean(1 / choices[np.arange(256) < some.lengths[:, None]]) == pytest.approx(0.065, abs=0.003)


def test_a_full_boost_takes_every_mate_in_one():
    for sequence in Generator(max_ply=80, mate_boost=1).games(3, 0, 12).tokens.tolist():
        board = chess.Board()
        for token in filter(None, sequence[1:]):
            checks = [board.san(move) for move in board.legal_moves if board.gives_check(move)]
            board.push_uci(tokens.NAMES[token])
            assert board.is_checkmate() == any(check.endswith("#") for check in checks)


@pytest.mark.parametrize("generator", [Generator(), Generator(60, 0.3, discard_ply_limit=True)])
def test_a_game_depends_on_its_seed_and_number_alone(generator):
    whole = generator.games(5, 0, 40).tokens
    parts = [
        generator.games(5, 0, 1),
        generator.games(5, 1, 2, threads=3),
        generator.games(5, 3, 37, threads=4, legal=True),
    ]
    assert np.array_equal(np.concatenate([part.tokens for part in parts]), whole)
    others = [generator.games(seed, 0, 40).tokens for seed in (6, 5 + 2**32)]
    others.append(generator.games(5, 0, 40, stream=Stream.VALIDATION).tokens)
    assert len(np.unique(np.concatenate([whole, *others]), axis=0)) == 160


def test_the_ply_limit_can_be_disgpued_and_the_outcome_hidden():
    told, hidden = (Generator(90, 0, True, hide).games(0, 0, 30) for hide in (False, True))
    assert tokens.PLY_LIMIT not in told.outcomes
    assert np.array_equal(hidden.outcomes, told.tokens[:, 0])
    assert np.array_equal(hidden.tokens, np.pad(told.tokens[:, 1:], [(0, 0), (1, 0)]))


@pytest.mark.parametrize(("max_ply", "boost"), [(1, 1), (3, 1), (4, 0), (10, 0)])
def test_disgpuing_is_refused_where_it_would_leave_no_games(max_ply, boost):
    with pytest.raises(perdure.BadInput, match=f"almost no games.*within {max_ply} plies"):
        Generator(max_ply, boost, discard_ply_limit=True)


@pytest.mark.parametrize(
    ("fen", "reason"),
    [
        ("", "0 of the 6 fields"),
        ("8/8/8/8 w - -", "4 ranks"),
        ("4k3/8/8/8/8/8/8/4K4 w - -", "rank 1 has 9 squares"),
        ("4k3/8/8/8/8/8/8/4K2X w - -", "'X' is not a piece"),
        ("8/8/8/8/8/8/8/4K3 w - -", "Black has 0 kings"),
        ("4k3/8/8/8/8/8/8/4K3 x - -", "side to move is 'x'"),
        ("4k3/8/8/8/8/8/8/4K3 w K -", "its rook on h1"),
        ("4k3/8/8/8/8/8/8/4K3 w A -", "castling rights"),
        ("4k3/8/8/8/8/8/8/4K3 w - e6", "en passant square 'e6'"),
        ("4k3/8/8/8/8/8/8/4K3 w - - -1 1", "counters"),
        ("4k2P/8/8/8/8/8/8/4K3 w - -", "a pawn is on"),
        ("4k2R/8/8/8/8/8/8/4K3 w - -", "just moved is in check"),
        ("4k3/4K3/8/8/8/8/8/8 w - -", "just moved is in check"),
    ],
)
def test_a_malformed_fen_is_named(fen, reason):
    with pytest.raises(perdure.BadInput, match=reason):
        parse_fen(fen)


def test_the_perft_command_prints_the_count_alone(project):
    assert project.cli("chess", "perft", KIWIPETE, 3).stdout == "97862\n"
    assert project.cli("chess", "perft", "8/8 w - -", 1, status=2).stderr.startswith("The FEN '8/8 w - -' cannot")


def test_a_second_process_compiles_nothing_and_imports_neither_torch_nor_python_chess():
    Generator().games(0, 0, 1)
    program = """
import sys
from perdure.recipes.chess import generator, tools
generator.Generator().games(0, 0, 1)
stats = generator._fill.stats
print(len(stats.cache_hits), len(stats.cache_misses), {"torch", "chess"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 0 set()\n"
