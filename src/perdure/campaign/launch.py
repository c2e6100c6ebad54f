"""`perdure run`."""

import contextlib
import dataclasses
import os
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from perdure.campaign import planning
from perdure.campaign.chores import Orders, Training, judging
from perdure.campaign.closing import report
from perdure.campaign.mirroring import Mirrors
from perdure.campaign.placing import Here, OnSlurm, Placement, Where, rules_of
from perdure.campaign.preparation import Planned, planned
from perdure.campaign.progress import Progress
from perdure.campaign.reading import Campaign, load
from perdure.campaign.record import RunRecord
from perdure.campaign.staleness import OnStale, accept, refresh_evaluation
from perdure.campaign.submitting import show_draft
from perdure.campaign.tasks import Task
from perdure.campaign.wording import table
from perdure.engines.gpus import visible_cards
from perdure.errors import BadInput, Damaged, counted, listing, out_of_room, suggest
from perdure.spec.file import CampaignFile, read_campaign
from perdure.spec.matrix import Selection
from perdure.spec.values import from_dotted
from perdure.store.history import History
from perdure.store.layout import CampaignFolder
from perdure.store.plan import Plan
from perdure.store.records import Spec, State
from perdure.store.status import read_status
from perdure.store.windows import read_window
from perdure.worker.usercode import UserCode


def run_campaign(
    file: str | os.PathLike[str],
    *,
    groups: Sequence[str] = (),
    exp: Sequence[str] = (),
    folds: Sequence[int] = (),
    seeds: Sequence[int] = (),
    set: Mapping[str, Any] | None = None,
    slots: int | None = None,
    force: bool = False,
    stale: OnStale = "keep",
    take_over: bool = False,
    pause_after: int | None = None,
    fill_missing: bool = False,
    dry_run: bool = False,
    inline: bool = False,
    engine: str = "local",
    detach: bool = False,
    pull: bool = True,
    dir: str | os.PathLike[str] | None = None,
) -> Campaign:
    """Train whatever is still missing, as `perdure run` does, and return the selected runs.

    A run that fails does not raise: see the result's `complete`. Bad input raises `BadInput` before anything trains.
    After saving, Ctrl-C raises `KeyboardInterrupt`, and the other leave signals raise `SystemExit`.
    """
    if UserCode.importing:
        raise BadInput(
            'run_campaign was called while its own function was imported. Put it under if __name__ == "__main__".'
        )
    if stale not in (options := get_args(OnStale)):
        raise BadInput(f'--stale cannot be "{stale}". {suggest(stale, options)}')
    where = Where(engine, slots, inline, detach)
    campaign_file = read_campaign(Path(file))
    if pause_after is not None and (pause_after < 1 or campaign_file.settings.train is None):
        raise BadInput("--pause-after takes a step from 1, and needs a function that loops over run.steps.")
    folder = folder_for(campaign_file, dir)
    selection = Selection(_several(groups), _several(exp), _several(folds), _several(seeds))
    placement = None if dry_run else where.placement(campaign_file, folder)
    shown = campaign_file.shown if dir is None else str(dir)
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress(bars=not inline))
        mirrors = stack.enter_context(Mirrors(campaign_file, folder, progress))
        if not dry_run:
            mirrors.open(pull=pull)  # Before planning, which looks for older runs that still count.
        overrides = from_dotted(set or {})
        plans = stack.enter_context(planned(campaign_file, folder, selection, overrides, progress, inline=inline))
        if not set:
            plans = dataclasses.replace(plans, forks=unfinished_forks(folder, plans, selection))
        before = plans.campaign(folder)
        redo = [run for run in before if run._run and not run.parent and (force or (stale == "rerun" and run.stale))]
        if placement is None:
            print(_intentions(before, redo))
            if campaign_file.settings.mirror.hub and pull:
                progress.say("note: a real run would first fetch what the Hub has, which this has not looked at")
            if engine == "slurm":
                again = {run.id for run in redo}
                count = sum(run.id in again or not (run._accounted_for or run.job) for run in before)
                show_draft(campaign_file, folder, count, slots, progress)
            return before
        prepare(folder, plans, before, redo, stale, progress, fill_missing=fill_missing)
        now = plans.campaign(folder) if redo or stale != "keep" else before
        _announce(campaign_file, now, placement, progress)
        runs = _safe_to_begin(now, progress) if mirrors.in_doubt else now.runs
        mirrors.begin()
        try:
            flags: dict[str, Any] = {"take_over": take_over, "pause_after": pause_after, "fill_missing": fill_missing}
            drive(campaign_file, folder, plans, placement, progress, now=runs, **flags)
        finally:
            mirrors.finish(plans.signals, shlex.quote(shown))
    after = plans.campaign(folder)
    after._unmirrored = mirrors.behind and campaign_file.settings.mirror.strict
    if detach and any(run.job for run in after):
        progress.say(f"{after._states}. Use perdure status {shlex.quote(shown)}, or run without --detach to watch.")
    else:
        report(plans, after, shown, progress)
    return after


def check_writable(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(
            f"The results go in {folder}, but {nearest} is not a folder that can be written to. Pass {flag}."
        )


def _several(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int) else list(values)


def folder_for(file: CampaignFile, dir: str | os.PathLike[str] | None) -> CampaignFolder:
    folder = CampaignFolder.of_file(file.path, None if dir is None else Path(dir))
    check_writable(folder.path, "--dir")
    with contextlib.suppress(Damaged):  # It is about to be written again.
        Plan.read(folder.plan_file)  # Refuses a newer format.
    return folder


def located(path: Path, dir: Path | None) -> tuple[CampaignFile, CampaignFolder]:
    """From a campaign file, or from its folder of runs."""
    if path.is_dir():
        stored = load(path)
        if stored._file is None:
            raise BadInput(f"{path} has no campaign file beside it, and this needs one. Name the file, with --dir.")
        path, dir = stored._file, path
    file = read_campaign(path)
    return file, folder_for(file, dir)


def unfinished_forks(
    folder: CampaignFolder, plans: Planned, selection: Selection, *, to_judge: bool = False
) -> list[Spec]:
    """A fork is selected with its parent. One that has failed is left to `fork` to try again.

    With `to_judge`, those that are done instead.
    """
    planned_ids = {run.id for variant in plans.whole.variants for run in variant.runs}
    chosen = {run.id for variant in plans.chosen.variants for run in variant.runs}
    everything, forks = not any(vars(selection).values()), []
    for id, run in folder.runs().items():
        with contextlib.suppress(Damaged):
            spec = None if id in planned_ids else run.spec()
            if spec and spec.parent and spec.identity.function == plans.whole.function:
                wanted = everything or spec.parent["id"] in chosen
                status, evaluation = read_status(history := History(run)), plans.chosen.evaluation
                if status.state is State.DONE:
                    needed = to_judge or bool(evaluation and read_window(history, status, evaluation).missing)
                else:
                    needed = not to_judge and status.state not in (State.DIVERGED, State.FAILED)
                forks += [spec] if wanted and needed else []
    return forks


def _intentions(campaign: Campaign, redo: list[RunRecord]) -> str:
    again = {run.id for run in redo}
    todo = [run for run in campaign if run.id in again or not run._finished]

    def verb(run: RunRecord) -> str:
        if run.id in again:
            return "set aside and start anew"
        if run.state in (State.RUNNING, State.QUEUED, State.PAUSED):
            return "leave paused" if run.state == State.PAUSED else "wait for"
        return "start" if run.state == State.PENDING else "resume" if run.checkpoints else "start again"

    listed = table(["would", "run", "id"], [[verb(run), run.name, run.id] for run in todo]) + "\n" if todo else ""
    stale = sum(run.stale for run in campaign if run.id not in again)
    unjudged = sum(run._finished and not run._accounted_for for run in campaign if run.id not in again)
    tail = f"; {stale:,} stale" * bool(stale) + f"; {unjudged:,} to evaluate" * bool(unjudged) + "."
    return f"{listed}{counted(len(todo), 'run')} to train, {len(campaign) - len(todo):,} finished{tail}"


def prepare(
    folder: CampaignFolder,
    plans: Planned,
    before: Campaign,
    redo: list[RunRecord],
    stale: OnStale,
    progress: Progress,
    *,
    windows_only: bool = False,
    force: bool = False,
    fill_missing: bool = False,
) -> None:
    """Store the plan, and set aside or accept what the flags say. `force` is for the evaluations."""
    if running := [run.name for run in redo if run.state == State.RUNNING]:
        raise BadInput(f"A run cannot be set aside while it is running: {listing(running)}. Use perdure pause first.")
    again = {run.id for run in redo}
    for run in (run for run in before if run.id not in again and not fill_missing):
        anew = force or (stale == "rerun" and run.evaluation and run.evaluation["stale"])
        if anew and run._window and set(run._window.means) - set(run._window.saved):
            raise BadInput(f"{run.name} cannot be evaluated anew, since its snapshots are gone. Add --fill-missing.")
    waiting = False
    while True:
        try:
            planning.save_plan(folder, plans.whole, plans.assumptions)
            break
        except OSError as error:
            if not out_of_room(error):
                raise
        if not waiting:
            progress.say(f"The disk or the quota is full at {folder.path}. Waiting for room; nothing is lost.")
        waiting = True
        time.sleep(1)
        plans.signals.check()
    moved = [folder.set_aside(run._run) for run in redo if run._run]
    if moved:
        progress.say(f"Moved {counted(len(moved), 'old run')} to {moved[0].parent}.")
    for run in (run for run in before if run.id not in again):
        if stale == "accept" and run.stale and run._run and not windows_only:
            accept(run._run, History(run._run).sources(), before._code)
        if run._window is not None:
            refresh_evaluation(folder, run._window, before._code, stale, force=force)


def _safe_to_begin(campaign: Campaign, progress: Progress) -> list[RunRecord]:
    """While the Hub cannot be read, it may hold the work of any run that has none here."""
    safe = [run for run in campaign if run._finished or run.checkpoints or (run.step and run.steps is None)]
    if held := len(campaign) - len(safe):
        progress.say(f"{counted(held, 'run')} would start from step 0, and will not. Try again, or pass --no-pull.")
    return safe


def _announce(file: CampaignFile, campaign: Campaign, placement: Placement, progress: Progress) -> None:
    settings, todo = file.settings, [run for run in campaign if not run._finished]
    at_once = f", {min(placement.at_once, len(todo))} at a time" if todo and placement.at_once else ""
    counts = f"{counted(len(campaign), 'run')}, {len(campaign) - len(todo):,} finished, {len(todo):,} to train"
    progress.say(f"{file.shown}: {counts}{at_once}")
    if (queued := sum(run.state == State.QUEUED for run in todo)) and not isinstance(placement, OnSlurm):
        progress.say(f"note: {queued:,} of them wait for Slurm. To leave them there, stop this and add --engine slurm.")
    if todo and isinstance(placement, Here) and "gpus" not in settings.resources.model_fields_set:
        with contextlib.suppress(BadInput):
            if visible_cards():
                progress.say('note: training on the CPU. To use this machine\'s GPUs, set "gpus" under [resources].')


def drive(
    file: CampaignFile,
    folder: CampaignFolder,
    plans: Planned,
    placement: Placement,
    progress: Progress,
    *,
    now: Iterable[RunRecord] | None = None,
    take_over: bool = False,
    pause_after: int | None = None,
    train: bool = True,
    fill_missing: bool = False,
) -> None:
    """Train the chosen runs that are not finished, and evaluate those that are done. `now` saves reading them again."""
    settings, specs = file.settings, plans.specs()
    orders = Orders(file, folder, plans.chosen.evaluation, fill_missing, pause_after)
    tasks: list[Task] = []
    for run in (runs := list(plans.campaign(folder) if now is None else now)):
        if train and not run._finished:
            tasks.append(Training(orders, specs[run.id], run._run))
            if run.stale and run.checkpoints:
                progress.event("warning", run.name, "its code has changed since it began; it goes on with the new code")
        elif run._run and run._finished and not run._complete and (task := judging(orders, run.id, run.name, run._run)):
            tasks.append(task)
    progress.begin(len(runs), len(runs) - len(tasks))
    placement.do(orders, plans, tasks, rules_of(settings, take_over=take_over), progress)
    if plans.signals.number is not None and not (after := plans.campaign(folder)).complete:
        progress.say(f"{after._states}. Run the same command to go on.")
        plans.signals.check()
