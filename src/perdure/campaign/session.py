"""What every command that trains does first: read the file, start an engine, and plan."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.campaign.api import Campaign
from perdure.campaign.plan import doubtful_keys, input_digests, make_plan, resolve_configs
from perdure.config.file import CampaignFile
from perdure.config.grid import Selection, expand
from perdure.config.values import KeyPath, Values
from perdure.config.window import Evaluation
from perdure.engines.engine import Engine
from perdure.engines.forkserver import ServerSetup
from perdure.engines.inline import InlineEngine
from perdure.engines.local import local_engine
from perdure.engines.slots import local_slots
from perdure.errors import BadInput
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.plan import Plan
from perdure.store.records import Spec
from perdure.thermal.cooling import limits_of
from perdure.worker.jobs import TrainJob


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


def server_setup(file: CampaignFile, *, trains: bool = True) -> ServerSetup:
    return ServerSetup(str(file.root), file.settings.train, file.settings.preload, trains)


def start_engine(file: CampaignFile, progress: Progress, signals: DriverSignals, *, trains: bool = True) -> Engine:
    return local_engine(server_setup(file, trains=trains), file.settings.resources.threads, progress.say, signals.check)


def slots_for(file: CampaignFile, asked: int | None) -> list[list[str]]:
    try:
        return local_slots(file.settings.resources.cores, file.settings.resources.gpus, asked)
    except BadInput as error:
        raise file.error(str(error)) from None


def job_settings(file: CampaignFile) -> dict[str, Any]:
    """What training and evaluation share."""
    settings, resources = file.settings, file.settings.resources
    return {
        "root": str(file.root),
        "preload": settings.preload,
        "threads": resources.threads,
        "deterministic": resources.deterministic,
    }


def train_job(file: CampaignFile, run: RunFolder, number: int, token: str, gpus: list[str]) -> TrainJob:
    settings = file.settings
    return TrainJob(
        **job_settings(file),
        run=str(run.path),
        number=number,
        token=token,
        gpus=gpus,
        every=settings.checkpoints.every,
        keep=settings.checkpoints.keep,
        require=settings.require,
        processes=settings.resources.processes,
        fallback=settings.resources.fallback,
    )
