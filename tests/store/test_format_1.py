"""A folder that format 1 wrote must open and resume in every later version. Never regenerate the fixture."""

import os
import shutil
from pathlib import Path

import perdure

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1"


def test_it_opens_and_resumes_to_the_results_of_a_straight_campaign(project, tmp_path):
    shutil.copytree(FIXTURE, project.root, dirs_exist_ok=True)
    for heartbeat in project.root.rglob("heartbeat"):
        os.utime(heartbeat, (0, 0))  # Git keeps no times, and the killed run's host fell silent long ago.
    before = project.runs()
    states = [("done", 10), ("failed", 8), ("interrupted", 8), ("interrupted", 6), ("pending", 0)]
    assert [(run.state, run.step) for run in before] == states
    assert before[0].weights("best")["total"].tolist() == before[0].results["best"]
    assert not any(run.stale for run in before)

    after = project.inline().runs
    straight = perdure.run_campaign(project.file, dir=tmp_path / "straight", inline=True).runs
    assert [run.id for run in after] == [run.id for run in before]
    assert [run.attempts for run in after] == [1, 2, 2, 2, 1]
    for run, expected in zip(after, straight, strict=True):
        assert (run.results, run.metrics(), run.digest) == (expected.results, expected.metrics(), expected.digest)
