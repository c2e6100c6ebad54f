"""`perdure doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from perdure.cli import options


def doctor(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE",
            help="A campaign file or a script. The checks use its runs directory, and a campaign file's [resources], "
            "[slurm] and [ray]. Without FILE, they use ./runs, and a GPU if this machine has one.",
        ),
    ] = None,
    engine: Annotated[str, typer.Option(help="Where to train the test runs: local, slurm or ray.")] = "local",
    dir: options.Dir = None,
) -> None:
    """Check that runs resume exactly on this machine or cluster.

    The doctor checks the file system. Then it trains four small models twice each, kills and resumes one run of each
    pair, and compares the two. It does not run your training code. It exits with status 1 if a check fails.
    """
    from perdure.doctor.examine import examine

    diagnosis = examine(file, engine, dir)
    print(diagnosis)
    raise typer.Exit(1 if diagnosis.failures else 0)
