"""What every engine must do, with the same campaign file."""

import json
import shutil
import signal

import pytest

import perdure
from harness import PROGRAMS, bits, until

pytestmark = pytest.mark.services

TOP = 'ray.env = ["FAULTS"]\nslurm.pack = 2\n'


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("local", "slurm", "ray")])
def engine(request):
    if request.param != "local":
        request.getfixturevalue(request.param)
    return ["--engine", request.param]


def test_runs_that_are_killed_fail_and_hang_end_with_the_same_bits_and_windows(project, engine, straight):
    project.judged(top=TOP + 'seeds = [0, 1]\ntimeout = "4s"\nretries = 2')
    faults = {"10@0": "SIGKILL", "21@0": "SIGTERM", "30@0": "raise", "40@1": "hang", "eval-62": "SIGKILL"}
    project.run(*engine, faults=faults)
    runs, expected = project.runs(), project.inline(dir=project.root / "alone").runs
    assert [run.attempts for run in runs] == [4, 2]
    assert [(bits(run), run.episodes()) for run in runs] == [(bits(run), run.episodes()) for run in expected]
    assert bits(runs[0]) == straight()
    assert "in happen" in project.cli("logs", "c.toml", "seed=1").stdout, "the stacks of the hang"


def test_a_command_that_fails_is_retried_named_and_the_only_one_run_again(project, engine):
    command = ["sh", "-c", "printf $0 >>calls; test $0 = 0 -o -e ok", "{seed}"]
    project.write("c.toml", f"command = {json.dumps(command)}\nseeds = [0, 1]\n{TOP}")
    assert "seed=1 failed: the command exited with status 1" in project.run(*engine, status=1).stderr
    project.write("ok", "")
    project.run(*engine)
    project.run(*engine)
    assert sorted((project.root / "calls").read_text()) == ["0", "1", "1", "1"]


def test_a_run_is_steered_paused_and_resumed_and_a_signal_to_the_driver_loses_nothing(project, engine):
    driver = project.f(TOP).start(*engine, faults={5: "gate", "pace": 0.1})
    project.at(5)
    project.release(5)
    step = int(project.cli("steer", "c.toml", "default", "lr=0.02").stdout.split()[-1])
    project.cli("pause", "c.toml")
    assert "1 paused" in driver.wait(1)
    project.cli("resume", "c.toml")
    driver = project.start(*engine, faults={"pace": 0.05})
    until(lambda: project.only().state == "running" and project.only().step > step + 8)
    driver.process.send_signal(signal.SIGTERM)
    driver.wait(143)
    project.run(*engine)

    alone = project.root / "alone"
    campaign = project.inline(dir=alone, pause_after=step - 1)
    campaign.steer("default", {"lr": 0.02})
    campaign.resume("default")
    assert bits(project.only()) == bits(project.inline(dir=alone).runs[0])


def test_a_run_of_two_processes_has_the_same_bits(project, engine):
    project.f(TOP + "resources.processes = 2")
    shutil.copy(PROGRAMS / "ranked.py", project.root)
    project.edit("c.toml", "f.py", "ranked.py")
    project.run(*engine)
    assert bits(project.only()) == bits(perdure.run_campaign(project.file, inline=True, dir=project.root / "b").runs[0])
