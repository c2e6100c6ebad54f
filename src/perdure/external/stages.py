"""The stage layout: a queue script's folder, whose status.json names each job's config and folder."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from perdure.config import yamlfile
from perdure.config.window import check_size, window_steps
from perdure.errors import BadInput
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
        raise BadInput("Two stages have one name. Give each --stage a name of its own.")
    entries = {(stage, job): entry for stage, folder in folders for job, entry in _read_status(folder).items()}
    unused = []
    for stage, folder in _named("--recovery-stage", recoveries):
        for job, entry in _read_status(folder).items():
            if entry.state == COMPLETED and (key := _replaced(entries, stage in dict(folders), stage, job)):
                entries[key] = _Entry(entry.status_file, entry.state, entry.details, recovered=True)
            elif entry.state == COMPLETED:
                unused.append(f"{stage}/{job}")
    try:
        wanted = re.compile(job_pattern or "")
    except re.error as error:
        raise BadInput(f"--job-pattern {job_pattern} is not a regular expression: {error}.") from None
    chosen = {key: entry for key, entry in entries.items() if wanted.search(key[1])}
    if not chosen:
        what = f"--job-pattern {job_pattern} matches no job" if entries else f"{folders[0][1]}/status.json has no job"
        raise BadInput(f"{what}. The jobs: {listing(job for _, job in entries)}.")
    return Found(
        [_job(*key, entry, fraction, every) for key, entry in chosen.items() if entry.state == COMPLETED],
        {"/".join(key): entry.state for key, entry in chosen.items() if entry.state != COMPLETED},
        unused,
    )


def _named(flag: str, values: list[str]) -> list[tuple[str, Path]]:
    parts = [value.partition("=") for value in values]
    for value, (name, _, path) in zip(values, parts, strict=True):
        if not name or not path:
            raise BadInput(f'{flag} takes NAME=PATH, not "{value}".')
    return [(name, Path(path).expanduser()) for name, _, path in parts]


def _replaced(entries: dict[tuple[str, str], _Entry], known: bool, stage: str, job: str) -> tuple[str, str] | None:
    """A recovery that has a stage's name belongs to that stage. Any other goes by the job's name alone."""
    owners = [key for key in entries if key[1] == job and (key[0] == stage or not known)]
    if len(owners) > 1:
        raise BadInput(
            f'--recovery-stage {stage} has "{job}", and so do the stages {listing(name for name, _ in owners)}. '
            "Give it the name of the stage that it recovers."
        )
    return owners[0] if owners else None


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
    """A relative one is looked for beside the status file, and then in the working directory."""
    given = entry.details.get(key)
    if not isinstance(given, str) or not given or "\0" in given:
        raise BadInput(f'{entry.status_file}: the job "{job}" has no "{key}" path.')
    for path in (entry.status_file.parent / Path(given).expanduser(), Path(given)):
        if path.exists():
            return path.absolute()
    raise BadInput(f'{entry.status_file}: the job "{job}" has the "{key}" {given}, which is not there.')


def _job(stage: str, job: str, entry: _Entry, fraction: float, every: int | None) -> ExternalJob:
    config_file, run_dir = _path(job, entry, "config"), _path(job, entry, "run_dir")
    total = yamlfile.load(config_file).get("max_train_episodes")
    if isinstance(total, bool) or not isinstance(total, int | float) or not 1 <= total < 1e18 or total % 1:
        raise BadInput(f'{config_file}: "max_train_episodes" should be a whole number from 1, not {total!r:.80}.')
    models = run_dir / "models"
    names = sorted(name for name in files.names_in(models) if (models / name).exists()) if models.is_dir() else []
    found = {int(match[1]): models / match[0] for match in map(_CHECKPOINT.fullmatch, names) if match}
    found |= {int(total): models / "actor.pt"} if "actor.pt" in names else {}
    if not found:
        raise BadInput(f'{models}, of the job "{job}", has no actor.pt and no actor_ep*.pt.')
    planned = list(check_size(window_steps(int(total), fraction, every or 1)))
    about = {"stage": stage, "job": job, "config": str(config_file), "run_dir": str(run_dir)}
    about |= {"recovered_from": str(entry.status_file.parent.absolute())} if entry.recovered else {}
    return ExternalJob(f"{stage}/{job}", planned, {s: found[s] for s in planned if s in found}, config_file, about)
