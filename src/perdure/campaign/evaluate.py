"""`perdure eval` on a campaign."""

from pathlib import Path
from typing import Any

from perdure.campaign.backends import LocalBackend, check_slots, require_one_node
from perdure.campaign.mirrors import mirrored
from perdure.campaign.session import Session, locate_file
from perdure.campaign.summary import window_advice
from perdure.config.file import from_flags
from perdure.config.grid import Selection
from perdure.config.settings import Evaluate
from perdure.formatting import counted, listing
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_finished, stored
from perdure.results.stale import OnStale
from perdure.results.windows import episodes_line, window_table
from perdure.scheduler.progress import Progress
from perdure.store.records import State

FLAGS = {"window": "--window or --fraction", "episodes": "--eval-episodes", "seed": "--eval-seed"}


def evaluate_campaign(
    path: Path,
    dir: Path | None,
    selection: Selection,
    overrides: dict[str, Any],
    *,
    slots: int | None,
    fill_missing: bool,
    force: bool,
    stale: OnStale,
    inline: bool,
) -> RunIndex:
    """`overrides` are keys of [evaluate], for this command alone."""
    check_slots(slots)
    file, folder = locate_file(path, dir)
    table = file.settings.evaluate
    if table is None and overrides.get("function") is None:
        raise file.error('it has no [evaluate] table. Add one, with function = "train.py:evaluate".')
    given = {key: value for key, value in overrides.items() if value is not None}
    evaluation = from_flags(Evaluate, (vars(table) if table else {}) | given, FLAGS).evaluation()
    if fill_missing:
        require_one_node(file, "Use perdure run --fill-missing with --engine slurm or --engine ray")
    backend = LocalBackend(file, 1 if inline else slots, trains=fill_missing)
    with (
        Progress(bars=not inline) as progress,
        Session.open(file, folder, progress, selection, inline=inline, evaluation=evaluation) as session,
    ):
        session.add_forks(selection, done=True)
        before = session.runs()
        if not any(stored(run).folder for run in before):
            raise file.error(f"none of these runs has begun in {folder.path}. Use perdure run first.")
        session.prepare(before, [], stale, windows_only=True, force=force, fill_missing=fill_missing)
        now = session.runs()
        progress.say(f"{file.shown}: {counted(len(now), 'run')}. {episodes_line(now.windows.values())}")
        with mirrored(session, str(path if dir is None else dir)):
            session.drive(backend, now, train=False, fill_missing=fill_missing)
    after = session.runs()
    outdated = {run.name for run in after if run.evaluation and run.evaluation["stale"]}
    print(f"\n{window_table(after.windows, outdated)}", flush=True)
    print(episodes_line(after.windows.values()), flush=True)
    _name_others(after.runs, progress)
    window_advice(after, str(path if dir is None else dir), progress)
    return after


def _name_others(runs: list[RunRecord], progress: Progress) -> None:
    if diverged := [run.name for run in runs if run.state == State.DIVERGED]:
        progress.say(f"\nNot evaluated, because they diverged: {listing(diverged, 10)}")
    if unfinished := [f"{run.name} ({run.state})" for run in runs if not is_finished(run)]:
        progress.say(f"\nNot evaluated, because they have not finished: {listing(unfinished, 10)}")
