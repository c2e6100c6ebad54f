"""On a real cluster of two nodes."""

import json
import os
import shutil
import signal
import sys

import pytest

from harness import Project, bits, until

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("slurm")]

SLURM = ("--engine", "slurm")
NOTE = [
    sys.executable,
    "-c",
    "import os; open('calls', 'a').write(os.environ.get('WORD', '') + os.environ['SLURM_JOB_ID'] + ' ')",
]


def status(project):
    return json.loads(project.cli("status", "c.toml", "--json").stdout)["runs"]


def commands(project, lines):
    project.write("c.toml", f"command = {json.dumps(NOTE)}\n{lines}")
    return project


def calls(project):
    return (project.root / "calls").read_text().split()


@pytest.fixture
def held(slurm):
    """While it is down, this partition's jobs wait."""
    slurm("scontrol", "update", "PartitionName=closed", "State=DOWN")
    yield lambda: slurm("scontrol", "update", "PartitionName=closed", "State=UP")
    slurm("scontrol", "update", "PartitionName=closed", "State=UP")


def test_a_requeue_a_warning_a_scancel_and_a_killed_driver_change_no_bit(project, slurm):
    project.judged(top="seeds = [0, 1, 2]\nresources.threads = 1", every=1000)
    driver = project.start(*SLURM, faults={"11@0": "gate", "12@1": "gate", "13@2": "gate", "pace": 0.02})
    workers = [project.at(step) for step in (11, 12, 13)]
    assert {worker.environ()["SLURMD_NODENAME"] for worker in workers} == {"a", "b"}
    jobs = [run["job"]["id"] for run in status(project)]
    driver.kill()

    driver = project.start(*SLURM)
    until(lambda: driver.output.count(" in job ") == 3)
    slurm("scontrol", "requeue", jobs[0])
    slurm("scancel", "--batch", "--signal=USR2", jobs[1])
    slurm("scancel", jobs[2])
    logs = [project.root / f"runs/c/slurm/0001/{index}.log" for index in range(3)]
    until(lambda: all("Saving and stopping" in log.read_text() for log in logs))
    for step in (11, 12, 13):
        project.release(step)
    output = driver.wait(1)
    assert ("submitted " not in output.replace("not submitted ", ""), "its job was cancelled" in output) == (True, True)
    assert [run.state for run in project.runs()] == ["done", "done", "interrupted"]
    assert ["requeues itself" in log.read_text() for log in logs] == [False, True, False]

    assert "submitted   1 run" in project.run(*SLURM).stderr
    runs, expected = project.runs(), project.inline(dir=project.root / "alone").runs
    assert [(bits(run), run.episodes(), run.attempts) for run in runs] == [(bits(r), r.episodes(), 2) for r in expected]
    assert len(project.trained()) == 2 * 3 * 65, "every interruption saved, so no step was trained twice"


def test_detached_runs_are_packed_split_capped_and_submitted_once(project, slurm, held):
    commands(project, 'seeds = [0, 1, 2, 3, 4, 5, 6]\n[slurm]\npartition = "closed"\npack = 2\nmax_jobs = 1')
    for driver in [project.start(*SLURM, "--detach") for _ in range(3)]:
        driver.wait()
    project.run(*SLURM, "--detach")
    assert len(slurm.live()) == 4 + len(list(project.root.glob("runs/c/slurm/check-*.sh")))
    runs = status(project)
    assert {run["state"] for run in runs} == {"queued"}
    assert len({run["job"]["id"].partition("_")[0] for run in runs}) == 2, "an array holds 3"
    assert " waits: " in project.cli("status", "c.toml").stdout

    held()
    most = 0
    while live := slurm("squeue", "--noheader", "--array", "--format=%T|%K"):
        most = max(most, sum(job.startswith("RUNNING") and "N/A" not in job for job in live))
        until(lambda: slurm("squeue", "--noheader", "--array", "--format=%T|%K") != live)
    assert (most, len(calls(project)), len(set(calls(project)))) == (1, 7, 4)
    assert {run["state"] for run in status(project)} == {"done"}


def slow_submitter(project, then=""):
    """A driver whose first array is held at sbatch until the file `go` exists."""
    script = f"""\
        #!/bin/sh
        case "$*" in *--test-only*) ;; *--array*)
            touch held
            until [ -e go ]; do kill -0 $PPID || exit 1; sleep 0.05; done
            {then} ;;
        esac
        exec {shutil.which("sbatch")} "$@"
        """
    project.write("bin/sbatch", script).chmod(0o755)
    driver = project.start(*SLURM, "--detach", prefix=["env", f"PATH={project.root / 'bin'}:{os.environ['PATH']}"])
    until((project.root / "held").exists)
    return driver


def late_driver(project):
    driver = project.start(*SLURM, "--detach")
    until(lambda: "another driver" in driver.output or driver.process.poll() is not None)
    return driver


def test_the_cap_counts_an_array_that_another_driver_is_still_submitting(project, slurm, held):
    commands(project, 'seeds = [0, 1, 2, 3]\n[slurm]\npartition = "closed"\nmax_jobs = 1')
    drivers = [slow_submitter(project), late_driver(project)]
    assert [run["state"] for run in status(project)] == ["queued", "queued", "queued", "pending"]
    project.write("go", "")
    for driver in drivers:
        driver.wait()
    *_, first, last = [run["job"]["id"] for run in status(project)]
    (needs,) = slurm("squeue", "--noheader", f"--jobs={last}", "--format=%E")
    assert f"afterany:{first.partition('_')[0]}_*" in needs


def test_a_detached_driver_submits_the_runs_that_another_has_failed_to(project, slurm, held):
    commands(project, 'slurm.partition = "closed"')
    failing = slow_submitter(project, then="echo 'the controller is down' >&2; exit 1")
    patient, interrupted = late_driver(project), late_driver(project)
    interrupted.process.send_signal(signal.SIGINT)
    until(lambda: interrupted.process.poll() is not None)
    project.write("go", "")
    assert "the controller is down" in failing.wait(1)
    assert "submitted   1 run" in patient.wait()
    assert "submitted   " not in interrupted.wait(130)
    assert [run["state"] for run in status(project)] == ["queued"]


def test_status_sees_past_an_answer_that_was_asked_for_before_a_submission(project, slurm, held):
    commands(project, 'slurm.partition = "closed"').run(*SLURM, "--detach")
    answer = project.root / "runs/c/slurm/queue.json"
    earlier = answer.read_text()
    commands(project, 'seeds = [0, 1]\nslurm.partition = "closed"').run(*SLURM, "--detach")
    answer.write_text(earlier)
    assert [run["state"] for run in status(project)] == ["queued", "queued"]


def test_a_detached_job_evaluates_under_the_file_as_it_was_submitted(project, slurm):
    project.judged().run(*SLURM, "--detach")
    project.edit("c.toml", "window = 0.1", "window = = 1")
    until(lambda: not slurm.live())
    assert project.only().window == {"planned": [*range(59, 66)], "evaluated": [*range(59, 66)], "missing": []}


def test_pause_frees_the_jobs_that_wait(project, slurm, held):
    commands(project, 'seeds = [0, 1]\nslurm.partition = "closed"').run(*SLURM, "--detach")
    project.cli("pause", "c.toml", "seed=0")
    assert [run["state"] for run in status(project)] == ["paused", "queued"]
    assert [job[-2:] for job in slurm.live() if "_" in job] == ["_1"]
    project.cli("resume", "c.toml")
    held()
    project.run(*SLURM)
    assert len(calls(project)) == 2


def test_a_job_that_is_killed_outright_is_submitted_again(project, slurm, straight):
    driver = project.f('takeover = "1s"').start(*SLURM, faults={17: "gate"})
    project.at(17).parent().parent().kill()
    assert "its job ended as FAILED" in driver.wait()
    assert bits(project.only()) == straight()


def test_names_and_values_stay_text(tmp_path, slurm):
    project = Project(tmp_path / "a b'\"$(touch owned)`touch owned`%j;\n#é")
    project.environment |= slurm.environment | {"SBATCH_PARTITION": "absent", "SQUEUE_PARTITION": "closed"}
    options = '["--comment=$(touch owned) #1; `touch owned`"]'
    commands(
        project, f'[slurm]\npartition = "main"\nsetup = ["export WORD=word"]\noptions = {options}\ntime = "1:30:00"'
    )
    script = project.run(*SLURM, "--dry-run").stdout
    assert ("#SBATCH --time=90\n" in script, "\nexport WORD=word\n" in script, slurm.live()) == (True, True, [])
    project.run(*SLURM)
    (job,) = calls(project)
    assert "Comment=$(touch owned) #1; `touch owned`" in " ".join(
        slurm("scontrol", "show", "job", job.removeprefix("word"))
    )
    assert not list(tmp_path.rglob("owned"))
    assert "done" in (project.root / "runs/c/slurm/0001/0.log").read_text()


def test_a_folder_that_the_nodes_cannot_see_is_named_and_no_job_starts(project, slurm):
    (hidden := commands(project, "seeds = [0, 1]").root / "hidden").mkdir()
    alone = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden)]
    assert f"the nodes cannot see or write to {hidden}" in project.start(*SLURM, "--dir", "hidden", prefix=alone).wait(
        2
    )
    until(lambda: not slurm.live())
    assert not (project.root / "calls").exists()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('partition = "absent"', "invalid partition specified: absent"),
        ('time = "2d"', "main allows 10:00:00"),
        ('setup = ["module load absent"]', "module: command not found"),
    ],
)
def test_what_the_cluster_refuses_is_named_and_no_run_starts(project, slurm, line, complaint):
    assert complaint in commands(project, f"[slurm]\n{line}").run(*SLURM, status=2).stderr
    assert not (project.root / "calls").exists()
