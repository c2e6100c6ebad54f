"""All the runs of a campaign that are known so far, and which of them may continue."""

import dataclasses
import importlib.util
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from perdure.config.file import CampaignFile
from perdure.config.grid import EVERYTHING, Selection, Variant
from perdure.config.inputs import Input
from perdure.config.space import Space
from perdure.formatting import missing_extra
from perdure.results.waiting import LENGTH, is_pruned
from perdure.store.layout import CampaignFolder
from perdure.store.plan import Plan, PlannedVariant
from perdure.store.records import Rung
from perdure.study.configs import Configs, as_stored
from perdure.study.planner import Group, Planner
from perdure.study.probing import checked_spaces
from perdure.study.race import Race
from perdure.study.readings import Readings
from perdure.study.search import Proposed, RunningSearch


@dataclass
class Uses:
    """What one run is to the plan. Several trials, and other groups too, may have the same config."""

    trials: list[tuple[RunningSearch, Proposed]] = field(default_factory=list)
    #: Whether a group needs it to its end, whatever the searches decide.
    is_whole: bool = False


class Study:
    """Making one writes nothing, and refuses all bad input that can be found without training."""

    def __init__(
        self,
        file: CampaignFile,
        folder: CampaignFolder,
        inputs: dict[str, Input],
        configs: Configs,
        variants: list[Variant],
        selection: Selection = EVERYTHING,
        evaluator: str | None = None,
    ) -> None:
        self.file = file
        self.folder = folder
        self.configs = configs
        self.selection = selection
        self._inputs = inputs
        uses_tpe = any(each.stage.search and each.stage.search.sampler == "tpe" for each in variants)
        if uses_tpe and importlib.util.find_spec("optuna") is None:
            raise file.error(f'{missing_extra("TPE", "search")}. Or set sampler = "sobol" under [search].')
        #: The values of `--set`.
        self.overrides = as_stored(
            next(each.stage.overrides for each in variants if selection.admits_stage(each.stage))
        )
        # With overrides, the plan is not stored, and they need not be valid for unselected experiments.
        self._variants = variants = _needed(variants, selection) if self.overrides else variants
        plain = [variant for variant in variants if variant.stage.search is None]
        self._resolved = dict(zip(plain, configs.resolve(plain, evaluator), strict=True))
        self._spaces: dict[Variant, Space] = {}
        for function in dict.fromkeys(variant.stage.function for variant in variants if variant.stage.search):
            some = [variant for variant in variants if variant.stage.search and variant.stage.function == function]
            self._spaces |= zip(some, checked_spaces(some, configs), strict=True)
        #: False for a plain grid, which never has to read a run.
        self.grows = any(each.stage.search or each.stage.seed_range or each.parent for each in variants)
        self._build(None)

    def _build(self, readings: Readings | None) -> None:
        self.planner = planner = Planner(self.file, self.folder, self._inputs, self.configs, readings)
        self.readings = planner.readings
        self._groups: dict[Variant, Group] = {}
        self.searches: dict[Variant, RunningSearch] = {}
        for variant in self._variants:
            parent = self._groups[variant.parent] if variant.parent else None
            if parent is not None and variant.forked_at is not None:
                _check_fork(self.file, variant, parent)
            if variant in self._spaces:
                self.searches[variant] = RunningSearch(variant, self._spaces[variant], parent, planner)
            else:
                self._groups[variant] = planner.filled(variant, self._resolved[variant], parent)
        parents, racing = {variant.parent for variant in self._variants}, defaultdict(list)
        for variant, group in self._groups.items():
            if (stage := variant.stage).seed_range and stage.goal and variant not in parents:
                racing[stage.goal, stage.seed_range].append(group)
        self._races = [Race(groups, goal, seeds, planner) for (goal, seeds), groups in racing.items()]
        self._shape: object = None
        #: By id, the runs that are in the plan.
        self.uses: dict[str, Uses] = {}
        #: `selected` has the runs to train. `implied` has those of them that are there only as parents of others.
        self.selected: set[str] = set()
        self.implied: set[str] = set()
        self.advance(())

    def advance(self, changed: Iterable[str]) -> None:
        """Read these runs again, and plan all that follows from the results."""
        self.readings.forget(changed := set(changed))
        if any(race.is_outdated for race in self._races):
            self._build(self.readings)
            return
        for search in self.searches.values():
            search.advance(changed)
        for race in self._races:
            race.advance()
        if self._shape != (shape := (self.planner.additions, [each.confirming() for each in self.searches.values()])):
            self._shape = shape
            self._find_uses()

    def _find_uses(self) -> None:
        uses: dict[str, Uses] = defaultdict(Uses)
        groups = [*self._groups.values(), *(group for each in self.searches.values() for group in each.confirming())]
        for run in (run for group in groups for run in group.planned.runs):
            uses[run.id].is_whole = True
        for search in self.searches.values():
            groups += [trial.group for trial in search.trials]
            for trial in search.trials:
                for id in trial.ids:
                    uses[id].trials.append((search, trial))
        admits = self.selection.admits
        chosen = [run for each in groups for run in each.planned.runs if admits(each.variant.stage, run.fold, run.seed)]
        self.uses, self.selected, self.implied = dict(uses), {run.id for run in chosen}, set()
        for run in chosen:
            while run.parent is not None and run.parent not in self.selected:
                self.selected.add(run.parent)
                self.implied.add(run.parent)
                run = self.planner.runs[run.parent][1]

    def record(self) -> None:
        """Store what the searches have decided. Where another driver has been quicker, its decisions count."""
        while not all([search.decisions.commit() for search in self.searches.values()]):  # noqa: C419
            self._build(self.readings)

    def start_over(self, ids: Collection[str]) -> None:
        """Plan again after these runs were set aside. The decisions that depended on them are set aside too."""
        for search in self.searches.values():
            if any(id in ids for trial in search.trials for id in trial.ids):
                search.decisions.set_aside()
        self._build(None)

    def with_descendants(self, ids: Iterable[str]) -> set[str]:
        found = set(ids)
        for id, (_, run) in self.planner.runs.items():  # A parent comes before its children.
            if run.parent in found:
                found.add(id)
        return found

    def stand_by(self) -> None:
        """Prepare to resolve configs without the engine. Call this before the engine trains or is closed."""
        self.configs.is_engine_busy = True
        for variant, search in self.searches.items():
            if len(search.trials) < search.wanted:
                self.configs.stand_by(variant.stage.function)

    def may_go_on(self, id: str, kept_step: int) -> bool:
        if (uses := self.uses.get(id)) is None or self.planner.unready_parent(id):
            return False
        return uses.is_whole or self._trial_to_follow(uses, kept_step) is not None

    @staticmethod
    def _trial_to_follow(uses: Uses, kept_step: int) -> tuple[RunningSearch, Proposed] | None:
        going = [(search, trial) for search, trial in uses.trials if search.problem is None]
        furthest = max(going, key=lambda each: each[0].next_rung(each[1]), default=None)
        return furthest if furthest and kept_step < furthest[0].next_rung(furthest[1]) else None

    def is_pruned(self, id: str) -> bool:
        if (uses := self.uses.get(id)) is None or uses.is_whole:
            return False
        return is_pruned((search.pruned_at(trial) for search, trial in uses.trials), self.readings[id].kept_step)

    def rungs_for(self, id: str) -> list[Rung]:
        uses = self.uses.get(id, Uses())
        followed = None if uses.is_whole else self._trial_to_follow(uses, 0)
        return followed[0].rungs_for(followed[1], id) if followed else []

    def width(self) -> int | None:
        """About how many runs can train at once, if TPE's waiting for results is what limits that."""
        learning = [search for search in self.searches.values() if len(search.trials) < search.wanted]
        return sum(search.settings.width * len(search.trials[0].ids) for search in learning) or None

    def runs_to_come(self) -> int:
        """How many runs the selected searches will still add."""
        admits = self.selection.admits_stage
        return sum(search.runs_to_come() for variant, search in self.searches.items() if admits(variant.stage))

    def whole(self) -> Plan:
        return self._plan([planned for _, planned in self._planned()], EVERYTHING)

    def chosen(self) -> Plan:
        """With only what is selected, and what that starts from."""
        variants = []
        for group, planned in self._planned():
            stage = group.variant.stage
            runs = [
                run
                for run in planned.runs
                if run.id in self.implied or self.selection.admits(stage, run.fold, run.seed)
            ]
            variants += [dataclasses.replace(planned, runs=runs)] if runs else []
        return self._plan(variants, self.selection)

    def _planned(self) -> list[tuple[Group, PlannedVariant]]:
        found = []
        for variant in self._variants:
            if (group := self._groups.get(variant)) is None:
                found += self.searches[variant].variants()
            else:
                found.append((group, dataclasses.replace(group.planned, runs=list(group.planned.runs))))
        return found

    def _plan(self, variants: list[PlannedVariant], selection: Selection) -> Plan:
        searches = [search for variant, search in self.searches.items() if selection.admits_stage(variant.stage)]
        races = [
            race
            for race in self._races
            if not (selection.seeds or selection.folds)
            and all(selection.admits_stage(same[0].variant.stage) for same in race.left.values())
        ]
        return self.planner.plan(
            variants,
            searches=[search.planned() for search in searches],
            races=[race.planned() for race in races],
            to_come=list(filter(None, [each.to_come() for each in searches] + [each.to_come() for each in races])),
        )


def _needed(variants: list[Variant], selection: Selection) -> list[Variant]:
    needed: set[Variant | None] = set()
    for variant in reversed(variants):
        if variant in needed or selection.admits_stage(variant.stage):
            needed |= {variant, variant.parent}
    return [variant for variant in variants if variant in needed]


def _check_fork(file: CampaignFile, variant: Variant, parent: Group) -> None:
    where, at, planned = f"[experiments.{variant.stage.name}]", variant.forked_at or 0, parent.planned
    length, table = planned.config.get(LENGTH), variant.table_of((LENGTH,)) or ""
    first, last = (parent.variant.forked_at or 0) + 1, planned.last_step or (length if type(length) is int else at)
    if not first <= at <= last:
        raise file.error(
            f'{where} forks at step {at}, but {planned.name} has the steps {first} to {last}. Change "at".'
        )
    if table.startswith(f"{where[:-1]}.") or (LENGTH,) in variant.stage.space:
        raise file.error(
            f'{where} sets "{LENGTH}" in its config, but a fork sets that value to its last step. Remove it, and give '
            'the number of extra steps as "steps" in "fork".'
        )
