"""A campaign's folds, pooled for each experiment."""

from typing import NamedTuple

import perdure
from perdure.recipes.nodules import tables
from perdure.recipes.nodules.froc import FOLDS, Froc, Reference

#: In a finished run's folder.
MARKS, WEIGHTS = "marks.csv", "best.pt"


class Pool(NamedTuple):
    #: Those that are not done.
    missing: list[int]
    #: Over the others' scans, if any has a nodule.
    froc: Froc | None
    synthetic: bool


def is_synthetic(run: perdure.RunRecord) -> bool:
    return bool(run.results and run.results["synthetic"])


def pools_of(campaign: perdure.Campaign) -> dict[str, Pool]:
    """By the runs' name without its fold, so each seed and each point of a grid is pooled apart."""
    runs: dict[str, list[perdure.RunRecord]] = {}
    for run in campaign:
        if not {"r_sample", "w_min_px"} <= run.config.keys():
            raise perdure.BadInput(f"{run.name} is not a run of the nodules recipe.")
        name = ",".join(part for part in run.name.split(",") if part != f"fold={run.fold}")
        runs.setdefault(name or run.experiment, []).append(run)
    return {name: _pooled(name, [run for run in some if run.state == "done"]) for name, some in runs.items()}


def _pooled(name: str, runs: list[perdure.RunRecord]) -> Pool:
    scans: list[str] = []
    nodules, irrelevant, marks = (dict[str, tables.Points]() for _ in range(3))
    for folder in filter(None, (run.folder for run in runs)):
        part = Reference.in_folder(folder)
        if twice := set(part.scans).intersection(scans):
            raise perdure.BadInput(
                f"{name} tested the scan {min(twice)} in two folds, so its data changed between them."
            )
        scans += part.scans
        nodules |= part.nodules
        irrelevant |= part.irrelevant
        marks |= tables.read_points(folder / MARKS, tables.PROBABILITY)
    missing = sorted(set(range(FOLDS)) - {run.fold for run in runs})
    froc = Froc(marks, Reference(scans, nodules, irrelevant)) if nodules else None
    return Pool(missing, froc, any(map(is_synthetic, runs)))
