"""Each kind of failure has its own name and its own treatment."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import bits
from perdure import processes


def starts(run):
    return [json.loads(path.read_text()) for path in sorted(run.folder.parent.glob("attempts/*/start.json"))]


def test_a_failure_is_retried_after_the_other_runs_from_its_last_checkpoint(project, straight):
    project.f("seeds = [0, 1]").run("--slots", "1", faults={"10@0": "raise", "30@0": "raise", "50@0": "SIGSEGV"})
    failing, other = project.runs()
    first, second, *_ = attempts = starts(failing)
    assert [start["resumed"] for start in attempts][:3] == [0, 8, 28], "progress starts the count of retries again"
    assert first["time"] + 1 <= second["time"] > starts(other)[0]["time"]
    assert "Segmentation fault" in project.cli("logs", "c.toml", failing.id).stdout
    assert bits(failing) == straight()


def test_retries_run_out_without_progress(project, monkeypatch):
    monkeypatch.setenv("FAULTS", '{"10": "raise!"}')
    (run,) = project.f().inline().runs
    assert (run.state, run.cause, run.attempts, run.step) == ("failed", "error", 2, 10)


def test_a_bad_config_is_never_retried(project):
    (run,) = project.function("def train(run): raise perdure.BadInput('no such layer')", "retries = 5").inline().runs
    assert (run.state, run.cause, run.attempts, run.error) == ("failed", "config", 1, "no such layer")


def test_a_run_that_hangs_is_ended_with_its_stack_and_retried(project, straight):
    said = project.f('timeout = "3s"').run(faults={10: "hang", "pace": 0.06}).stderr
    assert "no progress for 3s" in said
    log = project.cli("logs", "c.toml", "default").stdout
    assert "in happen" in log
    assert "in train" in log
    assert project.only().attempts == 2, "the second attempt outlasts the timeout, but makes progress"
    assert bits(project.only()) == straight()


def test_an_exit_behind_perdures_back_is_not_done(project):
    project.function("import os\ndef train(run): os._exit(0)", "retries = 0").run(status=1)
    assert (project.only().state, project.only().error) == ("failed", "its process exited with status 0")


def test_a_worker_that_dies_before_it_claims_its_attempt_fails_only_its_own_run(project):
    dies_once = "os.path.exists('died') or (open('died', 'w'), os._exit(3))"
    project.before_each_python(f"import os, sys\nif 'perdure.worker' in sys.orig_argv: {dies_once}")
    project.environment["PERDURE_FORK"] = "0"
    project.write("c.toml", 'command = ["touch", "{folder}/{seed}"]\nseeds = [0, 1]')
    assert "its process exited with status 3" in project.run("--slots", "1", status=1).stderr
    assert [(run.state, run.attempts) for run in project.runs()] == [("pending", 0), ("done", 1)]


def test_a_run_that_is_always_killed_is_given_up_in_the_end(project):
    project.write("c.toml", 'command = ["sh", "-c", "kill -9 $$"]')
    assert "interrupted 20 times in a row" in project.run(status=1).stderr
    assert project.only().attempts == 20


@pytest.fixture
def control_group():
    """Makes a real control group below this process's own, and gives a command prefix that enters it."""
    made = []

    def make(controller, limits):
        for parent in list(processes._control_groups(controller))[:1]:
            group = Path(parent, f"perdure-test-{os.getpid()}")
            try:
                group.mkdir()
                made.append(group)
                name = next(name for name in limits if (group / name).exists())
                (group / name).write_text(limits[name])
            except (OSError, StopIteration):
                break
            return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
        return pytest.skip(f"tests may not limit {controller} with a control group here")

    yield make
    for group in made:
        subprocess.run(["rmdir", group], check=False)


def test_a_run_that_is_killed_for_memory_is_named_as_such(control_group, project):
    prefix = control_group("memory", {"memory.max": "1G", "memory.limit_in_bytes": "1G"})
    project.function("def train(run): torch.ones(2**29 * run.seed)", "seeds = [0, 1]\nretries = 0")
    project.start("--slots", "1", prefix=prefix).wait(1)
    assert [(run.state, run.cause) for run in project.runs()] == [("done", None), ("failed", "memory")]
    assert project.runs()[1].error.startswith("killed because memory ran out")


def test_slots_follow_a_cpu_quota(control_group, project):
    prefix = control_group("cpu", {"cpu.max": "100000 100000", "cpu.cfs_quota_us": "100000"})
    project.write("c.toml", 'command = ["true"]\nseeds = [0, 1, 2]')
    assert "1 at a time" in project.start(prefix=prefix).wait()


def test_slots_follow_the_affinity(project):
    project.write("c.toml", 'command = ["true"]\nseeds = [0, 1, 2]')
    assert "1 at a time" in project.start(prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))]).wait()
