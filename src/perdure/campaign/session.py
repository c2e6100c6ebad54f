"""What every command that trains does first: read the file, start an engine, and plan."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.campaign.api import Campaign, load
from perdure.campaign.plan import doubtful_keys, input_digests, make_plan, resolve_configs, save_plan
from perdure.config.file import CampaignFile, read_campaign
from perdure.config.grid import Selection, expand
from perdure.config.values import KeyPath, Values
from perdure.config.window import Evaluation
from perdure.engines.engine import Engine
from perdure.engines.inline import InlineEngine
from perdure.errors import BadInput, Damaged, out_of_room
from perdure.formatting import counted, listing
from perdure.results.record import RunRecord
from perdure.results.stale import OnStale, accept, refresh_evaluation
from perdure.scheduler.driver import start_engine
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.store.evaluations import read_window
from perdure.store.history import History
from perdure.store.layout import CampaignFolder
from perdure.store.plan import Plan
from perdure.store.records import Spec, State
from perdure.store.status import read_status
from perdure.thermal.cooling import limits_of


@dataclass(frozen=True)
class Planned:
    engine: Engine
    signals: DriverSignals
    #: The whole file, which is what gets stored.
    whole: Plan
    #: With the overrides, and only what was selected.
    chosen: Plan
    assumptions: dict[Path, Any]
    #: The paths of the config's fields.
    fields: list[KeyPath]
    #: The forks to train beside the chosen runs.
    forks: list[Spec] = dataclasses.field(default_factory=list)

    def specs(self) -> dict[str, Spec]:
        return self.chosen.specs() | {spec.id: spec for spec in self.forks}

    def campaign(self, folder: CampaignFolder) -> Campaign:
        return Campaign(folder, self.chosen, also=[spec.id for spec in self.forks])


@contextlib.contextmanager
def planned(
    file: CampaignFile,
    folder: CampaignFolder,
    selection: Selection,
    overrides: Values,
    progress: Progress,
    *,
    inline: bool,
    trains: bool = True,
    evaluation: Evaluation | None = None,
) -> Iterator[Planned]:
    """All bad input is refused by the time this yields, and nothing has been written.

    `evaluation` replaces the file's own, for the chosen runs alone. Unless its engine `trains`, it starts sooner.
    """
    settings = file.settings
    evaluation = evaluation or settings.evaluation
    limits_of(file)
    variants = expand(file)
    trial = expand(file, overrides) if overrides else variants
    selection.check(file, trial)
    inputs = input_digests(file, folder)
    with DriverSignals() as signals:
        engine = InlineEngine() if inline else start_engine(file, progress, signals, trains=trains)
        with contextlib.closing(engine):
            resolved = resolve_configs(
                file, variants, engine, signals.check, evaluation.function if evaluation else None
            )
            whole, assumptions = make_plan(file, folder, variants, resolved, inputs)
            for note in [] if resolved.fields else doubtful_keys(file, variants, overrides):
                progress.say(f"note: {note}")
            chosen = whole
            if overrides:
                resolved = resolve_configs(file, trial, engine, signals.check)
                chosen, _ = make_plan(file, folder, trial, resolved, inputs)
            kept = [
                dataclasses.replace(
                    planned, runs=[r for r in planned.runs if selection.admits(variant, r.fold, r.seed)]
                )
                for variant, planned in zip(trial, chosen.variants, strict=True)
            ]
            chosen = dataclasses.replace(
                chosen, variants=[variant for variant in kept if variant.runs], evaluation=evaluation
            )
            signals.check()
            yield Planned(engine, signals, whole, chosen, assumptions, resolved.fields)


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


def check_writable(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(
            f"The results go in {folder}, but {nearest} is not a folder that can be written to. Pass {flag}."
        )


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
