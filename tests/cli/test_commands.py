import csv
import importlib.metadata
import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from harness import PERDURE, Project, until
from perdure.cli import train
from perdure.cli.app import repeat_flags

LOGGING = """
    def train(run):
        print("hello from", run.seed)
        for step in run.steps(2, model=torch.nn.Linear(1, 1)):
            happen(step, run)
            run.log({"=cmd()": -step, "loss": float("nan") if step == 1 else run.config.x})
        print("goodbye")
        return {"score": run.config.x + run.seed}
"""
CAMPAIGN = 'goal = "max score"\nseeds = [0, 2]\n[grid]\nx = [1, 3, 2]\n[experiments."a\\u001b[31m"]'


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished")).function(LOGGING, CAMPAIGN)
    project.printed = project.run()
    return project


def test_run_ends_with_a_ranked_table_and_keeps_progress_off_stdout(finished):
    rows = [line.split() for line in finished.printed.stdout.splitlines()[2:5]]
    assert [(row[0][-3:], row[1], float(row[2])) for row in rows] == [
        ("x=3", "2/2", 4),
        ("x=2", "2/2", 3),
        ("x=1", "2/2", 2),
    ]
    assert float(rows[0][4]) == pytest.approx(2**0.5, abs=0.01)
    assert finished.printed.stderr.count("\ndone ") == 6
    assert "\x1b" not in finished.printed.stdout + finished.printed.stderr + finished.cli("status", "c.toml").stdout


def test_status_json_has_the_contracts_keys(finished):
    run = json.loads(finished.cli("status", "runs/c", "--json").stdout)["runs"][1]
    expected = {"seed": 2, "fold": None, "config": {"x": 1}, "state": "done", "step": 2, "steps": 2, "pid": None}
    expected |= {"results": {"score": 3}, "stale": False, "steered": False, "error": None}
    assert expected.items() <= run.items()
    assert {"id", "name", "experiment", "seconds", "digest"} <= set(run)
    assert run["window"] == {"planned": [], "evaluated": [], "missing": []}
    (path,) = run["checkpoints"]
    assert (os.path.basename(path), os.path.isabs(path), os.path.isfile(path)) == (
        "000000002.final.safetensors",
        True,
        True,
    )


@pytest.mark.parametrize("command", [["status"], ["metrics"], ["run"]])
def test_no_command_imports_torch_in_its_own_process(finished, command):
    code = "import atexit, sys; from perdure.cli.app import main; atexit.register(lambda: print(*sys.modules)); main()"
    done = subprocess.run(
        [sys.executable, "-c", code, *command, finished.file], capture_output=True, text=True, check=True
    )
    assert not {"torch", "numpy", "train"} & set(done.stdout.splitlines()[-1].split())


def test_metrics_are_strict_json_and_inert_csv(finished):
    run = finished.runs()[0]
    lines = finished.cli("metrics", "c.toml", run.id[:6]).stdout.splitlines()
    assert json.loads(lines[0], parse_constant=pytest.fail) == {"run": run.id, "step": 1, "=cmd()": -1, "loss": "NaN"}
    rows = list(csv.reader(io.StringIO(finished.cli("metrics", "c.toml", "--format", "csv").stdout)))
    assert rows[:3] == [["run", "step", "'=cmd()", "loss"], [run.id, "1", "-1", "nan"], [run.id, "2", "-2", "1"]]
    assert len(rows) == 13


def test_a_run_is_found_by_name_id_or_unique_prefix(finished):
    campaign = perdure.load(finished.file)
    run = campaign.runs[1]
    assert campaign[run.name] == campaign[run.id] == campaign[run.id[:7]] == run
    assert campaign[f"seed=2,x=1e0,{run.name.partition(',')[0]}"] == run
    assert "The run comes before the values" in finished.cli("steer", "c.toml", "x=5", status=2).stderr
    assert finished.cli("logs", "c.toml", run.name).stdout == "hello from 2\ngoodbye\n"
    assert "could be any of" in finished.cli("logs", "c.toml", "a", status=2).stderr
    assert 'There is no run "zzz"' in finished.cli("logs", "c.toml", "zzz", status=2).stderr
    assert 'Did you mean "c.toml"?' in finished.cli("status", "cc.toml", status=2).stderr


def test_a_folder_of_runs_is_readable_away_from_its_code(project, tmp_path):
    project.function(LOGGING, CAMPAIGN).inline(dir=tmp_path / "elsewhere")
    shutil.rmtree(project.root)
    campaign = perdure.load(shutil.move(tmp_path / "elsewhere", tmp_path / "moved"))
    assert [(run.state, run.stale) for run in campaign] == [("done", False)] * 6


def test_readers_say_when_the_file_has_changed_or_was_never_run(project):
    project.function(LOGGING, CAMPAIGN)
    assert "nothing has been run" in project.cli("status", "c.toml").stderr
    project.inline(seeds=[0])
    assert project.cli("status", "c.toml").stderr == ""
    project.edit("c.toml", "[0, 2]", "[0]")
    assert "has changed since" in project.cli("status", "c.toml").stderr


def test_logs_follow_a_live_run_to_its_end(project):
    driver = project.function(LOGGING, "config.x = 1").start(faults={2: "gate"})
    worker = project.at(2)
    until(lambda: (project.only().state, project.only().pid, project.only().step) == ("running", worker.pid, 1))
    with subprocess.Popen(
        [*PERDURE, "logs", project.file, "default", "-f"], stdout=subprocess.PIPE, text=True
    ) as follower:
        assert follower.stdout.readline() == "hello from 0\n"
        project.release(2)
        assert follower.stdout.read() == "goodbye\n"
    driver.wait()


def test_a_terminal_gets_a_bar_the_totals_and_the_time_left(project):
    project.function(LOGGING, "config.x = 1")
    terminal, inside = pty.openpty()
    environment = os.environ | {"FAULTS": '{"2": "gate"}', "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*PERDURE, "run", project.file], stderr=inside, stdout=inside, env=environment) as driver:
        os.close(inside)
        shown = b""
        while b"left" not in shown:
            shown += os.read(terminal, 4096)
        project.release(2)
    os.close(terminal)
    assert driver.returncode == 0
    assert all(part in shown.decode(errors="ignore") for part in ("━", "1/2", "0/1 finished, 1 running"))


def test_flags_take_several_values():
    given = "run --seeds 0 1,2 --set=a=1 b=2 c.toml --force"
    assert (
        " ".join(repeat_flags(given.split())) == "run --seeds 0 --seeds 1 --seeds 2 --set=a=1 --set b=2 c.toml --force"
    )


def test_init_never_overwrites_an_edit(project):
    project.cli("init", "own")
    project.cli("init", "own")
    project.write("train.py", "mine")
    assert "already has train.py" in project.cli("init", "own", status=2).stderr
    assert (project.root / "train.py").read_text() == "mine"
    assert 'Did you mean "digits"?' in project.cli("init", "digit", status=2).stderr


@pytest.mark.parametrize("example", train.EXTRAS)
def test_init_gives_the_line_that_installs_what_an_example_lacks(project, monkeypatch, capsys, example):
    monkeypatch.chdir(project.root)
    extra = train.EXTRAS[example][0]
    assert extra in importlib.metadata.metadata("perdure").get_all("Provides-Extra")
    for installed in (True, False):
        monkeypatch.setattr(train, "find_spec", lambda module, found=installed: found)
        train.init(example)
        assert (f"pip install 'perdure[{extra}]'" in capsys.readouterr().err) != installed


def test_a_misspelt_goal_shows_at_the_first_run(project):
    project.function("def train(run): return {'accuracy': 1}", 'goal = "max acuracy"')
    assert re.search(r'^done .* no value for the goal, "acuracy"', project.run().stderr, re.MULTILINE)


def test_the_help_describes_every_example(project):
    described = set(project.cli("init", "--help").stdout.split())
    assert {folder.name for folder in (Path(perdure.__file__).parent / "examples").iterdir()} <= described


def test_the_own_example_learns(project, no_alarm):
    project.cli("init", "own")
    (run,) = perdure.run_campaign(project.root / "own.toml", seeds=[0], set={"steps": 300, "lr": 0.01}, inline=True)
    assert run.results["val/accuracy"] > 0.9


def test_the_wheel_holds_the_examples_and_runs_outside_the_checkout(project, request, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=request.config.rootpath,
        check=True,
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert (tmp_path / "site/perdure/py.typed").exists()
    project.environment["PYTHONPATH"] = str(tmp_path / "site")
    project.cli("init", "fashion")
    project.cli("init", "digits")
    project.cli("run", "digits.toml", "--exp", "mlp", "--folds", "0", "--set", "epochs=2")
    assert len(perdure.load(project.root / "digits.toml")) >= 20


def test_a_config_value_given_as_a_flag_is_pointed_to_set(project):
    refused = project.f().run("--batch-size", "8", status=2).stderr
    assert "No such option: --batch-size" in refused
    assert "--set batch_size=VALUE" in refused
    assert "--slots" in project.run("--slot=2", status=2).stderr
    assert not (project.root / "runs").exists()
