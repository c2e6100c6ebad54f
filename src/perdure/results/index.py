"""The runs of a campaign, as they stand on disk."""

import dataclasses
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from perdure import disk
from perdure.config.goal import Goal
from perdure.config.identity import text_digest
from perdure.config.values import name_parts
from perdure.errors import BadInput, Damaged
from perdure.formatting import listing, suggest
from perdure.results.record import Entry, RunRecord, is_complete, read_record, stored
from perdure.results.waiting import as_child, as_trial
from perdure.store import files
from perdure.store.evaluations import Window
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import HUB, Ledger
from perdure.store.plan import Plan, PlannedRun, PlannedVariant
from perdure.store.reads import CurrentSources
from perdure.store.records import Spec


class RunIndex:
    """Index it by a run's name, its id, or a unique prefix of either."""

    def __init__(
        self,
        folder: CampaignFolder,
        plan: Plan | None,
        with_job: Callable[[RunRecord], RunRecord] = lambda run: run,
        *,
        all: bool = False,
        also: Sequence[str] = (),
    ) -> None:
        """It lists the planned runs, and `all` the others or those whose ids are in `also`.

        `with_job` adds what Slurm's queue says of a run.
        """
        self.folder = folder
        self.plan = plan
        self.goal = Goal.parse(plan.goal) if plan and plan.goal else None
        self.steerable = plan.steerable if plan else {}
        #: The campaign file, unless the runs have been moved away from it.
        self.file = plan.find_file(folder) if plan else None
        root = plan.find_root(self.file) if plan and self.file else None
        self.code = CurrentSources(root, plan.sources if plan else {})
        self.run_folders = folder.runs()
        self.planned: dict[str, Entry] = {}
        #: By id, records that `runs` need not read again.
        self.known: Mapping[str, RunRecord] = {}
        #: Set by a `run` whose strict mirrors did not catch up.
        self.mirrors_behind = False
        self._with_job = with_job
        self._all = all or plan is None
        self._also = also
        self._hub = Ledger.in_use(folder, HUB)
        self._names: dict[str, str] = {}
        #: For the runs that start from others, and in a campaign with a search for all: the groups that have each.
        self._uses: dict[str, list[tuple[PlannedVariant, PlannedRun]]] = defaultdict(list)
        self._parents: dict[str, RunRecord] = {}
        self.to_come = plan.to_come if plan else []
        for variant in plan.variants if plan else []:
            for run in variant.runs:
                if run.parent or (plan and plan.searches):
                    self._uses[run.id].append((variant, run))
                self._names[run.name] = run.id
                self.planned.setdefault(
                    run.id, Entry(run.id, run.name, variant.experiment, run.seed, run.fold, variant.config)
                )
        if plan is None:
            goals = (spec.goal for run in self.runs if (spec := stored(run).spec))
            self.goal = next(map(Goal.parse, filter(None, goals)), None)

    @functools.cached_property
    def runs(self) -> list[RunRecord]:
        """In the order of the plan, as they were when this was first read."""
        others = self._others if self._all else {id: self._others[id] for id in self._also if id in self._others}
        return [self.known.get(entry.id) or self._read(entry) for entry in (self.planned | others).values()]

    @functools.cached_property
    def specs(self) -> dict[str, Spec]:
        return self.plan.specs() if self.plan else {}

    @property
    def complete(self) -> bool:
        is_whole = self.plan is not None and not self.mirrors_behind and not self.to_come
        return is_whole and all(map(is_complete, self.runs))

    @property
    def can_foresee(self) -> bool:
        """False while results decide how much is still to be trained."""
        trials = (variant.trial for variant in self.plan.variants) if self.plan and self.plan.searches else ()
        return not self.to_come and not any(trial and trial.next_rung for trial in trials)

    def goal_of(self, run: RunRecord) -> Goal | None:
        """The goal of the run's experiment."""
        return self.goals.get(run.experiment, self.goal)

    @functools.cached_property
    def goals(self) -> dict[str, Goal]:
        """The goals of the experiments that have their own, by name."""
        return {
            each.experiment: Goal.parse(each.goal) for each in (self.plan.variants if self.plan else []) if each.goal
        }

    def add(self, spec: Spec) -> None:
        """Add a run that was planned later, so that `on_disk` can read it."""
        self.planned.setdefault(spec.id, _entry(spec))

    @property
    def state_counts(self) -> str:
        """Such as "3 done, 1 failed"."""
        return ", ".join(f"{count:,} {state}" for state, count in Counter(run.state for run in self).items())

    @property
    def windows(self) -> dict[str, Window]:
        return {run.name: window for run in self.runs if (window := stored(run).window)}

    @property
    def changed(self) -> bool:
        """Whether the campaign file has been edited since it was last run."""
        if self.file is None or self.plan is None or self.plan.is_of_a_script:
            return False
        with self.file.open("rb") as file:
            return text_digest(file.read(1 << 24)) != self.plan.file_digest

    def __iter__(self) -> Iterator[RunRecord]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, wanted: str) -> RunRecord:
        if not isinstance(wanted, str):
            raise TypeError(f"Index a campaign by a run's name or id, not by {wanted!r}; its runs are a list in .runs")
        if wanted in self._names or wanted in self.planned:
            return self._read(self.planned[self._names.get(wanted, wanted)])
        exact = [entry for entry in self._others.values() if wanted in (entry.name, entry.id)]
        planned, others = (
            [entry for entry in entries.values() if entry.name.startswith(wanted) or entry.id.startswith(wanted)]
            for entries in (self.planned, self._others)
        )
        matches = exact or planned or others or self._spelled_differently(wanted)
        if len(matches) > 1:
            raise BadInput(f'"{wanted}" could be any of {listing((f"{e.name} ({e.id})" for e in matches), 10)}.')
        if not matches and self.plan is None and not self.run_folders:
            raise BadInput(f"Nothing has been run in {self.folder.path} yet, so it has no runs. Train it first.")
        if not matches:
            raise BadInput(f'There is no run "{wanted}". {suggest(wanted, self._names or [run.name for run in self])}')
        return self._read(matches[0])

    def named_or_only(self, wanted: str | None) -> RunRecord:
        if wanted is None and len(self.planned) > 1:
            raise BadInput(f"The campaign has several runs. Pass one of them: {listing(self._names, 10, '; ')}.")
        return self[next(iter(self.planned), "") if wanted is None else wanted]

    def on_disk(self, id: str) -> RunRecord:
        """Read again, from the run's own files alone: without what Slurm and the Hub have of it."""
        entry = self.planned.get(id) or self._others[id]
        run = self.run_folders.get(entry.id)
        if run is None and disk.is_folder((begun := self.folder.place(entry.name, entry.id)).path):
            run = begun  # Since the folder was listed.
        return read_record(entry, run, self.code, self.plan)

    def refresh(self) -> None:
        """Find the runs that have been added since."""
        self.run_folders = self.folder.runs()
        self._parents = {}
        vars(self).pop("_others", None)

    def _spelled_differently(self, wanted: str) -> list[Entry]:
        parts = name_parts(wanted)
        return [entry for entry in (self.planned | self._others).values() if name_parts(entry.name) == parts]

    @functools.cached_property
    def _others(self) -> dict[str, Entry]:
        """Forks, runs of `--set`, and runs that have left the plan."""
        others = {}
        for id, run in self.run_folders.items():
            if id not in self.planned:
                try:
                    others[id] = dataclasses.replace(_entry(run.spec()), id=id)
                except Damaged:
                    others[id] = Entry(id, run.path.name, "", 0, None, {})
        return dict(sorted(others.items(), key=lambda item: item[1].name))

    def _read(self, entry: Entry) -> RunRecord:
        record, uses = self.on_disk(entry.id), self._uses.get(entry.id, [])
        record = (
            as_trial(record, [variant.trial for variant, _ in uses]) if uses or entry.id not in self.planned else record
        )
        for variant, run in uses[:1]:
            if run.parent in self.planned:
                forked_at = variant.lineage[-1]["until"] if variant.lineage else 0
                record = as_child(record, self._parent(run.parent), forked_at)
        if self._hub is not None:
            folder = stored(record).folder
            sent, behind = self._hub.sent(entry.id), folder and self._hub.unsent(entry.id, folder)
            record = dataclasses.replace(record, hub={"step": sent and sent.step, "behind": bool(behind)})
        return self._with_job(record)

    def _parent(self, id: str) -> RunRecord:
        if id not in self._parents:
            self._parents[id] = self._read(self.planned[id])
        return self._parents[id]


def _entry(spec: Spec) -> Entry:
    identity = spec.identity
    return Entry(spec.id, spec.name, spec.experiment, identity.seed, identity.fold, identity.config)


def locate(campaign: str | os.PathLike[str], dir: str | os.PathLike[str] | None = None) -> CampaignFolder:
    """From a campaign file, or from its runs directory."""
    path = Path(campaign)
    if path.is_dir():
        folder = CampaignFolder(path)
        if not folder.plan_file.exists() and not folder.runs() and files.names_in(path):
            raise BadInput(
                f"{path} is not a runs directory. Pass a campaign file, or its runs directory, such as runs/digits."
            )
        return folder
    folder = CampaignFolder.of_file(path, None if dir is None else Path(dir))
    if not path.is_file() and not (path.suffix and folder.plan_file.is_file()):
        kind, pattern = ("script", "*.py") if path.suffix == ".py" else ("campaign file", "*.toml")
        others = sorted(other.name for other in path.parent.glob(pattern))
        raise BadInput(f"{path}: no such {kind} or runs directory. {suggest(path.name, others) if others else ''}")
    return folder


def read_plan(folder: CampaignFolder) -> Plan | None:
    """None if the plan is missing or damaged, since the runs can be read without it."""
    try:
        return Plan.read(folder.plan_file)
    except Damaged:
        return None


def read_folder(folder: CampaignFolder) -> RunIndex:
    """Every run that is in the runs directory or in its plan."""
    return RunIndex(folder, read_plan(folder), all=True)
