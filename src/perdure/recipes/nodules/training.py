"""One fold of the study: prepare, train, detect on every slice of its test scans, and score."""

import functools
import shutil
from typing import Any

import perdure
from perdure.recipes.extras import require
from perdure.recipes.files import made_once, write_whole
from perdure.recipes.nodules import tables, yolo
from perdure.recipes.nodules.collection import open_collection
from perdure.recipes.nodules.config import Config
from perdure.recipes.nodules.detection import detect
from perdure.recipes.nodules.epochs import Epochs
from perdure.recipes.nodules.froc import FOLDS, Froc, save_curves
from perdure.recipes.nodules.phantoms import write_phantoms
from perdure.recipes.nodules.prepared import link_dataset, prepare
from perdure.recipes.nodules.study import MARKS, WEIGHTS
from perdure.recipes.nodules.volumes import read_volume


def train(run: perdure.Run[Config]) -> dict[str, Any]:
    """Train and test a nodule detector on one fold. In a campaign file: `train = "perdure.recipes.nodules:train"`.

    - `run`: the run, which Perdure passes in. The campaign must have `folds = 10`.

    Returns `best_epoch`, `positive_slices`, `negative_slices`, `clamped`, `synthetic` and, if the fold's test scans
    have a nodule, `fold_cpm`.
    """
    require("yolo", "ultralytics")
    config, work = run.config, run.folder / "work"
    if run.fold is None or run.folds != FOLDS:
        raise perdure.BadInput(
            f"The protocol has {FOLDS} folds. Set folds = {FOLDS}, and choose among them with --folds."
        )
    if config.phantoms is not None:
        made_once(config.folder, functools.partial(write_phantoms, count=config.phantoms))
    collection = open_collection(config.folder)
    split = collection.split(run.fold)
    for part, scans in [("val", split.validation), ("train", split.training)]:
        prepared = [prepare(collection, scan, config.mode, config.negatives) for scan in scans]
        counts = link_dataset(work, part, prepared, config.r_sample, config.w_min_px)
        if not counts["positive_slices"]:
            raise perdure.BadInput(f"Fold {run.fold} has no nodule among its {part} scans.")

    epochs = Epochs(run.folder / "epochs")
    # A kill may have come between an epoch's checkpoint and its row. A step that is logged again is replaced.
    for epoch, row in enumerate(epochs.rows, 1):
        run.log(row, step=epoch)

    def ended(checkpoint: bytes, row: dict[str, float]) -> None:
        epochs.add(checkpoint, row)
        run.log(row, step=len(epochs.rows))

    if len(epochs.rows) < config.epochs:
        print(f"Training from epoch {len(epochs.rows) + 1} of {config.epochs}.")
        yolo.fit(config, work, run.seed, run.device, epochs.last, ended)
    if len(epochs.rows) != config.epochs:
        raise RuntimeError(f"Ultralytics stopped after {len(epochs.rows)} of {config.epochs} epochs.")

    write_whole(run.folder / WEIGHTS, epochs.best.read_bytes())
    detector = yolo.load_detector(run.folder / WEIGHTS, config.image_size, run.device)
    marks = {scan: detect(detector, read_volume(collection.paths[scan]), config.mode) for scan in split.test}
    # With its own part of the reference, the run can be scored where the data is not.
    reference = collection.reference._replace(scans=split.test)
    reference.save(run.folder)
    tables.write_points(run.folder / MARKS, marks, tables.PROBABILITY)
    for name, scans in [("training", split.training), ("validation", split.validation)]:
        tables.write_scans(run.folder / f"{name}_scans.csv", scans)
    shutil.rmtree(work)

    results = {**counts, "best_epoch": epochs.best_epoch, "synthetic": collection.synthetic}
    if any(scan in reference.nodules for scan in split.test):
        froc = Froc(marks, reference)
        save_curves(run.folder, "FROC of this fold", {f"fold {run.fold}": froc}, collection.synthetic)
        results["fold_cpm"] = froc.cpm
    return results
