"""Noticing loaders that have far more workers than Slurm has given the job cores."""

import contextlib
import os
from pathlib import Path

from perdure import processes
from perdure.formatting import counted


def too_few_cores() -> str | None:
    """A warning if there are too many loader workers, which are found by the name that torch gives their processes."""
    cores = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if not cores.isdecimal() or not processes.LINUX:
        return None
    workers, ranks = 0, int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    for pid in processes.children():
        with contextlib.suppress(OSError):
            workers += ranks * (Path(f"/proc/{pid}/comm").read_text() == "pt_data_worker\n")
    # Half of them may be a validation loader's, which never work beside the others.
    if workers <= 2 * int(cores):
        return None
    return (
        f"the run has {workers} loader workers on a node where Slurm has given the job {counted(int(cores), 'core')}, "
        'which slows them down. Set "cores" under [resources] to one core for each loader worker and each thread'
    )
