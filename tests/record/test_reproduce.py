"""`perdure source` and `perdure reproduce`."""

import shutil
import subprocess
import sys
import time
from importlib.metadata import version

import perdure
from harness import Project

SCRIPT = """
    import json, pathlib, sys, time
    import numpy as np, torch
    import perdure
    from lib.scale import SCALE
    here = pathlib.Path(__file__).parent
    rate = json.loads((here / "settings.json").read_text())["rate"] * SCALE
    torch.manual_seed(int(sys.argv[2]))
    x = torch.from_numpy(np.load("data/x.npy"))
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for epoch in perdure.loop(range(6)):
        optimizer.zero_grad()
        (loss := (model(x) - torch.randn(1)).square().mean()).backward()
        optimizer.step()
        perdure.log(loss=loss)
    torch.save(model.state_dict(), "model.pt")
    pathlib.Path("data/note.txt").write_text(str(time.time()))
"""


def state_of(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def moved_away(project, name="c"):
    """The folder of runs alone, with the checkout deleted."""
    kept = shutil.move(project.root / "runs" / name, project.root.parent / "kept")
    shutil.rmtree(project.root)
    return Project(project.root.parent / "elsewhere"), kept


def test_a_steered_and_resumed_run_is_reproduced_from_the_folder_of_runs_alone(project, git):
    project.judged(top="config.steps = 20")
    git("add", ".")
    git("commit", "-qm", "first")
    commit = git("rev-parse", "HEAD")
    project.inline(pause_after=6)
    campaign = perdure.load(project.file)
    campaign.steer(project.only().id, {"lr": 0.02})
    campaign.resume(project.only().id)
    run = project.done_inline()
    before = {name: (project.root / name).read_text() for name in ("c.toml", "f.py", "faults.py", "judge.py")}
    project.edit("f.py", "Dropout(0.2)", "Dropout(0.5)")
    elsewhere, kept = moved_away(project)
    untouched = state_of(kept)

    told = elsewhere.cli("reproduce", kept).stdout
    assert told.splitlines() == [
        f"{run.name} was trained from commit {commit}.",
        "The packages, inputs and hardware here match the run's record.",
        "Training it again, with the same steering.",
        f"{run.name} is reproduced: its digest is {run.digest} again.",
    ]
    assert "reproduced up to step 9: its rows are" in elsewhere.cli("reproduce", kept, "--steps", 9).stdout
    elsewhere.cli("source", kept, run.id, "-o", "out")
    out = elsewhere.root / "out"
    assert {path.name: path.read_text() for path in out.iterdir() if path.suffix != ".txt"} == before
    assert f"torch=={version('torch')}\n" in (out / "requirements.txt").read_text()
    assert "already exists" in elsewhere.cli("source", kept, "-o", "out", status=2).stderr
    assert state_of(kept) == untouched
    assert not project.root.exists()


def test_each_step_of_a_run_and_of_its_fork_is_trained_with_the_code_that_it_had(project):
    project.f("config.steps = 14").inline(pause_after=6)
    project.edit("f.py", "uniform(0.9, 1.1)", "uniform(0.5, 1.5)")
    assert "up to step 6: its rows and state are the same" in project.cli("reproduce", "c.toml").stdout
    perdure.load(project.file).resume(project.only().id)
    run = project.done_inline()
    project.edit("f.py", "uniform(0.5, 1.5)", "uniform(0.7, 1.3)")
    fork = perdure.load(project.file).fork(run.id, {"lr": 0.03}, at=12)
    project.edit("f.py", "uniform(0.7, 1.3)", "uniform(0.0, 1.0)")
    assert f"digest is {fork.digest} again" in project.cli("reproduce", "c.toml", fork.id).stdout
    assert "Pass --step 1 to get it" in project.cli("source", "c.toml", "-o", "last").stdout
    project.cli("source", "c.toml", "-o", "first", "--step", 6)
    assert "uniform(0.9, 1.1)" in (project.root / "first/f.py").read_text()
    assert "uniform(0.5, 1.5)" in (project.root / "last/f.py").read_text()


def test_it_says_first_what_differs_and_then_where_the_run_does(project):
    source = """
        def train(run):
            model, scale = torch.nn.Linear(1, 1), float(open("data/scale.txt").read())
            for step in run.steps(4, model=model):
                model.bias.data += scale * (step > 2)
                run.log(bias=model.bias)
    """
    project.write("data/scale.txt", "1")
    run = project.function(source, 'inputs = ["data"]').done_inline()
    project.write("data/scale.txt", "2")
    record = run.folder.parent / "attempts/0001/provenance.json"
    edited = record.read_text().replace('"xxhash": "', '"xxhash": "0.').replace('"processor": "', '"processor": "old ')
    record.write_text(edited)
    first, last = project.cli("reproduce", "c.toml", status=1).stdout.split("Training it again")
    assert all(text in first for text in ("input data has changed", "package xxhash was 0.", "processor was old "))
    assert "is not reproduced. Its rows first differ at step 3, in bias. Its state differs in model/bias." in last

    project.write("data/scale.txt", "1")
    shutil.copytree(project.root / "data", project.root.parent / "disk/data")
    elsewhere, kept = moved_away(project)
    assert "Cannot find data, which is in the campaign's" in elsewhere.cli("reproduce", kept, status=2).stderr
    elsewhere.cli("reproduce", kept, "--root", "../disk")
    for path in (kept / "source").iterdir():
        path.write_bytes(path.read_bytes() + b" ")
    assert "missing or damaged" in elsewhere.cli("reproduce", kept, status=1).stderr


def test_a_script_is_reproduced_with_its_settings_and_data_and_writes_nothing_of_the_users(project):
    project.write("src/train.py", SCRIPT)
    project.write("src/settings.json", '{"rate": 0.1}')
    project.write("shared/lib/scale.py", "SCALE = 1")
    project.write("data/note.txt", "")
    make = "import numpy; numpy.save('data/x.npy', numpy.ones((4, 3), 'float32'))"
    subprocess.run([sys.executable, "-c", make], cwd=project.root, check=True)
    project.environment["PYTHONPATH"] = str(project.root / "shared")
    command = [sys.executable, "src/train.py", "--seed", "3"]
    subprocess.run(command, cwd=project.root, env=project._env(None), check=True)
    (run,) = perdure.load(project.root / "src/train.py")
    assert run.provenance["command"] == command
    project.write("src/settings.json", '{"rate": 0.2}')
    project.write("shared/lib/scale.py", "SCALE = 5")
    assert '+{"rate": 0.2}' in project.cli("status", "src/train.py", "--diff").stdout
    untouched = state_of(project.root)
    assert f"digest is {run.digest} again" in project.cli("reproduce", "src/train.py").stdout
    assert state_of(project.root) == untouched
    project.cli("source", "src/train.py", "-o", "out")
    assert (project.root / "out/shared/lib/scale.py").read_text() == "SCALE = 1"
    assert (project.root / "out/src/settings.json").read_text() == '{"rate": 0.1}'


def test_a_command_without_a_loop_finds_data_that_perdure_never_saw_it_read(project):
    project.write(
        "go.sh", '#!/bin/sh\necho "{\\"n\\": $(cat data/n)}" > "$1/results.json"\ndate +%N > data/last\n'
    ).chmod(0o755)
    project.write("c.toml", 'command = ["./go.sh", "{folder}"]')
    project.write("data/n", "7")
    time.sleep(3.2)  # A file that is not clearly older than the run may be one of its outputs.
    project.run()
    project.edit("go.sh", "cat data/n", "echo 8")
    untouched = state_of(project.root)
    assert "no digest, but its rows and results are the same" in project.cli("reproduce", "c.toml").stdout
    assert state_of(project.root) == untouched
    project.write("data/n", "9")
    assert "--data" in project.cli("reproduce", "c.toml", status=1).stdout
    assert "results differ in n" in project.cli("reproduce", "c.toml", "--data", "data/n", status=1).stdout


def test_a_run_of_a_notebooks_function_and_one_that_comes_after_it_are_reproduced(project):
    source = """
        import torch, perdure
        x = torch.arange(300.0)
        def train(run):
            model = torch.nn.Linear(300, 1)
            if run.parent:
                model.load_state_dict(run.parent.weights())
            for step in run.steps(3, model=model):
                model.weight.data += x * torch.rand(1)
        if __name__ == "__main__":
            perdure.run_campaign({"train": train, "experiments": {"a": {}, "b": {"after": "a"}}}, dir="runs/c")
    """
    subprocess.run([sys.executable, project.write("study.py", source)], cwd=project.root, check=True)
    elsewhere, kept = moved_away(project)
    assert "b is reproduced" in elsewhere.cli("reproduce", kept, "b").stdout
    assert "nothing to compare" in elsewhere.cli("reproduce", kept, "b", "--steps", 1, status=2).stderr
