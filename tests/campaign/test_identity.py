"""A result is reused only if all that made it is unchanged."""

import os
import shutil
import sys

import pytest

import perdure

READER = """
    from pathlib import Path
    def train(run):
        state = {"sum": 0}
        for step in run.steps(6, state=state):
            happen(step, run)
            state["sum"] += int(Path("data.txt").read_text())
        return state
    """


def test_one_id_has_one_folder_whatever_it_is_called(project):
    source = "def train(run):\n    for step in run.steps(3): happen(step, run)"
    project.function(source, "grid.a = [1, 2]\ngrid.b = [1, 2]")
    driver = project.start("--set", "a=1", "--slots", "1", faults={1: "gate"})
    project.at(1)
    project.cli("pause", "c.toml", "a=1,b=2")
    project.release(1)
    driver.wait(1)
    assert [run.state for run in project.runs()] == ["done", "paused", "pending", "pending"]
    assert len(list(project.root.glob("runs/c/*/spec.json"))) == 2


def test_of_two_folders_for_one_id_the_one_that_has_got_further_counts(project):
    project.write("c.toml", 'command = ["true"]')
    run = project.done_inline()
    for label in ("a", "z"):
        twin = shutil.copytree(run.folder.parent, run.folder.parent.with_name(f"{label}-{run.id}"))
        shutil.rmtree(twin / "attempts/0001")
    assert (project.only().state, project.only().folder) == ("done", run.folder)


def test_an_input_too_large_to_check_at_each_save_makes_the_run_stale_if_it_was_edited(project):
    slow = "import perdure.worker.inputs as watch; watch.QUICK_SECONDS, watch.SHARE = 0, 1e-9\n"
    project.function(READER, 'inputs = ["data.txt"]\ncheckpoints.every = 1')
    project.write("train.py", slow + (project.root / "train.py").read_text())
    project.write("data.txt", "1")
    driver = project.start(faults={4: "gate"})
    project.at(4)
    project.saved(3)
    project.write("data.txt", "2")
    project.release(4)
    assert 'the input "data.txt" has changed' in driver.wait(1)
    project.write("data.txt", "1")
    project.run()
    assert project.only().stale


@pytest.mark.parametrize("every", [1, 100])
def test_an_input_that_is_edited_under_a_driver_gives_no_result_under_the_old_id(project, every):
    project.function(READER, f'inputs = ["data.txt"]\nseeds = [0, 1]\ncheckpoints.every = {every}')
    project.write("data.txt", "1")
    driver = project.start("--slots", "1", faults={3: "gate"})
    project.at(3)
    project.write("data.txt", "2")
    project.release(3)
    assert 'the input "data.txt" has changed' in driver.wait(1)
    assert [(run.state, run.cause) for run in project.runs()] == [("failed", "config")] * 2
    project.write("data.txt", "1")
    assert [run.results for run in project.inline()] == [{"sum": 6}] * 2


def test_an_input_that_is_only_touched_changes_nothing(project):
    project.write("data/a.txt", "1")
    project.write("c.toml", 'command = ["touch", "data/a.txt", "data/.DS_Store"]\ninputs = ["data"]\nseeds = [0, 1]')
    assert [(run.state, run.stale) for run in project.inline()] == [("done", False)] * 2


def test_a_fork_after_an_edit_of_the_inputs_is_a_new_one_on_the_new_data(project):
    project.function(READER, 'inputs = ["data.txt"]\ncheckpoints = { every = 2, keep = 9 }').write("data.txt", "1")
    campaign = project.inline()
    parent = campaign.runs[0].id
    old, unfinished = campaign.fork(parent, at=4), campaign.fork(parent, at=2, train=False)
    project.write("data.txt", "10")
    new = campaign.fork(parent, at=4)
    assert (old.results, new.results) == ({"sum": 6}, {"sum": 24})
    with pytest.raises(perdure.BadInput, match=r"cannot be replayed up to 3.* fork at a checkpoint: 2, 4, 6"):
        campaign.fork(parent, at=3)
    (anew,) = project.inline()
    assert perdure.load(project.file)[unfinished.id].state == "pending"
    assert perdure.load(project.file).fork(anew.id, at=4).results == {"sum": 60}


@pytest.mark.parametrize(
    ("name", "is_stale"),
    [(".zarray", True), (".meta/new", True), ("inner/.new", True), (".DS_Store", False), (".git/HEAD", False)],
)
def test_a_hidden_file_in_an_input_makes_a_run_stale_unless_it_is_clutter(project, name, is_stale):
    project.write("data/.zarray", "1")
    project.write("c.toml", 'command = ["true"]\ninputs = ["data"]')
    before = project.done_inline()
    project.write(f"data/{name}", "2")
    assert [(run.id, run.stale) for run in project.inline()] == [(before.id, is_stale)]
    assert not project.inline(stale="accept").runs[0].stale


def test_a_reordered_table_makes_a_run_stale_and_reordered_settings_do_not(project):
    source = "def train(run): return {'first': list(run.config.steps)[0]}"
    before = project.function(source, "[config]\na = 1\nsteps = { scale = 2, add = 1 }").done_inline()
    assert not project.function(source, "[config]\nsteps = { scale = 2, add = 1 }\na = 1").done_inline().stale
    project.function(source, "[config]\na = 1\nsteps = { add = 1, scale = 2 }")
    assert "has since changed: the order of the table steps" in project.run().stderr
    assert (project.only().id, project.only().stale) == (before.id, True)
    assert [(run.results, run.stale) for run in project.inline(stale="rerun")] == [({"first": "add"}, False)]


def test_a_value_that_is_set_keeps_its_tables_order(project):
    project.function("def train(run): return 1", "grid.model.depth = [1, 2]\ngrid.model.width = [1, 2]")
    project.inline(set={"model.depth": 1})
    assert [run.stale for run in project.inline()] == [False] * 4


@pytest.mark.parametrize(
    "loading",
    [
        "u = importlib.util; s = u.spec_from_file_location('h', PATH); s.loader.exec_module(u.module_from_spec(s))",
        "runpy.run_path(PATH)",
        "exec(open(PATH).read())",
        "exec(compile(Path(PATH).read_bytes(), PATH, 'exec'))",
        "subprocess.run([sys.executable, PATH]); subprocess.run(['cat', 'only_read.py'])",
    ],
)
@pytest.mark.parametrize("place", ["lib/h.py", "../h.py"])
def test_code_counts_however_it_was_loaded(project, loading, place):
    header = f"import importlib.util, runpy, subprocess, sys\nfrom pathlib import Path\nPATH = {place!r}\n"
    project.function(f"{header}def train(run):\n    Path('only_read.py').read_text(); exec('1')\n    {loading}")
    project.write(place, "K = 1\n")
    project.write("only_read.py", "K = 2\n")
    project.done_inline()
    project.write("only_read.py", "K = 3\n")
    project.write(place, "K = 1  # The same.\n")
    assert not project.only().stale
    project.write(place, "K = 22\n")
    assert project.only().stale


@pytest.mark.parametrize(
    "command", ['["sh", "bin/job.sh"]', '["sh", "-c", "PYTHON fit.py"]', '["PYTHON", "-m", "fit"]']
)
def test_what_a_commands_script_imports_counts(project, command):
    project.write("c.toml", f"command = {command}".replace("PYTHON", sys.executable))
    project.write("bin/job.sh", f"{sys.executable} fit.py")
    project.write("fit.py", "from models import small")
    project.write("models/__init__.py", "")
    project.write("models/small.py", "from . import layers")
    for name in ("layers", "unused"):
        project.write(f"models/{name}.py", "K = 1")
    project.done_inline()
    project.write("models/unused.py", "K = 2")
    assert not project.only().stale
    project.write("models/layers.py", "K = 2")
    assert project.only().stale


@pytest.mark.parametrize(
    "line",
    [
        "cd src; sh fit.sh",
        'SRC=src; sh "$SRC/fit.sh"',
        'sh "$(dirname "$0")/src/fit.sh"',
        'sh "$PWD/src/fit.sh"',
        "./src/go",
    ],
)
def test_a_script_counts_wherever_a_wrapper_finds_it(project, line):
    project.write("c.toml", 'command = ["sh", "job.sh"]')
    project.write("job.sh", line)
    project.write("src/go", "#!/bin/sh\nsh src/fit.sh").chmod(0o755)
    project.write("src/fit.sh", "true")
    assert not project.done_inline().stale
    project.write("src/fit.sh", "true again")
    assert project.only().stale


@pytest.mark.parametrize("name", ["data/.hidden", "part.sh"])
def test_an_edit_while_a_run_trains_counts_even_once_it_is_undone(project, name):
    project.write("c.toml", 'command = ["sh", "job.sh"]\ninputs = ["data"]')
    project.write("job.sh", f"echo K=2 > {name}; . ./part.sh")
    for each in ("data/.hidden", "part.sh"):
        project.write(each, "K=1")
    project.done_inline()
    project.write(name, "K=1")
    assert project.done_inline().stale


def test_a_run_that_averages_over_a_campaign_is_stale_once_that_has_more_runs(project):
    teacher = project.write("teacher.toml", 'command = ["true"]\nseeds = [0, 1]')
    perdure.run_campaign(teacher, inline=True)
    assert not project.function("def train(run): return len(perdure.load('teacher.toml').runs)").done_inline().stale
    project.edit("teacher.toml", "[0, 1]", "[0, 1, 2]")
    perdure.run_campaign(teacher, inline=True)
    assert project.only().stale


@pytest.mark.parametrize("student", ['train = "student.py:train"', f'command = ["{sys.executable}", "student.py"]'])
def test_a_run_is_stale_once_one_that_it_read_is_trained_anew(project, student):
    teacher = project.write("teacher.toml", 'command = ["true"]\nseeds = [0, 1]\nconfig.size = 1')
    project.write("student.py", "import perdure\nREAD = perdure.load('teacher.toml')['seed=0']\ndef train(run): pass")
    project.write("c.toml", student)
    perdure.run_campaign(teacher, inline=True)
    project.done_inline()
    perdure.run_campaign(teacher, inline=True, force=True, seeds=[1])
    assert not project.only().stale
    perdure.run_campaign(teacher, inline=True, force=True, seeds=[0])
    assert f"has since changed: the run seed=0 in {os.path.join('runs', 'teacher')}" in project.run().stderr
    assert not project.inline(stale="rerun").runs[0].stale
    project.edit("teacher.toml", "size = 1", "size = 2")
    perdure.run_campaign(teacher, inline=True)
    assert project.only().stale


def test_a_file_that_is_required_later_is_required_of_old_runs_too(project):
    project.write("c.toml", 'command = ["touch", "{folder}/a", "{folder}/b"]\nrequire = ["a"]')
    (project.done_inline().folder / "a").unlink()
    project.edit("c.toml", '["a"]', '["a", "b"]')
    assert "a is gone from its folder" in project.run().stderr
    project.edit("c.toml", '["a", "b"]', '["a", "c"]')
    assert 'it did not write c, which "require" now lists' in project.run(status=1).stderr
    project.edit("c.toml", '["a", "c"]', '["a"]')
    assert (project.done_inline().attempts, project.only().state) == (1, "done")


def test_a_folder_that_another_file_has_run_in_says_so(project):
    project.write("c.toml", 'command = ["true"]')
    project.write("c.v2", 'command = ["true", "again"]')
    project.cli("run", "c.v2")
    assert "was last run from c.v2" in project.cli("status", "c.toml").stderr
    assert project.cli("status", "c.v2").stderr == ""


def test_values_that_are_written_alike_get_names_of_their_own(project):
    project.write("c.toml", 'command = ["true"]\ngrid.v = [1, "1"]\ngrid.w = ["a", "b"]')
    campaign = project.inline()
    assert [run.name for run in campaign][1:3] == ["v=1,w=b", 'v="1",w=a']
    assert campaign['v="1",w=a'].config == {"v": "1", "w": "a"}


def test_a_module_that_is_edited_between_two_runs_of_one_command_makes_only_the_first_stale(project):
    project.write("late.py", "VALUE = 1\n")
    source = """
        def train(run):
            import late, pathlib
            pathlib.Path("late.py").write_text("VALUE = 2\\n")
            return {"value": late.VALUE}
        """
    project.function(source, "seeds = [0, 1, 2]").run("--slots", "1")
    assert [(run.results["value"], run.stale) for run in project.runs()] == [(1, True), (2, False), (2, False)]
