"""The batch scripts of a campaign's Slurm jobs."""

import math
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from perdure.config.file import CampaignFile
from perdure.config.identity import text_digest
from perdure.config.settings import Settings
from perdure.slurm.gpus import gpu_request

CHECK_MINUTES = 10


class Script(NamedTuple):
    options: list[str]
    body: list[str]

    def __str__(self) -> str:
        quoted = (option if re.fullmatch(r"[\w.,:@%/=+-]+", option) else f'"{option}"' for option in self.options)
        return "\n".join(["#!/bin/bash", *(f"#SBATCH {option}" for option in quoted), "", *self.body, ""])


def runs_at_once(settings: Settings) -> int:
    """How many runs one job trains at a time. Only runs that share a GPU train at the same time."""
    gpus = settings.resources.gpus
    return min(settings.slurm.pack, math.floor(1 / gpus + 1e-9)) if 0 < gpus < 1 else 1


def job_script(file: CampaignFile, name: str, submission: Path, count: int, cap: int | None) -> Script:
    options = [
        f"--array=0-{count - 1}" + (f"%{cap}" if cap else ""),
        f"--signal=B:USR2@{file.settings.slurm.warning_seconds}",
        "--requeue",
        "--open-mode=append",
    ]
    # The warning reaches the batch shell alone, so the shell must become the driver.
    body = ["trap '' USR2", *_setup_lines(file), f"exec {_python('perdure.slurm.job', 'work', submission)}"]
    return Script(_options(file, name, file.settings.slurm.time) + options, body)


def check_script(file: CampaignFile, name: str, log: Path, marker: Path) -> Script:
    """The check asks for a job's resources, with a shorter time. Sites that require GPUs never start a smaller job.

    It opens its own log, since Slurm may drain a node that cannot open a job's.
    """
    minutes = min(CHECK_MINUTES, file.settings.slurm.time or CHECK_MINUTES)
    seen = shlex.quote(str(log.with_suffix(".sh")))
    body = [
        f"test -e {seen} && exec >>{shlex.quote(str(log))} 2>&1 || exit 1",
        *_setup_lines(file),
        _node_check(file),
        f"exec {_python('perdure.slurm.job', 'check', marker)}",
    ]
    return Script([*_options(file, name, minutes), "--output=/dev/null", "--chdir=/"], body)


def check_name(file: CampaignFile, folder: Path) -> str:
    """A check that has passed stays valid until something that it tested changes."""
    slurm = file.settings.slurm
    tried = [_node_check(file), str(folder), slurm.partition, _setup_lines(file), gpu_request(file).options]
    return f"checked-{text_digest(ascii(tried).encode())}"


def job_kind(file: CampaignFile) -> str:
    """Jobs of one kind ask for the same and are set up alike, so each could do the others' runs."""
    return text_digest(ascii(job_script(file, "", Path(), 1, None)).encode())


def output_option(submission: Path) -> str:
    return f"--output={str(submission).replace('%', '%%')}/%a.log"


def _options(file: CampaignFile, name: str, minutes: int | None) -> list[str]:
    slurm, resources = file.settings.slurm, file.settings.resources
    values = {
        "job-name": name,
        "partition": slurm.partition,
        "account": slurm.account,
        "mem": slurm.memory,
        "nodes": resources.nodes,
        "ntasks": resources.nodes,
        "cpus-per-task": resources.cores_per_node * runs_at_once(file.settings),
    }
    options = [f"--{key}={value}" for key, value in values.items() if value is not None]
    return options + gpu_request(file).options + ([f"--time={minutes}"] if minutes else [])


def _setup_lines(file: CampaignFile) -> list[str]:
    return ["set -e", f"cd {shlex.quote(str(file.root))}", *file.settings.slurm.setup]


def _node_check(file: CampaignFile) -> str:
    resources = file.settings.resources
    gpus = math.ceil(resources.gpus_per_node)
    # A command may have a Python of its own, or none, so this torch says nothing about it.
    what = ("perdure.worker.node_check",) if file.settings.functions else ("perdure.slurm.job", "count-gpus")
    command = _python(*what, gpus)
    return f"srun --export=ALL --kill-on-bad-exit --quiet {command}" if resources.nodes > 1 else command


def _python(*arguments: object) -> str:
    return shlex.join([sys.executable, "-P", "-m", *map(str, arguments)])
