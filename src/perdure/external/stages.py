"""The stage layout: a queue script's folder, whose status.json names each job's config and folder."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from perdure import disk
from perdure.config.window import check_size, window_steps
from perdure.errors import BadInput
from perdure.external.configs import load_config
from perdure.external.jobs import MAX_JOBS, ExternalJob, Found
from perdure.formatting import listing
from perdure.store import files

COMPLETED = "completed"
MAX_STATUS_BYTES = 50_000_000

_CHECKPOINT = re.compile(r"actor_ep([0-9]{1,18})\.pt")


@dataclass(frozen=True)
class _Entry:
    status_file: Path
    state: str
    details: dict[str, object]
    recovered: bool = False


def find_in_stages(
    stages: list[str], recoveries: list[str], job_pattern: str | None, fraction: float, every: int | None
) -> Found:
    folders = _named("--stage", stages)
    if len(dict(folders)) < len(folders):
        raise BadInput("Two stages have the same name. Give each --stage a different name.")
    entries = {(stage, job): entry for stage, folder in folders for job, entry in _read_status(folder).items()}
    for stage, folder in _named("--recovery-stage", recoveries):
        # A recovery that has a stage's name belongs to that stage. Any other goes by the job's name alone.
        candidates = [stage] if stage in dict(folders) else list(dict.fromkeys(owner for owner, _ in entries))
        for job, entry in _read_status(folder).items():
            owners = [owner for owner in candidates if (owner, job) in entries]
            if entry.state == COMPLETED and len(owners) > 1:
                raise BadInput(
                    f'--recovery-stage {stage} has "{job}", and so do the stages {listing(owners)}. '
                    "Give the recovery stage the name of the stage that it recovers."
                )
            if entry.state == COMPLETED or not owners:
                entries[owners[0] if owners else stage, job] = replace(entry, recovered=True)
    try:
        wanted = re.compile(job_pattern or "")
    except re.error as error:
        raise BadInput(f"--job-pattern {job_pattern} is not a regular expression: {error}.") from None
    chosen = {key: entry for key, entry in entries.items() if wanted.search(key[1])}
    if not chosen:
        what = f"--job-pattern {job_pattern} matches no job" if entries else f"{folders[0][1]}/status.json has no job"
        raise BadInput(f"{what}. The jobs: {listing(job for _, job in entries)}.")
    jobs = [_job(*key, entry, fraction, every) for key, entry in chosen.items() if entry.state == COMPLETED]
    if jobs and all(job.problem or job.empty for job in jobs):
        raise BadInput(f"{jobs[0].problem or jobs[0].empty} No completed job can be evaluated.")
    return Found(jobs, {"/".join(key): entry.state for key, entry in chosen.items() if entry.state != COMPLETED})


def _named(flag: str, values: list[str]) -> list[tuple[str, Path]]:
    parts = [value.partition("=") for value in values]
    for value, (name, _, path) in zip(values, parts, strict=True):
        if not name or not path:
            raise BadInput(f'{flag} takes NAME=PATH, not "{value}".')
    return [(name, Path(path).expanduser()) for name, _, path in parts]


def _read_status(folder: Path) -> dict[str, _Entry]:
    path = folder / "status.json"
    try:
        if files.size_of(path) > MAX_STATUS_BYTES:
            raise ValueError("it is over 50 MB, which is the limit")
        status = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}. A stage is a folder that has a status.json.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as JSON: {error}.") from None
    jobs = status.get("jobs") if isinstance(status, dict) else None
    if not isinstance(jobs, dict) or not all(isinstance(job, dict) and "state" in job for job in jobs.values()):
        raise BadInput(f'{path} should be {{"jobs": {{NAME: {{"state": ..., "config": ..., "run_dir": ...}}}}}}.')
    if len(jobs) > MAX_JOBS:
        raise BadInput(f"{path} has over {MAX_JOBS:,} jobs, which is the limit.")
    return {name: _Entry(path, str(job["state"]), job) for name, job in jobs.items()}


def _path(job: str, entry: _Entry, key: str) -> Path:
    """A relative path is looked up beside the status file, and then in the working directory."""
    given = entry.details.get(key)
    if not isinstance(given, str) or not given or "\0" in given:
        raise BadInput(f'{entry.status_file}: the job "{job}" has no "{key}" path.')
    for path in (entry.status_file.parent / Path(given).expanduser(), Path(given)):
        if disk.exists(path):
            return path.absolute()
    raise BadInput(f'{entry.status_file}: the job "{job}" has the "{key}" path {given}, which does not exist.')


def _job(stage: str, job: str, entry: _Entry, fraction: float, every: int | None) -> ExternalJob:
    """What is wrong with one job is kept with it, so that the others are still evaluated."""
    name, about = f"{stage}/{job}", {"stage": stage, "job": job}
    if entry.recovered:
        about["recovered_from"] = str(entry.status_file.parent.absolute())
    try:
        config_file = _path(job, entry, "config")
        about["config"], config = str(config_file), load_config(config_file)
        total = _total(config_file, config.get("max_train_episodes"))
    except BadInput as error:
        return ExternalJob(name, [], {}, about=about, problem=str(error))
    planned = list(check_size(window_steps(total, fraction, every or 1)))
    try:
        run_dir = _path(job, entry, "run_dir")
        about["run_dir"] = str(run_dir)
        found = _checkpoints(job, run_dir / "models", total)
    except BadInput as error:
        return ExternalJob(name, planned, {}, config, about, empty=str(error))
    return ExternalJob(name, planned, {step: found[step] for step in planned if step in found}, config, about)


def _total(config_file: Path, total: object) -> int:
    if isinstance(total, bool) or not isinstance(total, int | float) or not 1 <= total < 1e18 or total % 1:
        raise BadInput(f'{config_file}: "max_train_episodes" should be a positive integer, not {total!r:.80}.')
    return int(total)


def _checkpoints(job: str, models: Path, total: int) -> dict[int, Path]:
    try:
        listed = files.names_in(models) if disk.is_folder(models) else []
        names = sorted(name for name in listed if disk.exists(models / name))
    except OSError as error:
        raise BadInput(f'{models}, of the job "{job}", cannot be read: {error.strerror}.') from None
    found = {int(match[1]): models / match[0] for match in map(_CHECKPOINT.fullmatch, names) if match}
    found |= {total: models / "actor.pt"} if "actor.pt" in names else {}
    if not found:
        raise BadInput(f'{models}, of the job "{job}", has no actor.pt and no actor_ep*.pt.')
    return found
