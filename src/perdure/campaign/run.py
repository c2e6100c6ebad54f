"""`perdure run`."""

import contextlib
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from perdure.campaign.api import Campaign
from perdure.campaign.backends import Backend, EngineFlags, LocalBackend, SlurmBackend
from perdure.campaign.dry_run import dry_run_table
from perdure.campaign.mirrors import Mirrors, has_work_here
from perdure.campaign.session import Session, folder_for, locate_file
from perdure.campaign.summary import print_summary
from perdure.config.file import CampaignFile, read_campaign
from perdure.config.grid import Selection
from perdure.config.values import from_dotted
from perdure.engines.devices import nvidia_gpus
from perdure.errors import BadInput
from perdure.formatting import counted, suggest
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_complete, is_finished, stored
from perdure.results.stale import OnStale
from perdure.scheduler.progress import Progress
from perdure.slurm.submit import show_draft
from perdure.store.records import State
from perdure.worker.usercode import UserCode


def run_campaign(
    file: str | os.PathLike[str] | Mapping[str, Any],
    *,
    groups: Sequence[str] = (),
    exp: Sequence[str] = (),
    folds: Sequence[int] = (),
    seeds: Sequence[int] = (),
    set: Mapping[str, Any] | None = None,
    slots: int | None = None,
    force: bool = False,
    stale: OnStale = "keep",
    take_over: bool = False,
    pause_after: int | None = None,
    fill_missing: bool = False,
    dry_run: bool = False,
    inline: bool = False,
    engine: str = "local",
    detach: bool = False,
    pull: bool = True,
    dir: str | os.PathLike[str] | None = None,
) -> Campaign:
    """Train and evaluate a campaign's unfinished runs, as `perdure run` does. Call it again to resume.

    - `file`: the path of a campaign file or a runs directory, or a dict with the keys of a campaign file. In a dict,
      `train` and `evaluate` may be the functions themselves.
    - `groups`: train only the experiments that have one of these tags.
    - `exp`, `folds`, `seeds`: train only these experiments, folds and seeds.
    - `set`: config values to override, such as `{"lr": 0.01}`, as with `--set`.
    - `slots`: how many runs train at a time. The default is as many as fit.
    - `force`: set the selected runs aside, and train them from scratch.
    - `stale`: what to do with runs whose code has changed: `"keep"`, `"rerun"` or `"accept"`.
    - `take_over`: also take over runs without exact resume from a silent worker on another host.
    - `pause_after`: pause each run after this step.
    - `fill_missing`: replay runs to get the snapshots that their final windows lack.
    - `dry_run`: print what would be trained, and change nothing.
    - `inline`: train in this process, one run at a time, so that a debugger works.
    - `engine`: where to train: `"local"`, `"slurm"` or `"ray"`.
    - `detach`: with Slurm, return as soon as the jobs are submitted.
    - `pull`: pass `False` to skip downloading runs from the Hub or the object store first.
    - `dir`: the runs directory. It is required with a dict. For a file, the default is `runs/<name>` beside it.

    Returns a `Campaign` of the selected runs. A failed run raises no exception, so check the result's `complete`.

    Raises `BadInput` for bad input, before anything trains. On Ctrl-C it saves the runs and raises `KeyboardInterrupt`.
    On another shutdown signal, such as SIGTERM, it saves them and raises `SystemExit`.
    """
    if UserCode.importing:
        raise BadInput(
            "run_campaign was called while Perdure was importing the training function. Put the call under if "
            '__name__ == "__main__".'
        )
    if not isinstance(file, str | os.PathLike | Mapping):
        raise BadInput('run_campaign takes a campaign file, or a dict of its keys such as {"train": train}.')
    if stale not in (options := get_args(OnStale)):
        raise BadInput(f'--stale cannot be "{stale}". {suggest(stale, options)}')
    flags = EngineFlags(engine, slots, inline, detach)
    if pause_after is not None and pause_after < 1:
        raise BadInput("--pause-after must be at least 1.")
    selection = Selection(_as_list(groups), _as_list(exp), _as_list(folds), _as_list(seeds))
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress(bars=not inline))
        if isinstance(file, Mapping):
            from perdure.campaign.from_dict import campaign_of  # Imported late, since only a dict needs it.

            campaign_file = stack.enter_context(campaign_of(file, dir, progress, dry_run=dry_run))
            folder = folder_for(campaign_file, dir)
        elif dir is None:
            campaign_file, folder = locate_file(Path(file), None)
        else:
            folder = folder_for(campaign_file := read_campaign(Path(file)), dir)
        shown = str(file if dir is None else dir)
        backend = None if dry_run else flags.backend(campaign_file, folder)
        mirrors = stack.enter_context(Mirrors(campaign_file, folder, progress.say))
        if not dry_run:
            mirrors.open(pull=pull)  # Before planning, which looks for older runs that still count.
        overrides, local = from_dotted(set or {}), isinstance(backend, LocalBackend)
        session = stack.enter_context(
            Session.open(
                campaign_file, folder, progress, selection, overrides, inline=inline, trains=local, dry_run=dry_run
            )
        )
        if not set:
            session.add_forks(selection)
        before = session.runs()
        begun = (run for run in before if stored(run).folder and run.id in before.planned)
        forced = session.study.selected - session.study.implied if force else frozenset()
        redo = session.with_descendants([run for run in begun if run.id in forced or (stale == "rerun" and run.stale)])
        if backend is None:
            print("\n".join([dry_run_table(before, redo), *before.to_come]))
            if campaign_file.settings.mirror.holds_runs and pull:
                progress.say(
                    "note: without --dry-run, Perdure would first download runs from the mirror. This list does not "
                    "take them into account"
                )
            if engine == "slurm":
                again = {run.id for run in redo}
                count = sum(
                    run.id in again or not (is_complete(run, allow_missing=True) or run.job or run.waits_for)
                    for run in before
                )
                show_draft(campaign_file, folder, count, slots, progress)
            return Campaign(before)
        session.prepare(before, redo, stale, fill_missing=fill_missing)
        now = session.runs() if redo or stale != "keep" else before
        _announce(campaign_file, now, backend, progress)
        if (width := session.study.width()) is not None and (backend.at_once or 0) > width:
            progress.say(
                f'note: TPE can keep only about {width} runs busy. For more, raise "width", which starts a new search.'
            )
        only = _safe_to_begin(now, progress) if mirrors.unreadable else None
        with mirrors.serving(session.signals, shown):
            session.drive(
                backend, now, only=only, take_over=take_over, pause_after=pause_after, fill_missing=fill_missing
            )
    del before, now  # Ten thousand runs' records take 100 MB, and they are about to be read again.
    after = session.runs()
    after.mirrors_behind = mirrors.behind and campaign_file.settings.mirror.strict
    if detach and any(run.job for run in after):
        progress.say(
            f"{after.state_counts}. Use perdure status {shlex.quote(shown)}, or run without --detach to watch."
        )
    else:
        print_summary(after, shown, progress)
        if isinstance(file, Mapping) and any(run.stale for run in after):
            progress.say('In Python, that is run_campaign(..., stale="rerun") or stale="accept".')
    return Campaign(after)


def _as_list(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int) else list(values)


def _safe_to_begin(campaign: RunIndex, progress: Progress) -> list[RunRecord]:
    """The runs with local progress. A mirror that cannot be read may have checkpoints of the others."""
    safe = [run for run in campaign if has_work_here(run)]
    if held := len(campaign) - len(safe):
        progress.say(
            f"Not starting {counted(held, 'run')} from step 0, because the mirror cannot be read and may have "
            "checkpoints. Try again, or pass --no-pull."
        )
    return safe


def _announce(file: CampaignFile, campaign: RunIndex, backend: Backend, progress: Progress) -> None:
    settings, todo = file.settings, [run for run in campaign if not is_finished(run)]
    at_once = f", {min(backend.at_once, len(todo))} at a time" if todo and backend.at_once else ""
    counts = f"{counted(len(campaign), 'run')}, {len(campaign) - len(todo):,} finished, {len(todo):,} to train"
    progress.say(f"{file.shown}: {counts}{at_once}")
    for sentence in campaign.to_come:
        progress.say(sentence)
    if (queued := sum(run.state == State.QUEUED for run in todo)) and not isinstance(backend, SlurmBackend):
        progress.say(
            f"note: {queued:,} of these runs are in Slurm's queue. To leave them there, press Ctrl-C and run again "
            "with --engine slurm."
        )
    if todo and isinstance(backend, LocalBackend) and "gpus" not in settings.resources.model_fields_set:
        with contextlib.suppress(BadInput):
            if nvidia_gpus():
                progress.say('note: training on the CPU. To use this machine\'s GPUs, set "gpus" under [resources].')
