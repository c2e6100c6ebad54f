"""A change to a live run survives any crash, and applies once, at its recorded step."""

import json
import random
import shutil
import time

import pytest
from safetensors.torch import load_file

import perdure
from harness import PROGRAMS, bits, until
from perdure.store.inbox import MAX_COMMAND_BYTES
from surface.recorded import assert_keys

SCHEDULED = """
    from typing import Literal

    @dataclass(frozen=True)
    class Config:
        steps: int = 30
        lr: float = perdure.steerable(0.1, min=0.0)
        decay: float = perdure.steerable(0.0, min=0.0, max=1.0)
        kind: Literal["a", "b"] = perdure.steerable("a")

        def __post_init__(self):
            if self.kind == "b" and self.decay:
                raise ValueError("kind b takes no decay")

    def train(run: perdure.Run[Config]):
        first = run.config.lr
        for step in run.steps(run.config.steps):
            happen(step, run)
            run.log(rate=run.config.lr * perdure.schedules.warmup_cosine(step, run.config.steps, warmup=5))
        return {"first": first, "last": run.config.lr, "step": step}
"""


def load(project):
    return perdure.load(project.file)


def in_step(project, step, act):
    """Send a command while the run is inside a step, let it go on, and give its answer."""
    project.at(step)
    assert act(wait=0.3) is None, "the worker cannot answer before its boundary"
    project.release(step)


def rates(run):
    return [row["rate"] / perdure.schedules.warmup_cosine(row["step"], 30, warmup=5) for row in run.metrics()]


def test_a_rate_survives_a_kill_before_the_next_checkpoint_and_the_schedule_scales_it(project):
    driver = project.function(SCHEDULED, "checkpoints.every = 10").start(faults={13: "gate", 17: "gate"})
    project.at(13)
    client = project.background("steer", "c.toml", "default", "lr=0.5", "--json", "--by", "Ada")
    until(lambda: project.only().changes)
    time.sleep(0.3)  # The inbox is polled by time.
    assert client.process.poll() is None, "it returns only once the change is journalled"
    project.release(13)
    answer = json.loads(client.wait())
    assert answer["step"] == 14
    assert_keys("steer", answer)
    project.at(17)
    driver.kill()

    assert load(project).steer("default", {"decay": 0.5}) == 14, "never before the last journalled step"
    (run,) = project.inline().runs
    assert rates(run) == pytest.approx([0.1] * 13 + [0.5] * 17)
    assert (run.results, run.steered, run.config["lr"]) == ({"first": 0.1, "last": 0.5, "step": 30}, True, 0.1)
    listed = project.cli("status", "c.toml", "--changes").stdout.splitlines()
    assert [line.split()[:3] for line in listed[1:]] == [["default", "14", "lr=0.5"], ["default", "14", "decay=0.5"]]
    assert listed[1].split()[3] == "Ada"


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (
            ["lr=0.5", "steps=9"],
            '"steps" cannot be steered. These can be steered: lr (a number from 0); decay (a number from 0 up to 1)',
        ),
        (["lr=0.5", "dekay=0.1"], 'Did you mean "decay"?'),
        (["lr=nan"], '"lr" cannot be NaN: it takes a number from 0.'),
        (["lr=inf"], '"lr" cannot be Infinity'),
        (["decay=0.1", "lr=-1"], '"lr" cannot be -1'),
        (["lr=true"], '"lr" cannot be true'),
        (["kind=c"], "it takes one of a, b"),
        ([], "Pass at least one KEY=VALUE"),
    ],
)
def test_a_bad_command_is_refused_whole(project, values, said):
    project.function(SCHEDULED).inline(pause_after=3)
    assert said in project.cli("steer", "c.toml", "default", *values, status=2).stderr
    load(project).resume("default")
    (run,) = project.inline().runs
    assert (rates(run), run.steered) == (pytest.approx([0.1] * 30), False)


def test_the_worker_refuses_what_only_the_users_code_can_judge(project):
    driver = project.function(SCHEDULED, "config.steps = 2000").start(faults={"pace": 0.02})
    until(lambda: any(run.step for run in project.runs()))
    with pytest.raises(perdure.BadInput, match="refused the change: kind b takes no decay"):
        load(project).steer("default", {"lr": 9, "kind": "b", "decay": 0.5})
    assert not project.only().steered
    saved = load(project).save("default")
    assert [path.stem for path in project.only().checkpoints] == [f"{saved:09d}"]
    last = load(project).stop("default")
    assert "1 steered and left out" in driver.wait()
    run = project.only()
    assert (run.state, run.steered, run.results) == ("done", True, {"first": 0.1, "last": 0.1, "step": last})
    with pytest.raises(perdure.BadInput, match="is done, so it cannot be steered"):
        load(project).steer("default", {"lr": 1})


def test_a_steered_and_killed_run_equals_a_replay_of_its_journal_from_step_0(project, tmp_path):
    driver = project.f(every=9).start(faults={"pace": 0.1, 64: "gate"})
    chance, told = random.Random(1), {}
    for lr in (0.02, 0.005, 0.03, 0.001):
        worker = until(lambda: next((run.pid for run in project.runs()), None))
        told[load(project).steer("default", {"lr": lr})] = lr
        time.sleep(chance.uniform(0, 0.4))
        project.kill_worker(worker)
    project.release(64)
    driver.wait()
    run = project.only()
    assert {change["step"]: change["values"]["lr"] for change in run.changes} == told
    assert run.attempts == 5

    # The oracle knows nothing of steering: the journal is written into its code.
    oracle = type(project)(tmp_path / "oracle").f()
    oracle.edit(
        "f.py", "run.config.lr * 100", f"[lr for at, lr in {[(0, 0.01), *told.items()]} if at <= step][-1] * 100"
    )
    assert bits(run) == bits(oracle.inline().runs[0])


def test_a_crash_at_any_point_of_a_steered_run_changes_nothing(project, tmp_path):
    project.f(tables="[config]\nsteps = 3\n[grid]\ntag = " + str(list(range(1, 26))))
    project.inline(pause_after=1)
    for run in (campaign := load(project)):
        campaign.steer(run.id, {"lr": 0.5})
        campaign.resume(run.id)
    shutil.copy(PROGRAMS / "crashes.py", project.root)
    project.edit("c.toml", "goal", 'preload = ["crashes"]\ngoal')
    project.run()
    assert all(list(run.folder.parent.glob("crashed-*")) for run in project.runs())
    assert [[change["step"] for change in run.changes if change["values"]] for run in project.runs()] == [[2]] * 25
    oracle = type(project)(tmp_path / "oracle").f(tables="[config]\nsteps = 3")
    oracle.edit("f.py", "run.config.lr * 100", "(0.5 if step >= 2 else 0.01) * 100")
    assert [bits(run) for run in project.runs()] == [bits(oracle.done_inline())] * 25


def test_a_run_that_has_not_begun_is_steered_from_its_first_step(project):
    project.function(SCHEDULED, "seeds = [0, 1]").inline(seeds=[0])
    assert load(project).steer("seed=1", {"lr": 1}) == 1
    assert project.runs()[1].changes[0]["waiting"]
    run = project.inline().runs[1]
    assert (rates(run), run.results["first"]) == (pytest.approx([1] * 30), 0.1)
    assert not project.inline(force=True).runs[1].steered


def test_a_paused_run_gives_up_its_slot_and_is_picked_up_when_resumed(project, straight):
    driver = project.f("seeds = [0, 1]", every=1000).start("--slots", "1", faults={"17@0": "gate", "30@1": "gate"})
    in_step(project, 17, lambda wait: load(project).pause("seed=0", wait=wait))
    project.at(30)
    assert [(run.state, run.pid is None) for run in project.runs()] == [("paused", True), ("running", False)]
    assert project.cli("resume", "c.toml").stdout == "seed=0: continues from step 17 when it gets a slot\n"
    project.release(30)
    driver.wait()
    assert not project.runs()[0].steered
    assert bits(project.runs()[0]) == straight()


def test_pausing_all_holds_those_in_the_queue_too_and_run_leaves_them_alone(project):
    project.write("c.toml", 'command = ["sh", "-c", "[ -e go ] || sleep 600"]\nseeds = [0, 1, 2]')
    driver = project.start("--slots", "1")
    until(lambda: any(run.pid for run in project.runs()))
    project.cli("pause", "c.toml")
    assert "3 paused. Use perdure resume c.toml" in driver.wait(1)
    project.write("go", "")
    project.run(status=1)
    assert [(run.state, run.attempts) for run in project.runs()] == [("paused", 1), ("paused", 0), ("paused", 0)]
    assert "It can be paused and resumed" in project.cli("stop", "c.toml", "seed=0", status=2).stderr
    project.cli("resume", "c.toml")
    project.run()


def test_pause_after_holds_at_that_step_and_resuming_goes_on_past_it(project, straight):
    for _ in range(2):
        (run,) = project.f().inline(pause_after=14).runs
        assert (run.state, run.step, run.attempts) == ("paused", 14, 1)
    load(project).resume("default")
    assert bits(project.inline(pause_after=14).runs[0]) == straight()


def test_pause_after_says_that_it_cannot_hold_a_function_without_steps(project):
    (run,) = project.function("def train(run): pass").inline(pause_after=1)
    assert (run.state, [warning.partition(",")[0] for warning in run.warnings]) == (
        "done",
        ["--pause-after had no effect"],
    )


@pytest.mark.parametrize(("keep", "last"), [(2, 14), (1, 15)])
def test_stopping_a_paused_run_equals_a_break(project, tmp_path, keep, last):
    project.f(tables=f"keep = {keep}").inline(pause_after=14)
    assert project.cli("stop", "c.toml").stdout == "default: ends after step 14\n"
    with pytest.raises(perdure.BadInput, match="told to stop"):
        load(project).steer("default", {"lr": 1})
    oracle = type(project)(tmp_path / "oracle").f()
    oracle.edit("f.py", '\n\n    happen("after"', f'\n        if step == {last}: break\n    happen("after"')
    assert bits(project.inline().runs[0]) == bits(oracle.inline().runs[0])


def test_a_stop_after_an_edit_does_not_train_saved_steps_again(project):
    project.function(SCHEDULED, "checkpoints.every = 5").inline(pause_after=7)
    project.edit("train.py", "rate=run", "rate=2 * run")
    load(project).stop("default")
    assert rates(project.inline().runs[0]) == pytest.approx([0.1] * 7 + [0.2])


def test_changes_that_never_applied_say_so(project):
    project.function(SCHEDULED).inline(pause_after=7)
    load(project).steer("default", {"kind": "b", "decay": 0.5})
    load(project).steer("default", {"lr": 1})
    load(project).stop("default")
    (run,) = project.inline().runs
    assert run.warnings == ["a change to kind, decay was refused: kind b takes no decay."]
    refusals = [change["refused"] for change in run.changes if change["values"]]
    assert refusals == ["kind b takes no decay.", "the run ended before this step"]


def test_nested_optional_and_tuple_fields(project):
    source = """
        @dataclass(frozen=True)
        class Optimizer:
            betas: tuple[float, float] = perdure.steerable((0.9, 0.99))
            clip: float | None = perdure.steerable(1.0, min=0)

        @dataclass(frozen=True)
        class Config:
            optimizer: Optimizer = Optimizer()

        def train(run: perdure.Run[Config]):
            list(run.steps(2))
            return {"last": repr(run.config.optimizer)}
    """
    project.function(source).inline(pause_after=1)
    said = project.cli("steer", "c.toml", "default", "optimizer.betas=[1]", status=2).stderr
    assert "it takes a list of 2: a number, a number" in said
    project.cli("steer", "c.toml", "default", "optimizer.clip=null")
    load(project).steer("default", {"optimizer": {"betas": (0, 1)}})
    load(project).resume("default")
    assert project.inline().runs[0].results == {"last": "Optimizer(betas=(0.0, 1.0), clip=None)"}


def test_a_stop_survives_a_crash_after_the_loop(project):
    driver = project.f().start(faults={18: "gate", "after": "SIGKILL"})
    in_step(project, 18, lambda wait: load(project).stop("default", wait=wait))
    driver.wait()
    assert (project.only().step, project.only().results["step"], project.only().attempts) == (18, 18, 2)


def test_a_change_keeps_its_step_when_its_checkpoint_is_lost(project):
    project.function(SCHEDULED, "checkpoints.every = 5").inline(pause_after=12)
    assert load(project).steer("default", {"lr": 1}) == 13
    load(project).resume("default")
    project.only().checkpoints[-1].write_text("damaged")
    assert rates(project.inline().runs[0]) == pytest.approx([0.1] * 12 + [1] * 18)


def test_a_huge_command_is_refused(project):
    source = "@dataclass\nclass C:\n    note: str = perdure.steerable('')\n"
    source += "def train(run: perdure.Run[C]): list(run.steps(2))"
    project.function(source).inline(pause_after=1)
    with pytest.raises(perdure.BadInput, match="65,536 bytes"):
        load(project).steer("default", {"note": "x" * MAX_COMMAND_BYTES})


def test_classify_keeps_what_it_learned_and_its_moments(project):
    project.write("c.toml", 'train = "perdure.recipes.classify:train"\nconfig = { epochs = 4, lr_schedule = "cosine" }')
    updates = []
    for epoch, values in enumerate(
        [{"dropout": 0.1, "batch_size": 128, "learning_rate": 0.01}, {"optimizer": "adamw"}, {}], 1
    ):
        (run,) = project.inline(pause_after=epoch).runs
        updates.append(load_file(run.checkpoints[-1])["optimizer/state/0/step"].item())
        if values:
            load(project).steer("default", values)
        load(project).resume("default")
    rows = project.inline().runs[0].metrics()
    assert updates == [21, 21 + 11, 11], "1,294 images in batches of 64, then of 128; and a new optimizer"
    assert [row["learning_rate"] for row in rows[:3]] == pytest.approx([0.001, 0.008536, 0.005], rel=1e-3)
    assert rows[2]["train/accuracy"] > rows[1]["train/accuracy"] > rows[0]["train/accuracy"]


def test_a_failed_run_that_is_paused_stays_failed_and_is_not_tried_again(project):
    project.f("retries = 0").run(status=1, faults={6: "raise"})
    project.cli("pause", "c.toml")
    project.trained()
    (run,) = project.inline()
    assert (run.state, "boom" in run.error, "also paused" in run.warnings[0], project.trained()) == (
        "failed",
        True,
        True,
        [],
    )
    project.cli("resume", "c.toml")
    project.done_inline()
