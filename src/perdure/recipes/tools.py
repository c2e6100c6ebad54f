"""What the recipes' command-line tools share."""

import dataclasses
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import perdure
from perdure.recipes.files import is_there

_LISTED = 10

Campaign = Annotated[Path, typer.Argument(metavar="CAMPAIGN", help="The campaign file, or its runs directory.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or id, or a unique prefix of one.")]
Fen = Annotated[str, typer.Argument(metavar="FEN", help='A position as a quoted FEN, or "startpos".')]
Dir = Annotated[
    Path | None, typer.Option(help="The runs directory. By default, runs/<name> beside the campaign file <name>.toml.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite the output if it already exists.")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed. The same seed gives the same games.")]


def toolbox(help: str) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def check_unused(force: bool, *paths: Path) -> None:
    for path in paths:
        if is_there(path) and not force:
            raise perdure.BadInput(f"{path} exists. Choose another --output, or pass --force to overwrite it.")


def open_run(campaign: Path, run: str, dir: Path | None, config: Any) -> "perdure.RunRecord":
    """Load a run, and check that it was trained by the recipe whose config class is `config`."""
    loaded = perdure.load(campaign, dir=dir)
    try:
        record = loaded[run]
    except perdure.BadInput:
        # The docs' commands say "default", but a run has that name only without --set or a grid.
        if any(other.experiment == run and not other.name.startswith(run) for other in loaded):
            raise perdure.BadInput(f'There is no run "{run}". {_what_to_do(campaign, dir)}') from None
        raise
    if record.folder is None:
        raise perdure.BadInput(f"{record.name} has not started, so it has no weights. {_what_to_do(campaign, dir)}")
    fields = {field.name for field in dataclasses.fields(config)}
    if len(fields - record.config.keys()) > len(fields) / 3:  # An older run lacks those that were added since.
        raise perdure.BadInput(f"{record.name} was not trained by the {config.__module__.split('.')[2]} recipe.")
    if record.state != "done" and record.checkpoints:
        print(f"note: the run is {record.state}, so this uses its newest checkpoint", file=sys.stderr)
    return record


def _what_to_do(campaign: Path, dir: Path | None) -> str:
    names = [shlex.quote(run.name) for run in perdure.load(campaign, dir=dir, all=True) if run.folder is not None]
    if not names:
        return "No run has started yet. Train one with perdure run first."
    more = f", or one of {len(names) - _LISTED:,} more from perdure status --all" if len(names) > _LISTED else ""
    return (
        "A run is named after its values from --set and [grid]. "
        f"Give the name of a run that has started: {' or '.join(names[:_LISTED])}{more}"
    )
