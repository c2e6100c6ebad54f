"""`perdure clean`."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from perdure.clean import kinds
from perdure.clean.kinds import KINDS, Kind
from perdure.clean.space import Space
from perdure.clean.survey import Item, Survey
from perdure.cli import options
from perdure.errors import BadInput
from perdure.formatting import listing, printable, table
from perdure.results.index import locate
from perdure.results.record import stored
from perdure.store import frozen, layout

LARGEST = 5


def _flag(kind: Kind) -> Any:
    return typer.Option(f"--{kind.name}", help=f"Delete {kind.what}. {kind.afterwards}")


def clean(
    campaign: options.CampaignPath,
    checkpoints: Annotated[bool, _flag(kinds.CHECKPOINTS)] = False,
    windows: Annotated[bool, _flag(kinds.WINDOWS)] = False,
    leftovers: Annotated[bool, _flag(kinds.LEFTOVERS)] = False,
    set_aside: Annotated[bool, _flag(kinds.SET_ASIDE)] = False,
    outside: Annotated[bool, _flag(kinds.OUTSIDE)] = False,
    forks: Annotated[bool, _flag(kinds.FORKS)] = False,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes",
            "-y",
            help=(
                "Delete without asking: the kinds of file whose flags you pass, or by default checkpoints, windows "
                "and leftovers."
            ),
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be deleted, and delete nothing.")] = False,
    dir: options.Dir = None,
) -> None:
    """Show what uses a campaign's disk space, and free some of it.

    In a terminal, asks before deleting each kind of file. With --yes and no other flag, deletes checkpoints, windows
    and leftovers, which loses no results and no final or best weights. --yes deletes whole runs only together with
    --set-aside, --outside or --forks.
    """
    folder = locate(campaign, dir)
    if not folder.path.is_dir():
        print(printable(f"Nothing has been run in {folder.path} yet."))
        return
    given = (checkpoints, windows, leftovers, set_aside, outside, forks)
    named = [kind for kind, is_named in zip(KINDS, given, strict=True) if is_named]
    survey, space = Survey(folder), Space(folder)
    items = [item for item in survey.items() if any(space.files_in(item.paths))]
    free = {kind: [item for item in items if item.kind == kind and not item.needed] for kind in KINDS}
    _show(survey, space, items, free)
    asks = not yes and not dry_run
    offered = named or [kind for kind in KINDS if asks or not kind.is_whole_runs]
    if not (offered := [kind for kind in offered if free[kind]]):
        print("\nThere is nothing to delete." if named or not any(free.values()) else f"\n{_NAME_THEM}")
        return
    if asks and not sys.stdin.isatty():
        if named:
            raise BadInput("Nothing was deleted, because there is no terminal to ask for confirmation. Pass --yes.")
        print(f"\nNothing was deleted. --yes deletes checkpoints, windows and leftovers. {_NAME_THEM}")
        return
    picked = [kind for kind in offered if _offer(kind, free[kind], space, asks=asks, dry_run=dry_run)]
    if dry_run or not picked:
        print("\nNothing was deleted.")
        return
    survey = Survey(folder) if asks else survey
    for item in (item for kind in reversed(picked) for item in free[kind]):
        survey.delete(item)
    frozen.release_unused(folder.path / layout.FROZEN)
    left = Space(folder).total
    print(f"\nFreed {decimal(max(0, space.total - left))}. The campaign now takes {decimal(left)}.")


_NAME_THEM = "To delete whole runs, pass --set-aside, --outside or --forks."


def _paths(items: list[Item]) -> list[Path]:
    return [path for item in items for path in item.paths]


def _show(survey: Survey, space: Space, items: list[Item], free: dict[Kind, list[Item]]) -> None:
    print(printable(f"{survey.folder.path} takes {decimal(space.total)}."))
    rows = []
    counted: list[Path] = []
    # Whole runs come first, so that each of their rows is all that its flag frees.
    for kind in sorted((kind for kind in KINDS if free[kind]), key=lambda kind: not kind.is_whole_runs):
        before, counted = space.freed_by(counted), counted + _paths(free[kind])
        rows.append([decimal(space.freed_by(counted) - before), f"--{kind.name}", kind.what])
    rows += [[decimal(size), "(kept)", part] for part, size in space.parts(counted).items()]
    print("\n" + table(["size", "flag", "files"], rows, right=[0]))
    sizes = {run.name: space.freed_by([folder.path]) for run in survey.index if (folder := stored(run).folder)}
    if len(sizes) > 1:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:LARGEST]
        print(printable(f"\nThe largest runs: {'; '.join(f'{name} ({decimal(sizes[name])})' for name in largest)}."))
    kept = defaultdict(list)
    for item in (item for item in items if item.needed and item.run):
        kept[item.kind, item.needed].append(item.run.name if item.run else "")
    for (kind, why), names in kept.items():
        print(printable(f"--{kind.name} skips {listing(names, 3, '; ')}: {why}."))


def _offer(kind: Kind, items: list[Item], space: Space, *, asks: bool, dry_run: bool) -> bool:
    verb = "Would delete" if dry_run else "Can delete" if asks else "Deleting"
    print(f"\n{verb} {decimal(space.freed_by(_paths(items)))} of {kind.what}.")
    if kind.is_whole_runs:
        names = (item.run.name if item.run else item.paths[0].name for item in items)
        print(printable("  " + listing(names, 50, "\n  ")))
    print(f"Afterwards: {kind.afterwards}", flush=True)
    return not asks or typer.confirm("Delete them?")
