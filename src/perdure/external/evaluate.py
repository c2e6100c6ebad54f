"""`perdure eval` on another trainer's checkpoints, through the queue that campaigns use."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from perdure.campaign.backends import check_slots
from perdure.campaign.session import check_writable
from perdure.campaign.summary import MAX_LISTED
from perdure.config import yamlfile
from perdure.config.fingerprints import CurrentCode
from perdure.config.identity import ID_LENGTH, text_digest
from perdure.config.settings import Thermal
from perdure.config.values import canonical
from perdure.config.window import Evaluation
from perdure.config.yamlfile import plain_values
from perdure.engines.devices import local_slots
from perdure.engines.engine import Engine
from perdure.engines.forkserver import ServerSetup
from perdure.engines.local import local_engine
from perdure.errors import BadInput
from perdure.external.gpus import Placement, place
from perdure.external.jobs import ExternalJob, ExternalWindow, Found
from perdure.external.status import QueueStatus, check_replaceable
from perdure.formatting import counted, listing
from perdure.results.stale import OnStale, evaluation_is_stale, refresh_evaluation
from perdure.results.windows import episodes_line, window_table
from perdure.scheduler.driver import Driver
from perdure.scheduler.policy import RetryPolicy
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.tasks import EvalTask, Task
from perdure.store import files, layout
from perdure.store.evaluations import Window
from perdure.store.layout import CampaignFolder
from perdure.study.asking import ask_worker
from perdure.thermal.cooling import watching
from perdure.thermal.guard import StatusFile
from perdure.thermal.watcher import check_sensor
from perdure.worker.jobs import ResolveJob


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    output: Path
    workers: int | None
    cuda: bool
    #: The N of --cuda N.
    cuda_index: int | None
    #: An index as nvidia-smi shows it, or a UUID.
    gpu: str | None
    #: None if no flag of the guard was given.
    thermal: Thermal | None
    guard_status: Path | None
    timeout: float | None
    retries: int
    force: bool
    stale: OnStale


@dataclass(frozen=True)
class Shortfall:
    failed: bool
    missing: bool


def evaluate_external(found: Found, evaluation: Evaluation, options: EvalOptions) -> Shortfall:
    root, output = Path.cwd(), CampaignFolder(options.output)
    _check(evaluation, options, output)
    sources = {job.name: _source(job, output, evaluation, options.cuda) for job in found.jobs}
    with Progress(bars=True) as progress, DriverSignals() as signals:
        placement = place(options.cuda, options.cuda_index, options.gpu)
        if options.cuda and not placement.used:
            progress.say("warning: --cuda was given, but no matching GPU was found")
        engine = local_engine(ServerSetup(str(root), evaluation.function, []), 1, progress.say, signals.check)
        with contextlib.closing(engine):
            code = _evaluator_code(root, evaluation, engine, signals)
            files.make_folder(output.path)
            for source in sources.values():
                refresh_evaluation(output, source.read(), code, options.stale, force=options.force)
            queue_status = QueueStatus(output.path / "status.json", sources, evaluation, found.unfinished, code)
            errors = _drive(sources, evaluation, options, placement, engine, queue_status, progress, signals)
        windows = {name: source.read() for name, source in sources.items()}
        errors |= {job.name: job.problem for job in found.jobs if job.problem}
        queue_status.finish(windows, errors)
        if signals.number is not None and any(window.todo for window in windows.values()):
            progress.say(f"{episodes_line(windows.values())}. Run the same command to continue.")
            signals.check()
        _report(windows, errors, found, code, output, progress)
    missing = bool(found.unfinished) or any(window.missing for window in windows.values())
    return Shortfall(
        failed=bool(errors) or not windows or any(window.todo for window in windows.values()), missing=missing
    )


def _check(evaluation: Evaluation, options: EvalOptions, output: CampaignFolder) -> None:
    check_slots(options.workers, "--slots or --max-workers")
    check_writable(output.path, "--output-dir")
    if options.thermal is not None:
        check_sensor(options.thermal)
    if evaluation.command is not None and shutil.which(evaluation.command[0]) is None:
        raise BadInput(f'--command begins with "{evaluation.command[0]}", which is not a program that can be run.')
    for script in (evaluation.command or [])[1:2]:
        if script.endswith((".py", ".sh")) and not os.path.exists(script):
            raise BadInput(f"--command refers to {script}, which does not exist.")
    check_replaceable(output.path / "status.json")
    if options.guard_status and options.guard_status.resolve() == (output.path / "status.json").resolve():
        raise BadInput(
            f"--status-file is for the guard's status, but the results go to {options.guard_status}. Choose another "
            "file."
        )


def _source(job: ExternalJob, output: CampaignFolder, evaluation: Evaluation, cuda: bool) -> ExternalWindow:
    config = None if job.config is None else plain_values(job.config)
    task = output.named(job.name, text_digest(canonical(job.name).encode())[:ID_LENGTH])
    return ExternalWindow(job, task.evaluation(evaluation.hashed(config, cuda)), evaluation.episodes)


def _config_file(source: ExternalWindow) -> str | None:
    """Writes a copy, so that the evaluator gets the hashed config even if the job's YAML is edited meanwhile."""
    if source.job.config is None:
        return None
    path = (source.folder.path.parent.parent / f"config-{source.folder.path.name}.yaml").absolute()
    files.make_folder(path.parent)
    files.write_file(path, [yamlfile.dump(source.job.config)], durable=False)
    return str(path)


def _slots(gpus: list[str], workers: int | None) -> list[list[str]]:
    """Workers share the GPUs in turn, since an evaluator seldom fills one."""
    if not gpus:
        return local_slots(1, 0, workers)
    return [[gpus[index % len(gpus)]] for index in range(workers or len(gpus))]


def _evaluator_code(root: Path, evaluation: Evaluation, engine: Engine, signals: DriverSignals) -> CurrentCode:
    if evaluation.function is not None:
        job = ResolveJob(root=str(root), function=None, evaluator=evaluation.function, preload=[], values=[])
        if error := ask_worker(job, engine, signals.check).error:
            raise BadInput(error.replace('"function"', "--function"))
    return CurrentCode(root, {})


def _drive(
    sources: Mapping[str, ExternalWindow],
    evaluation: Evaluation,
    options: EvalOptions,
    placement: Placement,
    engine: Engine,
    queue_status: QueueStatus,
    progress: Progress,
    signals: DriverSignals,
) -> dict[str, str]:
    """The error of each task that failed."""
    shared = {"root": str(Path.cwd()), "preload": [], "threads": 1, "deterministic": False, "cuda": options.cuda}
    shared |= {"cuda_index": options.cuda_index, "numbered_gpus": placement.numbered}
    slots = _slots(placement.used, options.workers)
    before = {name: source.read() for name, source in sources.items()}
    tasks: list[Task] = []
    for name, source in sources.items():
        if before[name].todo:
            own = {"evaluation": evaluation, "config_file": _config_file(source)}
            tasks.append(EvalTask(name, name, source.folder, source.read, shared | own))
    progress.say(f"{counted(len(sources), 'run')}. {episodes_line(before.values())}")
    progress.begin(len(sources), len(sources) - len(tasks))
    limits = options.thermal or (Thermal() if any(slots) else None)
    guard_status = StatusFile(options.guard_status)
    with watching(limits, slots, progress.say, placement.watched) as cooling:

        def observe(active: Mapping[str, int]) -> None:
            queue_status.update(active)
            if watchers := sorted(cooling.watchers, key=lambda watcher: not watcher.heat.paused):
                guard_status.write(watchers[0].status() | {"state": "paused" if watchers[0].heat.paused else "running"})

        rules = RetryPolicy(options.retries, timeout=options.timeout)
        driver = Driver(options.output, engine, slots, rules, progress, signals, cooling, observe)
        observe({})
        settled = driver.drive(tasks)
        for watcher in cooling.watchers[:1]:
            guard_status.write(watcher.status() | {"state": "finished", "paused": False})
    return {name: outcome.error for name, outcome in settled.items() if outcome.error}


def _report(
    windows: Mapping[str, Window],
    errors: Mapping[str, str],
    found: Found,
    code: CurrentCode,
    output: CampaignFolder,
    progress: Progress,
) -> None:
    stale = {name for name, window in windows.items() if evaluation_is_stale(window, code)}
    print(f"\n{window_table(windows, stale)}\n{episodes_line(windows.values())}", flush=True)
    for name, error in list(errors.items())[:MAX_LISTED]:
        logs = "".join(f"\n  {attempt / layout.LOG}" for attempt in windows[name].folder.attempts()[-1:])
        progress.say(f"\n{name} failed: {error}{logs}")
    for job in [job for job in found.jobs if job.empty][:MAX_LISTED]:
        progress.say(f"\nThe whole window of {job.name} is missing: {job.empty}")
    if unfinished := found.unfinished:
        progress.say(
            f"\nNot evaluated, because they have not finished: {listing(f'{n} ({s})' for n, s in unfinished.items())}"
        )
    if stale:
        progress.say(
            f"\nThe evaluator has changed since it scored {counted(len(stale), 'run')}. "
            "Pass --stale rerun to evaluate again, or --stale accept if the change does not matter."
        )
    if absent := sum(len(window.unsaved) for window in windows.values()):
        progress.say(
            f"\n{counted(absent, 'checkpoint')} in the final windows cannot be found. Pass --allow-missing to accept "
            "that."
        )
    progress.say(f"\nThe scores are in {output.path / 'status.json'}")
