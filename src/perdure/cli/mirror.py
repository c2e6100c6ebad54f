"""`perdure push` and `perdure pull`."""

import sys
from typing import Annotated

import typer

from perdure.cli import options
from perdure.formatting import printable


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def push(
    campaign: options.CampaignPath,
    squash: Annotated[
        bool,
        typer.Option(
            "--squash",
            help=(
                "After uploading, squash the history of all of the campaign's branches on the Hub, whoever has "
                "committed to them. This frees quota, and cannot be undone."
            ),
        ),
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Replace runs on the Hub or in the store that conflict with the local ones, or that are damaged.",
        ),
    ] = False,
    dir: options.Dir = None,
) -> None:
    """Upload whatever the campaign's mirrors are missing.

    This includes runs that finished before the mirror was set up. For a script, set PERDURE_STORE. Exits 1 if a mirror
    is still behind at the end.
    """
    from perdure.mirror import commands

    raise typer.Exit(0 if commands.push(campaign, dir, _say, squash=squash, force=force) else 1)


def pull(
    file: options.File,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help=(
                "If a local run conflicts with the mirror's version, set the local run aside and fetch the mirror's. "
                "Also fetch runs that you have deleted or set aside here."
            ),
        ),
    ] = False,
    dir: options.Dir = None,
) -> None:
    """Download runs from the Hub or the object store.

    Fetches the runs that are missing here, or that have trained further there. perdure run does this automatically.
    FILE may also be a runs directory, or a script if PERDURE_STORE is set. Exits 1 if a mirror cannot be read, or has a
    run that conflicts with a local one.
    """
    from perdure.mirror import commands

    raise typer.Exit(0 if commands.pull(file, dir, _say, force=force) else 1)
