import dataclasses
import itertools
import json
import math

import chess
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import perdure
from harness import Project
from perdure.recipes.chess import tokens
from perdure.recipes.chess.data import Batch, Feed
from perdure.recipes.chess.generator import Generator, Stream
from perdure.recipes.chess.loss import head_loss
from perdure.recipes.chess.model import SIZES, Decoder
from perdure.recipes.chess.playing import Player
from perdure.recipes.chess.validation import validate
from surface.recorded import assert_keys

TINY = {
    "size": "toy",
    "max_ply": 6,
    "batch_size": 8,
    "steps": 3,
    "warmup_steps": 2,
    "validation_games": 8,
    "log_every": 1,
}


def campaign(project, **config):
    return project.configured('train = "perdure.recipes.chess:train"\ngoal = "min val/loss"', TINY | config)


def trained(project, **config):
    return campaign(project, **config).done_inline()


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("learnt"))
    trained(project, steps=120, batch_size=16, lr=0.01, log_every=50, validate_every=60, validation_games=64)
    return project


def toy():
    torch.manual_seed(0)
    return Decoder(SIZES["toy"])


@pytest.mark.parametrize(("size", "millions"), [("toy", 0.41), ("small", 9.52), ("base", 35.82), ("large", 68.38)])
def test_the_sizes_have_the_parameters_that_their_shapes_give(size, millions):
    with torch.device("meta"):
        assert sum(p.numel() for p in Decoder(SIZES[size]).parameters()) / 1e6 == pytest.approx(millions, abs=0.005)


def test_a_moves_embedding_is_a_sum_of_its_parts():
    vectors = toy().embedding(torch.arange(tokens.VOCABULARY))
    of = {name: vectors[token] for name, token in tokens.MOVES.items()}
    torch.testing.assert_close(of["e2e4"] - of["e2e3"], of["d3e4"] - of["d3e3"])
    torch.testing.assert_close(of["a7a8q"] - of["a7a8n"], of["h2g1q"] - of["h2g1n"])
    assert len(vectors.unique(dim=0)) == tokens.VOCABULARY


def test_the_compact_vocabulary_has_the_moves_that_python_chess_lets_some_piece_make():
    names = set()
    for square, symbol in itertools.product(chess.SQUARES, "QNPp"):
        (board := chess.Board(None)).set_piece_at(square, piece := chess.Piece.from_symbol(symbol))
        board.turn = piece.color
        for target in board.attacks(square) if symbol in "Pp" else ():
            board.set_piece_at(target, chess.Piece(chess.ROOK, not piece.color))
        names |= {move.uci() for move in board.pseudo_legal_moves}
    assert ([tokens.NAMES[token] for token in tokens.POSSIBLE[:1]], len(names)) == (["(end)"], 1968)
    assert {tokens.NAMES[token] for token in tokens.POSSIBLE[1:]} == names


def test_a_compact_head_has_the_loss_of_its_logits_on_long_games():
    model = Decoder(dataclasses.replace(SIZES["toy"], compact_vocabulary=True, factored_head=True))
    games = Generator(512).games(0, 0, 4)
    batch = Batch.of(games)
    vectors = model.vectors(batch.sequences, batch.positions)
    ours = head_loss(vectors, model.head.matrix(), model.head.rows(batch.targets))
    assert (len(model.head.weight), games.lengths.max() > 255) == (1969, True)
    torch.testing.assert_close(ours, F.cross_entropy(model.head(vectors), batch.targets))


def test_a_compact_model_is_exact_with_muon_and_predicts_only_possible_moves(project):
    settings = {"compact_vocabulary": True, "optimizer": "muon", "lr_floor": 0, "max_ply": 300, "batch_size": 1}
    run = trained(project, **settings, validation_games=1)
    predictions = Player(run, "last", None).predict(["e2e4"], tokens.VOCABULARY)
    assert {each.move for each in predictions} == {tokens.NAMES[token] for token in tokens.POSSIBLE}
    assert sum(each.probability for each in predictions) == pytest.approx(1, abs=1e-4)
    assert "is exact" in project.cli("verify", "c.toml").stdout


@pytest.mark.parametrize("embed_sides", [False, True])
def test_a_ply_at_a_time_gives_what_the_whole_game_gives(embed_sides):
    model = Decoder(dataclasses.replace(SIZES["toy"], embed_sides=embed_sides))
    sequences, memory = Batch.of(Generator(12).games(0, 0, 3)).sequences, []
    stepped = torch.cat([model(column, memory) for column in sequences.split(1, dim=1)], dim=1)
    torch.testing.assert_close(stepped, model(sequences))


def test_the_loss_in_pieces_has_the_value_and_the_gradients_of_cross_entropy():
    torch.manual_seed(0)
    inputs = torch.randn(700, 8, requires_grad=True), torch.randn(20, 8, requires_grad=True)
    targets, hits = torch.randint(20, (700,)), []
    ours, plain = head_loss(*inputs, targets, hits), F.cross_entropy(F.linear(*inputs), targets)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(3 * loss, inputs)) for loss in (ours, plain)))
    assert sum(hits) == (F.linear(*inputs).argmax(-1) == targets).sum()


def test_the_targets_are_each_move_and_then_one_padding():
    games = Generator(60, 1).games(0, 0, 20)
    assert 0 < np.count_nonzero(games.lengths == 60) < 20
    wanted = [token for row in games.tokens.tolist() for token in [*filter(None, row[1:]), 0]]
    assert Batch.of(games).targets.tolist() == wanted


def test_the_feed_gives_the_games_in_order_though_it_works_ahead():
    feed, wanted = Feed(Generator(20), 3, size=4, batches=2, threads=2), Generator(20).games(3, 0, 24).tokens
    given = next(feed)
    saved = feed.state_dict()
    next(feed), next(feed)
    feed.load_state_dict(saved)
    given += next(feed) + next(feed)
    feed.close()
    assert np.array_equal(torch.cat([batch.sequences for batch in given]), wanted)


def oracle(spoil=lambda move, ply: move):
    """It plays python-chess's last legal move, or a promotion if it can, and padding where the game has no more."""

    def logits_of(batch):
        predicted = []
        for sequence in batch.sequences.tolist():
            board = chess.Board()
            for ply, token in enumerate(filter(None, sequence[1:])):
                move = max(board.legal_moves, key=lambda move: move.promotion or 0)
                predicted.append(
                    tokens.NAMES.index("(end)") if (name := spoil(move.uci(), ply)) is None else tokens.MOVES[name]
                )
                board.push_uci(tokens.NAMES[token])
            predicted.append(tokens.PADDING)
        return F.one_hot(torch.tensor(predicted), tokens.VOCABULARY)

    return logits_of


def test_an_oracle_is_always_legal_and_each_kind_of_mistake_counts():
    generator = Generator(160, 0.5)
    games = generator.games(0, 0, 12, stream=Stream.VALIDATION)
    perfect, early, vague = (
        validate(oracle(spoil), generator, 0, 12, size=5)
        for spoil in (lambda move, ply: move, lambda move, ply: None if ply == 2 else move, lambda move, ply: move[:4])
    )
    assert (perfect.metrics["val/legal"], perfect.metrics["val/legal_games"]) == (1, 1)
    assert early.metrics["val/legal"] == pytest.approx(1 - 12 / (games.lengths.sum() + 12))
    assert (early.metrics["val/legal_games"], early.legal_by_ply[:4].tolist()) == (0, [1, 1, 0, 1])
    assert 0.5 < vague.metrics["val/legal"] < 1  # A promotion without its piece.

    seer = validate(lambda batch: 50 * F.one_hot(batch.targets, tokens.VOCABULARY), generator, 0, 12).metrics
    assert seer.pop("val/loss") == pytest.approx(0, abs=1e-9)
    assert set(seer.values()) == {1}


def test_validation_is_weighted_by_token_whatever_the_batch_size(learnt):
    model, generator = toy(), Generator(60, 1)
    model.load_state_dict(learnt.only().weights())

    def logits_of(batch):
        return model.head(model.vectors(batch.sequences, batch.positions))

    alone, *others = (validate(logits_of, generator, 0, 20, size).metrics for size in (1, 7, 20))
    assert others == [pytest.approx(alone, rel=1e-6)] * 2
    batch = Batch.of(generator.games(0, 0, 20, stream=Stream.VALIDATION))
    assert alone["val/perplexity"] == pytest.approx(
        F.cross_entropy(logits_of(batch), batch.targets).exp().item(), rel=1e-5
    )


def test_four_accumulated_batches_are_one_of_four_times_the_size(project):
    uneven = {"max_ply": 60, "mate_boost": 1, "lr": 1e-3}
    whole, parts = trained(project, batch_size=16, **uneven), trained(project, batch_size=4, accumulate=4, **uneven)
    assert parts.metrics() == [pytest.approx(row, rel=1e-5) for row in whole.metrics()]
    torch.testing.assert_close(parts.weights(), whole.weights(), atol=2e-5, rtol=0)


def test_the_compiled_model_is_the_one_that_runs_and_its_weights_keep_their_names(project):
    ran = []

    def backend(graph, inputs):
        return lambda *arguments: (ran.append(torch.is_grad_enabled()), graph(*arguments))[1]

    plain = trained(project, accumulate=2)
    with torch.compiler.set_stance(force_backend=backend):
        compiled = trained(project, accumulate=2, compile=True)
    assert ran.count(True) == 6  # One whole graph for each batch.
    torch.testing.assert_close(compiled.weights(), plain.weights())


def test_it_is_exact_with_accumulation_and_bf16(project):
    campaign(project, steps=6, batch_size=1, factored_head=True, accumulate=2, precision="bf16", validation_games=1)
    assert "is exact" in project.cli("verify", "c.toml").stdout


def test_fp16_saves_its_loss_scale(project):
    run = trained(project, precision="fp16", steps=2, batch_size=2)
    assert math.isfinite(run.results["val/loss"])
    assert b'"scale"' in run.checkpoints[-1].read_bytes().replace(b"\\", b"")


def test_it_learns_and_logs_at_its_intervals(learnt):
    run = learnt.only()
    assert run.results["val/legal"] > 0.8
    rows = {row["step"]: row for row in run.metrics()}
    assert rows[0] == {"step": 0, "parameters": 414_080}
    assert [step for step, row in rows.items() if "loss" in row] == [50, 100, 120]
    assert [step for step, row in rows.items() if "val/loss" in row] == [60, 120]
    assert rows[120]["lr"] == pytest.approx(0.001, rel=0.01)
    assert set(run.metrics(system=True)[0]) == {"step", "games_per_second", "memory_mb"}


def test_a_run_starts_from_exported_weights_of_its_own_size(project, learnt):
    project.cli("export", learnt.file, learnt.only().id, "-o", "first")
    again = trained(project, start_from="first", lr=0, validation_games=64)
    assert again.results == learnt.only().results
    for config, message in [
        ({"heads": 2}, "another model size"),
        ({"factored_head": True}, "head.parts.weight is missing"),
        ({"start_from": "c.toml"}, "weights written by perdure export"),
    ]:
        with pytest.raises(perdure.BadInput, match=message):
            trained(project, **({"start_from": "first"} | config))


@pytest.mark.parametrize(
    ("config", "message"), [({"discard_ply_limit": True}, "almost no games"), ({"heads": 5}, "twice the heads")]
)
def test_settings_that_cannot_train_are_refused_beforehand(project, config, message):
    with pytest.raises(perdure.BadInput, match=message):
        trained(project, **config)


def test_predict_marks_what_python_chess_calls_illegal(learnt):
    lines = learnt.cli("chess", "predict", "c.toml", learnt.only().id, "e2e4", "e7e5", "--top", 60).stdout.splitlines()
    board = chess.Board("rnbqkbnr/pppp1ppp/8/4p3/4P3/8/PPPP1PPP/RNBQKBNR w KQkq - 0 2")
    legal = {move.uci() for move in board.legal_moves}
    assert [line.endswith("illegal") for line in lines] == [line.split()[0] not in legal for line in lines]
    assert 10 < sum(line.endswith("illegal") for line in lines) < 50
    assert_keys("chess predict", [each._asdict() for each in Player(learnt.only(), "last", None).predict([], 1)])


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        ("e2e4 e7e4", "Ply 2, 'e7e4', is illegal. Black can play: a7a5"),
        ("Nf3", "Ply 1, 'Nf3', is not a move"),
        ("f2f3 e7e5 g2g4 d8h4 a2a3", r"Ply 5, 'a2a3', comes after the game's end \(black-mates\)"),
    ],
)
def test_a_move_that_cannot_be_played_is_named(learnt, moves, message):
    with pytest.raises(perdure.BadInput, match=message):
        Player(learnt.only(), "last", None).predict(moves.split(), 5)


def test_after_a_run_with_set_the_tools_give_the_name_that_works(project):
    campaign(project).inline(set={"steps": 2})
    for command in (("chess", "predict"), ("chess", "sample"), ("ataxx", "play"), ("ataxx", "export")):
        said = project.cli(*command, "c.toml", "default", status=2).stderr
        assert "named after its values from --set" in said
        assert said.split()[-1] == "steps=2"
    assert len(project.cli("chess", "predict", "c.toml", "steps=2", "--top", 3).stdout.splitlines()) == 3

    project.write("c.toml", "seeds = [0, 1]\n" + project.file.read_text())
    project.inline(seeds=[1])
    said = project.cli("chess", "predict", "c.toml", "default", status=2).stderr
    assert (said.startswith('There is no run "default"'), "started: seed=1 or steps=2" in said) == (True, True)


def test_a_sampled_game_is_legal_up_to_its_length(learnt):
    flags = "--games", 100, "--temperature", 0.5, "--json"
    lines = learnt.cli("chess", "sample", "c.toml", learnt.only().id, *flags).stdout.splitlines()
    games = [json.loads(line) for line in lines]
    assert_keys("chess sample", games)
    for game in games:
        board = chess.Board()
        for move in game["moves"]:
            board.push_uci(move)
        assert game["length"] == len(board.move_stack)
        assert game["illegal"] not in {move.uci() for move in board.legal_moves}
        assert (game["end"] == "ply-limit") == (game["length"] == 6)
    assert (len(games), {game["end"] for game in games}) == (100, {"illegal", "ply-limit"})
    assert [game.moves for game in Player(learnt.only(), "last", None).sample(100, 0.5, 0)] == [
        g["moves"] for g in games
    ]


def test_the_examples_plan(project):
    for example, runs in [("chess", 1), ("chess-gpu", 3)]:
        project.cli("init", example)
        assert len(perdure.run_campaign(project.root / f"{example}.toml", dry_run=True, inline=True)) == runs


@pytest.mark.services
def test_two_processes_learn_what_one_does(project):
    alone = trained(project, batch_size=7, accumulate=2)
    project.edit("c.toml", "[config]", "resources.processes = 2\n[config]")
    (shared,) = project.inline(dir=project.root / "shared")
    torch.testing.assert_close(shared.metrics(), alone.metrics(), rtol=1e-4, atol=1e-6)
