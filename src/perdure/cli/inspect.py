"""`perdure status`, `perdure logs` and `perdure metrics`."""

import csv
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from perdure.campaign.api import index_of, load
from perdure.cli import options
from perdure.cli.log_printer import LogPrinter
from perdure.formatting import duration, number, printable, spreadsheet_cell, strict_json, table
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, as_json, is_finished, stored
from perdure.results.studies import settings_of
from perdure.results.time_left import seconds_left_of
from perdure.slurm.queue import describe_job
from perdure.store.exactness import MARKS
from perdure.store.layout import log_files
from perdure.store.mirrors import KINDS, Ledger
from perdure.store.records import State


def read_runs(path: Path, dir: Path | None, *, all: bool = False) -> RunIndex:
    campaign = index_of(load(path, dir=dir, all=all))
    if campaign.plan is None and not campaign.run_folders:
        print(f"note: nothing has been run in {campaign.folder.path} yet", file=sys.stderr)
    elif campaign.changed:
        print(
            "note: the campaign file has changed since it was last run; showing the runs that were planned then",
            file=sys.stderr,
        )
    return campaign


def status(
    campaign: options.CampaignPath,
    json: options.Json = False,
    all: options.All = False,
    changes: Annotated[
        bool,
        typer.Option(
            "--changes",
            help="List the steer, pause, resume and stop commands that each run was sent, when, and by whom.",
        ),
    ] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Show the code edits that have made runs stale.")] = False,
    dir: options.Dir = None,
) -> None:
    """Show the state and progress of every run."""
    found = read_runs(campaign, dir, all=all)
    left = seconds_left_of(found.runs) if found.can_foresee else None
    if json:
        print(strict_json({"runs": [as_json(run) for run in found], "seconds_left": left, "to_come": found.to_come}))
    elif diff:
        from perdure.record.diffs import stale_diffs

        print(printable("\n".join(stale_diffs(found))))
    elif changes:
        rows = [_change_row(run, change) for run in found for change in run.changes]
        print(table(["run", "step", "change", "by", "time", ""], rows, right=[1]))
    elif found.runs:
        metrics = list(dict.fromkeys(goal.metric for goal in (found.goal, *found.goals.values()) if goal))
        variants = found.plan.variants if found.plan else []
        settings = {run.id: settings_of(each.trial) for each in variants if each.trial for run in each.runs}
        rows = [_status_row(run, metrics, settings.get(run.id)) for run in found]
        print(table(["run", "id", "state", "step", "time", *metrics, ""], rows, right=[3, 4]))
        print(found.state_counts + ("" if left is None else f", about {duration(left)} left"))
        if any(run.stale for run in found):
            print("Pass --diff to see what has made runs stale.")
        for sentence in found.to_come:
            print(printable(sentence))
        for ledger in filter(None, (Ledger.in_use(found.folder, kind) for kind in KINDS)):
            print(printable(ledger.shortfall() or f"{ledger.title} is up to date."))


def _change_row(run: RunRecord, change: dict[str, Any]) -> list[str]:
    what = " ".join(f"{name}={strict_json(value)}" for name, value in change["values"].items()) or change["command"]
    remark = f"refused: {change['refused']}" if change["refused"] else "waiting" if change["waiting"] else ""
    return [run.name, str(change["step"] or ""), what, change["by"], change["time"] or "", remark]


def _status_row(run: RunRecord, metrics: list[str], settings: str | None) -> list[str]:
    begun = run.attempts > 0 and (run.state != State.PENDING or run.seconds > 0)
    step = f"{run.step}/{run.steps}" if run.steps is not None else str(run.step or "")
    values = ["" if (value := run.value(metric)) is None else number(value) for metric in metrics]
    marks = [mark for mark, applies in (("stale", run.stale), ("steered", run.steered)) if applies]
    marks = [settings, *marks] if settings else marks
    marks += [f"waits for {run.waits_for}"] if run.waits_for else []
    marks += [MARKS[run.exactness]] if run.exactness in MARKS else []
    marks += [describe_job(run.state, **run.job)] if run.job else []
    if run.hub and run.hub["behind"]:
        marks += ["not on the Hub yet" if run.hub["step"] is None else f"the Hub has step {run.hub['step']}"]
    errors = [run.error, *run.warnings]
    if run.evaluation and run.state == State.DONE:
        episodes, errors = run.evaluation["episodes"], [*errors, run.evaluation["error"]]
        marks += [f"{episodes['completed']:,}/{episodes['planned']:,} episodes"]
        marks += ["evaluated by older code"] if run.evaluation["stale"] and not run.stale else []
    remarks = "; ".join([*marks, *(text.partition("\n")[0][:240] for text in errors if text)])
    return [run.name, run.id[:8], run.state, step, duration(run.seconds) if begun else "", *values, remarks]


def logs(
    campaign: options.CampaignPath,
    run: options.OnlyRun = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new output until the run ends.")
    ] = False,
    dir: options.Dir = None,
) -> None:
    """Print a run's output.

    This includes the output of every attempt, replay and evaluation. In a pipe or a file, only the last state of a
    progress bar is printed.
    """
    record = read_runs(campaign, dir).named_or_only(run)
    printers: dict[Path, LogPrinter] = {}
    if record.state == State.PENDING:
        print(f"note: {printable(record.name)} has not begun", file=sys.stderr)
    elif record.hub and (folder := stored(record).folder) and not any(map(Path.exists, log_files(folder).values())):
        print("note: logs stay on the machine that trained the run", file=sys.stderr)
    while True:
        files = log_files(folder) if (folder := stored(record).folder) else {}
        evaluating = record.evaluation is not None and record.evaluation["state"] == "running"
        ended = not follow or (not evaluating and (is_finished(record) or record.state in (State.FAILED, State.PAUSED)))
        for count, (title, path) in enumerate(files.items(), 1):
            if path not in printers and len(files) > 1:
                print(f"--- {title} ---", file=sys.stderr, flush=True)
            printers.setdefault(path, LogPrinter(path)).print_more(is_whole=ended or count < len(files))
        if ended:
            return
        time.sleep(0.3)
        record = load(campaign, dir=dir)[record.id]


def metrics(
    campaign: options.CampaignPath,
    run: Annotated[
        str | None, typer.Argument(metavar="RUN", help="The run's name or id. The default is all runs.")
    ] = None,
    format: Annotated[Literal["jsonl", "csv"], typer.Option(help="Print the rows as JSON Lines or as CSV.")] = "jsonl",
    system: Annotated[
        bool, typer.Option("--system", help="Print the values logged with run.log_system instead.")
    ] = False,
    window: Annotated[
        bool, typer.Option("--window", help="Print the evaluator's scores for the final window instead.")
    ] = False,
    all: options.All = False,
    dir: options.Dir = None,
) -> None:
    """Print the logged metrics, with one row for each run and step.

    Each row has "run" (the run's id), "step" and the logged values. A step appears once, even if it was trained again
    after a resume.
    """
    found = read_runs(campaign, dir, all=all)
    records = found.runs if run is None else [found[run]]

    def rows() -> Iterator[dict[str, object]]:
        for record in records:
            for row in record.episodes() if window else record.rows(system=system):
                yield {"run": record.id, "step": row["step"], **row} | {"run": record.id}

    if format == "jsonl":
        for row in rows():
            print(strict_json(row))
        return
    # Read twice, so that the header is known without holding the rows.
    columns = list({"run": None, "step": None} | {name: None for row in rows() for name in row})
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(spreadsheet_cell(name) for name in columns)
    writer.writerows([spreadsheet_cell(row.get(name)) for name in columns] for row in rows())
