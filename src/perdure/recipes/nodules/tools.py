"""`perdure nodules`. Only `detect` needs an extra."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import perdure
from perdure.recipes import tools
from perdure.recipes.files import write_whole
from perdure.recipes.nodules import tables
from perdure.recipes.nodules.froc import FOLDS, MAX_MARKS, Froc, Reference, save_curves
from perdure.recipes.nodules.study import WEIGHTS, Pool, is_synthetic, pools_of

app = tools.toolbox(
    "Score and apply lung-nodule detectors of the nodules recipe.\n\nFor research only, not for clinical use."
)
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder in which to write SCAN.csv and SCAN.png.")]


def _cpm(froc: Froc) -> str:
    return f"CPM {froc.cpm:.3f} ({froc.low:.3f} to {froc.high:.3f})"


@app.command()
def froc(
    marks: Annotated[
        Path,
        typer.Argument(
            metavar="MARKS",
            help="A CSV file of the detector's marks, with the columns seriesuid, coordX, coordY, coordZ and "
            "probability.",
        ),
    ],
    annotations: Annotated[Path, typer.Option(help="The CSV file of true nodules, such as annotations.csv.")],
    excluded: Annotated[
        Path, typer.Option(help="The CSV file of irrelevant findings, such as annotations_excluded.csv.")
    ],
    scans: Annotated[Path, typer.Option(help="The ids of all the scans that were searched, such as seriesuids.csv.")],
    as_json: tools.Json = False,
) -> None:
    """Score any detector's marks by LUNA16's official rules.

    It prints the sensitivity at seven rates of false positives, and their mean, the CPM, with its 95% interval. With
    --json, these are under the keys sensitivities, cpm, low and high. It needs no extra.
    """
    reference = Reference.read(scans, annotations, excluded)
    if mix_up := reference.mix_up(scans, annotations, excluded):
        raise perdure.BadInput(mix_up)
    points = tables.read_points(marks, tables.PROBABILITY)
    scored = Froc(points, reference)
    if reference.unmeasured:
        print(
            f"note: nodules with a negative diameter, which count as 10 mm: {reference.unmeasured:,}. "
            "LUNA16 has none, so check that --annotations and --excluded are not swapped",
            file=sys.stderr,
        )
    if crowded := sum(len(some) > MAX_MARKS for some in points.values()):
        print(f"note: scans of which only the top {MAX_MARKS} marks count: {crowded:,}", file=sys.stderr)
    if unlisted := reference.nodules.keys() - reference.scans:
        print(f"note: {len(unlisted):,} scans in {annotations} are not listed, and do not count", file=sys.stderr)
    if as_json:
        print(json.dumps(scored.figures()))
        return
    print(f"{_cpm(scored)}, on {len(scored.scans):,} scans with {scored.nodules:,} nodules")
    print("false positives per scan", *(f"{rate:>5}" for rate in ("1/8", "1/4", "1/2", 1, 2, 4, 8)), sep="  ")
    print("sensitivity             ", *(f"{sensitivity:.3f}" for sensitivity in scored.sensitivities), sep="  ")


@app.command()
def score(
    campaign: tools.Campaign,
    baseline: Annotated[
        str | None, typer.Option(help="The experiment to compare the others with. By default, the first complete one.")
    ] = None,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Exit with status 0 even if some folds are not done.")
    ] = False,
    as_json: tools.Json = False,
    dir: tools.Dir = None,
) -> None:
    """Score each experiment over all ten folds, and compare them.

    It pools the test scans of each experiment's folds, prints the CPM and its paired difference from the baseline,
    and adds the FROC curves to the report. It exits with status 1 if an experiment lacks a fold. It needs no extra.
    """
    loaded = perdure.load(campaign, dir=dir)
    if not (pools := pools_of(loaded)):
        sys.exit(f"Nothing has been run yet. First: perdure run {campaign}")
    complete = {name: pool.froc for name, pool in pools.items() if pool.froc and not pool.missing}
    if baseline is not None and baseline not in complete:
        raise perdure.BadInput(f"--baseline must be a complete experiment: {', '.join(complete) or 'there is none'}.")
    baseline, synthetic = baseline or next(iter(complete), ""), any(pool.synthetic for pool in pools.values())
    differences = {
        name: scored.difference(complete[baseline])
        for name, scored in complete.items()
        if name != baseline and scored.pairs_with(complete[baseline])
    }
    if complete:
        save_curves(loaded.folder, "FROC over all folds", complete, synthetic)
    if loaded.changed or any(run.stale for run in loaded):
        print("note: the campaign's file or code has changed since these runs were trained", file=sys.stderr)
    if as_json:
        entries = {name: _entry(pool, differences.get(name)) for name, pool in pools.items()}
        print(json.dumps({"baseline": baseline or None, "experiments": entries}))
    else:
        for name, pool in pools.items():
            print(name.ljust(max(map(len, pools))), _line(pool, baseline, differences.get(name)), sep="  ")
        if synthetic:
            print("These scans are synthetic.")
    if len(complete) < len(pools) and not allow_missing:
        sys.exit(
            f"{len(pools) - len(complete)} of {len(pools)} experiments are incomplete, "
            "so they have no score under the protocol."
        )


def _entry(pool: Pool, difference: tuple[float, float, float] | None) -> dict[str, Any]:
    entry = {"complete": not pool.missing, "missing_folds": pool.missing, "synthetic": pool.synthetic}
    if pool.missing or not pool.froc:
        return entry | {"cpm": None, "partial": pool.froc and pool.froc.figures()}
    return (
        entry
        | pool.froc.figures()
        | {"difference": difference and dict(zip(("cpm", "low", "high"), difference, strict=True))}
    )


def _line(pool: Pool, baseline: str, difference: tuple[float, float, float] | None) -> str:
    if pool.missing or not pool.froc:
        so_far = f"; so far {_cpm(pool.froc)}" if pool.froc else ""
        return f"incomplete, with {FOLDS - len(pool.missing)} of {FOLDS} folds{so_far}"
    return _cpm(pool.froc) + (
        "  {:+.3f} ({:+.3f} to {:+.3f}) against ".format(*difference) + baseline if difference else ""
    )


@app.command()
def detect(
    campaign: tools.Campaign,
    run: tools.Run,
    scan: Annotated[
        Path, typer.Argument(metavar="SCAN", help="A MetaImage or NIfTI file, or a folder of DICOM files.")
    ],
    output: Output = Path("candidates"),
    top: Annotated[
        int, typer.Option(min=1, max=150, help="How many candidates to print and to show in the picture.")
    ] = 8,
    force: tools.Force = False,
    dir: tools.Dir = None,
) -> None:
    """Find nodule candidates in a scan with a trained detector.

    It writes a CSV file of the candidates, in world coordinates in millimetres, and a picture of the top ones. It
    needs the yolo extra.
    """
    import torch

    from perdure.recipes.nodules import detection, picture, volumes, yolo
    from perdure.recipes.nodules.config import Config

    record = tools.open_run(campaign, run, dir, Config)
    if record.state != "done" or record.folder is None:
        raise perdure.BadInput(f"{record.name} is {record.state}, so it has no detector yet.")
    volume, name = volumes.read_volume(scan), tables.usable_id(volumes.name_of(scan) or "")
    table, sheet = output / f"{name}.csv", output / f"{name}.png"
    if output.is_file():
        raise perdure.BadInput(f"--output must be a folder, but {output} is a file.")
    tools.check_unused(force, table, sheet)
    output.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    detector = yolo.load_detector(record.folder / WEIGHTS, record.config["image_size"], device)
    candidates = detection.detect(detector, volume, record.config["mode"])
    tables.write_points(table, {name: candidates}, tables.PROBABILITY)
    write_whole(sheet, picture.picture_of(volume, candidates[:top]))
    for x, y, z, probability in candidates[:top]:
        print(f"{probability:.3f} at ({x:.1f}, {y:.1f}, {z:.1f}) mm")
    trained = " This detector has seen only synthetic scans." if is_synthetic(record) else ""
    print(f"Wrote {len(candidates)} candidates to {table}, and {sheet}.{trained}", file=sys.stderr)
