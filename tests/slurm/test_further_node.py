"""What srun starts on a further node, with the test as its rank 0 and a stand-in for NVML."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from harness import PROGRAMS, alive, until
from perdure.config.file import read_campaign
from perdure.scheduler.tasks import train_job
from perdure.store.layout import RunFolder
from perdure.worker.network import Listener
from perdure.worker.node import Channels
from perdure.worker.rendezvous import Rendezvous

pytestmark = pytest.mark.usefixtures("loopback_only")


@pytest.fixture
def job(project):
    project.f("resources = { processes = 6, nodes = 3, gpus = 6 }").gate_start("perdure.worker.rank")
    shutil.copy(PROGRAMS / "pynvml.py", project.root / "site")
    job = train_job(read_campaign(project.file), RunFolder(project.root), 1, "token", ["first node's"] * 2)
    return dataclasses.replace(job, rendezvous=Rendezvous.create(job.run))


@contextlib.contextmanager
def third_node(project, job, gpus):
    variables = os.environ | project.environment | {"SLURMD_NODENAME": "c", "CUDA_VISIBLE_DEVICES": gpus}
    command, pipes = [sys.executable, "-m", "perdure.slurm.nodes"], dict.fromkeys(["stdin", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=variables, text=True, **pipes) as task:
        try:
            print(json.dumps([job, ["a", "b", "c"]], default=vars), file=task.stdin, flush=True)
            yield task
        finally:
            task.kill()


def test_its_ranks_get_its_own_gpus_never_the_secret_and_end_with_rank_0(project, job):
    with third_node(project, job, "1,3") as task:
        with contextlib.closing(Listener(job.rendezvous.secret, Channels.of(job, 2).all)) as listener:
            job.rendezvous.announce(["127.0.0.1"], listener.port)
            until(lambda: listener.serve(0.1) or not listener.missing())
            children = psutil.Process(task.pid).children
            until(lambda: sum("RANK" in child.environ() for child in children()) == 2)
            ranks, names = children(), ("RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES")
            places = sorted([rank.environ()[name] for name in names] for rank in ranks)
            assert places == [["4", "0", "1,3"], ["5", "1", "1,3"]]
            shown = [(each.cmdline(), each.environ()) for each in (psutil.Process(task.pid), *ranks)]
            stored = [file.read_bytes() for file in project.root.rglob("*") if file.is_file()]
            assert job.rendezvous.secret not in f"{shown} {stored}"
        assert (task.wait(60), any(map(alive, ranks))) == (0, False)


def test_too_few_gpus_there_are_reported(project, job):
    with third_node(project, job, "2") as task:
        assert (task.stderr.read(), task.wait()) == ("each node needs 2 GPUs, but the job has 1 on c\n", 1)


def test_it_ends_quietly_when_the_attempt_is_over_before_it_is_called(project, job):
    with third_node(project, job, "0,1") as task:
        job.rendezvous.remove()
        assert (task.stderr.read(), task.wait()) == ("", 0)
