"""Attempts as Ray tasks. Ray never retries one: a lost node's attempts end as if they had been killed."""

import bisect
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

import perdure
from perdure.config.settings import Settings
from perdure.engines.engine import Ended, Stop
from perdure.engines.forkserver import ServerSetup
from perdure.engines.ray.node import problem_here, run_on_node, stop_file
from perdure.errors import BadInput
from perdure.formatting import listing
from perdure.processes import KILL_SIGNAL, describe_exit
from perdure.store import claims, files
from perdure.store.layout import RunFolder
from perdure.worker.jobs import EvaluateJob, Job, Reply, ResolveJob, TrainJob, spans_nodes
from perdure.worker.rendezvous import Rendezvous

_LOST = (ray.exceptions.TaskCancelledError, ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError)


def runs_that_fit(room: Collection[int], nodes: int) -> int:
    """`room` is how many runs each node has room for. A run needs `nodes` different ones."""
    counts = range(sum(room) // nodes + 1)
    return bisect.bisect(counts, False, key=lambda runs: sum(min(each, runs) for each in room) < runs * nodes) - 1


@dataclass
class _Attempt:
    job: TrainJob | EvaluateJob
    task: Any
    #: If the attempt spans nodes: its placement group, and the tasks that still run on the nodes other than rank 0's.
    group: PlacementGroup | None = None
    rendezvous: Rendezvous | None = None
    others: list[Any] = field(default_factory=list)

    def release(self) -> None:
        """Removing a placement group kills its tasks."""
        if self.group is not None and self.rendezvous is not None:
            remove_placement_group(self.group)
            self.rendezvous.remove()


class RayEngine:
    def __init__(self, settings: Settings, setup: ServerSetup, variables: dict[str, str]) -> None:
        self._settings = settings
        self._setup = setup
        self._variables = variables
        self._attempt: Any = ray.remote(run_on_node)
        self._running: dict[str, _Attempt] = {}

    def _needs(self) -> dict[str, float]:
        """The resources that one run needs on each of its nodes."""
        resources = self._settings.resources
        needs = {"CPU": resources.cores_per_node, "GPU": resources.gpus_per_node} | self._settings.ray.resources
        return {name: amount for name, amount in needs.items() if amount}

    def room(self) -> dict[str, int]:
        """How many runs each node has room for, by node id. Nodes with no room are left out."""
        needs = self._needs()
        fits = {
            node["NodeID"]: min(math.floor(node["Resources"].get(name, 0) / n + 1e-9) for name, n in needs.items())
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"]
        }
        return {id: count for id, count in fits.items() if count}

    def check_nodes(self, folder: Path, file: Path, meanwhile: Callable[[], None]) -> None:
        """Raises `BadInput` unless every node that could get a run sees the files and has this version of Perdure."""
        task: Any = ray.remote(problem_here)
        files.write_file(proof := files.temporary_beside(folder / "proof"), [], durable=False)
        try:
            asked = [
                task.options(
                    num_cpus=0, max_retries=0, scheduling_strategy=NodeAffinitySchedulingStrategy(id, soft=True)
                ).remote(str(proof), str(file), perdure.__version__)
                for id in self.room()
            ]
            while asked and ray.wait(asked, num_returns=len(asked), timeout=0.2)[1]:
                meanwhile()
            problems = sorted(set(filter(None, ray.get(asked))))
        except ray.exceptions.RayError as error:
            problems = [f"a node cannot run Perdure: {_last_line(error)}"]
        finally:
            proof.unlink()
        if problems:
            raise BadInput(f"{listing(problems, 3, '; ')}. The nodes need the same packages, and a shared file system.")

    def start(self, key: str, job: Job) -> None:
        assert not isinstance(job, ResolveJob)
        if not spans_nodes(job):
            self._running[key] = _Attempt(job, self._submit(key, job))
            return
        rendezvous = Rendezvous.create(job.run)
        # Ray reserves all of a group's nodes or none, so two runs never wait for each other's.
        group = placement_group([self._needs()] * job.nodes, strategy="STRICT_SPREAD")
        first, *others = (
            self._submit(
                key,
                dataclasses.replace(job, node=node, rendezvous=rendezvous),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, node),
            )
            for node in range(job.nodes)
        )
        self._running[key] = _Attempt(job, first, group, rendezvous, others)

    def _submit(self, key: str, job: TrainJob | EvaluateJob, **options: Any) -> Any:
        resources = self._settings.resources
        task = self._attempt.options(
            name=Path(job.run).name,
            num_cpus=resources.cores_per_node if isinstance(job, TrainJob) else resources.threads,
            num_gpus=resources.gpus_per_node if isinstance(job, TrainJob) else min(resources.gpus, 1),
            resources=self._settings.ray.resources,
            max_retries=0,
            **options,
        )
        return task.remote(key, job, self._setup, self._variables, resources.gpus > 0)

    def stop(self, key: str, how: Stop) -> None:
        """Rank 0 tells the others."""
        job = self._running[key].job
        if how is Stop.KILL or not claims.owns(RunFolder(Path(job.run)).attempt(job.number), job.token):
            ray.cancel(self._running[key].task, force=True)
        else:
            with contextlib.suppress(OSError):  # A worker meets a full disk by itself.
                stop_file(job, how).touch()

    def wait(self, seconds: float) -> list[Ended]:
        if not self._running:
            time.sleep(seconds)
            return []
        tasks = [task for attempt in self._running.values() for task in (attempt.task, *attempt.others)]
        ready = ray.wait(tasks, timeout=seconds)[0]
        for key, attempt in self._running.items():
            for task in [each for each in attempt.others if each in ready]:
                attempt.others.remove(task)
                _report_node(attempt, _result(key, task))
        return [self._reap(key) for key, attempt in list(self._running.items()) if attempt.task in ready]

    def _reap(self, key: str) -> Ended:
        attempt = self._running.pop(key)
        for how in (Stop.SAVE, Stop.DUMP):
            stop_file(attempt.job, how).unlink(missing_ok=True)
        ended = _result(key, attempt.task)
        attempt.release()
        return ended

    def close(self) -> None:
        for attempt in self._running.values():
            ray.cancel(attempt.task, force=True)
            attempt.release()
        self._running.clear()


def _result(key: str, task: Any) -> Ended:
    try:
        ended: Ended = ray.get(task)
    except (*_LOST, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError) as error:
        return Ended(key, -KILL_SIGNAL, None, starved=isinstance(error, ray.exceptions.OutOfMemoryError))
    except ray.exceptions.RayError as error:
        return Ended(key, 1, Reply(error=f"Ray could not run the attempt: {_last_line(error)}"))
    return ended


def _report_node(attempt: _Attempt, ended: Ended) -> None:
    """Tell rank 0 that a node has ended, in case it still waits for that node. Once connected, it notices by itself."""
    assert attempt.rendezvous is not None
    if ended.reply is None:
        attempt.rendezvous.report(f"the worker of a node {describe_exit(ended.status)}", lost=ended.status < 0)
    elif ended.reply.error is not None:
        attempt.rendezvous.report(ended.reply.error, lost=False)


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:500]
