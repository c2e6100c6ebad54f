"""Carrying a plan out, for every command that trains or evaluates."""

import contextlib
import time
from collections.abc import Iterable

from perdure.campaign.api import Campaign
from perdure.campaign.backends import Placement, rules_of
from perdure.campaign.chores import Orders, Training, judging
from perdure.campaign.plan import save_plan
from perdure.campaign.session import Planned
from perdure.config.file import CampaignFile
from perdure.config.grid import Selection
from perdure.errors import BadInput, Damaged, counted, listing, out_of_room
from perdure.results.record import RunRecord
from perdure.results.stale import OnStale, accept, refresh_evaluation
from perdure.scheduler.progress import Progress
from perdure.scheduler.tasks import Task
from perdure.store.evaluations import read_window
from perdure.store.history import History
from perdure.store.layout import CampaignFolder
from perdure.store.records import Spec, State
from perdure.store.status import read_status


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
            save_plan(folder, plans.whole, plans.assumptions)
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
