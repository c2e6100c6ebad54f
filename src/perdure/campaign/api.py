"""A campaign as it stands on disk. Nothing here imports the user's code."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perdure.campaign.control import Control
from perdure.config.fingerprints import CurrentCode
from perdure.config.identity import text_digest
from perdure.config.values import name_parts
from perdure.errors import BadInput, Damaged
from perdure.formatting import listing, suggest
from perdure.results.record import Entry, RunRecord, read_record
from perdure.slurm.queue import REFUSED, SlurmQueue
from perdure.store import files
from perdure.store.evaluations import Window
from perdure.store.layout import CampaignFolder
from perdure.store.mirrors import HUB, Ledger
from perdure.store.plan import Plan
from perdure.store.records import Spec, State

if TYPE_CHECKING:
    import pandas as pd


class Campaign:
    """The runs of a campaign. Index it by a run's name, its id, or a unique prefix of either."""

    def __init__(
        self, folder: CampaignFolder, plan: Plan | None, *, all: bool = False, also: Sequence[str] = ()
    ) -> None:
        self._store = folder
        self._also = also
        self.folder = folder.path
        self.goal = plan.goal if plan else None
        self._plan = plan
        self._file = plan.find_file(folder) if plan else None
        self._code = CurrentCode(self._file.parent.resolve() if self._file else None, plan.sources if plan else {})
        self._folders = folder.runs()
        self._all = all
        self._queue = SlurmQueue(folder)
        self._hub = Ledger.in_use(folder, HUB)
        #: Set by a `run` whose strict mirrors were left behind.
        self._unmirrored = False
        self._planned: dict[str, Entry] = {}
        self._names: dict[str, str] = {}
        for variant in plan.variants if plan else []:
            for run in variant.runs:
                self._names[run.name] = run.id
                self._planned.setdefault(
                    run.id, Entry(run.id, run.name, variant.experiment, run.seed, run.fold, variant.config)
                )

    @functools.cached_property
    def runs(self) -> list[RunRecord]:
        """In the order of the plan, as they were when this was first read."""
        others = self._others if self._all else {id: self._others[id] for id in self._also if id in self._others}
        return [self._read(entry) for entry in (self._planned | others).values()]

    @property
    def complete(self) -> bool:
        """Whether every run has diverged, or is done and has had its whole window evaluated."""
        return self._plan is not None and not self._unmirrored and all(run._complete for run in self.runs)

    @property
    def _states(self) -> str:
        return ", ".join(f"{count:,} {state}" for state, count in Counter(run.state for run in self).items())

    @property
    def _windows(self) -> dict[str, Window]:
        return {run.name: run._window for run in self.runs if run._window}

    @property
    def changed(self) -> bool:
        """Whether the campaign file has been edited since it was last run."""
        if self._file is None or self._plan is None:
            return False
        with self._file.open("rb") as file:
            return text_digest(file.read(1 << 24)) != self._plan.file_digest

    def __iter__(self) -> Iterator[RunRecord]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, wanted: str) -> RunRecord:
        if not isinstance(wanted, str):
            raise TypeError(f"Index a campaign by a run's name or id, not by {wanted!r}; its runs are a list in .runs")
        if wanted in self._names or wanted in self._planned:
            return self._read(self._planned[self._names.get(wanted, wanted)])
        exact = [entry for entry in self._others.values() if wanted in (entry.name, entry.id)]
        planned, others = (
            [entry for entry in entries.values() if entry.name.startswith(wanted) or entry.id.startswith(wanted)]
            for entries in (self._planned, self._others)
        )
        matches = exact or planned or others or self._respelt(wanted)
        if len(matches) > 1:
            raise BadInput(f'"{wanted}" could be any of {listing((f"{e.name} ({e.id})" for e in matches), 10)}.')
        if not matches and self._plan is None:
            raise BadInput(f"Nothing has been run in {self.folder} yet, so it has no runs. Use perdure run first.")
        if not matches:
            raise BadInput(f'There is no run "{wanted}". {suggest(wanted, self._names)}')
        return self._read(matches[0])

    def _respelt(self, wanted: str) -> list[Entry]:
        parts = name_parts(wanted)
        return [entry for entry in (self._planned | self._others).values() if name_parts(entry.name) == parts]

    def runs_frame(self) -> "pd.DataFrame":
        """A row for each run: its id as `run`, its state, its `config.KEY` values, and its value for each metric."""
        from perdure.results import frames  # Only these need pandas.

        return frames.runs_frame(self)

    def metrics_frame(self, *, system: bool = False) -> "pd.DataFrame":
        """A row for each run and step. Merge it with `runs_frame()` on `run`."""
        from perdure.results import frames

        return frames.rows_frame(self, lambda run: run.rows(system=system))

    def episodes_frame(self) -> "pd.DataFrame":
        """A row for each episode of each run's final window."""
        from perdure.results import frames

        return frames.rows_frame(self, RunRecord.episodes)

    def steer(
        self, run: str, values: Mapping[str, Any], *, by: str | None = None, wait: float | None = None
    ) -> int | None:
        """Change steerable values, and return the first step that uses them. Bad ones raise `BadInput`.

        Here and in the other controls, `by` is recorded as who asked. A running run answers at its next boundary;
        if that takes over `wait` seconds the result is None, and the command still holds.
        """
        return self._control(run, by, wait).steer(values, self._plan.steerable if self._plan else {})

    def pause(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """Save a run, free its slot, and hold it until `resume`. Returns the step at which it is held."""
        step = self._control(run, by, wait).pause()
        self._queue.free(self[run].id)
        return step

    def resume(self, run: str, *, by: str | None = None) -> int:
        """Lift a pause, so that a driver trains it again. Returns the step that it goes on from."""
        return self._control(run, by, None).resume()

    def save(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """Write a checkpoint, and return its step."""
        return self._control(run, by, wait).save()

    def stop(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """End a run's loop as `break` would, and return its last step."""
        return self._control(run, by, wait).stop()

    def fork(
        self,
        run: str,
        values: Mapping[str, Any] | None = None,
        *,
        at: int | None = None,
        train: bool = True,
        force: bool = False,
    ) -> RunRecord:
        """Make a new run from a step of another, with any of its config changed, and train it."""
        from perdure.campaign.fork import fork  # Only this needs an engine.

        made = fork(self, self[run], at, values or {}, train=train, force=force)
        self._refresh()
        return made

    def _control(self, wanted: str, by: str | None, wait: float | None) -> Control:
        record = self[wanted]
        if record._run is not None:
            return Control(record._run.spec(), record._run, lambda: None, by, wait)
        spec = self._specs[record.id]
        run = self._store.place(spec)
        return Control(spec, run, lambda: self._store.create(spec), by, wait)

    @functools.cached_property
    def _specs(self) -> dict[str, Spec]:
        return self._plan.specs() if self._plan else {}

    def _refresh(self) -> None:
        self._folders = self._store.runs()
        vars(self).pop("_others", None)

    def __repr__(self) -> str:
        return f"<Campaign of {len(self)} runs in {self.folder}>"

    @functools.cached_property
    def _others(self) -> dict[str, Entry]:
        """Forks, trials, and runs that have left the plan."""
        others = {}
        for id, run in self._folders.items():
            if id not in self._planned:
                try:
                    spec = run.spec()
                    identity = spec.identity
                    others[id] = Entry(id, spec.name, spec.experiment, identity.seed, identity.fold, identity.config)
                except Damaged:
                    others[id] = Entry(id, run.path.name, "", 0, None, {})
        return dict(sorted(others.items(), key=lambda item: item[1].name))

    def _read(self, entry: Entry) -> RunRecord:
        record = self._on_disk(entry.id)
        if self._hub is not None:
            sent, behind = self._hub.sent(entry.id), record._run and self._hub.unsent(entry.id, record._run)
            record = dataclasses.replace(record, hub={"step": sent and sent.step, "behind": bool(behind)})
        if record._complete or record.state == State.PAUSED or (job := self._queue.look_up(entry.id)) is None:
            return record
        if job.state == REFUSED:
            return dataclasses.replace(record, error=job.reason)
        waits = record.state in (State.PENDING, State.INTERRUPTED) or (record.state, job.state) == ("failed", "PENDING")
        return dataclasses.replace(record, state=State.QUEUED.value if waits else record.state, job=job._asdict())

    def _on_disk(self, id: str) -> RunRecord:
        entry = self._planned.get(id) or self._others[id]
        run = self._folders.get(entry.id)
        if run is None and (begun := self._store.named(entry.name, entry.id)).path.is_dir():
            run = begun  # Since the folder was listed.
        return read_record(entry, run, self._code, self._plan.evaluation if self._plan else None)


def locate(campaign: str | os.PathLike[str], dir: str | os.PathLike[str] | None = None) -> CampaignFolder:
    """From a campaign file, or from its folder of runs."""
    path = Path(campaign)
    if path.is_dir():
        folder = CampaignFolder(path)
        if not folder.plan_file.exists() and not folder.runs() and files.names_in(path):
            raise BadInput(f"{path} is not a folder of runs. Name a campaign file, or its folder, such as runs/digits.")
        return folder
    folder = CampaignFolder.of_file(path, None if dir is None else Path(dir))
    if not path.is_file() and not (path.suffix and folder.plan_file.is_file()):
        others = sorted(other.name for other in path.parent.glob("*.toml"))
        raise BadInput(
            f"{path}: no such campaign file or folder of runs. {suggest(path.name, others) if others else ''}"
        )
    return folder


def load(campaign: str | os.PathLike[str], *, dir: str | os.PathLike[str] | None = None, all: bool = False) -> Campaign:
    """Read a campaign from its file or its folder of runs. `all` adds the runs that are not in its plan."""
    folder = locate(campaign, dir)
    return Campaign(folder, Plan.read(folder.plan_file), all=all)
