"""Which files nothing needs any more."""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from perdure.campaign.api import index_of, load
from perdure.clean.kinds import CHECKPOINTS, FORKS, LEFTOVERS, OUTSIDE, SET_ASIDE, WINDOWS, Kind
from perdure.errors import Damaged
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_finished, is_own_fork, stored
from perdure.store import drivers, files, frozen, layout
from perdure.store.checkpoint_header import further_files, read_about
from perdure.store.history import History, read_start
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.mirrors import KINDS as MIRRORS
from perdure.store.mirrors import Ledger
from perdure.store.reads import read_ids
from perdure.store.records import State
from perdure.store.status import ending


@dataclass(frozen=True)
class Item:
    kind: Kind
    #: The run that it is, or is a part of.
    run: RunRecord | None
    #: Files and folders, in the order in which they are deleted.
    paths: list[Path] = field(default_factory=list)
    #: Why it must be kept, if it must.
    needed: str | None = None


class Survey:
    def __init__(self, folder: CampaignFolder) -> None:
        self.folder = folder
        self.index: RunIndex = index_of(load(folder.path, all=True))
        self._ledgers = list(filter(None, (Ledger.in_use(folder, kind) for kind in MIRRORS)))

    def items(self) -> Iterator[Item]:
        for run in self.index:
            yield from self.of_run(run)
        aside = self.folder.path / layout.SET_ASIDE
        yield from (Item(SET_ASIDE, None, [aside / name]) for name in sorted(files.names_in(aside)))
        unused = frozen.unused(self.folder.path / layout.FROZEN)
        abandoned = [path for folder in (self.folder.path, aside) for path in files.abandoned(folder)]
        abandoned += files.abandoned(self.folder.path / layout.SOURCE)
        yield Item(LEFTOVERS, None, [self.folder.path / layout.CACHE, *unused, *abandoned])

    def of_run(self, run: RunRecord) -> list[Item]:
        if (folder := stored(run).folder) is None:
            return []
        whole, parts = [], []
        behind = next(
            (f"{each.name} is behind. Run perdure push first" for each in self._ledgers if each.unsent(run.id, folder)),
            None,
        )
        busy = "training or evaluation is in progress" if _is_busy(run, folder) else None
        if self.index.plan is not None and run.id not in self.index.planned:
            needed = busy or behind or self._reason_to_keep(run)
            whole = [Item(FORKS if is_own_fork(run) else OUTSIDE, run, [folder.path], needed)]
        if is_finished(run):
            # What a damaged run needs is not known, and the user may put the damaged file back.
            with contextlib.suppress(Damaged):
                history, window = stored(run).history(), stored(run).window
                replay = "the checkpoints are needed to replay missing snapshots" if window and window.unsaved else None
                parts = [
                    Item(CHECKPOINTS, run, self._earlier_checkpoints(run, history), busy or behind or replay),
                    Item(WINDOWS, run, _evaluated(run), busy or behind or self._reason_to_keep_window(run)),
                    Item(LEFTOVERS, run, _half_written(folder), busy),
                ]
        return [item for item in (*parts, *whole) if item.paths]

    def _earlier_checkpoints(self, run: RunRecord, history: History) -> list[Path]:
        """Includes snapshots that only they refer to. Empty unless the newest checkpoint is complete."""
        found = history.checkpoints()
        if not found or not (found[-1].final or run.state == State.PRUNED):
            return []
        kept = [file.path for file in found if file is found[-1] or (run.id, file.step) in self._branch_steps]
        kept += [history.snapshot(key) for path in kept for key in read_about(path)["snapshots"]]
        if not all(each.exists() for path in kept for each in further_files(path)):
            return []
        saved = (paths for attempt in history.attempts for paths in attempt.saved_files())
        return [path for paths in saved if paths[0] not in kept for path in paths]

    @functools.cached_property
    def _branch_steps(self) -> set[tuple[str, int]]:
        """Where a planned fork that has not begun will branch off. One that has begun has its own copy."""
        origins = (spec.parent for id, spec in self.index.specs.items() if id not in self.index.run_folders)
        return {(origin["id"], origin["step"]) for origin in origins if origin}

    def _reason_to_keep_window(self, run: RunRecord) -> str | None:
        if self.index.changed:
            return _EDITED
        return "the evaluator has changed since the evaluation" if run.evaluation and run.evaluation["stale"] else None

    def _reason_to_keep(self, run: RunRecord) -> str | None:
        """Why a run outside the plan must be kept, if it must."""
        if self.index.changed:
            return _EDITED
        if self._is_driven:
            return "the campaign is running, perhaps with --set"
        return "used by another run, as its parent or its input" if run.id in self._used_by_others else None

    @functools.cached_property
    def _is_driven(self) -> bool:
        return drivers.is_driven_from_here(self.folder) or any(_is_at_work(run) for run in self.index)

    @functools.cached_property
    def _used_by_others(self) -> set[str]:
        used = set()
        for run in (run for run in self.index if stored(run).folder):
            spec = stored(run).spec
            used |= {spec.identity.after} if spec and spec.identity.after else set()
            if run.id in self.index.planned or is_own_fork(run):
                with contextlib.suppress(Damaged):
                    used |= {id for sources in stored(run).history().sources() for id in read_ids(sources)}
        return used

    def delete(self, item: Item) -> None:
        """A run is read again first, since the user may have taken long to answer."""
        if item.run is not None:
            again = self.of_run(self.index[item.run.id]) if item.run.id in self.index.run_folders else []
            item = next((each for each in again if each.kind == item.kind and not each.needed), Item(item.kind, None))
        for path in item.paths:
            if item.kind.is_whole_runs:
                with contextlib.suppress(FileNotFoundError):
                    self.folder.delete(path if item.kind == SET_ASIDE else self.folder.set_aside(RunFolder(path)))
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        if item.run and (folder := stored(item.run).folder) and item.kind in (CHECKPOINTS, WINDOWS):
            for each in (folder, *folder.replays()) if item.run.state != State.PRUNED else ():
                frozen.prune(each)


_EDITED = "the campaign file has been edited since it was last run"


def _is_at_work(run: RunRecord) -> bool:
    return run.state in (State.RUNNING, State.QUEUED) or (run.job is not None and not is_finished(run))


def _is_busy(run: RunRecord, folder: RunFolder) -> bool:
    """An attempt on another machine counts as busy, since only its outcome file shows that it has ended."""
    newest = [attempt for each in (*folder.evaluations(), *folder.replays()) for attempt in each.attempts()[-1:]]
    with contextlib.suppress(Damaged):
        return _is_at_work(run) or any(ending(attempt, read_start(attempt))[1] is not False for attempt in newest)
    return True


def _evaluated(run: RunRecord) -> list[Path]:
    window = stored(run).window
    scored = [file for file in window.saved.values() if file.step in window.means] if window else []
    saved = {folder: layout.saved_in(folder) for folder in {file.path.parent for file in scored}}
    return [path for file in scored for path in saved[file.path.parent].get(layout.stem_of(file.path), [])]


def _half_written(run: RunFolder) -> list[Path]:
    inner = (layout.CHECKPOINTS, layout.SNAPSHOTS, layout.WINDOW)
    attempts = [attempt for each in (run, *run.replays()) for attempt in each.attempts()]
    folders = [run.path, run.frozen, run.media, *(attempt / name for attempt in attempts for name in (".", *inner))]
    # A rank's file counts for nothing without rank 0's, which is the first to be deleted.
    windows = (paths for attempt in attempts for paths in layout.saved_in(attempt / layout.WINDOW).values())
    orphans = [path for paths in windows if layout.rank_of(paths[0]) for path in paths]
    return orphans + [path for folder in folders for path in files.abandoned(folder)]
