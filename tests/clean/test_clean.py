"""`perdure clean`."""

import os
import pty
import shutil
import subprocess
import sys

import pytest
import torch

import perdure
from harness import PERDURE, Project, bits

EVERYTHING = ["--checkpoints", "--windows", "--leftovers", "--set-aside", "--outside", "--forks", "--yes"]
#: Runs the command line, and is killed just before its nth change to the disk.
KILLED = """
import itertools, os, sys
from perdure.cli.app import main
changes, last = itertools.count(1), int(sys.argv.pop(1))
events = "os.remove", "os.rename", "os.rmdir"
sys.addaudithook(lambda event, _: event in events and next(changes) == last and os._exit(9))
main()
"""


def names_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def kept_of(runs):
    weights = [[each.tolist() for which in ("last", "best") for each in run.weights(which).values()] for run in runs]
    return [(bits(run), run.evaluation, run.episodes(), run.warnings) for run in runs], weights


@pytest.fixture(scope="module")
def cluttered(tmp_path_factory):
    """Two runs, with a set-aside one, one of --set and a fork."""
    project = Project(tmp_path_factory.mktemp("clean") / "project").judged(
        "window = 0.25", "seeds = [0, 1]\nconfig.steps = 12"
    )
    project.inline()
    project.inline(force=True, seeds=[0])
    project.run("--set", "tag=1", "--seeds", "0")
    perdure.load(project.file).fork("seed=0", {"lr": 0.5}, at=8)
    return project


@pytest.fixture
def copy(cluttered, project):
    shutil.copytree(cluttered.root, project.root, dirs_exist_ok=True)
    return project


def test_it_shows_and_asks_before_it_deletes(copy):
    before = names_in(runs := copy.root / "runs")
    shown = copy.cli("clean", "c.toml").stdout
    assert all(
        text in shown for text in ("--checkpoints", "--windows", "--set-aside", "--outside", "the stored source")
    )
    assert "Pass --yes" in copy.cli("clean", "c.toml", "--windows", status=2).stderr
    told = copy.cli("clean", "c.toml", *EVERYTHING, "--dry-run").stdout
    assert all(text in told for text in ("Would delete", "--fill-missing", "tag=1", "lost permanently"))
    assert names_in(runs) == before

    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\ny\nn\nn\nn\n")
    subprocess.run([*PERDURE, "clean", "c.toml"], cwd=copy.root, stdin=terminal, check=True, timeout=60)
    os.close(keyboard), os.close(terminal)
    assert {path.parent.name for path in before - names_in(runs)} == {"window"}


def test_results_and_weights_stay_and_what_it_says_can_still_be_done_works(copy):
    before, everything = kept_of(copy.runs()), {run.name for run in copy.runs(all=True)}
    assert "Freed" in copy.cli("clean", "c.toml", "--yes").stdout
    assert {run.name for run in copy.runs(all=True)} == everything
    assert [len(run.checkpoints) for run in copy.runs(all=True)] == [1] * 4
    assert not list(copy.root.glob("runs/c/*/attempts/*/window/*"))
    copy.cli("clean", "c.toml", "--outside", "--set-aside", "--yes")
    assert [run.name for run in copy.runs(all=True)] == ["seed=0", "seed=1", "seed=0@8,lr=0.5"]
    assert not list((copy.root / "runs/c/set-aside").iterdir())
    assert kept_of(copy.runs()) == before

    copy.trained()
    assert copy.inline().complete
    assert copy.trained() == []
    fork = perdure.load(copy.file, all=True)["seed=0@8"]
    copy.cli("clean", "c.toml", "--forks", "--yes")
    assert perdure.load(copy.file).fork("seed=0", {"lr": 0.5}, at=8).digest == fork.digest
    copy.cli("eval", "c.toml", "--force", "--fill-missing")
    assert kept_of(copy.runs()) == before


def test_a_kill_at_any_moment_loses_nothing_that_stays_and_leaves_no_half_of_a_run(cluttered, copy):
    before = kept_of(copy.runs())
    others = {run.id: bits(run) for run in copy.runs(all=True)}
    whole = shutil.copytree(cluttered.root, copy.root.parent / "whole")
    copy.cli("clean", "c.toml", *EVERYTHING, cwd=whole)
    kills = 0
    # The point moves on, since each start first deletes what the last one left.
    while (
        subprocess.run(
            [sys.executable, "-c", KILLED, str(2 + 3 * kills), "clean", "c.toml", *EVERYTHING], cwd=copy.root
        ).returncode
        == 9
    ):
        kills += 1
        assert kept_of(copy.runs()) == before
        assert all(bits(run) == others[run.id] for run in copy.runs(all=True))
    copy.cli("clean", "c.toml", *EVERYTHING)
    assert kills > 4
    assert names_in(copy.root / "runs") == names_in(whole / "runs")


def test_it_is_safe_beside_a_running_driver(copy, cluttered):
    driver = copy.start("--set", "tag=1", "--slots", "1", faults={10: "gate"})
    copy.at(10)
    told = copy.cli("clean", "c.toml", *EVERYTHING).stdout
    assert "the campaign is running" in told
    copy.release(10)
    driver.wait()
    runs = perdure.load(copy.file, all=True)
    assert [runs[f"tag=1,seed={seed}"].digest for seed in (0, 1)] == [run.digest for run in cluttered.runs()]
    assert runs["tag=1,seed=1"].evaluation["state"] == "done"


def test_what_a_mirror_or_an_edited_campaign_still_needs_stays(copy):
    before = names_in(runs := copy.root / "runs")
    copy.edit("c.toml", "seeds = [0, 1]", "seeds = [0, 1]\ngrid.tag = [0, 1]")
    assert "has been edited" in copy.cli("clean", "c.toml", "--windows", "--outside", "--yes").stdout
    copy.write("runs/c/mirror/hub/standing.json", '{"target": "you/study"}')
    assert "the Hub is behind" in copy.cli("clean", "c.toml", "--checkpoints", "--yes").stdout
    assert before <= names_in(runs)


def test_the_checkpoint_of_a_planned_fork_and_frozen_weights_stay(project):
    project.tuned(tables='[experiments.base]\n[experiments.late]\nfork = { from = "base", at = [4], steps = 2 }\n')
    (run,) = project.inline(exp=["base"])
    weights = run.weights()
    project.cli("clean", "c.toml", "--yes")
    run = project.runs()[0]
    assert [path.name[:9] for path in run.checkpoints] == ["000000004", f"{run.step:09d}"]
    assert all(torch.equal(tensor, weights[name]) for name, tensor in run.weights().items())
