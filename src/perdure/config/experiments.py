"""Each experiment's settings, with those of the campaign and of its parent filled in and checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.config.file import CampaignFile
from perdure.config.search import Search
from perdure.config.seeds import SeedRange
from perdure.config.settings import Experiment
from perdure.config.space import Space, read_space
from perdure.config.values import KeyPath, Values, flatten, holds, lookup, merge, nest
from perdure.formatting import listing, suggest

DEFAULT_EXPERIMENT = "default"
MAX_STAGES = 100


@dataclass(frozen=True)
class Stage:
    name: str
    table: Experiment
    function: str | None
    command: list[str] | None
    goal: str | None
    seeds: Sequence[int]
    #: Set if `seeds` are only the first seeds of a range.
    seed_range: SeedRange | None
    folds: Sequence[int | None]
    fold_count: int | None
    #: The grid's keys, each with the name of the table that defines it and its values.
    axes: dict[KeyPath, tuple[str, list[Any]]]
    #: None if it has nothing to search.
    search: Search | None
    space: Space
    parent: "Stage | None"
    #: The values of `--set` that apply to it.
    overrides: Values


def stages_of(
    file: CampaignFile, overrides: Values, is_selected: Callable[[str, Experiment], bool] = lambda name, table: True
) -> list[Stage]:
    """In the file's order, except that a parent comes before its children.

    An experiment that is not selected gets only those `overrides` that pick a point of the campaign's grid.
    """
    axes = [path for path, _ in flatten(file.settings.grid)]
    tables = file.settings.experiments or {DEFAULT_EXPERIMENT: Experiment()}
    stages: dict[str, Stage] = {}
    for name in tables:
        for each in _line_of(file, tables, name):
            if each not in stages:
                parent = tables[each].parent
                shared = (path for path in axes if holds(overrides, path) and not fixes(tables[each].config, path))
                picked = merge(*(nest(path, lookup(overrides, path)) for path in shared))
                own = overrides if is_selected(each, tables[each]) else picked
                stages[each] = _stage(file, each, tables[each], None if parent is None else stages[parent], own)
    if file.settings.search is not None and not overrides and not any(stage.search for stage in stages.values()):
        raise file.error(
            "[search] has nothing to search. In [search.space], add a config key that the experiments do not set "
            "themselves, such as lr = { low = 1e-5, high = 0.1, log = true }."
        )
    return list(stages.values())


def _line_of(file: CampaignFile, tables: dict[str, Experiment], name: str) -> list[str]:
    """The experiment's ancestors, oldest first, followed by the experiment itself."""
    line = [name]
    while (parent := tables[line[0]].parent) is not None:
        where = f'[experiments.{line[0]}] starts from "{parent}"'
        if parent not in tables:
            others = [other for other in tables if other != line[0]]
            hint = suggest(parent, others) if others else f"Add [experiments.{parent}]."
            raise file.error(f"{where}, but there is no such experiment. {hint}")
        if parent in line:
            cycle = " -> ".join([parent, *line[: line.index(parent) + 1]])
            raise file.error(
                f'{where}, which makes a cycle: {cycle}. Remove "after" or "fork" from the experiment that should '
                "train first."
            )
        if len(line) == MAX_STAGES:
            raise file.error(f"{where}, which makes a chain of over {MAX_STAGES} experiments. That is the limit.")
        line.insert(0, parent)
    return line


def _stage(file: CampaignFile, name: str, table: Experiment, parent: Stage | None, overrides: Values) -> Stage:
    settings, trunk = file.settings, parent if table.fork else None
    function, command = (
        (table.train, table.command) if table.train or table.command else (settings.train, settings.command)
    )
    seed_range = settings.seeds if isinstance(settings.seeds, SeedRange) and not table.seeds else None
    usual = range(settings.seeds.min) if isinstance(settings.seeds, SeedRange) else settings.seeds
    seeds: Sequence[int] = table.seeds or usual
    count = table.folds if isinstance(table.folds, int) else settings.folds
    folds: Sequence[int | None] = table.folds if isinstance(table.folds, list) else range(count or 0) or [None]
    if trunk is not None:
        function, command = trunk.function, trunk.command
        seeds, seed_range = (seeds, seed_range) if table.seeds else (trunk.seeds, trunk.seed_range)
        folds, count = (folds, count) if table.folds else (trunk.folds, trunk.fold_count)
    goal = table.goal or (trunk.goal if trunk else settings.goal)
    axes = {} if trunk else {path: ("[grid]", values) for path, values in flatten(settings.grid)}
    axes = {path: axis for path, axis in axes.items() if not fixes(table.config, path)}
    axes |= {path: (f"[experiments.{name}.grid]", values) for path, values in flatten(table.grid)}
    search, space = _search_of(file, name, table)
    for path in space:
        for other, (grid, _) in axes.items():
            if path[: len(other)] == other[: len(path)]:
                raise file.error(
                    f'"{".".join(path)}" is in both {grid} and the search space. Remove it from one of them: a grid '
                    "trains every value, while a search proposes some."
                )
    axes = {path: axis for path, axis in axes.items() if not fixes(overrides, path)}
    space = {path: space[path] for path in sorted(space) if not fixes(overrides, path)}
    search = search if space else None
    stage = Stage(
        name, table, function, command, goal, seeds, seed_range, folds, count, axes, search, space, parent, overrides
    )
    _check_search(file, stage)
    _check_parent(file, stage)
    if seed_range and goal is None and not any(each.parent == name for each in settings.experiments.values()):
        raise file.error(
            'a range of "seeds" needs a goal to compare the groups by. Add one, such as goal = "max val/accuracy".'
        )
    return stage


def fixes(values: Values, path: KeyPath) -> bool:
    """Whether `values` pins the grid key at `path`. A table at that key does not: it is merged into the grid's."""
    return any(given == path[: len(given)] for given, _ in flatten(values))


def _search_of(file: CampaignFile, name: str, table: Experiment) -> tuple[Search | None, Space]:
    """An experiment's own value for a key takes it out of the campaign's space."""
    shared, own = file.settings.search, table.search
    space = read_space(shared.space, "[search.space]") if shared else {}
    space = {path: each for path, each in space.items() if not fixes(table.config, path)}
    if own is None:
        return shared, space
    space |= read_space(own.space, f"[experiments.{name}.search.space]")
    if not space:
        raise file.error(f"[experiments.{name}.search] has nothing to search. Add a config key to its space.")
    return (shared or own).model_copy(update={key: getattr(own, key) for key in own.model_fields_set}), space


def _check_search(file: CampaignFile, stage: Stage) -> None:
    if (search := stage.search) is None:
        return
    where = f"[experiments.{stage.name}.search]" if stage.table.search else "[search]"
    if search.trials is None:
        raise file.error(f'{where} lacks "trials". Add the number of configs to try, such as trials = 60.')
    if stage.goal is None and (search.rungs or search.confirm or search.sampler == "tpe"):
        what = '"rungs" need' if search.rungs else '"confirm" needs' if search.confirm else "TPE needs"
        raise file.error(
            f'{where}: {what} a goal to compare the trials by. Add one above the first [table], such as goal = "max '
            'val/accuracy".'
        )
    if stage.seed_range is not None:
        raise file.error(
            f'{where} cannot be combined with a range of "seeds". List the seeds, and use "confirm" to train the best '
            "trials on more seeds."
        )
    if search.confirm and (seen := [seed for seed in search.confirm.seeds if seed in stage.seeds]):
        raise file.error(
            f'{where} has "confirm" with seeds that the search itself uses: {listing(seen)}. The best trials were '
            "partly lucky on those seeds, so use new ones, such as [101, 102, 103]."
        )
    if stage.table.fork and search.rungs and search.rungs[0] <= (last := max(stage.table.fork.at)):
        raise file.error(
            f"{where} has a rung at step {search.rungs[0]}, but a fork begins after step {last}. A fork continues its "
            "parent's step count, so use later rungs."
        )


def _check_parent(file: CampaignFile, stage: Stage) -> None:
    if (parent := stage.parent) is None:
        return
    where, is_fork = f"[experiments.{stage.name}]", stage.table.fork is not None
    if parent.search is not None:
        raise file.error(
            f'{where} starts from "{parent.name}", which has a search, so there is no single run to start from. Move '
            f"the search to [experiments.{stage.name}.search], or set the searched values in "
            f"[experiments.{parent.name}.config]."
        )
    lacking = [seed for seed in stage.seeds if seed not in parent.seeds]
    if lacking and parent.seed_range is None and (is_fork or not is_shared(parent)):
        single = "" if is_fork else ", or a single seed for all its children"
        raise file.error(
            f'{where} has the seed {lacking[0]}, which "{parent.name}" does not. Give the parent the same '
            f"seeds{single}."
        )
    has_its_folds = stage.fold_count == parent.fold_count and all(fold in parent.folds for fold in stage.folds)
    if not has_its_folds and (is_fork or parent.fold_count is not None):
        raise file.error(f'{where} has folds that "{parent.name}" does not. Give both the same "folds".')


def is_shared(parent: Stage) -> bool:
    """Whether the parent has a single seed, whose run is then the parent for every seed of its children."""
    return len(parent.seeds) == 1
