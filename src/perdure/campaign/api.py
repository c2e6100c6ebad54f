"""The public `Campaign`: reading a campaign's runs, and controlling them. It imports none of the user's code."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from perdure.campaign.control import Control
from perdure.results.index import RunIndex, locate, read_plan
from perdure.results.record import RunRecord, is_finished, stored
from perdure.slurm.queue import SlurmQueue
from perdure.store.reads import note_reads

if TYPE_CHECKING:
    import pandas as pd


class Campaign:
    """The runs of a campaign. Index it by a run's name, its id, or a unique prefix of either."""

    def __init__(self, index: RunIndex) -> None:
        self._index = index
        self._queue = SlurmQueue(index.folder)
        self._has_listed = False
        self.folder = index.folder.path
        self.goal = index.plan.goal if index.plan else None

    @property
    def runs(self) -> list[RunRecord]:
        """In the order of the plan, as they were when this was first read."""
        if not self._has_listed:
            self._has_listed = True
            self._note(filter(is_finished, self._index.runs), listed=True)
        return self._index.runs

    def _note(self, runs: Iterable[RunRecord], *, listed: bool = False) -> None:
        begun = [(run.name, run.id, folder) for run in runs if (folder := stored(run).folder)]
        note_reads(self._index.folder, begun, listed=listed)

    @property
    def complete(self) -> bool:
        """Whether every run has diverged, or is done and has had its whole window evaluated."""
        return self._index.complete

    @property
    def changed(self) -> bool:
        """Whether the campaign file has been edited since it was last run."""
        return self._index.changed

    def __iter__(self) -> Iterator[RunRecord]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, wanted: str) -> RunRecord:
        self._note([run := self._index[wanted]])
        return run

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
        return Control(self._index, run, by, wait).steer(values)

    def pause(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """Save a run, free its slot, and hold it until `resume`. Returns the step at which it is held."""
        step = Control(self._index, run, by, wait).pause()
        self._queue.free(self[run].id)
        return step

    def resume(self, run: str, *, by: str | None = None) -> int:
        """Lift a pause, so that a driver trains it again. Returns the step that it goes on from."""
        return Control(self._index, run, by, None).resume()

    def save(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """Write a checkpoint, and return its step."""
        return Control(self._index, run, by, wait).save()

    def stop(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """End a run's loop as `break` would, and return its last step."""
        return Control(self._index, run, by, wait).stop()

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

        made = fork(self._index, self[run], at, values or {}, train=train, force=force)
        self._index.refresh()
        return made

    def __repr__(self) -> str:
        return f"<Campaign of {len(self)} runs in {self.folder}>"


def load(campaign: str | os.PathLike[str], *, dir: str | os.PathLike[str] | None = None, all: bool = False) -> Campaign:
    """Read a campaign from its file or its folder of runs. `all` adds the runs that are not in its plan."""
    folder = locate(campaign, dir)
    index = RunIndex(folder, read_plan(folder), SlurmQueue(folder).with_job, all=all)
    if index.plan is None and index.run_folders:
        lost = "so these are all the runs in its folder, without their windows. perdure run writes it again"
        warnings.warn(f"{folder.plan_file} is missing or damaged, {lost}", stacklevel=2)
    elif index.file is not None and os.path.isfile(campaign) and index.file.name != os.path.basename(campaign):
        other = f"was last run from {index.file.name}, so these are that file's runs"
        warnings.warn(f"{folder.path} {other}. Give each campaign file a stem or a --dir of its own", stacklevel=2)
    return Campaign(index)


def index_of(campaign: Campaign) -> RunIndex:
    """For Perdure's own commands. It is a function because every attribute of a `Campaign` is public."""
    return campaign._index  # noqa: SLF001
