"""The doctor's own campaign, which has the user's resources and cluster and runs as any other does."""

import contextlib
import os
import time
import tomllib
import warnings
from pathlib import Path
from typing import Any

from rich.text import Text

from perdure.campaign.backends import EngineFlags
from perdure.campaign.from_dict import toml_lines
from perdure.campaign.session import Session
from perdure.config.file import CampaignFile, parse_campaign
from perdure.engines.devices import has_a_gpu
from perdure.results.index import RunIndex
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.slurm import client
from perdure.slurm.queue import SlurmQueue
from perdure.store import files
from perdure.store.layout import CampaignFolder

#: The functions of `models.py`, each with its name in the report.
MODEL_NAMES = {
    "convolution": "convolution",
    "attention": "attention",
    "lstm": "LSTM with dropout",
    "mixed_precision": "mixed precision",
}
#: Not a model: the run that describes the worker's machine, and tries the file system from there.
SURVEY = "survey"
STEPS, SAVED_AT, KILLED_IN = 12, 6, 9
#: The most that its Slurm job asks for. A short job starts sooner.
JOB_MINUTES = 20
#: Slurm kills a cancelled job after 30 seconds, unless the site has changed that.
ENDING_SECONDS = 60


class Narration(Progress):
    """Silent after a signal, since the advice on resuming a campaign does not apply to the doctor's campaign."""

    signals: DriverSignals | None = None

    def say(self, text: str | Text) -> None:
        if self.signals is None or self.signals.number is None:
            super().say(text)


def write_campaign(scratch: Path, users: CampaignFile | None, engine: str) -> CampaignFile:
    theirs = tomllib.loads(users.text) if users else {"resources": {"gpus": int(engine == "local" and has_a_gpu())}}
    experiments: dict[str, Any] = {SURVEY: {"config": {"model": SURVEY}}}
    experiments |= {name: {"config": {"model": name}, "grid": {"killed": [False, True]}} for name in MODEL_NAMES}
    slurm = {key: value for key, value in theirs.get("slurm", {}).items() if key != "warning"}
    minutes = min(JOB_MINUTES, (users and users.settings.slurm.time) or JOB_MINUTES)
    keys = {
        "train": "perdure.doctor.runs:train",
        "root": os.fspath(users.root if users else scratch),  # Slurm's setup lines are run there.
        "retries": 0,
        "timeout": "5m",
        "checkpoints": {"every": SAVED_AT},
        "experiments": experiments,
        # A process group that cannot form must be reported, not replaced by one process.
        "resources": theirs.get("resources", {}) | {"fallback": False},
        "slurm": slurm | {"pack": 1 + 2 * len(MODEL_NAMES)} | ({"time": f"{minutes}m"} if "time" in slurm else {}),
        "ray": theirs.get("ray", {}),
    }
    (path := scratch / "doctor.toml").write_bytes(raw := "".join(toml_lines(keys)).encode())
    return parse_campaign(path, raw, shown=users.shown if users else "the doctor's campaign")


def train_all(file: CampaignFile, folder: CampaignFolder, flags: EngineFlags, progress: Narration) -> RunIndex:
    """No job is left in Slurm's queue, however this ends."""
    backend = flags.backend(file, folder)
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(Session.open(file, folder, progress, trains=flags.engine == "local"))
        progress.signals = session.signals
        if flags.engine == "slurm":
            stack.callback(_end_jobs, folder)
        session.prepare(runs := session.runs())
        session.drive(backend, runs)
        session.signals.check()
        return session.runs()


def _end_jobs(folder: CampaignFolder) -> None:
    """Cancel the jobs and wait for them, since a job that is ending still writes to its folder."""
    queue, deadline = SlurmQueue(folder), time.monotonic() + ENDING_SECONDS
    try:
        while (live := _live_jobs(queue)) and time.monotonic() < deadline:
            client.cancel(live)
            time.sleep(2)
    except client.SlurmError as error:
        warnings.warn(f"the doctor's jobs may still be in the queue: {error}", stacklevel=1)


def _live_jobs(queue: SlurmQueue) -> list[str]:
    """The ids of the live jobs, including the node check."""
    queue.ask()
    named = files.read_table(queue.submissions.queue_file) or {}
    return [job.id for jobs in named.values() for each in jobs.values() if (job := client.SlurmJob(*each)).is_live]
