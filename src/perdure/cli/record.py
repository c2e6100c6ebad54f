"""`perdure source` and `perdure reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from perdure.campaign.api import index_of, load
from perdure.cli import options
from perdure.formatting import printable


def _say(text: str) -> None:
    print(printable(text), flush=True)


def source(
    campaign: options.CampaignPath,
    run: options.OnlyRun = None,
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to. It must be new or empty.")
    ],
    step: Annotated[
        int | None,
        typer.Option(
            help=(
                "If the code changed between attempts, write the version that trained this step. By default, the last "
                "step."
            )
        ),
    ] = None,
    dir: options.Dir = None,
) -> None:
    """Write the source code that trained a run to a folder.

    Writes the stored copies of your source files, the campaign file and the evaluator, and a requirements.txt that pins
    the packages. Data is not included.
    """
    from perdure.record.source import write_out

    _say("\n".join(write_out(index_of(load(campaign, dir=dir)).named_or_only(run), output, step)))


def reproduce(
    campaign: options.CampaignPath,
    run: options.OnlyRun = None,
    steps: Annotated[
        int | None,
        typer.Option(
            help=(
                "Stop after this many steps. Compares the logged metrics up to there, and also the state if the run "
                "has a checkpoint at that step."
            )
        ),
    ] = None,
    root: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help=(
                "The folder where the project's data is now, at the same relative paths. Use this if the project has "
                "moved or was deleted."
            ),
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help=(
                "Another file or folder that the run needs, relative to the project's folder. It is linked, so the "
                "run must only read it. May be repeated."
            ),
        ),
    ] = None,
    dir: options.Dir = None,
) -> None:
    """Train a run again from its stored source, and compare the result.

    First lists the packages, inputs and hardware that differ from the run's record. Then trains in a temporary folder,
    without changing the run. Exits 0 if the final state has the same digest, and 1 if not.
    """
    from perdure.record import reproduce

    index = index_of(load(campaign, dir=dir))
    verdict = reproduce.reproduce(index, index.named_or_only(run), steps, root, data or [], _say)
    _say(verdict.text)
    raise typer.Exit(0 if verdict.exact else 1)
