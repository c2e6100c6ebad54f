import json
import shutil
import sys

import pytest
from studies import STAGES, bowl, history

import perdure
from harness import bits, until
from warm import SCRIPTS


def named(project):
    return {run.name: run for run in project.runs()}


@pytest.fixture
def finished(project, alone):
    shutil.copytree(alone(STAGES).root, project.root, dirs_exist_ok=True)
    project.trained()
    return project


def test_each_branch_has_the_bits_of_its_schedule_alone_and_shares_its_beginning(project, alone):
    bowl(project, STAGES).run("--slots", "3")
    assert history(project.runs()) == history(alone(STAGES).runs())
    assert len(project.trained()) == 2 * (9 + 3 + 3)
    for at in (4, 9):
        values = {"steps": at + 3, "cooldown": 3}
        for whole in project.inline(exp="pretrain", set=values, dir=project.root / "whole"):
            branch = named(project)[f"cooldown,at={at},seed={whole.seed}"]
            assert (bits(branch)[:3], branch.warnings) == (bits(whole)[:3], [])
            assert branch.parent == {"id": named(project)[f"pretrain,seed={whole.seed}"].id, "step": at}


def test_a_child_gets_the_parent_of_its_seed_and_is_ranked_by_its_own_goal(alone):
    runs = named(alone(STAGES))
    for seed in (0, 1):
        parent, child = runs[f"pretrain,seed={seed}"], runs[f"tune,lr=0.1,seed={seed}"]
        assert child.results == {"score": parent.weights()["weight"].item() + 0.1, "parent_seed": seed}
        assert child.parent == {"id": parent.id, "step": None}
    found = json.loads(alone(STAGES).cli("report", "c.toml", "--json").stdout)
    ranked = [
        (each["metric"], {group["name"]: group["n"] for group in each["groups"]})
        for each in (found, *found["other_goals"])
    ]
    assert ranked == [
        ("loss", {"pretrain": 2, "cooldown,at=4": 2, "cooldown,at=9": 2}),
        ("score", {"tune,lr=0.1": 2, "tune,lr=0.2": 2}),
    ]


def test_a_changed_parent_makes_new_children(finished):
    before = {run.id for run in finished.runs()}
    finished.edit("c.toml", "[experiments.pretrain]", "[experiments.pretrain]\nconfig.layers = 3")
    assert finished.inline().complete
    assert not before & {run.id for run in finished.runs()}


def test_a_branch_that_is_added_later_replays_what_was_not_kept(finished):
    finished.edit("c.toml", "[4, 9]", "[4, 6, 9]")
    branch = finished.inline()["cooldown,at=6,seed=0"]
    assert [step for id, step in finished.trained() if id == branch.id] == [5, 6, 7, 8, 9]
    (whole,) = finished.inline(exp="pretrain", seeds=0, set={"steps": 9, "cooldown": 3})
    assert bits(branch)[:3] == bits(whole)[:3]


def test_a_selection_trains_the_parents_that_it_needs_and_force_leaves_them(project):
    runs = bowl(project, STAGES).inline(exp="cooldown", seeds=1)
    assert [run.name for run in runs] == ["pretrain,seed=1", "cooldown,at=4,seed=1", "cooldown,at=9,seed=1"]
    project.trained()
    project.inline(exp="cooldown", seeds=1, force=True)
    assert {id for id, _ in project.trained()} == {run.id for run in runs.runs[1:]}


def test_a_parent_that_is_trained_anew_takes_its_children_with_it(finished):
    listed = finished.run("--exp", "pretrain", "--seeds", "0", "--force", "--dry-run").stdout
    assert listed.count("set aside with its parent") == 4
    finished.inline(exp="pretrain", seeds=0, force=True)
    assert {run.name for run in finished.runs() if run.state == "pending"} == {
        f"{name},seed=0" for name in ("cooldown,at=4", "cooldown,at=9", "tune,lr=0.1", "tune,lr=0.2")
    }


def test_the_children_of_a_stale_parent_are_stale(project):
    project.write("other.py", "def train(run): return {'x': 1}")
    project.function("def train(run): return {'x': 2}", "experiments = { a.train = 'other.py:train', b.after = 'a' }")
    project.inline()
    project.edit("other.py", "1", "3")
    assert [run.stale for run in project.inline()] == [True, True]
    assert [run.stale for run in project.inline(stale="accept")] == [False, False]


def test_a_failed_parent_leaves_its_children_waiting_and_says_so(project, alone):
    bowl(project, "retries = 0\n" + STAGES)
    output = project.run(status=1, faults={"8@1": "raise"}).stderr
    assert "3 runs wait for pretrain,seed=1, which has failed." in output
    runs = named(project)
    assert (runs["cooldown,at=4,seed=1"].state, runs["cooldown,at=9,seed=1"].state) == ("done", "pending")
    assert "waits for pretrain,seed=1, which has failed" in project.cli("status", "c.toml").stdout
    assert history(project.inline()) == history(alone(STAGES).runs())


def test_a_branch_begins_while_its_parent_trains_and_survives_a_kill(project, alone):
    driver = bowl(project, STAGES).start("--seeds", "0", "--slots", "2", faults={8: "gate"})
    project.at(8)
    until(lambda: named(project)["cooldown,at=4,seed=0"].state == "done")
    driver.kill()
    assert history(project.inline()) == history(alone(STAGES).runs())


def test_what_starts_from_a_steered_run_is_marked(project):
    campaign = bowl(project, STAGES).inline(seeds=0, pause_after=6)
    campaign.steer("pretrain,seed=0", {"lr": 0.5})
    assert campaign["cooldown,at=4,seed=0"].state == "paused"
    for name in ("pretrain,seed=0", "cooldown,at=4,seed=0"):
        campaign.resume(name)
    assert [run.name for run in project.inline(seeds=0) if not run.steered] == ["cooldown,at=4,seed=0"]


def test_one_parent_serves_all_seeds_and_folds_and_a_search(project):
    text = """
        seeds = [0, 1]
        experiments.pretrain.seeds = [7]
        [experiments.tune]
        after = "pretrain"
        train = "bowl.py:tune"
        goal = "max score"
        folds = 2
        search = { trials = 2, sampler = "random", space.lr = [0.1, 0.2], confirm = { top = 1, seeds = [5] } }
    """
    parent, *children = bowl(project, text).inline()
    assert (len(children), {run.parent["id"] for run in children}) == (10, {parent.id})
    assert {run.config["lr"] for run in children if run.confirms} == {0.2}


def test_a_fork_beyond_its_parents_end_says_so(project, capsys):
    source = """
        def train(run):
            for step in run.steps(5, model=torch.nn.Linear(1, 1)):
                pass
    """
    project.function(source, "experiments.a = {}\nexperiments.b.fork = { from = 'a', at = 6, steps = 1 }")
    assert not project.inline().complete
    assert 'waits for a, which has ended at step 5, before step 6. Lower "at".' in capsys.readouterr().err


def test_commands_come_after_commands_and_fork(project):
    script = """
        import sys, perdure, torch
        torch.manual_seed(0)
        model, steps, scale = torch.nn.Linear(1, 1), int(sys.argv[1]), float(sys.argv[2])
        for step in perdure.loop(range(steps)):
            model.weight.data += torch.randn(1) * (scale if step >= 2 else 1)
            perdure.log(weight=model.weight.item())
    """
    project.write("fit.py", script)
    project.environment[SCRIPTS] = "1"
    reader = [sys.executable, "-c", "import sys; open('given', 'w').write(sys.argv[1])", "{parent}"]
    text = f"""
        command = {json.dumps([sys.executable, "fit.py", "{steps}", "{scale}"])}
        config = {{ steps = 3, scale = 1.0 }}
        experiments.trunk = {{}}
        experiments.whole.config = {{ steps = 4, scale = 0.5 }}
        experiments.branch = {{ fork = {{ from = "trunk", at = 2, steps = 2 }}, config.scale = 0.5 }}
        experiments.reader = {{ after = "branch", command = {json.dumps(reader)} }}
    """
    project.write("c.toml", text)
    project.run()
    runs = named(project)
    assert (runs["branch,at=2"].digest, runs["branch,at=2"].metrics()) == (
        runs["whole"].digest,
        runs["whole"].metrics(),
    )
    assert runs["branch,at=2"].warnings == []
    assert (project.root / "given").read_text() == str(runs["branch,at=2"].folder)


def test_a_child_can_be_verified_and_forked_by_hand(finished):
    assert perdure.load(finished.file).fork("cooldown,at=4,seed=0", {"steps": 8}).step == 8
    assert (
        "is a fork. Verify pretrain,seed=0" in finished.cli("verify", "c.toml", "cooldown,at=4,seed=0", status=2).stderr
    )


def test_set_leaves_the_parents_of_what_is_selected_alone(finished):
    planned = {run.id for run in finished.runs()}
    assert ({run.id for run in finished.inline(exp="tune", set={"lr": 0.2})} < planned, finished.trained()) == (
        True,
        [],
    )
    runs = finished.inline(exp="cooldown", set={"cooldown": 2})
    assert [run.config["cooldown"] for run in runs] == [0, 0, 2, 2, 2, 2]


def test_set_picks_a_point_of_the_grid_for_parent_and_child_and_names_tell_whose_it_is(project):
    text = "grid.layers = [1, 2]\nexperiments.a = {}\nexperiments.b.after = 'a'\n"
    bowl(project, text + "experiments.c = { fork = { from = 'a', at = 1, steps = 1 }, config.layers = 3 }").inline()
    runs = named(project)
    assert list(runs)[2:] == ["b,layers=1", "b,layers=2", "c,a.layers=1,at=1", "c,a.layers=2,at=1"]
    assert [run.id for run in project.inline(exp="b", set={"layers": 2})] == [
        runs[f"{name},layers=2"].id for name in "ab"
    ]


def test_the_children_of_different_parents_are_never_one_group(project):
    for lr in (0.1, 0.2, 0.3):
        bowl(project, f"seeds = [0, 1]\nexperiments.a.config.lr = {lr}\nexperiments.b.after = 'a'").inline()
    found = json.loads(project.cli("report", "c.toml", "--json", "--all").stdout)
    assert [group["n"] for group in found["groups"]] == [2] * 6


def test_a_fork_whose_loop_has_another_length_is_warned(project):
    source = "def train(run):\n    for epoch in run.steps(6, model=torch.zeros(1)): pass"
    _, branch = project.function(
        source, "experiments.a = {}\nexperiments.b.fork = { from = 'a', at = 6, steps = 3 }"
    ).inline()
    assert (branch.step, "ends after step 9, but its loop was given 6 steps" in branch.warnings[0]) == (9, True)
