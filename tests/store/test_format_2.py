"""Folders that format 2 wrote must open and resume in every later version. Never regenerate the fixture.

Its runs have frozen weights, a stream, a plain object and media, and are stopped part of the way.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import perdure
from harness import shown

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-2"


def whole(run):
    return run.id, run.state, run.step, run.digest, run.metrics(), shown(run)


@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("stages.toml", [("done", 8), ("paused", 6), ("paused", 6)]),
        ("search.toml", [("paused", 6), ("paused", 6), ("paused", 6), ("pruned", 2)]),
        pytest.param("ranks.toml", [("paused", 6)], marks=pytest.mark.services),
    ],
)
def test_a_campaign_opens_and_resumes_to_the_results_of_an_uninterrupted_one(project, tmp_path, name, states):
    shutil.copytree(FIXTURE, project.root, dirs_exist_ok=True)
    before = perdure.load(file := project.root / name)
    assert [(run.state, run.step) for run in before] == states
    for run in before:
        assert (run.stale, run.warnings, run.provenance["packages"]["perdure"]) == (False, [], "0.2.0")
        assert torch.equal(run.weights()["base"], torch.arange(2500))
        assert run.weights()["total"][0] == run.metrics()[-1]["total"]
    project.cli("source", name, before.runs[0].id, "-o", "source")
    assert (project.root / "source/train.py").read_bytes() == (FIXTURE / "train.py").read_bytes()

    project.cli("resume", name)
    after = perdure.run_campaign(file, inline=True)
    expected = perdure.run_campaign(file, dir=tmp_path / "uninterrupted", inline=True)
    assert after.complete
    assert list(map(whole, after)) == list(map(whole, expected))
    assert all(run.resumes for run in after.runs[:3] if run.name != "base")


def test_a_script_resumes_to_the_result_of_an_uninterrupted_one(project):
    def start(**variables):
        environment = project._env(None) | variables
        return subprocess.run(
            [sys.executable, "script.py"], cwd=project.root, env=environment, capture_output=True, text=True, check=True
        )

    shutil.copytree(FIXTURE, project.root, dirs_exist_ok=True)
    resumed, expected = start(), start(PERDURE_DIR="uninterrupted")
    assert "resuming from step 5" in resumed.stderr
    assert resumed.stdout == expected.stdout != ""
    ours, theirs = (perdure.load(project.root / name).runs[0] for name in ("script.py", "uninterrupted"))
    assert whole(ours) == whole(theirs)
