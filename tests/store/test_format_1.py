"""A folder that format 1 wrote must open and resume in every later version. Never regenerate the fixture."""

import itertools
import os
import random
import shutil
import statistics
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


def test_a_steered_forked_and_evaluated_campaign_opens_and_goes_on(project):
    def totals(seed, offset, gains):
        draws = random.Random(seed)
        return list(itertools.accumulate(gain * draws.getrandbits(4) + offset for gain in gains))

    shutil.copytree(FIXTURE.with_name("format-1-judged"), project.root, dirs_exist_ok=True)
    campaign = perdure.load(project.file, all=True)
    stopped, paused, fork = (campaign[name] for name in ("offset=0,seed=2", "offset=1,seed=2", "offset=1,seed=0@12"))
    assert [(run.state, run.step, run.steered) for run in (stopped, paused)] == [
        ("done", 5, True),
        ("paused", 10, True),
    ]
    assert stopped.value("score") == totals(2, 0, [1] * 5)[-1] + 0.5
    assert [row["total"] for row in fork.rows()] == totals(0, 1, [1] * 16)
    assert fork.value("score") == statistics.fmean(totals(0, 1, [1] * 16)[-4:]) + 0.5

    campaign.resume(paused.id)
    assert project.inline().complete
    run, expected = perdure.load(project.file)[paused.id], totals(2, 1, [1] * 5 + [3] * 5 + [5] * 2)
    assert [row["total"] for row in run.rows()] == expected
    assert run.value("score") == statistics.fmean(expected[-3:]) + 0.5
