import contextlib
import io
import json
import shlex
import sys

import ataxx
import ataxx.uai
import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from safetensors import safe_open

import perdure
from harness import Project, bits
from perdure.recipes.ataxx import export, terminal
from perdure.recipes.ataxx.board import ACTIONS, NAMES
from perdure.recipes.ataxx.config import Config
from perdure.recipes.ataxx.inputs import planes_of
from perdure.recipes.ataxx.ladder import Opponent
from perdure.recipes.ataxx.matches import openings, varied_openings
from perdure.recipes.ataxx.network import Network, Shape
from perdure.recipes.ataxx.notation import START, fen_of, legal_moves, parse_fen
from perdure.recipes.ataxx.plan import StepPlan
from perdure.recipes.ataxx.practice import Practice
from perdure.recipes.ataxx.replay import Batch
from perdure.recipes.ataxx.roster import seat_learner
from perdure.recipes.ataxx.states import Ataxx
from perdure.recipes.ataxx.trained import load_trained
from perdure.recipes.ataxx.uai import UaiServer
from perdure.recipes.ataxx.uai_player import UaiPlayer
from perdure.recipes.selfplay import League
from perdure.store.layout import rank_file
from surface.recorded import assert_keys

SMALL = "-------/-------/x3o--/5--/5--/5--/o3x-- x"
# With no tolerance, the first candidate to score below the best is rolled back.
TINY = {"starts": [SMALL], "max_ply": 80, "width": 8, "layers": 1, "games": 16, "batch_size": 32, "updates": 2}
TINY |= {"warmup_steps": 40, "iterations": 8, "iteration_steps": 2, "simulations": 2, "lr": 0.02, "buffer": 500}
TINY |= {"evaluate_every": 1, "evaluation_simulations": 1, "levels": ["easy", "normal"], "pairs": 12, "gate_rounds": 2}
TINY |= {"patience": 1, "delta": 0, "val_fraction": 0.2, "self_play": [0.3, 0.6], "log_every": 1}
BRIEF = {"warmup_steps": 12, "iterations": 1, "iteration_steps": 1, "pairs": 1, "gate_rounds": 1, "max_ply": 40}


def campaign(project, **config):
    return project.configured('train = "perdure.recipes.ataxx:train"\ngoal = "max score"', TINY | config)


def trained(project, **config):
    return campaign(project, **config).done_inline()


def logged(run, name):
    return {row["step"]: row[name] for row in run.metrics() if name in row}


def first_step_with(run, name):
    return min(step for step, total in logged(run, name).items() if total)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("learnt"))
    trained(project)
    return project


def test_it_is_exact_across_the_warm_up_a_promotion_and_a_rollback(learnt):
    run = learnt.only()
    assert max(first_step_with(run, "promotions"), first_step_with(run, "rollbacks")) < max(logged(run, "loss"))
    assert "is exact" in learnt.cli("verify", "c.toml").stdout


def test_kills_in_a_gate_and_in_a_promotion_change_nothing(project, learnt):
    straight = learnt.only()
    campaign(project).write("die.py", DIE)
    project.edit("c.toml", "perdure.recipes.ataxx:train", "die.py:train")
    project.edit("c.toml", "[config]", "retries = 2\n[checkpoints]\nevery = 3\n[config]")
    project.run()
    assert sorted(path.name for path in project.root.glob("died-*")) == ["died-gate", "died-promotion"]
    assert bits(project.only()) == bits(straight)
    for pin in ["champion", "best", "untrained", "warm-up", "iteration-1", "iteration-4"]:
        torch.testing.assert_close(project.only().weights(pin=pin), straight.weights(pin=pin), atol=0, rtol=0)


DIE = """
import os, pathlib, perdure
from perdure.recipes import ataxx, selfplay

def dying(owner, method, place):
    original = getattr(owner, method)
    def wrapped(*arguments):
        result = original(*arguments)
        if not (mark := pathlib.Path(f"died-{place}")).exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        return result
    setattr(owner, method, wrapped)

def train(run: perdure.Run[ataxx.Config]):
    dying(selfplay.Gate, "add", "gate")
    dying(selfplay.League, "ratings", "promotion")  # The champion is pinned, and the league not yet rated.
    return ataxx.train(run)
"""


def test_a_failure_in_a_match_fails_the_run(project, monkeypatch):
    monkeypatch.setattr("perdure.recipes.ataxx.matches.Match.tally", lambda match, opponent: 1 / 0)
    campaign(project, **BRIEF).edit("c.toml", "[config]", "retries = 0\n[config]")
    (run,) = project.inline()
    assert (run.state, run.error, run.results) == ("failed", "ZeroDivisionError: division by zero", None)


def test_adam_and_the_cosine_go_on_through_iterations_and_a_rollback_restores_weights_and_adam(project, monkeypatch):
    seen, update = [], perdure.Updater.__call__

    def watched(self, *arguments, **options):
        first = self.optimizer.param_groups[0]["params"][0]
        seen.append((int(self.optimizer.state[first].get("step", 0)), first.detach().clone()))
        return update(self, *arguments, **options)

    monkeypatch.setattr(perdure.Updater, "__call__", watched)
    run = trained(project, updates=1, iterations=10, iteration_steps=6, patience=2, lr=0.05)
    rates, scores = list(logged(run, "lr").values()), list(logged(run, "score").values())
    assert rates == sorted(set(rates), reverse=True)
    assert rates[-1] < 0.03 * rates[0]

    # The first update of each iteration shows what the tournament before it left.
    warm = len(seen) - 60
    steps, streak, rollbacks, best = warm, 0, 0, None
    for iteration, score in enumerate(scores[:-1]):
        if score >= max(scores[: iteration + 1]):
            best, streak = (steps, f"iteration-{iteration}" if iteration else "warm-up"), 0
        elif (streak := streak + 1) == 2:
            steps, streak, rollbacks = best[0], 0, rollbacks + 1
            assert torch.equal(seen[warm + 6 * iteration][1], run.weights(pin=best[1])["body.first.weight"])
        assert seen[warm + 6 * iteration][0] == steps
        steps += 6
    assert rollbacks


def test_a_failed_league_update_or_export_fails_the_run(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(League, "ratings", lambda self: 1 / 0)
        (run,) = campaign(project, **BRIEF).inline()
    assert (run.state, "ZeroDivisionError" in run.error) == ("failed", True)
    monkeypatch.setattr(export, "TOLERANCE", -1)
    (run,) = campaign(project, **BRIEF, onnx=True).inline()
    assert (run.state, "onnxruntime differs" in run.error) == ("failed", True)
    assert not list(run.folder.glob("*onnx*"))


def test_each_new_champion_is_exported_or_a_failure_is_only_reported(project, monkeypatch, capfd):
    settings = {"iterations": 1, "onnx_at_promotion": True, "on_export_error": "warn"}
    run = trained(project, **settings)
    champion, states = run.results["champion"], parse_fen(SMALL)[None]
    assert len(list(run.folder.glob("onnx/*"))) == max(logged(run, "promotions").values()) > 0
    session = onnxruntime.InferenceSession(run.folder / f"onnx/{champion}.onnx")
    ours = load_trained(project.file, "default@champion", None).network.judge(states)
    torch.testing.assert_close(session.run(None, {"planes": planes_of(states)}), list(ours), atol=1e-4, rtol=1e-4)

    monkeypatch.setattr(torch.onnx, "export", lambda *arguments, **options: 1 / 0)
    failing = trained(project, **settings, onnx=True)
    assert failing.digest == run.digest
    assert {"model.onnx", f"onnx/{champion}.onnx"} <= set(failing.results["failed_exports"])
    assert "ZeroDivisionError" in (failing.folder / "model.onnx.failed").read_text()
    (stopped,) = campaign(project, iterations=1, onnx_at_promotion=True).inline()
    assert (stopped.state, "ZeroDivisionError" in stopped.error) == ("failed", True)


def test_it_is_exact_with_an_alpha_beta_teacher_dropout_and_muon(project):
    settings = {"teachers": ["depth-2"], "levels": ["depth-1"], "dropout": 0.2, "optimizer": "muon", "warmup_plies": 8}
    campaign(project, **BRIEF | settings | {"iteration_steps": 4})
    assert "is exact" in project.cli("verify", "c.toml").stdout


def test_each_setting_changes_the_weights(project):
    longer = BRIEF | {"iteration_steps": 40, "simulations": 8, "updates": 1, "search": "puct"}
    changes = [{}, {"c_puct": 0.3}, {"value_weight": 2}, {"dropout": 0.3}, {"optimizer": "muon"}]
    runs = [trained(project, **longer | change) for change in changes]
    assert len({run.weights()["body.first.weight"].sum().item() for run in runs}) == len(changes)
    assert load_trained(project.file, runs[1].id, None).c_puct == 0.3


def test_a_run_starts_from_exported_weights_with_a_fresh_buffer(project, learnt):
    project.cli("export", learnt.file, "default", "--pin", "champion", "-o", "first")
    run = trained(project, **BRIEF | {"start_from": "first", "warmup_steps": 0, "iteration_steps": 45, "lr": 0})
    torch.testing.assert_close(run.weights(), learnt.only().weights(pin="champion"), atol=0, rtol=0)
    assert max(logged(run, "positions").values()) <= 45 * TINY["games"]
    for change in ({"width": 16}, {"network": "transformer"}):
        with pytest.raises(perdure.BadInput, match="another model size"):
            trained(project, start_from="first", **change)


def test_the_transformer_trains_compiled_in_bf16_with_puct(project):
    ran = []

    def backend(graph, inputs):
        return lambda *arguments: (ran.append(1), graph(*arguments))[1]

    options = {"network": "transformer", "heads": 2, "feed_forward": 8, "precision": "bf16", "search": "puct"}
    with torch.compiler.set_stance(force_backend=backend):
        run = trained(project, **BRIEF, **options, compile=True)
    assert len(ran) == 2 * len(logged(run, "loss")) > 0


def test_a_run_with_nothing_to_learn_from_fails_at_its_first_tournament(project):
    (run,) = campaign(project, warmup_steps=1, starts=[START]).inline()
    assert (run.state, "Too few games" in run.error, logged(run, "score")) == ("failed", True, {})


def test_games_that_stall_are_draws_and_are_counted(project):
    assert logged(trained(project, **BRIEF | {"max_ply": 8, "starts": [START]}), "stalled")[12] > 0.9


def test_repeated_games_are_flagged_and_promote_nobody(project, capfd):
    run = trained(project, iterations=1, opening_plies=0, starts=["7/7/7/7/-------/-------/x1o---- x"])
    assert min(logged(run, "gate/repeats").values()) > 20
    assert run.results["champion"] == "untrained"


def test_the_report_has_the_ratings_and_the_table(learnt):
    run = learnt.only()
    assert set(run.results["league"]) == {
        "easy",
        "normal",
        "untrained",
        "warm-up",
        *(f"iteration-{n}" for n in range(1, 9)),
    }
    assert run.results["league"]["easy"] == {"elo": 0, "low": 0, "high": 0}
    assert {"easy/wins", "easy/draws", "easy/losses", "easy/low", "val/value_loss"} <= set().union(*run.metrics())
    learnt.cli("report", "c.toml")
    (page,) = learnt.root.rglob("*.html")
    assert "Rating over time" in page.read_text()
    assert "Scores between members" in page.read_text()


def test_whole_games_are_held_out_and_illegal_moves_are_masked_from_the_board():
    practice = Practice(
        Config(games=40, val_fraction=0.3, td_lambda=1, validation_positions=10_000, opening_plies=8), 0
    )
    practice.restart(lambda random: ["easy", "normal"])
    for _ in range(150):
        practice.advance(Opponent, lambda random: ["random", "random"], ["easy", "normal"])
    kept = [{row.tobytes() for row in part.positions["state"]} for part in (practice.training, practice.validation)]
    assert (min(map(len, kept)) > 300, kept[0] & kept[1]) == (True, set())

    positions = practice.training.positions
    ahead = np.bitwise_count(positions["state"][:, 0]) > np.bitwise_count(positions["state"][:, 1]) + 15
    assert positions["value"][ahead].mean() > 0.8
    batch = Batch.of(positions, np.arange(len(positions)) % 8, "cpu")
    assert batch.legal.gather(1, batch.moves)[batch.policy > 0].all()
    assert batch.legal.sum() > (batch.policy > 0).sum()
    policy_loss, _ = batch.losses(100.0 * ~batch.legal, batch.values)
    assert policy_loss.item() == pytest.approx(batch.legal.sum(1).log().mean().item())


def test_the_mix_moves_towards_self_play():
    config, random = Config(self_play=(0.2, 0.8), teachers=("apex",)), np.random.default_rng(0)
    for progress, shares in [(0, [0.6, 0.2, 0.2]), (1, [0.9, 0.05, 0.05])]:
        seats = np.array([seat_learner(config, progress, ["warm-up"], random) for _ in range(2000)])
        for colour in seats.T:
            assert [np.mean(colour == name) for name in ("learner", "apex", "warm-up")] == pytest.approx(
                shares, abs=0.03
            )


def test_without_a_warm_up_the_last_iteration_still_has_its_tournament():
    plan = StepPlan(Config(warmup_steps=0, iterations=3, iteration_steps=2, evaluate_every=2, gate_rounds=1, max_ply=8))
    stages = [(plan.at(step).stage, plan.learnt(step)) for step in range(1, plan.steps + 1)]
    playing = [("self-play", n) for n in range(1, 7)]
    assert stages == [*playing[:4], ("ladder", 4), ("gate", 4), *playing[4:], ("ladder", 6), ("gate", 6)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"starts": ["7/7 x"]}, "2 ranks, not 7"),
        ({"starts": ["7/7/7/7/7/7/x6 x"]}, "is over"),
        ({"starts": [SMALL] * 20_001}, "20,?000"),
        ({"levels": ["hrad"]}, "hard"),
    ],
)
def test_settings_that_cannot_train_are_refused_beforehand(project, config, message):
    with pytest.raises(perdure.BadInput, match=message):
        trained(project, **config)


def book(size):
    """Different positions, each six random plies from the start."""
    states = varied_openings(Ataxx(), [START], 6, 0, 2 * size)
    return list(dict.fromkeys(map(fen_of, states)))[:size]


def test_it_trains_from_an_opening_book_of_10_000(project):
    starts = book(10_000)
    run = trained(project, **BRIEF | {"starts": starts, "max_ply": 10, "opening_plies": 0, "val_fraction": 0})
    assert (len(set(run.config["starts"])), run.results["best"] != "untrained") == (10_000, True)
    assert list(map(fen_of, openings(Ataxx(), starts, 0, np.arange(10_000)))) == starts


def test_a_step_parses_only_the_starts_that_it_draws():
    assert fen_of(openings(Ataxx(), ["not read", START], 0, np.array([1, 3]))[1]) == fen_of(parse_fen(START))


def test_duel_plays_snapshots_and_levels(learnt):
    flags = "-c", "c.toml", "--fen", SMALL, "--games", 40, "--simulations", 2, "--json"
    lines = learnt.cli("ataxx", "duel", "apex", "random", "default@untrained", *flags).stdout.splitlines()
    for duel, opponent in zip(map(json.loads, lines), ["random", "default@untrained"], strict=True):
        assert (duel["opponent"], duel["wins"] + duel["draws"] + duel["losses"]) == (opponent, 40)
        assert 0.5 < duel["low"] < duel["score"] <= duel["high"]
        assert_keys("ataxx duel", duel)
    assert "--campaign" in learnt.cli("ataxx", "duel", "apex", "default", status=2).stderr


def test_duel_plays_its_own_uai_command(learnt):
    engine = "uai:" + shlex.join([sys.executable, "-m", "perdure", "ataxx", "uai", "c.toml", "default@untrained"])
    flags = "--fen", SMALL, "--games", 10, "--go", "nodes 2", "--option", "simulations=2", "--json"
    assert json.loads(learnt.cli("ataxx", "duel", "depth-3", engine, *flags).stdout)["score"] > 0.7


ENGINE = """
    import sys, ataxx
    for line in sys.stdin:
        match line.split():
            case ["uai"]:
                print("option name Hash Size type spin\\r\\nuaiok\\r", flush=True)
            case ["isready"]:
                print("readyok", flush=True)
            case ["position", "fen", *fen]:
                move = ataxx.Board(" ".join(fen)).legal_moves()[0]
            case ["go", *_]:
                exec(sys.argv[1])
    """


@pytest.mark.parametrize(
    ("answer", "options", "complaint"),
    [
        ("print('info\\n\\nbestmove', move, 'ponder a1', flush=True)", ["hash size=1"], None),
        ("pass", ["Threads=2"], 'has no option "Threads". It has: Hash Size'),
        ("print('bestmove d4', flush=True)", [], "played an invalid move in .* d4 is illegal"),
        ("print('bestmove', flush=True)", [], "played an invalid move"),
        ("sys.exit()", [], 'exited before it answered "go depth 1"'),
        ("while True: print('info', flush=True)", [], "did not answer"),
    ],
)
def test_a_uai_program_that_fails_is_reported_and_ended(project, answer, options, complaint):
    command = shlex.join([sys.executable, str(project.write("engine.py", ENGINE)), answer])
    options, state = [option.split("=") for option in options], parse_fen(START)[None]
    expected = pytest.raises(perdure.BadInput, match=complaint) if complaint else contextlib.nullcontext()
    with expected, contextlib.closing(UaiPlayer(command, "depth 1", options, 60)) as engine:
        engine._timeout = 0.2 if "while" in answer else 60
        assert NAMES[engine(state, np.zeros(1, int)).actions[0]] in legal_moves(state[0])
    assert not [each for each in psutil.process_iter(["cmdline"]) if shlex.split(command) == each.info["cmdline"]]


def test_a_uai_program_that_is_not_there_is_reported():
    for command in ("./no-such-engine", "", "'unclosed"):
        with pytest.raises(perdure.BadInput, match="cannot be started"):
            UaiPlayer(command, "depth 1", [], 60)


def test_python_ataxx_plays_a_whole_game_against_the_uai_command(learnt):
    engine = ataxx.uai.Engine([sys.executable, "-m", "perdure", "ataxx", "uai", str(learnt.file), "default@champion"])
    try:
        engine.uai()
        engine.uainewgame()
        board, limits = ataxx.Board(), [{"nodes": 8}, {"movetime": 15}, {"times": (500, 500, 0, 0)}]
        while not board.gameover():
            if board.turn == ataxx.BLACK:
                engine.position(START, " ".join(map(str, board.history)))
                move = ataxx.Move.from_san(engine.go(**limits[board.fullmove_clock % 3], maxwait=60)[0])
                assert board.is_legal(move)
            else:
                move = board.legal_moves()[0]
            board.makemove(move)
    finally:
        engine.quit()
    assert (engine.name, board.result() != "*") == ("Perdure default@champion", True)


def test_the_uai_server_answers_bad_lines_and_keeps_its_position(capsys):
    def flat(states):
        return np.zeros((len(states), ACTIONS), np.float32), np.zeros(len(states), np.float32)

    bad = [
        "hello",
        "position fen 7/7 x",
        "position startpos moves b6 b6",
        "position",
        "setoption name Hash value 1",
        "perft x",
    ]
    UaiServer(flat, "flat", 4, 0).serve(
        [f"position fen {SMALL}", *bad, "", "perft 1", "go nodes many", "go infinite", "isready", "stop",
         "position fen 7/7/7/7/7/7/x6 o", "go", "position startpos", "perft 12", "stop"]
    )  # fmt: skip
    lines = capsys.readouterr().out.splitlines()
    assert [line.startswith("info string error: ") for line in lines[:6]] == [True] * 6
    assert {"info depth 1 nodes 16", "info string error: nodes takes a whole number, not 'many'."} <= set(lines)
    assert lines[-1] == "info string perft was stopped"
    first, second, over = (line.split()[1] for line in lines if line.startswith("bestmove"))
    assert ({first, second} <= set(legal_moves(parse_fen(SMALL))), over) == (True, "0000")
    assert lines.index("readyok") < lines.index(f"bestmove {second}", 10)


def test_a_game_in_the_terminal_outlasts_bad_moves(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("what\ng7\nundo\nmoves\nA2 - A4\nundo\nb1\n"))
    terminal.play(parse_fen("7/7/7/7/7/x6/2o4 x"), "x", Opponent("easy"), 0)
    said = capsys.readouterr().out
    for words in [
        "'what' is not a move",
        "g7 is illegal",
        "no move to undo",
        "a1 a3 b1 b2 b3 a2a4",
        "o plays",
        "You win.",
    ]:
        assert words in said


@pytest.mark.parametrize("kind", ["conv", "transformer"])
def test_the_exported_network_runs_in_onnxruntime(tmp_path, learnt, kind):
    network = load_trained(learnt.file, "default", None).network if kind == "conv" else Network(Shape(kind, 8, 1, 2, 8))
    export.export(network, tmp_path / "a.onnx")
    states = parse_fen(START)[None]
    outputs = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["logits", "value"], {"planes": planes_of(states)})
    torch.testing.assert_close(outputs, list(network.judge(states)), atol=1e-4, rtol=1e-4)


def test_the_examples_plan(project):
    for example in ("ataxx", "ataxx-gpu"):
        project.cli("init", example)
        assert len(perdure.run_campaign(project.root / f"{example}.toml", dry_run=True, inline=True)) == 1


@pytest.mark.services
def test_two_processes_share_the_games_and_are_exact(project):
    campaign(project, iterations=2, warmup_steps=24, pairs=3, onnx=False)
    project.edit("c.toml", "[config]", "resources.processes = 2\n[config]")
    project.inline(pause_after=20).resume("default")
    resumed, (straight,) = project.done_inline(), project.inline(dir=project.root / "straight")
    assert (resumed.attempts, bits(resumed)) == (2, bits(straight))
    assert max(logged(resumed, "iteration").values()) == 2
    with safe_open(rank_file(resumed.checkpoints[-1], 1), "pt") as file:
        assert {name.split("/")[0] for name in file.keys()} == {"(generators)"}  # noqa: SIM118
