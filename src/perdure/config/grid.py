"""All the runs of a campaign: experiments x grid x folds x seeds."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure.config.experiments import DEFAULT_EXPERIMENT, Stage, fixes, stages_of
from perdure.config.file import CampaignFile
from perdure.config.identity import text_digest
from perdure.config.settings import Experiment, Settings
from perdure.config.values import KeyPath, Values, flatten, holds, merge, nest
from perdure.formatting import listing, printable, suggest

MAX_RUNS = 100_000


@dataclass(frozen=True, eq=False)
class Variant:
    """One experiment at one point of its grid. Its runs differ only in fold and seed."""

    stage: Stage
    #: The parts of its name, which show only what varies.
    parts: list[str]
    #: The values as written, by the table that gave them. Later tables win.
    layers: dict[str, Values]
    #: Its value on each axis of the campaign's own grid.
    point: dict[KeyPath, Any] = field(default_factory=dict)
    #: The variant that it comes after or is forked from, and for a fork the step.
    parent: "Variant | None" = None
    forked_at: int | None = None

    @property
    def name(self) -> str:
        return ",".join(self.parts) or self.stage.name

    @property
    def values(self) -> Values:
        return merge(*self.layers.values())

    def table_of(self, path: KeyPath) -> str | None:
        return next((table for table, values in reversed(self.layers.items()) if holds(values, path)), None)

    def with_layer(self, table: str, values: Values, *parts: str) -> "Variant":
        return dataclasses.replace(self, parts=[*self.parts, *parts], layers=self.layers | {table: values})

    def places(self) -> Iterator[tuple[int | None, int]]:
        """Each run's fold and seed."""
        return itertools.product(self.stage.folds, self.stage.seeds)

    def run_name(self, fold: int | None, seed: int) -> str:
        """A run's name, which shows only what varies."""
        parts = [] if self.name == DEFAULT_EXPERIMENT else [self.name]
        parts += [] if fold is None else [f"fold={fold}"]
        parts += [] if len(self.stage.seeds) == 1 and seed in self.stage.seeds else [f"seed={seed}"]
        return ",".join(parts) or DEFAULT_EXPERIMENT


@dataclass(frozen=True)
class Selection:
    """Which runs a command is about. An empty field selects everything."""

    groups: Sequence[str] = ()
    experiments: Sequence[str] = ()
    folds: Sequence[int] = ()
    seeds: Sequence[int] = ()

    def admits(self, stage: Stage, fold: int | None, seed: int) -> bool:
        return (
            self.admits_stage(stage)
            and (not self.folds or fold in self.folds)
            and (not self.seeds or seed in self.seeds)
        )

    def admits_stage(self, stage: Stage) -> bool:
        return self.admits_experiment(stage.name, stage.table)

    def admits_experiment(self, name: str, table: Experiment) -> bool:
        is_named = not self.experiments or name in self.experiments
        return is_named and (not self.groups or any(group in self.groups for group in table.groups))

    def check(self, file: CampaignFile, variants: list[Variant]) -> None:
        stages = {variant.stage.name: variant.stage for variant in variants}.values()
        if (self.folds or self.seeds) and any(stage.search and self.admits_stage(stage) for stage in stages):
            raise file.error(
                "a search scores each trial on all its seeds and folds, so --seeds and --folds cannot be used with "
                "it. For a quick test, lower its trials. If you raise them later, the same search continues."
            )
        existing: dict[str, tuple[Sequence[Any], set[Any]]] = {
            "tag": (self.groups, {group for stage in stages for group in stage.table.groups}),
            "experiment": (self.experiments, {stage.name for stage in stages}),
            "fold": (self.folds, {fold for stage in stages for fold in stage.folds if fold is not None}),
            "seed": (self.seeds, {seed for stage in stages for seed in stage.seeds}),
        }
        for noun, (asked, known) in existing.items():
            for value in asked:
                if value not in known:
                    near = suggest(value, known) if isinstance(value, str) else ""
                    near = f" {near}" if near.startswith("Did") else ""
                    if "=" in str(value):
                        near += f" For one point of the grid, pass --set {value.replace(',', ' ')}."
                    raise file.error(
                        f"there is no {noun} {json.dumps(value)}. Its {noun}s: {listing(sorted(known))}.{near}"
                    )
        if not any(self.admits(variant.stage, *place) for variant in variants for place in variant.places()):
            have = "; ".join(f"{noun}s {listing(sorted(known))}" for noun, (_, known) in existing.items() if known)
            raise file.error(f"no run matches all of these flags at once. Remove one of them. The campaign has {have}.")


EVERYTHING = Selection()


def expand(file: CampaignFile, overrides: Values | None = None, selection: Selection = EVERYTHING) -> list[Variant]:
    """Every variant, a parent before its children. `overrides` fix their keys in those selected, grid axes included."""
    overrides, total = overrides or {}, 0
    variants: dict[str, list[Variant]] = {}
    for stage in stages_of(file, overrides, selection.admits_experiment):
        parents: Sequence[Variant | None] = variants[stage.parent.name] if stage.parent else [None]
        steps: Sequence[int | None] = stage.table.fork.at if stage.table.fork else [None]
        shared = next((parent.point for parent in parents if parent), {})
        axes = {path: axis for path, axis in stage.axes.items() if not (axis[0] == "[grid]" and path in shared)}
        total += len(parents) * len(steps) * math.prod(len(values) for _, values in axes.values()) * _most_runs(stage)
        if total > MAX_RUNS:
            raise file.error(
                f"experiments x [grid] x {'trials x ' if stage.search else ''}folds x seeds makes more than "
                f"{MAX_RUNS:,} runs, which is the limit. Use fewer values, or split the campaign."
            )
        variants[stage.name] = [
            variant
            for parent, step in itertools.product(parents, steps)
            for variant in _variants(_inheriting(file.settings, stage, parent, step), axes, stage.overrides)
        ]
    return [variant for some in variants.values() for variant in some]


def _most_runs(stage: Stage) -> int:
    """The most runs that one variant of this experiment can have."""
    seeds, search = stage.seed_range.max if stage.seed_range else len(stage.seeds), stage.search
    confirming = search.confirm.top * len(search.confirm.seeds) if search and search.confirm else 0
    return len(stage.folds) * (seeds * ((search and search.trials) or 1) + confirming)


def _inheriting(settings: Settings, stage: Stage, parent: Variant | None, step: int | None) -> Variant:
    """A variant before its own grid is applied. A child is at the same point of the campaign's grid as its parent."""
    layers = {"[config]": settings.config, "[grid]": {}}
    parts, point = [printable(stage.name)] if settings.experiments else [], parent.point if parent else {}
    if parent is not None and step is not None:
        layers = {table: values for table, values in parent.layers.items() if table != "--set"}
    for path, value in point.items():
        if path in stage.axes:
            layers["[grid]"] = merge(layers["[grid]"], nest(path, value))
    if parent is not None:
        shared = tuple(f"{'.'.join(path)}=" for path in point if step is not None or path in stage.axes)
        theirs = parent.parts[1 : len(parent.parts) - len(list(flatten(parent.layers["--set"])))]
        own = [path for path, (table, _) in stage.axes.items() if table != "[grid]"]
        own += [path for path in point if fixes(stage.table.config, path) or path in stage.space]
        is_replaced = tuple(f"{'.'.join(path)}=" for path in own)
        for part in theirs:
            is_own = part.startswith(shared) and not part.startswith(is_replaced)
            parts.append(part if is_own else f"{printable(parent.stage.name)}.{part}")
    parts += [] if step is None else [f"at={step}"]
    layers |= {f"[experiments.{stage.name}.config]": stage.table.config, f"[experiments.{stage.name}.grid]": {}}
    return Variant(stage, parts, layers, point, parent, step)


def _variants(first: Variant, axes: dict[KeyPath, tuple[str, list[Any]]], overrides: Values) -> Iterator[Variant]:
    # Keys with values that would get the same label, such as the number 1 and the string "1".
    ambiguous = {path for path, (_, some) in axes.items() if len({label(path, each) for each in some}) < len(some)}
    for chosen in itertools.product(*(values for _, values in axes.values())):
        layers, parts, point = first.layers | {"--set": overrides}, list(first.parts), dict(first.point)
        for (path, (table, values)), value in zip(axes.items(), chosen, strict=True):
            layers[table] = merge(layers[table], nest(path, value))
            parts += [label(path, value, quoted=path in ambiguous)] if len(values) > 1 else []
            point |= {path: value} if table == "[grid]" else {}
        parts += [label(path, value) for path, value in flatten(overrides)]
        yield Variant(first.stage, parts, layers, point, first.parent, first.forked_at)


def label(path: KeyPath, value: object, *, quoted: bool = False) -> str:
    is_bare = isinstance(value, str) and not quoted
    text = str(value) if is_bare else json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    if len(text) > 40:
        text = f"{text[:32]}~{text_digest(text.encode(errors='replace'))[:6]}"
    return printable(f"{'.'.join(path)}={text}".replace("\n", " "))
