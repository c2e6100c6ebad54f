"""Giving runs their ids, and storing the plan."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perdure.config.experiments import is_shared
from perdure.config.file import CampaignFile
from perdure.config.grid import Variant
from perdure.config.identity import Era, Identity, complete
from perdure.config.inputs import Input, hidden_sources
from perdure.config.values import Values
from perdure.errors import Damaged
from perdure.results.record import Entry, is_finished
from perdure.results.waiting import LENGTH
from perdure.store import files
from perdure.store.frozen import release_unused
from perdure.store.layout import FROZEN, CampaignFolder
from perdure.store.plan import Plan, PlannedRun, PlannedVariant
from perdure.store.records import Spec
from perdure.study.configs import ConfigClass, Configs
from perdure.study.readings import Readings


@dataclasses.dataclass(eq=False)
class Group:
    """A variant with its config, and the runs that it has so far."""

    variant: Variant
    planned: PlannedVariant
    parent: "Group | None"
    #: By fold and seed.
    runs: dict[tuple[int | None, int], PlannedRun] = dataclasses.field(default_factory=dict)


class Planner:
    def __init__(
        self,
        file: CampaignFile,
        folder: CampaignFolder,
        inputs: dict[str, Input],
        configs: Configs,
        readings: Readings | None,
    ) -> None:
        settings = file.settings
        self.file = file
        self.folder = folder
        self.configs = configs
        self._inputs = inputs
        self._existing = folder.runs()
        #: Every run so far, with the first group that has it.
        self.runs: dict[str, tuple[Group, PlannedRun]] = {}
        #: How often a group has been given a run.
        self.additions = 0
        #: By a run's id, the steps at which others branch off from it.
        self.branch_steps: dict[str, set[int]] = {}
        self.input_digests = {name: each.digest for name, each in inputs.items()}
        self._empty = Plan(
            file=[os.path.relpath(file.path, folder.path), str(file.path)],
            file_digest=file.digest,
            root=[settings.root, os.path.relpath(file.path, file.root)] if settings.root != "." else [],
            function=settings.train,
            command=settings.command,
            goal=settings.goal,
            patience=settings.patience,
            inputs=self.input_digests,
            sources={},
            variants=[],
            evaluation=settings.evaluation,
            # A run that comes from a mirror without its files has been checked where it was trained.
            require=settings.require if settings.mirror.output or not settings.mirror.holds_runs else [],
        )
        self.readings = readings or Readings(folder, self._existing, self._empty)

    def plan(self, variants: list[PlannedVariant], **more: Any) -> Plan:
        sources = self.configs.sources | hidden_sources(self._inputs)
        return dataclasses.replace(
            self._empty, variants=variants, sources=sources, steerable=self.configs.steerable, **more
        )

    def group(self, variant: Variant, config: Values, parent: Group | None) -> Group:
        """A new group, without runs."""
        stage, settings = variant.stage, self.file.settings
        has_its_own = (stage.function, stage.command) != (settings.train, settings.command)
        lineage = last_step = None
        if parent is not None and variant.forked_at is not None and stage.table.fork is not None:
            era = Era(until=variant.forked_at, config=parent.planned.config, changes=[])
            lineage, last_step = [*(parent.planned.lineage or []), era], variant.forked_at + stage.table.fork.steps
            if type(config.get(LENGTH)) is int:
                config = config | {LENGTH: last_step}
        planned = PlannedVariant(
            name=variant.name,
            experiment=stage.name,
            groups=stage.table.groups,
            config=self.configs.as_first_spelled(config),
            folds=stage.fold_count,
            runs=[],
            function=stage.function if has_its_own else None,
            command=stage.command if has_its_own else None,
            goal=None if stage.goal == settings.goal else stage.goal,
            lineage=lineage,
            last_step=last_step,
        )
        return Group(variant, planned, parent)

    def filled(self, variant: Variant, config: Values, parent: Group | None, seeds: Sequence[int] = ()) -> Group:
        """A new group with a run for each fold and seed. `seeds` defaults to the experiment's."""
        group = self.group(variant, config, parent)
        for place in itertools.product(variant.stage.folds, seeds or variant.stage.seeds):
            self.run(group, *place)
        return group

    def _unnamed(self, group: Group, fold: int | None, seed: int) -> PlannedRun:
        """A planned run without its id. If the parent group lacks the run that it needs, that is added."""
        run = PlannedRun("", group.variant.run_name(fold, seed), fold, seed)
        if (parent := group.parent) is None:
            return run
        stage, is_fork = parent.variant.stage, group.variant.forked_at is not None
        its_seed = stage.seeds[0] if is_shared(stage) and not is_fork else seed
        before = self.run(parent, None if stage.fold_count is None else fold, its_seed)
        if group.variant.forked_at is not None:
            self.branch_steps.setdefault(before.id, set()).add(group.variant.forked_at)
        return dataclasses.replace(run, parent=before.id, after=before.after if is_fork else before.id)

    def identity(self, group: Group, fold: int | None, seed: int) -> Identity:
        return self._empty.identity(group.planned, self._unnamed(group, fold, seed))

    def run(self, group: Group, fold: int | None, seed: int) -> PlannedRun:
        """The group's run for this fold and seed, which is added if it is missing."""
        if (fold, seed) in group.runs:
            return group.runs[fold, seed]
        run = self._unnamed(group, fold, seed)
        id = self._empty.identity(group.planned, run).hashed()
        id = id if id in self._existing else self._older[0].get(id, id)
        group.runs[fold, seed] = run = dataclasses.replace(run, id=id)
        group.planned.runs.append(run)
        self.runs.setdefault(id, (group, run))
        self.additions += 1
        self.readings.add(Entry(id, run.name, group.planned.experiment, seed, fold, group.planned.config))
        return run

    def spec(self, id: str) -> Spec:
        group, run = self.runs[id]
        return self._empty.spec(group.planned, run)

    def unready_parent(self, id: str) -> str | None:
        """The id of the run that this one cannot begin without, if that has not come far enough."""
        group, run = self.runs[id]
        forked_at = group.variant.forked_at or 0
        if run.parent is None:
            return None
        own = self.readings[id].record
        if is_finished(own) or (forked_at and own.attempts):  # A fork has copies of all that it needs.
            return None
        parent = self.readings[run.parent]
        # A run that comes after another may read its window's score.
        is_ready = not parent.obstacle(forked_at) and (forked_at or parent.is_over)
        return None if is_ready else run.parent

    @property
    def assumptions(self) -> dict[Path, Any]:
        """The files to write for older runs that lack a field which has just appeared."""
        return self._older[1]

    @functools.cached_property
    def _older(self) -> tuple[dict[str, str], dict[Path, Any]]:
        """Each older run's id, by the id that it would have with today's fields; and the assumptions."""
        older, assumptions = {}, {}
        for run in (run for id, run in self._existing.items() if id not in self.runs):
            try:
                spec, assumed = run.spec(), run.assumed()
            except Damaged:
                continue  # It cannot be reused, and `status --all` shows it.
            if (kind := self.configs.classes.get(spec.identity.function)) is not None:
                identity, now_assumed = _completed(spec.identity, assumed, kind)
                older[identity.hashed()] = spec.id
                if now_assumed != assumed:
                    assumptions[run.assumed_file] = now_assumed
        return older, assumptions


def _completed(identity: Identity, assumed: Values, kind: ConfigClass) -> tuple[Identity, Values]:
    config, assumed = complete(identity.config, assumed, kind.fields, kind.defaults)
    lineage = identity.lineage and [
        era | {"config": complete(era["config"], assumed, kind.fields, {})[0]} for era in identity.lineage
    ]
    return dataclasses.replace(identity, config=config, lineage=lineage), assumed


def save_plan(folder: CampaignFolder, plan: Plan, assumptions: dict[Path, Any]) -> None:
    files.make_folder(folder.path)
    files.sweep(folder.path, shared=True)
    release_unused(folder.path / FROZEN)
    for path, assumed in assumptions.items():
        files.write_json(path, assumed)
    write_plan(folder, plan)


def write_plan(folder: CampaignFolder, plan: Plan) -> None:
    text = json.dumps(plan, default=vars).encode() + b"\n"
    if not folder.plan_file.exists() or folder.plan_file.read_bytes() != text:
        files.write_file(folder.plan_file, [text])
