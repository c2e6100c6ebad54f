"""`run` trains what is missing, and no old result answers for new settings."""

import json
import os
import sys
import textwrap
from importlib.machinery import FileFinder, SourceFileLoader

import pytest

import perdure
from harness import bits, until

SMALL = """
    @dataclass(frozen=True)
    class Config:
        steps: int = 3
        lr: float = 0.1

    def train(run: perdure.Run[Config]):
        # A comment.
        for step in run.steps(run.config.steps):
            happen(step, run)
        return {"score": run.config.lr * 2, "config": vars(run.config)}
"""


def trained_runs(project):
    return {id for id, _ in project.trained()}


def files_of(run):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in run.folder.parent.rglob("*")}


def test_twelve_runs_with_the_driver_killed_after_five(project):
    project.function(SMALL, f"seeds = {list(range(12))}")
    driver = project.start("--slots", "1", faults={"2@5": "gate"})
    project.at(2)
    driver.kill()
    assert [run.state for run in project.runs()] == ["done"] * 5 + ["interrupted"] + ["pending"] * 6
    before = [files_of(run) for run in project.runs()[:5]]
    assert [run.state for run in project.inline()] == ["done"] * 12
    assert [files_of(run) for run in project.runs()[:5]] == before


def test_one_of_six_raises_and_only_that_one_runs_next_time(project):
    project.function(SMALL, "seeds = [0, 1, 2, 3, 4, 5]")
    done = project.run(status=1, faults={"2@1": "raise!"})
    assert "5/6" in done.stdout
    assert [run.state for run in project.runs()] == ["done", "failed", "done", "done", "done", "done"]
    failed = project.runs()[1]
    assert failed.error == "RuntimeError: boom at 2"
    assert 'train.py", line 13, in train' in project.cli("logs", "c.toml", "seed=1").stdout
    project.trained()
    assert project.inline().complete
    assert trained_runs(project) == {failed.id}


def test_only_a_new_seed_runs_whatever_the_order_and_spelling(project, capsys):
    project.function(SMALL, "seeds = [0, 1]\n[config]\nsteps = 10\nlr = 1e-3").inline()
    project.trained()
    project.function(
        SMALL, "seeds = [2, 1, 0]\n[experiments.renamed.config]\nlr = 0.001\nsteps = 1e1\n[checkpoints]\nevery = 2"
    )
    capsys.readouterr()
    new = project.inline(dry_run=True).runs[0]
    said = capsys.readouterr().out.splitlines()
    assert [line.split() for line in said[1:]] == [
        ["start", "renamed,seed=2", new.id],
        ["1", "run", "to", "train,", "2", "finished."],
    ]
    assert project.trained() == []
    assert project.inline().complete
    assert trained_runs(project) == {new.id}


def test_five_folds_do_not_answer_for_ten(project):
    project.function(SMALL, "folds = 5").inline()
    five = trained_runs(project)
    project.function(SMALL, "folds = 10").inline()
    ten = trained_runs(project)
    assert (len(five), len(ten), five & ten) == (5, 10, set())
    assert len(project.runs(all=True)) == 15


def test_a_new_field_keeps_old_runs_until_its_default_changes(project):
    (old,) = project.function(SMALL).inline().runs
    project.trained()
    project.edit("train.py", "lr: float = 0.1", "lr: float = 0.1\n    width: float = 8")
    (kept,) = project.inline().runs
    assert (kept.id, kept.config["width"], project.trained()) == (old.id, 8.0, [])

    project.edit("train.py", "width: float = 8", "width: float = 16")
    (new,) = project.inline().runs
    assert trained_runs(project) == {new.id} != {old.id}

    assert project.inline(set={"width": 8}).runs[0].id == old.id
    assert project.trained() == []


def test_an_unfinished_run_goes_on_with_the_value_that_it_is_taken_to_have_had(project, monkeypatch):
    monkeypatch.setenv("FAULTS", '{"2": "raise"}')
    (old,) = project.function(SMALL, "retries = 0\nseeds = [0]").inline().runs
    project.edit("train.py", "lr: float = 0.1", "lr: float = 0.1\n    width: int = 8")
    project.edit("c.toml", "[0]", "[0, 1]")
    project.inline(seeds=[1])
    project.edit("train.py", "width: int = 8", "width: int = 16")
    (run,) = project.inline(set={"width": 8}, seeds=[0]).runs
    assert (run.id, run.results["config"]["width"]) == (old.id, 8)


def test_a_field_added_to_a_nested_config_keeps_old_runs(project):
    source = """
        @dataclass(frozen=True)
        class Optimizer:
            lr: float = 0.1

        @dataclass(frozen=True)
        class Config:
            optimizer: Optimizer = Optimizer()

        def train(run: perdure.Run[Config]):
            return {"lr": run.config.optimizer.lr}
    """
    old = project.function(source, "[grid]\noptimizer.lr = [0.1, 0.2]").inline().runs
    assert [(run.name, run.results["lr"]) for run in old] == [("optimizer.lr=0.1", 0.1), ("optimizer.lr=0.2", 0.2)]
    project.edit("train.py", "lr: float = 0.1", "lr: float = 0.1\n    betas: tuple[float, float] = (0.9, 0.99)")
    assert [run.id for run in project.inline()] == [run.id for run in old]


def test_a_short_trial_does_not_count_as_the_real_run(project):
    (trial,) = project.function(SMALL).inline(set={"steps": 2}).runs
    assert (trial.name, trial.step, project.only().state) == ("steps=2", 2, "pending")
    (real,) = project.inline().runs
    assert real.step == 3
    assert [run.id for run in project.runs(all=True)] == [real.id, trial.id]


def test_a_trial_at_a_point_of_the_grid_is_that_point(project):
    project.function(SMALL, "grid.lr = [0.1, 0.2]").inline(set={"lr": 0.2})
    assert [run.state for run in project.runs(all=True)] == ["pending", "done"]
    assert "no run is paused" in project.cli("resume", "c.toml").stderr


def test_another_rate_under_the_same_name_is_another_run(project):
    project.function(SMALL, "experiments.main.config.lr = 0.1").inline()
    (run,) = project.function(SMALL, "experiments.main.config.lr = 0.3").inline().runs
    assert run.results["score"] == 0.6


def test_the_content_of_an_input_is_part_of_identity(project):
    project.function(SMALL, 'inputs = ["data"]')
    ids = []
    for text in ("a,1", "a,2", "a,1"):
        project.write("data/labels.csv", text)
        ids.append(project.inline().runs[0].id)
    assert ids[0] == ids[2] != ids[1]


def test_the_goal_is_part_of_identity_only_with_patience(project):
    tops = ['goal = "max a"', 'goal = "min a"', 'goal = "max a"\npatience = 2', 'goal = "min a"\npatience = 2']
    ids = [project.function(SMALL, top).inline(dry_run=True).runs[0].id for top in tops]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3


def test_experiments_with_one_config_share_their_run(project, capsys):
    project.function(SMALL, "[experiments.a]\n[experiments.b]\nconfig.lr = 0.1").inline()
    assert len(project.trained()) == 3
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()[2:]] == [["a", "1/1"], ["b", "1/1"]]


def test_a_comment_changes_nothing_and_logic_marks_finished_runs_stale(project):
    (first,) = project.function(SMALL).inline().runs
    project.edit("train.py", "# A comment.", '"""A docstring."""\n\n    # Another.')
    assert not project.only().stale
    project.edit("train.py", "* 2", "* 3")
    assert project.only().stale
    project.trained()
    (kept,) = project.inline().runs
    assert (kept.stale, kept.results, project.trained()) == (True, first.results, [])

    assert not project.inline(stale="accept").runs[0].stale
    assert project.trained() == []
    project.edit("train.py", "* 3", "* 5")
    assert project.only().stale
    (again,) = project.inline(stale="rerun").runs
    assert (again.id, again.stale, again.results["score"]) == (first.id, False, 0.5)


def test_a_module_that_a_librarys_import_hook_loads_counts_too(project, monkeypatch):
    class Rewriting(SourceFileLoader):
        def get_code(self, name):
            return compile(self.get_source(name) + " + 10", self.path, "exec")

    project.write("lib/late.py", "VALUE = 1")
    folder = str(project.root / "lib")
    monkeypatch.setitem(sys.path_importer_cache, folder, FileFinder(folder, (Rewriting, [".py"])))
    project.function("def train(run):\n    from lib import late\n    return {'value': late.VALUE}").inline()
    assert (project.only().results, project.only().stale) == ({"value": 11}, False)
    project.write("lib/late.py", "VALUE = 2")
    assert project.only().stale


def test_a_librarys_import_hook_never_runs_the_bytecode_of_older_source(project, monkeypatch):
    folder, caching = str(project.root / "lib"), type("Caching", (SourceFileLoader,), {})
    monkeypatch.setitem(sys.path_importer_cache, folder, FileFinder(folder, (caching, [".py"])))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    project.function("def train(run):\n    from lib import late\n    return {'value': late.VALUE}")
    for value in (1, 2):
        os.utime(project.write("lib/late.py", f"VALUE = {value}"), (1000, 1000))
        assert project.inline(stale="rerun").runs[0].results == {"value": value}


def test_a_module_that_the_function_imports_late_counts_as_its_code(project):
    project.write("lib/late.py", "VALUE = 1")
    project.write("unused.py", "VALUE = 1")
    project.function("def train(run):\n    from lib import late\n    return {'value': late.VALUE}").inline()
    project.write("unused.py", "VALUE = 2")
    assert not project.only().stale
    project.write("lib/late.py", "VALUE = 2")
    assert project.only().stale
    assert project.inline(stale="rerun").runs[0].results == {"value": 2}


def test_mending_a_crash_does_not_leave_the_run_stale(project):
    project.function(SMALL.replace("run.config.lr * 2", "1 / 0"), "retries = 0").inline()
    (run,) = project.function(SMALL, "retries = 0").inline().runs
    assert (run.state, run.stale) == ("done", False)


def test_an_edit_during_a_campaign_is_never_mixed_in_silently(project):
    project.function(SMALL, "seeds = [0, 1]")
    driver = project.start("--slots", "1", faults={"2@0": "gate"})
    project.at(2)
    project.edit("train.py", "* 2", "* 5")
    project.release(2)
    output = driver.wait()
    assert [(run.results["score"], run.stale) for run in project.runs()] == [(0.2, True), (0.5, False)]
    assert "1 run used code or data that has since changed: train" in output


SELECTABLE = """
    folds = 3
    seeds = [0, 1]
    [experiments.wide]
    groups = ["main"]
    config.lr = 1
    [experiments.deep]
    groups = ["main", "extra"]
    config.lr = 2
    seeds = [7]
    folds = [0, 2]
    [experiments.tiny]
"""


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--folds", "99"], "there is no fold 99. Its folds: 0, 1, 2."),
        (["--seeds", "0", "3"], "there is no seed 3. Its seeds: 0, 1, 7."),
        (["--exp", "wdie"], 'Its experiments: deep, tiny, wide. Did you mean "wide"?'),
        (["--groups", "mian"], 'Its tags: extra, main. Did you mean "main"?'),
        (["--groups", "lr=1"], "For one point of the grid, pass --set lr=1."),
        (["--exp", "deep", "--folds", "1"], "no run matches all of these flags"),
    ],
)
def test_a_selection_that_matches_nothing_exits_2_and_lists_what_exists(project, flags, said):
    assert said in project.function(SMALL, SELECTABLE).run(*flags, status=2).stderr
    assert not (project.root / "runs").exists()


def test_selection_flags_narrow_the_work_but_not_the_stored_plan(project):
    project.function(SMALL, SELECTABLE).run("--groups", "main", "--folds", "0", "2", "--seeds", "1", "7")
    runs = json.loads(project.cli("status", "c.toml", "--json").stdout)["runs"]
    done = [run["name"] for run in runs if run["state"] == "done"]
    assert done == ["wide,fold=0,seed=1", "wide,fold=2,seed=1", "deep,fold=0", "deep,fold=2"]
    assert len(runs) == 14


def test_seed_0_is_the_same_last_in_a_parallel_campaign_as_alone(project, straight):
    project.f("seeds = [3, 2, 1, 0]").run("--slots", "2")
    assert bits(project.runs()[-1]) == straight()
    assert len({run.digest for run in project.runs()}) == 4


def test_force_sets_the_old_result_aside(project):
    (old,) = project.f().inline().runs
    checkpoint = old.checkpoints[-1].read_bytes()
    project.trained()
    project.inline(force=True)
    assert len(project.trained()) == 65
    (aside,) = project.root.glob("runs/c/set-aside/*/attempts/0001/checkpoints/*final*")
    assert aside.read_bytes() == checkpoint


def test_force_refuses_a_run_that_is_running(project):
    driver = project.function(SMALL).start(faults={2: "gate"})
    project.at(2)
    with pytest.raises(perdure.BadInput, match="while it is running"):
        project.inline(force=True)
    project.release(2)
    driver.wait()


def test_four_drivers_and_a_status_loop_do_each_run_once(project):
    project.function(SMALL, f"seeds = {list(range(24))}")
    drivers = [project.start(faults={"pace": 0.1}) for _ in range(4)]

    def all_have_left():
        json.loads(project.cli("status", "c.toml", "--json").stdout)
        return all(driver.process.poll() is not None for driver in drivers)

    until(all_have_left, 200)
    outputs = [driver.wait() for driver in drivers]
    assert sum("started" in output for output in outputs) > 1
    assert sorted(project.trained()) == sorted((run.id, step) for run in project.runs() for step in (1, 2, 3))
    assert [(run.state, run.attempts) for run in project.runs()] == [("done", 1)] * 24


def test_a_dry_run_shows_the_settings_in_which_runs_differ(project):
    top = f"""
        config = {{ same = 1, nested = {{ lr = 0.1, kind = "a" }} }}
        experiments.short = {{}}
        experiments.long.config = {{ nested.lr = 0.2, note = "{"x" * 100}end" }}
        """
    lines = project.function("def train(run): pass", textwrap.dedent(top)).run("--dry-run").stdout.splitlines()
    assert [line.split()[3:] for line in lines[:3]] == [
        ["nested.lr", "note"],
        ["0.1", "-"],
        ["0.2", f"{'x' * 18}...{'x' * 16}end"],
    ]
