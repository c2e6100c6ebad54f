"""Slurm's own commands. None needs accounting, which many sites lack."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from typing import NamedTuple

from perdure.errors import BadInput
from perdure.processes import POSIX

COMMAND_SECONDS = 120
#: Slurm's default.
MAX_ARRAY = 1001
#: The states of a job that has ended for good.
OVER = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
_OF_A_JOB = re.compile(r"SLURM_(?!CONF|CLUSTERS|JWT)")


class SlurmError(OSError):
    """One of its commands has failed."""


class NoRoom(SlurmError):
    """The jobs would exceed a limit on how many may be in the queue, such as MaxSubmitJobs."""

    @property
    def is_personal(self) -> bool:
        """Whether the limit counts this user's jobs alone."""
        return re.search("AssocMaxSubmitJob|MaxSubmitJobs?PerUser", str(self)) is not None


class SlurmJob(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def is_live(self) -> bool:
        return self.state not in OVER


#: By a job's name, and then by its index in its array. One that is no array has the index "N/A".
SlurmJobs = dict[str, dict[str, SlurmJob]]


def require_commands() -> None:
    for name in ("sbatch", "squeue", "scontrol", "scancel"):
        if shutil.which(name) is None:
            raise BadInput(f"--engine slurm needs {name}, which is not on the PATH. Run this on a login node.")


def _call(*command: str, script: str = "") -> str:
    # Users set these to filter what they see, which would hide our jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    if command[0] == "sbatch" and "SLURM_JOB_ID" in environment:  # A new job would inherit this one's allocation.
        environment = {name: value for name, value in environment.items() if not _OF_A_JOB.match(name)}
    try:
        done = subprocess.run(
            command,
            input=script,
            capture_output=True,
            errors="surrogateescape",
            env=environment,
            timeout=COMMAND_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        lines = (line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in done.stderr.splitlines())
        kind = NoRoom if re.search("(Max|Grp)SubmitJob", done.stderr) else SlurmError
        raise kind(f"{command[0]} says: {'; '.join(filter(None, lines))[:1000]}")
    return done.stdout


def array_limit() -> int:
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", _call("scontrol", "show", "config"))
    if (limit := min(map(int, limits), default=MAX_ARRAY)) < 1:
        raise BadInput("--engine slurm needs job arrays, which this site has turned off.")
    return limit


def time_limits(partitions: str | None) -> dict[str, str]:
    """The time limits of these partitions, or of the default one. Slurm accepts a longer job, and never starts it."""
    limits = {}
    for line in _call("scontrol", "--oneliner", "show", "partition").splitlines():
        about = dict(re.findall(r"(\w+)=(\S+)", line))
        if about.get("PartitionName") in partitions.split(",") if partitions else about.get("Default") == "YES":
            limits[about["PartitionName"]] = about.get("MaxTime", "UNLIMITED")
    return limits


def submit(script: str, options: Sequence[str]) -> str:
    """The job's id. Options on the command line win over the user's SBATCH_ variables; those in a script do not."""
    return _call("sbatch", "--parsable", *options, script=script).strip().rpartition("\n")[2].partition(";")[0]


def jobs(names: Collection[str], user: int | None = None) -> SlurmJobs:
    """Of this user, unless another is given. Every name is in the answer. Slurm forgets a job minutes after its end.

    squeue fetches every job of the cluster and filters them itself, unless it is given exactly one user.
    """
    found: SlurmJobs = {name: {} for name in names}
    flags = ["--noheader", "--all", "--array", "--states=all", "--format=%j|%K|%i|%T|%r", _of_user(user)]
    for line in _call("squeue", *flags, f"--name={','.join(sorted(names))}").splitlines() if names else ():
        if len(parts := line.split("|", 4)) == 5:
            found.setdefault(parts[0], {})[parts[1]] = SlurmJob(*parts[2:])
    return found


def _of_user(user: int | None = None) -> str:
    if not POSIX:
        raise SlurmError("Slurm does not run on this system")
    return f"--user={os.getuid() if user is None else user}"


def own_job(name: str, index: str = "N/A") -> SlurmJob | None:
    return jobs([name])[name].get(index)


def has_jobs() -> bool:
    """Whether this user has any in the queue, of whatever campaign or program."""
    return bool(_call("squeue", "--noheader", "--all", _of_user(), "--format=%i").strip())


def exit_status(id: str) -> int | None:
    """Of a job that has ended. None if Slurm does not say."""
    with contextlib.suppress(SlurmError):
        if found := re.search(r" ExitCode=(\d+):0", _call("scontrol", "--oneliner", "show", "job", id)):
            return int(found[1])
    return None


def cancel(ids: Sequence[str]) -> None:
    """With a filter such as --state, Slurm 22.05 would cancel all of an array that waits, not the jobs named."""
    for first in range(0, len(ids), 1000):
        _call("scancel", *ids[first : first + 1000])


def requeue(id: str) -> None:
    _call("scontrol", "requeue", id)
