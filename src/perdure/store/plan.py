"""The stored plan, from which the commands that only read learn of runs without importing the user's code."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from perdure import disk
from perdure.config.fingerprints import Sources
from perdure.config.identity import Era, Identity
from perdure.config.steering import Steerable
from perdure.config.values import Values
from perdure.config.window import Evaluation
from perdure.store.layout import CampaignFolder
from perdure.store.records import FORMAT, Record, Spec

#: Instead of a campaign file's digest.
OF_A_SCRIPT = "script"


@dataclass(frozen=True)
class PlannedRun:
    id: str
    name: str
    fold: int | None
    seed: int
    #: The run that it comes after, or is a fork of.
    parent: str | None = None
    #: As in its identity. A fork has its parent's.
    after: str | None = None


@dataclass(frozen=True, kw_only=True)
class Trial:
    #: The name of its search.
    search: str
    number: int
    #: What was proposed, by dotted name.
    values: Values
    #: Whether these are the runs that confirm it, and not those that the search judged it by.
    confirms: bool = False
    #: The mean of the goal at each rung that it has reached, and then at its end. None counts as the worst.
    scores: list[float | None] = field(default_factory=list)
    #: The rung at which it has been stopped, or else that at which it has to wait until it is known to continue.
    pruned_at: int | None = None
    next_rung: int | None = None


@dataclass(frozen=True, kw_only=True)
class PlannedSearch:
    name: str
    goal: str | None
    sampler: str
    rungs: list[int]
    #: Whether it has `confirm`.
    is_confirmed: bool
    #: For a fault that trying again will not fix.
    has_stopped: bool = False


@dataclass(frozen=True, kw_only=True)
class Dropped:
    #: How many seeds it had.
    seeds: int
    #: The group that was shown to be better. None if one of its own runs gave no value.
    by: str | None


@dataclass(frozen=True, kw_only=True)
class PlannedRace:
    """The groups that get seeds until one of them is shown to be best."""

    goal: str
    groups: list[str]
    dropped: dict[str, Dropped]
    #: How many seeds of the groups that are left have been judged, and the most that they get.
    seeds: int
    most: int

    @property
    def left(self) -> list[str]:
        return [name for name in self.groups if name not in self.dropped]


@dataclass(frozen=True, kw_only=True)
class PlannedVariant:
    """One experiment at one point of its grid. Two of them that resolve to one config share their runs."""

    name: str
    experiment: str
    groups: list[str]
    config: Values
    folds: int | None
    runs: list[PlannedRun]
    #: Where they are not the campaign's.
    function: str | None = None
    command: list[str] | None = None
    goal: str | None = None
    #: For a fork.
    lineage: list[Era] | None = None
    last_step: int | None = None
    trial: Trial | None = None


@dataclass(frozen=True, kw_only=True)
class Plan(Record):
    format: int = FORMAT
    #: Where to look for the campaign file: relative to the runs directory, then as it was.
    file: list[str]
    file_digest: str
    #: If the file has a `root`: the way there from the file's folder, and the way back to the file.
    root: list[str] = field(default_factory=list)
    function: str | None
    command: list[str] | None
    goal: str | None
    patience: int | None
    inputs: dict[str, str]
    sources: Sources
    variants: list[PlannedVariant]
    steerable: Steerable = field(default_factory=dict)
    evaluation: Evaluation | None = None
    require: list[str] = field(default_factory=list)
    searches: list[PlannedSearch] = field(default_factory=list)
    races: list[PlannedRace] = field(default_factory=list)
    #: A sentence for each part of the campaign whose further runs depend on results that are not there yet.
    to_come: list[str] = field(default_factory=list)

    @property
    def is_of_a_script(self) -> bool:
        """Whether it lists the runs of a script that was started by itself, and so has no campaign file."""
        return self.file_digest == OF_A_SCRIPT

    def goal_of(self, variant: PlannedVariant) -> str | None:
        return variant.goal or self.goal

    def identity(self, variant: PlannedVariant, run: PlannedRun) -> Identity:
        has_its_own = variant.function or variant.command
        return Identity(
            function=variant.function if has_its_own else self.function,
            command=variant.command if has_its_own else self.command,
            config=variant.config,
            seed=run.seed,
            fold=run.fold,
            folds=variant.folds,
            patience=self.patience,
            stopping_goal=self.goal_of(variant) if self.patience else None,
            inputs=self.inputs,
            lineage=variant.lineage,
            after=run.after,
            last_step=variant.last_step,
        )

    def spec(self, variant: PlannedVariant, run: PlannedRun) -> Spec:
        identity, goal = self.identity(variant, run), self.goal_of(variant)
        parent = {"id": run.parent, "step": identity.forked_at} if variant.lineage else None
        return Spec(
            id=run.id, name=run.name, experiment=variant.experiment, identity=identity, goal=goal, parent=parent
        )

    def ids(self) -> set[str]:
        return {run.id for variant in self.variants for run in variant.runs}

    def specs(self) -> dict[str, Spec]:
        """By id, each run once."""
        specs = {}
        for variant in self.variants:
            for run in variant.runs:
                if run.id not in specs:
                    specs[run.id] = self.spec(variant, run)
        return specs

    def find_file(self, folder: CampaignFolder) -> Path | None:
        paths = (Path(os.path.normpath(folder.path / name)) for name in self.file)
        return next((path for path in paths if disk.is_file(path)), None)

    def find_root(self, file: Path) -> Path | None:
        """None if the file has been moved away from it."""
        there, back = self.root or (".", file.name)
        root = Path(os.path.normpath(file.parent.resolve() / there))
        return root if (root / back).resolve() == file.resolve() else None
