"""A fork goes on from any step of its parent, exactly."""

import json
import shutil

import pytest

import perdure
from harness import bits, until
from surface.recorded import assert_keys

SUMMING = """
    @dataclass(frozen=True)
    class Config:
        steps: int = 10
        add: int = perdure.steerable(1)
        leave_at: int = 0

    def train(run: perdure.Run[Config]):
        model = {"total": torch.zeros(())}
        scale = run.config.steps
        for step in run.steps(run.config.steps, model=model):
            happen(step, run)
            model["total"] += run.config.add
            run.log(add=run.config.add, scale=scale, flat=0)
            if step == run.config.leave_at:
                break
        return {"total": model["total"]}
"""


def fork(project, *arguments, **options):
    return perdure.load(project.file).fork(*arguments, **options)


def column(run, name):
    return [row[name] for row in run.metrics()]


@pytest.mark.parametrize(("at", "first_trained"), [(64, 65), (17, 1)])
def test_a_fork_that_changes_nothing_ends_as_its_parent_did(project, straight, at, first_trained):
    project.f().inline()
    project.trained()
    made = json.loads(project.cli("fork", "c.toml", "default", "--at", at, "--json").stdout)
    assert_keys("fork", made)
    assert [step for _, step in project.trained()] == list(range(first_trained, 66)), "it replays only what it must"
    run = perdure.load(project.file)[made["id"]]
    assert (run.name, run.parent, run.warnings) == (f"default@{at}", {"id": project.only().id, "step": at}, [])
    assert bits(run) == straight()
    assert run.weights("best")


def test_a_fork_equals_steering_at_that_step_even_when_killed_in_its_replay_and_after(project):
    project.f().inline(pause_after=17)
    perdure.load(project.file).steer("default", {"lr": 0.03})
    perdure.load(project.file).resume("default")
    (steered,) = project.inline().runs
    arguments = ("fork", "c.toml", "default", "--at", "17", "lr=0.03")
    driver = project.background(*arguments, faults={10: "SIGKILL", 30: "gate"})
    project.at(30)
    driver.kill()
    project.cli(*arguments)
    (run,) = [run for run in project.runs(all=True) if run.parent]
    assert (run.attempts, run.steered, run.config["lr"]) == (4, False, 0.03)
    assert bits(run) == bits(steered)


def test_forks_of_forks_replay_each_ancestor_with_its_own_config_and_journal(project):
    project.function(SUMMING).inline(pause_after=2)
    perdure.load(project.file).steer("default", {"add": 2})
    perdure.load(project.file).resume("default")
    project.inline()
    child = fork(project, "default", {"steps": 8}, at=4, train=False)
    assert (child.state, child.config["add"]) == ("pending", 2)
    assert perdure.load(project.file).steer(child.id, {"add": 3}) == 5
    assert [run.name for run in project.inline()] == ["default", "default@4,steps=8"]
    shutil.rmtree(project.only().folder.parent)

    grandchild = fork(project, child.id, {"steps": 9, "add": 5}, at=6, train=False)
    early = fork(project, child.id, {"steps": 4}, at=3, train=False)
    project.inline()
    grandchild, early = (perdure.load(project.file)[run.id] for run in (grandchild, early))
    assert column(grandchild, "add") == [1, 1, 2, 2, 3, 3, 5, 5, 5]
    assert column(grandchild, "scale") == [10, 10, 10, 10, 8, 8, 9, 9, 9]
    assert (grandchild.results, grandchild.warnings) == ({"total": 27}, [])
    assert [(change["step"], change["values"]) for change in grandchild.changes] == [(3, {"add": 2}), (5, {"add": 3})]
    assert grandchild.steered
    assert column(early, "add") == [1, 1, 2, 2]


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize(
    "toml", ["", "config.leave_at = 10\nconfig.steps = 11", 'goal = "max flat"\npatience = 9\nconfig.steps = 11']
)
def test_a_finished_run_is_trained_further(project, toml, damaged):
    (parent,) = project.function(SUMMING, toml).inline().runs
    if damaged:
        parent.checkpoints[-1].write_text("damaged")
    fork(project, "default", {"steps": 14, "add": 10}, train=False)
    project.trained()
    run = project.inline().runs[1]
    assert (run.state, run.results, column(run, "step")) == ("done", {"total": 50}, list(range(1, 15)))
    assert len(project.trained()) == (14 if damaged else 4)


def test_a_crash_in_the_last_replayed_step_is_not_taken_for_its_end(project, monkeypatch):
    project.function(SUMMING).inline()
    fork(project, "default", {"add": 10}, at=5, train=False)
    monkeypatch.setenv("FAULTS", '{"5": "raise"}')
    assert project.inline().runs[1].results == {"total": 55}


def test_a_fork_that_has_failed_does_not_fail_its_campaign_again(project):
    project.function(SUMMING).inline()
    fork(project, "default", {"add": 2}, train=False)
    assert "Fork it again with more steps" in project.inline().runs[1].error
    assert project.inline().complete


def test_a_replay_that_differs_from_its_parent_is_flagged(project):
    project.function(SUMMING).inline()
    project.edit("train.py", "flat=0", "flat=1")
    fork(project, "default", at=5, train=False)
    assert "logged different metrics than the parent did" in project.inline().runs[1].warnings[0]


def test_a_running_parent_is_forked_and_left_alone(project):
    driver = project.function(SUMMING, "checkpoints.every = 3").start(faults={8: "gate"})
    project.at(8)
    project.saved(6)
    until(lambda: project.only().step == 7)
    fork(project, "default", {"add": 2}, at=7, train=False)
    project.release(8)
    driver.wait()
    assert [run.results["total"] for run in project.inline()] == [10, 13]


@pytest.mark.parametrize(
    ("values", "at", "said"),
    [
        ({}, 11, "it can be forked at its steps 1 to 10"),
        ({}, 0, "it can be forked at its steps 1 to 10"),
        ({}, None, "Give the fork more steps"),
        ({"ad": 1}, 3, 'fork has "ad", which Config does not. Did you mean "add"?'),
    ],
)
def test_a_bad_fork_makes_nothing(project, values, at, said):
    project.function(SUMMING).inline()
    with pytest.raises(perdure.BadInput) as caught:
        fork(project, "default", values, at=at)
    assert said in str(caught.value)
    assert len(project.runs(all=True)) == 1
