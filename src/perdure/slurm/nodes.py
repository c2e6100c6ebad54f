"""A run on several nodes of one job. Rank 0 is on the job's first node, and `srun` starts a worker on each other."""

import contextlib
import dataclasses
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from perdure import processes
from perdure.config.settings import Settings
from perdure.engines.devices import visible_gpus
from perdure.engines.engine import Ended, Engine, Stop
from perdure.engines.launch import worker_environment
from perdure.errors import BadInput
from perdure.formatting import counted
from perdure.scheduler.policy import RetryPolicy
from perdure.slurm import client
from perdure.store import claims
from perdure.store.layout import RunFolder
from perdure.worker.jobs import Job, TrainJob, spans_nodes
from perdure.worker.main import do_job
from perdure.worker.rendezvous import Rendezvous

#: How long srun gets to end by itself once rank 0 has, and then to end its step.
END_SECONDS = 3.0
#: srun answers SIGTERM by killing its tasks, which would leave them no time to save. Some sites send that signal to all
#: descendants of the batch script, so srun must not be one. The shell exits at once, and later prints srun's status.
_DETACHED = 'exec 3<&0; (trap : TERM; "$@" <&3 >&2 3<&-; echo $?) &'


def _hosts() -> list[str]:
    """The names of this job's nodes. scontrol only spells out the list in its variable, and asks nobody."""
    return subprocess.run(["scontrol", "show", "hostnames"], capture_output=True, text=True, check=True).stdout.split()


class Step:
    """One call of srun. It has a task on every node, so that it fits however the job has asked for its GPUs."""

    def __init__(self, job: TrainJob, hosts: list[str], cores: int) -> None:
        self.job = job
        self.status: int | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the step
        size = [f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cores}"]
        # These replace whatever the site or the user's variables have made the default.
        plain = ["--export=ALL", "--input=all", "--mpi=none", "--wait=0", "--kill-on-bad-exit=1"]
        command = ["srun", "--overlap", "--quiet", *size, *plain, sys.executable, "-P", "-m", "perdure.slurm.nodes"]
        # A campaign that was submitted from inside another job has inherited the cores that it was bound to there.
        variables = {name: value for name, value in worker_environment(job.threads).items() if "_CPU_BIND" not in name}
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _DETACHED, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=variables,
            start_new_session=True,
        )
        assert self._shell.stdin is not None
        # The job holds the secret, so it goes to the tasks' standard input.
        with contextlib.suppress(BrokenPipeError), self._shell.stdin as tasks:
            tasks.write(json.dumps([dataclasses.replace(job, inputs={}), hosts], default=vars).encode() + b"\n")

    def has_ended(self, seconds: float = 0.0) -> bool:
        assert self._shell.stdout is not None
        if self.status is None and select.select([self._shell.stdout], [], [], seconds)[0]:
            self.status = int(self._shell.stdout.readline() or 1)
        return self.status is not None

    def output(self) -> str:
        return os.pread(self._log.fileno(), 100_000, 0).decode(errors="replace").strip()

    def close(self) -> str:
        """Returns all that it has printed. Left alone, srun would wait for ever for a node that is gone."""
        if not self.has_ended(END_SECONDS):
            processes.signal_group(self._shell.pid, processes.TERM_SIGNAL)
            self.has_ended(END_SECONDS)
        processes.kill_group(self._shell.pid)
        with self._log, self._shell:
            return self.output()


class SrunEngine:
    """The local engine, with a step beside each attempt that spans nodes."""

    def __init__(self, local: Engine, settings: Settings, say: Callable[[str], None]) -> None:
        self._local = local
        self._cores = settings.resources.cores_per_node
        self._say = say
        first = os.environ["SLURMD_NODENAME"]
        self._hosts = [first, *(host for host in _hosts() if host != first)]
        self._steps: dict[str, Step] = {}
        #: The attempts whose rank 0 still waits for the other nodes.
        self._forming: set[str] = set()
        self._has_worked = False

    def start(self, key: str, job: Job) -> None:
        if spans_nodes(job):
            job = dataclasses.replace(job, rendezvous=Rendezvous.create(job.run))
            self._steps[key] = Step(job, self._hosts, self._cores)
            self._forming.add(key)
        self._local.start(key, job)

    def stop(self, key: str, how: Stop) -> None:
        """Rank 0 tells the others."""
        self._local.stop(key, how)

    def wait(self, seconds: float) -> list[Ended]:
        ended = self._local.wait(seconds)
        for key in list(self._forming):
            step = self._steps[key]
            if claims.owns(RunFolder(Path(step.job.run)).attempt(step.job.number), step.job.token):
                self._forming.remove(key)
                self._has_worked = True
            elif step.has_ended():
                self._forming.remove(key)
                self._could_not_start(step)
        for each in ended:
            self._end_step(each.key)
        return ended

    def _could_not_start(self, step: Step) -> None:
        """Where a node has gone, only another allocation helps, and Slurm takes minutes to find that out by itself."""
        assert step.job.rendezvous is not None
        lines = step.output().splitlines() or [f"srun exited with status {step.status}"]
        why = next((line for line in lines[::-1] if not line.startswith(("srun:", "slurmstepd"))), lines[0])[:1000]
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        is_out_of_reach = "Task launch" in step.output() and RetryPolicy.may_resume(restarts)
        if not (self._has_worked or is_out_of_reach):
            step.job.rendezvous.report(why, lost=False)
            return
        name, index = os.environ["SLURM_JOB_NAME"], os.environ["SLURM_ARRAY_TASK_ID"]
        try:
            # A step also ends when its job is cancelled, and a requeue would undo that.
            if (job := client.own_job(name, index)) is not None and job.state == "RUNNING":
                self._say("One of this job's nodes is unreachable, so the job requeues itself.")
                client.requeue(f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}")
        except client.SlurmError as error:
            step.job.rendezvous.report(f"{why}; {error}", lost=True)

    def _end_step(self, key: str) -> None:
        if (step := self._steps.pop(key, None)) is not None:
            self._forming.discard(key)
            assert step.job.rendezvous is not None
            step.job.rendezvous.remove()
            if output := step.close():
                self._say(output)

    def close(self) -> None:
        self._local.close()
        for key in list(self._steps):
            self._end_step(key)


def with_nodes(local: Engine, settings: Settings, say: Callable[[str], None]) -> Engine:
    return local if settings.resources.nodes == 1 else SrunEngine(local, settings, say)


def main() -> str | None:
    """A task of the step. Returns what went wrong."""
    processes.block_shutdown_signals(True)  # Until it can take them.
    given, hosts = json.loads(sys.stdin.readline())
    job = dataclasses.replace(TrainJob.parse(given), node=hosts.index(host := os.environ["SLURMD_NODENAME"]))
    if job.node == 0:
        return None
    try:
        gpus = visible_gpus()[: len(job.gpus)] if job.gpus else []
    except BadInput as error:
        return f"on {host}, {error}"
    if len(gpus) < len(job.gpus):
        return f"each node needs {counted(len(job.gpus), 'GPU')}, but the job has {len(gpus)} on {host}"
    return do_job(dataclasses.replace(job, gpus=gpus)).error


if __name__ == "__main__":
    sys.exit(main())
