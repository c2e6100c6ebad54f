"""`perdure steer`, `pause`, `resume`, `save`, `stop` and `fork`."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from perdure.campaign.api import Campaign, index_of, load
from perdure.campaign.control import Control
from perdure.cli import options
from perdure.config.values import parse_assignments
from perdure.errors import BadInput
from perdure.formatting import printable, strict_json
from perdure.results.record import RunRecord, as_json, is_complete, is_finished, stored
from perdure.store.records import State

Assignments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE",
        help="The config values to change, such as lr=0.001. A value is read as TOML or as null, or else as a string.",
    ),
]
AnyRun = Annotated[
    str | None, typer.Argument(metavar="RUN", help="The run's name or id. The default is all unfinished runs.")
]
BegunRun = Annotated[
    str | None,
    typer.Argument(metavar="RUN", help="The run's name or id. The default is all unfinished runs that have begun."),
]
By = Annotated[str | None, typer.Option(help="Who to record as having sent the command. The default is user@host.")]


def steer(
    campaign: options.CampaignPath,
    run: options.RunName,
    values: Assignments = None,
    json: options.Json = False,
    by: By = None,
    dir: options.Dir = None,
) -> None:
    """Change config values of a run while it trains.

    The fields must be declared with perdure.steerable. The command exits once the change is safely on disk, and prints
    the first step that uses it.
    """
    found, changes = load(campaign, dir=dir), parse_assignments(values or [])
    try:
        record = found[run]
    except BadInput as error:
        order = "The run comes before the values: perdure steer CAMPAIGN RUN KEY=VALUE."
        raise error if values else BadInput(f"{order} {error}") from None
    step = found.steer(record.id, changes, by=by)
    if json:
        print(strict_json({"run": record.id, "step": step, "values": changes}))
    else:
        print(printable(f"{record.name}: {' '.join(values or [])} from step {step}"))


def _runs_meant(
    path: Path, dir: Path | None, run: str | None, *, begun: bool = False
) -> tuple[Campaign, list[RunRecord]]:
    campaign = load(path, dir=dir, all=True)
    if run is not None:
        return campaign, [campaign[run]]
    runs = [run for run in campaign if not is_finished(run) and (not begun or run.step or run.pid)]
    if not runs:
        raise BadInput(f"{path} has no unfinished run{' that has begun' if begun else ''}.")
    return campaign, runs


def _apply_to_each(runs: list[RunRecord], act: Callable[[str], int | None], wording: str) -> None:
    for run in runs:
        try:
            print(printable(f"{run.name}: {wording.format(step=act(run.id))}"), flush=True)
        except BadInput as error:
            if len(runs) == 1:
                raise
            print(printable(str(error)), file=sys.stderr)  # It has finished meanwhile.


def _note_idle(runs: list[RunRecord], what: str) -> None:
    if any(run.state != State.RUNNING for run in runs):
        print(
            f"note: if perdure run is still running, it {what} by itself; otherwise run the campaign again",
            file=sys.stderr,
        )


def pause(campaign: options.CampaignPath, run: AnyRun = None, by: By = None, dir: options.Dir = None) -> None:
    """Save a run and pause it until perdure resume.

    The run saves after its current step and frees its slot. The command prints that step.
    """
    found, runs = _runs_meant(campaign, dir, run)
    # All are held before any is waited for, and those that wait in the queue first, or they would take the freed slots.
    for record in sorted(runs, key=lambda record: record.state == State.RUNNING) if run is None else ():
        with contextlib.suppress(BadInput):  # It has finished meanwhile, which is reported below.
            Control(index_of(found), record.id, by, 0).pause()
    _apply_to_each(runs, lambda id: found.pause(id, by=by), "paused at step {step}")


def resume(campaign: options.CampaignPath, run: AnyRun = None, by: By = None, dir: options.Dir = None) -> None:
    """Allow a paused run to train again.

    This starts no training. If perdure run is still running, it picks the run up. Otherwise, start perdure run again.
    """
    found, runs = _runs_meant(campaign, dir, run)
    runs = [record for record in runs if run is not None or stored(record).is_held]
    if not runs:
        print("note: no run is paused. To resume after a kill or a failure, use perdure run", file=sys.stderr)
    _apply_to_each(runs, lambda id: found.resume(id, by=by), "continues from step {step} when it gets a slot")
    _note_idle(runs, "picks the run up")


def save(campaign: options.CampaignPath, run: BegunRun = None, by: By = None, dir: options.Dir = None) -> None:
    """Make a run save a checkpoint after its current step."""
    found, runs = _runs_meant(campaign, dir, run, begun=True)
    _apply_to_each(runs, lambda id: found.save(id, by=by), "saved at step {step}")


def stop(campaign: options.CampaignPath, run: BegunRun = None, by: By = None, dir: options.Dir = None) -> None:
    """End a run's loop early, as break would.

    The run finishes its current step and runs the code after the loop. It then counts as done, and is marked as
    steered. To continue a run later, use perdure pause instead.
    """
    found, runs = _runs_meant(campaign, dir, run, begun=True)
    _apply_to_each(runs, lambda id: found.stop(id, by=by), "ends after step {step}")
    _note_idle(runs, "runs the code after the loop")


def fork(
    campaign: options.CampaignPath,
    run: options.RunName,
    values: Assignments = None,
    at: Annotated[
        int | None,
        typer.Option(
            metavar="STEP",
            help="The parent's step to continue from. The default is its last step, or its newest checkpoint if it has "
            "not finished.",
        ),
    ] = None,
    no_train: Annotated[
        bool, typer.Option("--no-train", help="Only create the fork. The next perdure run trains it.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="If the same fork exists already, set it aside and create it again.")
    ] = False,
    json: options.Json = False,
    dir: options.Dir = None,
) -> None:
    """Start a new run from any step of another run.

    The new run continues from the whole state of RUN, with any config values changed. You can also use this to train a
    finished run further.
    """
    with contextlib.redirect_stdout(sys.stderr if json else sys.stdout):
        made = load(campaign, dir=dir).fork(
            run, parse_assignments(values or []), at=at, train=not no_train, force=force
        )
    print(strict_json(as_json(made)) if json else printable(f"{made.name} ({made.id}): {made.state}"))
    raise typer.Exit(0 if no_train or is_complete(made) else 1)
