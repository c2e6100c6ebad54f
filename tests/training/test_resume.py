"""Whatever interrupts a run, it ends with the bits of a straight one."""

import json
import math
import random
import runpy
import shutil
import time
import types

import numpy as np
import pytest
import torch

from harness import Project, bits, until


def test_a_straight_run_equals_the_same_function_without_perdure(project, monkeypatch):
    (run,) = project.f().inline().runs
    monkeypatch.chdir(project.root)
    monkeypatch.syspath_prepend(project.root)
    module = runpy.run_path("f.py")
    state, losses = {}, []

    def steps(n, **objects):
        state.update(objects)
        return range(1, n + 1)

    def log(loss=None, **others):
        losses.extend([] if loss is None else [loss.item()])

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    module["train"](types.SimpleNamespace(config=module["Config"](), seed=0, folder=run.folder, steps=steps, log=log))
    assert [row["loss"] for row in run.metrics()[1:]] == losses
    torch.testing.assert_close(run.weights(), state["model"].state_dict(), rtol=0, atol=0)


def test_sigkill_at_ten_random_moments(project, straight):
    project.f(every=3)
    chance, driver = random.Random(0), None
    for kill, step in enumerate(sorted(chance.sample(range(1, 58), 10))):
        driver = driver or project.start(faults={"pace": 0.02, 64: "gate!"})
        project.trained()
        seen = []
        until(lambda seen=seen, step=step: seen.extend(project.trained()) or any(at >= step for _, at in seen))
        time.sleep(chance.uniform(0, 0.03))
        if kill % 2:
            driver.kill()
            driver = None
        else:
            project.kill_worker(project.only().pid)
    project.inline()
    assert project.only().attempts == 11
    assert bits(project.only()) == straight()


def test_resumed_around_the_end_of_an_epoch_and_inside_one(project, straight):
    project.f(every=1)
    driver = project.start(faults={step + 1: "gate" for step in (12, 13, 14, 31)})
    for step in (12, 13, 14, 31):
        worker = project.at(step + 1)
        project.saved(step)
        worker.kill()
    output = driver.wait()
    assert [line.split()[-1] for line in output.splitlines() if line.startswith("resumed")] == ["12", "13", "14", "31"]
    assert [row["step"] for row in project.only().metrics()] == list(range(66))
    assert bits(project.only()) == straight()


def test_two_loader_workers_killed_mid_epoch_and_resumed_with_none(project, straight, capsys):
    project.f()
    project.edit("f.py", "workers=run.config.workers", "workers=2")
    driver = project.start(faults={19: "gate"})
    assert len(project.at(19).children()) == 2
    project.saved(16)
    driver.kill()
    project.edit("f.py", "workers=2", "workers=0")
    project.inline()
    assert "from step 16" in capsys.readouterr().err
    assert bits(project.only()) == straight()


def test_a_resume_at_batch_9000_loads_no_consumed_row(project):
    project.function(
        """
        class Rows:
            loaded = []
            def __len__(self):
                return 10_000
            def __getitem__(self, index):
                self.loaded.append(index)
                return index

        def train(run):
            batches = perdure.Batches(Rows(), size=1, seed=0)
            for step in run.steps(10_000, batches=batches):
                if step == 9_001:
                    happen(step, run)
                run.log(row=next(batches))
            return {"loaded": Rows.loaded}
        """,
        "[checkpoints]\nevery = 1000",
    )
    driver = project.start(faults={9001: "gate"})
    worker = project.at(9001)
    project.saved(9000)
    worker.kill()
    driver.wait()
    rows = [row["row"] for row in project.only().metrics()]
    assert sorted(rows) == list(range(10_000))
    assert project.only().results["loaded"] == rows[9000:]


def test_gradient_accumulation_killed_between_two_updates_of_the_last_epoch(project, straight):
    project.f(tables="[config]\naccumulate = 3").killed_at(58, saved=56).inline()
    run = project.only()
    assert bits(run) == straight(accumulate=3)
    assert run.checkpoints[-1].name == "000000065.final.safetensors"


def test_a_plain_loader_may_stay_in_a_loop_whose_step_is_an_epoch(project):
    source = """
        def train(run):
            loader = torch.utils.data.DataLoader(range(9), shuffle=True, num_workers=1)
            for epoch in run.steps(3):
                run.log(order=int("".join(str(int(row)) for row in loader)))
    """
    project.function(source).inline(pause_after=1).resume("default")
    assert bits(project.done_inline()) == bits(project.inline(dir=project.root / "straight").runs[0])


SCORED = """
    def train(run):
        model = torch.nn.Linear(1, 1)
        for step in run.steps(len(run.config.scores), model=model):
            happen(step, run)
            torch.nn.init.constant_(model.bias, step)
            run.log(score=run.config.scores[step - 1])
        return {"best_bias": run.best().weights["bias"], "step": step}
"""


def test_the_best_and_the_patience_count_survive_a_kill(project):
    toml = 'goal = "max score"\npatience = 3\nconfig.scores = [0.5, 0.9, 0.6, 0.7, 0.6, 0.99]\ncheckpoints.every = 1'
    project.function(SCORED, toml).killed_at(4, saved=3).inline()
    run = project.only()
    assert (run.state, run.step, run.best) == ("done", 5, {"step": 2, "score": 0.9})
    assert run.results == {"best_bias": 2, "step": 5}
    assert (run.weights("best")["bias"], run.weights("last")["bias"]) == (2, 5)


def test_nan_is_never_the_best(project):
    (run,) = project.function(SCORED, 'goal = "max score"\nconfig.scores = [nan, 0.4, 0.8, nan]').inline().runs
    assert run.best == {"step": 3, "score": 0.8}
    assert math.isnan(run.metrics()[0]["score"])


def test_each_step_is_logged_once_after_a_kill_that_tore_a_line(project, straight):
    driver = project.f(every=20).start(faults={26: "nap", 27: "gate"})
    project.at(27)
    project.saved(20)
    driver.kill()
    log = project.only().checkpoints[0].parent.parent / "metrics.jsonl"
    assert json.loads(log.read_text().splitlines()[-1])["step"] == 26
    with log.open("a") as file:
        file.write('{"step": 27, "lo')
    assert project.only().metrics()[-1]["step"] == 26
    project.inline()
    printed = project.cli("metrics", "c.toml")
    assert [json.loads(line)["step"] for line in printed.stdout.splitlines()] == list(range(66))
    assert printed.stderr == ""
    assert bits(project.only()) == straight()


def test_a_finished_campaign_trains_no_step(project):
    project.f().inline()
    assert len(project.trained()) == 65
    project.inline()
    assert project.trained() == []
    assert project.only().attempts == 1


def test_killed_moved_and_resumed_from_another_directory(project, straight, tmp_path):
    project.f().killed_at(30, saved=28)
    moved = Project(shutil.move(project.root, tmp_path / "über café" / "my project"))
    assert "from step 28" in moved.cli("run", moved.file, cwd="/").stderr
    assert bits(moved.only()) == straight()
    assert not moved.only().stale


@pytest.mark.parametrize("keep", [1, 2])
def test_a_crash_after_the_loop_redoes_the_last_step(project, straight, monkeypatch, keep):
    project.f("retries = 0", every=1, tables=f"keep = {keep}")
    monkeypatch.setenv("FAULTS", '{"after": "raise"}')
    assert project.inline().runs[0].state == "failed"
    project.trained()
    (run,) = project.inline().runs
    assert project.trained() == [(run.id, 65)]
    assert bits(run) == straight()
    assert len(run.checkpoints) == keep


def test_a_fresh_interpreter_gives_the_bits_of_a_fork(project, straight):
    project.f().killed_at(30, saved=28)
    project.environment["PERDURE_FORK"] = "0"
    project.killed_at(42, saved=40).inline()
    assert project.only().attempts == 3
    assert bits(project.only()) == straight()


def test_a_resume_across_a_change_of_threads_is_flagged(project, monkeypatch):
    monkeypatch.setenv("FAULTS", '{"10": "raise"}')
    project.f("retries = 0").inline()
    project.f(tables="[resources]\nthreads = 2").inline()
    (warning,) = project.only().warnings
    assert "resumed at step 8 in a different environment (threads 1 -> 2)" in warning


def test_a_resume_keeps_the_order_of_a_parameter_groups_keys(project):
    """Torch's own `load_state_dict` moves "params" to the end, and no scheduler has the group saved here."""
    source = """
        def train(run):
            optimizer = torch.optim.AdamW((model := torch.nn.Linear(4, 4)).parameters())
            for step in run.steps(6, model=model, optimizer=optimizer):
                model(torch.ones(4)).sum().backward()
                optimizer.step()
            return {"keys": " ".join(optimizer.param_groups[0])}
        """
    project.function(source).inline(pause_after=3).resume("default")
    assert bits(project.done_inline()) == bits(project.inline(dir=project.root / "straight").runs[0])


@pytest.mark.parametrize("is_caught", [False, True])
def test_what_an_exception_leaves_in_mid_step_is_reported_only_if_it_is_the_final_state(project, is_caught):
    source = f"""
        def train(run):
            model, failed = torch.nn.Linear(1, 1), run.folder / "failed"
            try:
                for step in run.steps(6, model=model):
                    model.pending = (each for each in "abc")
                    if step == 4 and not failed.exists():
                        failed.touch()
                        raise OSError("a passing fault")
                    del model.pending
            except OSError:
                if not {is_caught}:
                    raise
        """
    run = project.function(source, "checkpoints.every = 2").done_inline()
    assert any("model.pending" in warning for warning in run.warnings) == is_caught
