"""What runs on a Ray node. The task only holds the resources: the attempt gets a process of its own."""

import contextlib
import dataclasses
import functools
import json
import os
import socket
from pathlib import Path

import perdure
from perdure import disk
from perdure.engines.devices import FoundGpus, find_gpus
from perdure.engines.engine import Ended, Engine, Stop
from perdure.engines.forkserver import ServerSetup
from perdure.engines.local import FreshEngine, local_engine
from perdure.errors import BadInput
from perdure.processes import KILL_SIGNAL, memory_kills
from perdure.worker.jobs import EvaluateJob, Reply, TrainJob

LOOK_SECONDS = 0.2


def stop_file(job: TrainJob | EvaluateJob, how: Stop) -> Path:
    """A running task takes no messages, so its driver leaves them on the disk."""
    return Path(job.run, f".{how.name.lower()}-{job.token}")


def problem_here(proof: str, file: str, version: str) -> str | None:
    host = socket.gethostname()
    if not (disk.exists(proof) and os.access(os.path.dirname(proof), os.W_OK)):
        return f"{host} cannot see or write to {os.path.dirname(proof)}"
    if not disk.exists(file):
        return f"{host} cannot see {file}"
    return None if version == perdure.__version__ else f"{host} has Perdure {perdure.__version__}, not {version}"


@functools.cache
def _engine(setup: str, threads: int) -> Engine:
    """Ray keeps a worker for the later tasks of the same driver, and so its fork server is kept too."""
    return local_engine(ServerSetup(**json.loads(setup)), threads, lambda note: None, lambda: None)


def run_on_node(
    key: str, job: TrainJob | EvaluateJob, setup: ServerSetup, variables: dict[str, str], gpus: bool
) -> Ended:
    os.environ.update(variables)
    os.chdir(setup.root)  # The folder in which the node was started may be gone, and torch then fails to import.
    try:
        found = find_gpus() if gpus else FoundGpus([])
        if gpus and not found.ids:
            raise BadInput(
                f"Ray gave the run a GPU on {socket.gethostname()}, but {found.why_none or 'no GPU is visible'}"
            )
        job = dataclasses.replace(job, gpus=found.ids)
    except BadInput as error:
        return Ended(key, 1, Reply(error=str(error)))
    # On nodes other than the first, the worker only starts its ranks, so it needs no fork server.
    is_further = isinstance(job, TrainJob) and job.node > 0
    engine = FreshEngine(job.threads) if is_further else _engine(json.dumps(vars(setup)), job.threads)
    kills = memory_kills()
    engine.start(key, job)
    while not (ended := engine.wait(LOOK_SECONDS)):
        for how in () if is_further else (Stop.SAVE, Stop.DUMP):
            with contextlib.suppress(OSError):  # It is not there, or the next look will find it.
                stop_file(job, how).unlink()
                engine.stop(key, how)
    return dataclasses.replace(ended[0], starved=ended[0].status == -KILL_SIGNAL and memory_kills() > kills)
