"""On a real Slurm with submit limits, GPUs to hand out, and a folder whose missing names are cached."""

import json
import os
import shutil
from collections import Counter

import pytest

from harness import until
from strict_site import StrictSite

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("strict-slurm")]

SLURM = ("--engine", "slurm")
#: It notes its seed and its job, waits while the file `hold` exists, and fails if the file `fail-<seed>` does.
NOTE = 'echo "$0 $SLURM_JOB_ID" >>calls; while [ -e hold ] || [ -e "hold-$0" ]; do sleep 0.05; done; [ ! -e "fail-$0" ]'


@pytest.fixture(scope="module")
def cluster():
    with StrictSite() as site:
        yield site


@pytest.fixture
def site(cluster, project):
    project.environment |= cluster.environment
    yield cluster
    project.close()
    cluster.reset()


def commands(project, count, lines=""):
    command = json.dumps(["sh", "-c", NOTE, "{seed}"])
    project.write("c.toml", f"command = {command}\nseeds = {list(range(count))}\n{lines}")
    return project


def calls(project):
    path = project.root / "calls"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def status(project):
    return json.loads(project.cli("status", "c.toml", "--json").stdout)["runs"]


def each_ran_once(project, count):
    return sorted(int(seed) for seed, _ in calls(project)) == list(range(count)) and all(
        (run.state, run.attempts) == ("done", 1) for run in project.runs()
    )


def test_twelve_runs_follow_each_other_under_a_limit_of_ten_with_no_driver_left(project, site):
    site.limit(user=10)
    site.accept_jobs(False)
    for driver in [commands(project, 12).start(*SLURM, "--detach") for _ in range(2)]:
        driver.wait()
    assert len(site.live()) == 10
    assert {run["state"] for run in status(project)} == {"queued"}
    said = project.cli("status", "c.toml").stdout
    assert "waits for a job to become free, because of the site's submit limit" in said

    site.accept_jobs(True)
    until(lambda: not site.live())
    assert each_ran_once(project, 12)


def test_one_job_does_all_the_runs_across_a_requeue_and_a_failure(project, site):
    site.limit(qos=1)
    project.write("fail-0", "")
    project.write("hold-1", "")
    commands(project, 3, 'retries = 0\ntakeover = "1s"').run(*SLURM, "--detach")
    until(lambda: len(calls(project)) == 2)
    assert [run["state"] for run in status(project)] == ["failed", "running", "queued"]

    (job,) = site.live()
    site("scancel", "--batch", "--signal=USR2", job)
    until(lambda: project.runs()[1].state == "interrupted")
    (project.root / "hold-1").unlink()
    until(lambda: not site.live())
    assert [run.state for run in project.runs()] == ["failed", "done", "done"]
    assert ([seed for seed, _ in calls(project)], len({job for _, job in calls(project)})) == (list("0112"), 1)


def test_a_watching_driver_waits_for_room_and_fills_what_comes_free(project, site):
    site.limit(user=3)
    others = [site.occupy() for _ in range(3)]
    project.write("hold", "")
    assert "There is no job for 3 runs" in commands(project, 3).run(*SLURM, "--detach", status=1).stderr

    driver = project.start(*SLURM)
    until(lambda: "submit limit is reached by other jobs" in driver.output)
    site("scancel", *others[:2])
    until(lambda: len(calls(project)) == 2)
    (project.root / "hold").unlink()
    driver.wait()
    assert each_ran_once(project, 3)
    assert sorted(Counter(job for _, job in calls(project)).values()) == [1, 2]


def test_a_pause_keeps_the_job_that_others_wait_for_and_a_scancel_ends_their_wait(project, site):
    site.limit(user=2)
    site.accept_jobs(False)
    driver = commands(project, 3).start(*SLURM)
    until(lambda: "will take these after" in driver.output)
    project.cli("pause", "c.toml", "seed=0")
    assert [run["state"] for run in status(project)] == ["paused", "queued", "queued"]
    site("scancel", "--user=root")
    assert driver.wait(1).count("the jobs that could have taken it were cancelled") == 2
    assert site.live() == []


def test_an_account_that_may_submit_nothing_is_refused_and_not_waited_for(project, site):
    site.limit(user=0)
    assert "AssocMaxSubmitJobLimit" in commands(project, 1).run(*SLURM, status=2).stderr


def test_the_check_holds_what_a_job_would_and_its_verdict_outlasts_slurms_memory(project, site):
    options = (
        'slurm.options = ["--gres=lscratch:50"]\nresources.gpus = 1\nslurm.setup = ["export CUDA_VISIBLE_DEVICES="]'
    )
    site.accept_jobs(False)
    project.function("def train(run): pass", options).run(*SLURM, "--detach")
    assert site("squeue", "--noheader", "--format=%b") == ["gres:gpu:1,gres:lscratch:50"] * 2
    site.accept_jobs(True)
    until(lambda: not site.live())
    run = until(lambda: next((run for run in status(project) if run["error"]), None))
    assert "a job cannot start on the nodes: on localhost, " in run["error"]

    # Slurm's answer once MinJobAge has passed.
    project.write("bin/squeue", "#!/bin/sh\n").chmod(0o755)
    project.environment["PATH"] = f"{project.root / 'bin'}:{os.environ['PATH']}"
    (project.root / "runs/c/slurm/queue.json").unlink()
    assert [(later["state"], later["error"]) for later in status(project)] == [("pending", run["error"])]


def test_a_job_requeues_itself_in_a_step_that_outlasts_the_warning(project, site):
    """Until its job has been requeued, the command neither ends nor heeds a signal."""
    command = ["sh", "-c", '[ "$SLURM_RESTART_COUNT" ] || { trap "" INT TERM USR2; touch began; sleep 600; }']
    project.write("c.toml", f'command = {json.dumps(command)}\nslurm.warning = "1s"\ntakeover = "1s"')
    driver = project.start(*SLURM)
    until((project.root / "began").exists)
    (job,) = site.live()
    site("scancel", "--batch", "--signal=USR2", job)
    assert (driver.wait().count("submitted "), project.only().attempts) == (1, 2)
    assert 'raise "warning" in [slurm]' in (project.root / "runs/c/slurm/0001/0.log").read_text()


def test_a_run_whose_workers_outnumber_its_cores_is_told_of_the_key(project, site):
    source = """
        import pathlib, time
        def train(run):
            batches = perdure.Batches(list(range(64)), 4, 0, workers=3)
            for step in run.steps(2, batches=batches):
                next(batches)
                while step == 2 and not pathlib.Path("go").exists():
                    time.sleep(0.05)
        """
    driver = project.function(source).start(*SLURM)
    until(lambda: " in job " in driver.output and project.only().warnings)
    project.write("go", "")
    assert "3 loader workers on a node where Slurm has given the job 1 core, which slows them" in driver.wait()
    assert '"cores" under [resources]' in project.only().warnings[0]


def test_runs_are_not_submitted_again_while_the_login_node_has_their_files_cached_as_missing(project, site):
    """The driver alone sees the folder through a mount that, like NFS, remembers for some seconds what was missing."""
    commands(project, 2, "retries = 0")
    project.write("hold", "")
    project.write("fail-1", "")
    (project.root / "runs").mkdir()
    mount = 'bindfs -o negative_timeout=10 runs runs && "$@"; status=$?; umount --lazy runs; exit $status'
    driver = project.start(*SLURM, prefix=["unshare", "--mount", "sh", "-c", mount, "sh"])
    until(lambda: len(calls(project)) == 2)
    (project.root / "hold").unlink()
    output = driver.wait(1)
    assert (output.count("submitted "), len(calls(project))) == (1, 2)
    assert "1 done, 1 failed" in output


def test_squeue_is_asked_for_one_users_jobs_and_those_of_whoever_submitted_them(project, site):
    script = f'#!/bin/sh\necho "$*" >>{project.root}/asked\nexec {shutil.which("squeue")} "$@"\n'
    project.write("bin/squeue", script).chmod(0o755)
    project.environment["PATH"] = f"{project.root / 'bin'}:{os.environ['PATH']}"
    site.accept_jobs(False)
    commands(project, 1).run(*SLURM, "--detach")
    project.edit("runs/c/slurm/0001/submission.json", '"user": 0', '"user": 65534')
    (project.root / "runs/c/slurm/queue.json").unlink()
    status(project)
    *own, colleagues = (project.root / "asked").read_text().splitlines()
    assert ({" --user=0 " in line for line in own}, " --user=65534 " in colleagues) == ({True}, True)
