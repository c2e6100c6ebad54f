"""All the runs of a campaign: experiments x grid x folds x seeds."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.config.file import CampaignFile
from perdure.config.identity import text_digest
from perdure.config.settings import Experiment, Settings
from perdure.config.values import KeyPath, Values, flatten, holds, merge, nest
from perdure.formatting import listing, printable, suggest

MAX_RUNS = 100_000
DEFAULT_EXPERIMENT = "default"


@dataclass(frozen=True)
class Variant:
    """One experiment at one point of its grid. Its runs differ only in fold and seed."""

    name: str
    experiment: str
    groups: list[str]
    #: The values as written, by the table that gave them. Later tables win.
    layers: dict[str, Values]
    seeds: Sequence[int]
    folds: Sequence[int | None]
    fold_count: int | None

    @property
    def values(self) -> Values:
        return merge(*self.layers.values())

    def table_of(self, path: KeyPath) -> str | None:
        return next((table for table, values in reversed(self.layers.items()) if holds(values, path)), None)

    def runs(self) -> Iterator[tuple[str, int | None, int]]:
        """Each run's name, fold and seed. A name shows only what varies."""
        for fold, seed in itertools.product(self.folds, self.seeds):
            parts = [] if self.name == DEFAULT_EXPERIMENT else [self.name]
            parts += [] if fold is None else [f"fold={fold}"]
            parts += [f"seed={seed}"] if len(self.seeds) > 1 else []
            yield ",".join(parts) or DEFAULT_EXPERIMENT, fold, seed


@dataclass(frozen=True)
class Selection:
    """Which runs a command is about. An empty field selects everything."""

    groups: Sequence[str] = ()
    experiments: Sequence[str] = ()
    folds: Sequence[int] = ()
    seeds: Sequence[int] = ()

    def admits(self, variant: Variant, fold: int | None, seed: int) -> bool:
        return (
            (not self.groups or any(group in self.groups for group in variant.groups))
            and (not self.experiments or variant.experiment in self.experiments)
            and (not self.folds or fold in self.folds)
            and (not self.seeds or seed in self.seeds)
        )

    def check(self, file: CampaignFile, variants: list[Variant]) -> None:
        existing: dict[str, tuple[Sequence[Any], set[Any]]] = {
            "group": (self.groups, {group for variant in variants for group in variant.groups}),
            "experiment": (self.experiments, {variant.experiment for variant in variants}),
            "fold": (self.folds, {fold for variant in variants for fold in variant.folds if fold is not None}),
            "seed": (self.seeds, {seed for variant in variants for seed in variant.seeds}),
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
        if not any(self.admits(variant, fold, seed) for variant in variants for _, fold, seed in variant.runs()):
            have = "; ".join(f"{noun}s {listing(sorted(known))}" for noun, (_, known) in existing.items() if known)
            raise file.error(f"no run matches all of the selection at once. Leave a part of it out. It has {have}.")


EVERYTHING = Selection()


def expand(file: CampaignFile, overrides: Values | None = None) -> list[Variant]:
    """Every variant, in the file's order. `overrides` fix their keys everywhere, grid axes included."""
    settings, overrides = file.settings, overrides or {}
    experiments = settings.experiments or {DEFAULT_EXPERIMENT: Experiment()}
    total = 0
    for name, experiment in experiments.items():
        points = math.prod(len(values) for _, values in _axes(settings, name, experiment, overrides).values())
        folds = len(experiment.folds) if isinstance(experiment.folds, list) else experiment.folds or settings.folds
        total += points * len(experiment.seeds or settings.seeds) * (folds or 1)
        if total > MAX_RUNS:
            raise file.error(
                f"experiments x [grid] x folds x seeds makes more than {MAX_RUNS:,} runs, which is the limit. "
                "Shorten an axis, or split the campaign."
            )
    return [variant for item in experiments.items() for variant in _variants(settings, *item, overrides)]


def _axes(settings: Settings, name: str, experiment: Experiment, fixed: Values) -> dict[KeyPath, tuple[str, list[Any]]]:
    """Each axis with its table. An experiment's own value for a key replaces the campaign's axis."""
    axes = {path: ("[grid]", values) for path, values in flatten(settings.grid) if not _fixes(experiment.config, path)}
    axes |= {path: (f"[experiments.{name}.grid]", values) for path, values in flatten(experiment.grid)}
    return {path: axis for path, axis in axes.items() if not _fixes(fixed, path)}


def _fixes(values: Values, path: KeyPath) -> bool:
    """A table at an axis's key only adds to the tables on that axis."""
    return any(given == path[: len(given)] for given, _ in flatten(values))


def _variants(settings: Settings, name: str, experiment: Experiment, overrides: Values) -> Iterator[Variant]:
    axes = _axes(settings, name, experiment, overrides)
    count = experiment.folds if isinstance(experiment.folds, int) else settings.folds
    folds: Sequence[int | None] = (
        experiment.folds if isinstance(experiment.folds, list) else range(count or 0) or [None]
    )
    # As the number 1 and the text "1" would be.
    ambiguous = {path for path, (_, some) in axes.items() if len({label(path, each) for each in some}) < len(some)}
    for point in itertools.product(*(values for _, values in axes.values())):
        layers = {
            "[config]": settings.config,
            "[grid]": {},
            f"[experiments.{name}.config]": experiment.config,
            f"[experiments.{name}.grid]": {},
            "--set": overrides,
        }
        parts = [printable(name)] if settings.experiments else []
        for (path, (table, values)), value in zip(axes.items(), point, strict=True):
            layers[table] = merge(layers[table], nest(path, value))
            parts += [label(path, value, quoted=path in ambiguous)] if len(values) > 1 else []
        parts += [label(path, value) for path, value in flatten(overrides)]
        seeds = experiment.seeds or settings.seeds
        yield Variant(",".join(parts) or name, name, experiment.groups, layers, seeds, folds, count)


def label(path: KeyPath, value: object, *, quoted: bool = False) -> str:
    is_bare = isinstance(value, str) and not quoted
    text = str(value) if is_bare else json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    if len(text) > 40:
        text = f"{text[:32]}~{text_digest(text.encode(errors='replace'))[:6]}"
    return printable(f"{'.'.join(path)}={text}".replace("\n", " "))
