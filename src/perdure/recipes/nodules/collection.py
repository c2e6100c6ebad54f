"""A folder in LUNA16's layout: subset0 to subset9, and three CSV files."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

import perdure
from perdure.recipes.caches import cache_folder, stamp_of
from perdure.recipes.files import is_there
from perdure.recipes.nodules import tables, volumes
from perdure.recipes.nodules.froc import FILES, FOLDS, Reference

#: A file of this name in a collection's folder marks the scans as synthetic.
SYNTHETIC = "SYNTHETIC.txt"
#: A message lists this many faults, and counts the others.
_NAMED = 10


class ScanSplit(NamedTuple):
    training: list[str]
    validation: list[str]
    test: list[str]


class Collection(NamedTuple):
    paths: dict[str, Path]
    subsets: dict[str, int]
    reference: Reference
    #: Changes with any file's name, size or time.
    fingerprint: str
    synthetic: bool

    def split(self, fold: int) -> ScanSplit:
        """Fold k tests on subset k, and chooses its checkpoint on the next."""
        split = ScanSplit([], [], [])
        for scan, subset in self.subsets.items():
            {fold: split.test, (fold + 1) % FOLDS: split.validation}.get(subset, split.training).append(scan)
        return split


def open_collection(folder: Path) -> Collection:
    """Raises `BadInput` for whatever can be found wrong without reading the voxels."""
    if missing := [f"subset{n}" for n in range(FOLDS) if not (folder / f"subset{n}").is_dir()]:
        raise perdure.BadInput(f'"data" is {folder}, which lacks LUNA16\'s folders {", ".join(missing)}.')
    csvs = [_csv(folder, name) for name in FILES]
    scans = [file for n in range(FOLDS) for file in sorted((folder.resolve() / f"subset{n}").rglob("*"))]
    return _surveyed(folder.absolute(), tuple(csvs), stamp_of([*map(Path.resolve, csvs), *scans]))


def _csv(folder: Path, name: str) -> Path:
    """LUNA16's own downloads have them in several places."""
    places = "", "CSVFILES", "evaluationScript/annotations"
    for place in places:
        if (folder / place / name).is_file():
            return folder / place / name
    raise perdure.BadInput(f"{folder} lacks {name}, which comes with LUNA16's evaluation script.")


@functools.lru_cache(4)
def _surveyed(folder: Path, csvs: tuple[Path, ...], fingerprint: str) -> Collection:
    collection, faults = Collection({}, {}, Reference.read(*csvs), fingerprint, is_there(folder / SYNTHETIC)), []
    for subset in range(FOLDS):
        for path in sorted((folder / f"subset{subset}").iterdir()):
            if path.name.startswith((".", "__MACOSX")) or (name := volumes.name_of(path)) is None:
                continue
            if (scan := tables.scan_id(name)) in collection.paths:
                faults.append(f"The scan {name} is there twice: as {collection.paths[scan]} and as {path}.")
            collection.paths[scan], collection.subsets[scan] = path, subset
    listed, nodules = set(collection.reference.scans), collection.reference.nodules
    if not faults:
        faults += [f"subset{n} has no scans." for n in range(FOLDS) if n not in collection.subsets.values()]
    if mix_up := collection.reference.mix_up(*FILES):
        faults.append(mix_up)
    faults += [f"{FILES[0]} lists {scan}, which is in no subset." for scan in sorted(listed - collection.paths.keys())]
    faults += [f"{path} is not listed in {FILES[0]}." for scan, path in collection.paths.items() if scan not in listed]
    faults += [
        f"{FILES[1]} has a nodule in {scan}, which {FILES[0]} does not list." for scan in nodules if scan not in listed
    ]
    # Every run asks, and the headers of a study in DICOM take minutes to read.
    passed = cache_folder("nodules") / f"{fingerprint}.checked"
    if not passed.exists():
        faults += filter(None, (_fault(collection, scan) for scan in collection.paths))
    if faults:
        more = [f"And {len(faults) - _NAMED:,} more."] if len(faults) > _NAMED else []
        raise perdure.BadInput("\n".join([*faults[:_NAMED], *more]))
    passed.parent.mkdir(parents=True, exist_ok=True)
    passed.touch()
    return collection


def _fault(collection: Collection, scan: str) -> str | None:
    try:
        grid = volumes.inspect(collection.paths[scan])
    except perdure.BadInput as error:
        return str(error)
    nodules = collection.reference.nodules.get(scan, tables.NO_POINTS)
    voxels = grid.to_voxels(nodules[:, :3])
    if len(outside := nodules[np.any((voxels < -0.5) | (voxels > grid.size - 0.5), axis=1)]):
        return (
            f"The nodule at {outside[0, :3].tolist()} is outside {collection.paths[scan]}. Use world coordinates in mm."
        )
    return None
