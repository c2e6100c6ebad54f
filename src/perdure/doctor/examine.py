"""The doctor's checks in order: the file system, then a campaign on the engine, all in a temporary folder."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import perdure
from perdure.campaign.backends import EngineFlags
from perdure.campaign.session import locate_file
from perdure.config.file import CampaignFile, read_campaign
from perdure.doctor import disk, resumes
from perdure.doctor.campaign import MODEL_NAMES, SURVEY, Narration, train_all, write_campaign
from perdure.doctor.report import Check, Diagnosis, Section
from perdure.engines.devices import nvidia_gpus
from perdure.errors import BadInput, Damaged
from perdure.formatting import counted
from perdure.processes import Process
from perdure.results.index import RunIndex, locate
from perdure.scheduler.signals import DriverSignals
from perdure.store import files
from perdure.store.layout import CampaignFolder
from perdure.store.records import State

_SCRATCH = ".perdure-doctor-"
_OWNER = "owner.json"


def examine(path: Path | None, engine: str, dir: Path | None) -> Diagnosis:
    """`path` is a campaign file, its runs directory, or a script. Only bad input raises."""
    began, flags = time.monotonic(), EngineFlags(engine, None, inline=False, detach=False)
    users, folder = _locate(path, dir)
    parent = next(each for each in (folder, *folder.parents) if each.exists())
    about = Section("This machine", _own_versions() | {"torch": _installed_torch()})
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(DriverSignals())  # So that no signal ends this before it has cleaned up.
        try:
            scratch = stack.enter_context(_scratch(parent))
        except OSError as error:
            checks = [Check.failed("writes", f"cannot create a folder there: {error.strerror}", disk.ELSEWHERE)]
        else:
            checks = disk.check_disk(scratch)
        sections = [about, Section(f"The file system of {parent} ({disk.describe(parent)})", checks=checks)]
        signals.check()
        if any(check.verdict == "FAIL" and check.name in disk.ESSENTIAL for check in checks):
            sections.append(Section("Nothing was trained, since runs cannot be stored there."))
        else:
            sections += _on_the_engine(scratch, users, flags)
    signals.check()
    return Diagnosis(sections, time.monotonic() - began)


def _own_versions() -> dict[str, str]:
    return {"perdure": perdure.__version__, "python": platform.python_version(), "system": platform.platform()}


def _installed_torch() -> str:
    """For a report in which no run gets as far as importing it."""
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _locate(path: Path | None, dir: Path | None) -> tuple[CampaignFile | None, Path]:
    if dir is not None and dir.exists() and not dir.is_dir():
        raise BadInput(f"--dir takes a runs directory, but {dir} is a file.")
    if path is None:
        return None, (dir or Path("runs")).resolve()
    if path.suffix == ".py":
        return None, locate(path, dir).path
    file = locate_file(path, dir)[0] if path.is_dir() else read_campaign(path)
    return file, CampaignFolder.of_file(file.path, path if path.is_dir() else dir).path


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A temporary folder. Any that a killed doctor left behind are removed first."""
    for left in parent.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError, Damaged, TypeError):
            if Process(**files.read_json(left / _OWNER)).is_alive() is False:
                shutil.rmtree(left)
    (scratch := parent / f"{_SCRATCH}{os.urandom(4).hex()}").mkdir()
    try:
        files.write_json(scratch / _OWNER, Process.current(), durable=False)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _on_the_engine(scratch: Path, users: CampaignFile | None, flags: EngineFlags) -> list[Section]:
    title = "Training on this machine" if flags.engine == "local" else f"Training on {flags.engine.capitalize()}"
    try:
        with Narration(bars=True) as progress:
            progress.say(f"Training {len(MODEL_NAMES)} small models twice each, and killing one run of each pair.")
            file = write_campaign(scratch, users, flags.engine)
            runs = train_all(file, CampaignFolder(scratch / "runs"), flags, progress)
    except (BadInput, Damaged, OSError) as error:
        said = re.sub(rf" \(see {re.escape(str(scratch))}[^)]*\)", "", str(error))  # That log is about to go.
        said = re.sub(rf"{re.escape(str(scratch))}[\w/-]*", lambda _: str(scratch.parent), said)
        is_for_a_cluster = users is not None and (
            users.settings.model_fields_set & {"slurm", "ray"} or users.settings.resources.nodes > 1
        )
        fix = (
            "To test the cluster, pass --engine slurm or --engine ray."
            if flags.engine == "local" and is_for_a_cluster
            else ""
        )
        return [Section(title, checks=[Check.failed("engine", said, fix)])]
    return _judge(title, file, runs, flags.engine)


def _judge(title: str, file: CampaignFile, runs: RunIndex, engine: str) -> list[Section]:
    resources, said = file.settings.resources, list[str]()
    of = {(run.experiment, bool(run.config.get("killed"))): run for run in runs}
    survey = of[SURVEY, False]
    found = survey.results or {}
    asked = [counted(resources.nodes, "node"), f"processes = {resources.processes}", f"gpus = {resources.gpus:g}"]
    checks = [] if survey.state == State.DONE else [resumes.unfinished("device", survey, said)]
    for model, name in MODEL_NAMES.items():
        pair = of[model, False], of[model, True]
        checks.append(resumes.compare(name, *pair, said, deterministic=resources.deterministic))
    with contextlib.suppress(BadInput):
        if not resources.gpus and (engine != "local" or nvidia_gpus()):
            fix = 'To test a GPU, pass a campaign file that has "gpus" under [resources].'
            checks.append(Check.note("GPUs", "no GPU was requested, so none was tested", fix))
    facts = {name: fact for name, fact in found.get("facts", {}).items() if _own_versions().get(name) != fact}
    training = Section(title, {"resources": ", ".join(asked)} | facts, checks)
    if engine == "local" or not found:
        return [training]
    from_there = [Check(**check) for check in found["checks"]]
    return [Section(f"The same file system from a node ({found['disk']})", checks=from_there), training]
