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
    """The runs of a campaign, with methods to read and control them. `load` and `run_campaign` return one.

    Iterate over it to get a `RunRecord` for each run, or look up one run as `campaign["lr=0.001,seed=0"]`.
    """

    def __init__(self, index: RunIndex) -> None:
        self._index = index
        self._queue = SlurmQueue(index.folder)
        self._has_listed = False
        #: The path of the runs directory.
        self.folder = index.folder.path
        #: The campaign's goal, as text such as `"max val/accuracy"`. `None` if it has no goal.
        self.goal = index.plan.goal if index.plan else None

    @property
    def runs(self) -> list[RunRecord]:
        """All the runs, in the order of the plan.

        They are read from disk once, when you first ask for them. Call `load` again to see later progress.
        """
        if not self._has_listed:
            self._has_listed = True
            self._note(filter(is_finished, self._index.runs), listed=True)
        return self._index.runs

    def _note(self, runs: Iterable[RunRecord], *, listed: bool = False) -> None:
        begun = [(run.name, run.id, folder) for run in runs if (folder := stored(run).folder)]
        note_reads(self._index.folder, begun, listed=listed)

    @property
    def complete(self) -> bool:
        """Whether no work is left.

        Every run must be diverged, pruned, or done with its whole final window evaluated. No search or range of seeds
        may have runs still to add.
        """
        return self._index.complete

    @property
    def changed(self) -> bool:
        """Whether the campaign file has been edited since it was last run."""
        return self._index.changed

    def __iter__(self) -> Iterator[RunRecord]:
        """Iterate over `runs`."""
        return iter(self.runs)

    def __len__(self) -> int:
        """The number of runs."""
        return len(self._index)

    def __getitem__(self, wanted: str) -> RunRecord:
        """Read one run from disk, as it is now.

        - `wanted`: the run's name, its id, or a unique prefix of either. The parts of a name may be in any order.

        Raises `BadInput` if no run matches, or if several do.
        """
        self._note([run := self._index[wanted]])
        return run

    def runs_frame(self) -> "pd.DataFrame":
        """Return a pandas `DataFrame` with one row for each run.

        The columns are `run` (the id), `name`, `experiment`, `seed`, `fold`, `state`, `step`, `seconds`, `stale` and
        `steered`, then `config.KEY` for each config value, and then the run's value for each metric. A search adds
        `trial` and `confirms`.
        """
        from perdure.results import frames  # Only these need pandas.

        return frames.runs_frame(self)

    def metrics_frame(self, *, system: bool = False) -> "pd.DataFrame":
        """Return a pandas `DataFrame` of the logged metrics, with one row for each run and step.

        - `system`: return the values logged with `run.log_system` instead.

        To add the configs, merge it with `runs_frame()` on the column `run`.
        """
        from perdure.results import frames

        return frames.rows_frame(self, lambda run: run.rows(system=system))

    def episodes_frame(self) -> "pd.DataFrame":
        """Return a pandas `DataFrame` of the evaluator's scores, with the rows of each run's `episodes()`.

        The column `run` has the run's id.
        """
        from perdure.results import frames

        return frames.rows_frame(self, RunRecord.episodes)

    def steer(
        self, run: str, values: Mapping[str, Any], *, by: str | None = None, wait: float | None = None
    ) -> int | None:
        """Change config values of an unfinished run, as `perdure steer` does.

        - `run`: the run's name, its id, or a unique prefix of either.
        - `values`: the new values, such as `{"lr": 1e-4}`. Each field must be declared with `steerable`.
        - `by`: who to record as having asked. The default is `user@host`.
        - `wait`: the most seconds to wait for a running run to finish its step and respond. The default is no limit.

        Returns the first step that uses the new values. Returns `None` if `wait` runs out, and the run then still
        applies the change. Raises `BadInput` if a value is refused or the run has finished.
        """
        return Control(self._index, run, by, wait).steer(values)

    def pause(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """Save a run, free its slot, and keep it paused until `resume`.

        The arguments are those of `steer`. Returns the step at which the run paused, or `None` if `wait` runs out.
        Raises `BadInput` if the run has finished.
        """
        step = Control(self._index, run, by, wait).pause()
        self._queue.free(self[run].id)
        return step

    def resume(self, run: str, *, by: str | None = None) -> int:
        """Allow a paused run to train again.

        This starts no training: a driver that is still running picks the run up, and so does the next `run_campaign`.
        The arguments are those of `steer`. Returns the step that the run will continue from. Raises `BadInput` if the
        run has finished.
        """
        return Control(self._index, run, by, None).resume()

    def save(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """Make a run save a checkpoint after its current step.

        The arguments are those of `steer`. Returns the checkpoint's step, or `None` if `wait` runs out. For a run that
        is not running, it returns the step of the newest checkpoint. Raises `BadInput` if the run has finished.
        """
        return Control(self._index, run, by, wait).save()

    def stop(self, run: str, *, by: str | None = None, wait: float | None = None) -> int | None:
        """End a run's loop early, as `break` would. The run then counts as done, and is marked as steered.

        The arguments are those of `steer`. Returns the run's last step, or `None` if `wait` runs out. Raises `BadInput`
        if the run has finished.
        """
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
        """Create a new run that continues from a step of another run, and train it.

        - `run`: the parent's name, its id, or a unique prefix of either.
        - `values`: config values to change, such as `{"steps": 4000}`. They need not be steerable.
        - `at`: the step to continue from. The default is the parent's last step, or its newest checkpoint if it has not
          finished.
        - `train`: pass `False` to create the fork without training it.
        - `force`: if the same fork exists already, set it aside and create it again.

        Returns the new run. Raises `BadInput` if a value is refused, or if the parent cannot be forked at that step.
        """
        from perdure.campaign.fork import fork  # Only this needs an engine.

        made = fork(self._index, self[run], at, values or {}, train=train, force=force)
        self._index.refresh()
        return made

    def __repr__(self) -> str:
        return f"<Campaign of {len(self)} runs in {self.folder}>"


def load(campaign: str | os.PathLike[str], *, dir: str | os.PathLike[str] | None = None, all: bool = False) -> Campaign:
    """Read a campaign's runs from disk. This imports none of your code, and works while the runs are training.

    - `campaign`: the path of a campaign file, a script, or a runs directory.
    - `dir`: the runs directory, if it is not `runs/<name>` beside the file.
    - `all`: also include the runs that are not in the plan: those of `perdure fork` and `--set`, and those from before
      an edit.

    Returns a `Campaign`. Raises `BadInput` if there is no such campaign.
    """
    folder = locate(campaign, dir)
    index = RunIndex(folder, read_plan(folder), SlurmQueue(folder).with_job, all=all)
    if index.plan is None and index.run_folders:
        lost = "so every run in the runs directory is listed, without its final window. perdure run writes it again"
        warnings.warn(f"{folder.plan_file} is missing or damaged, {lost}", stacklevel=2)
    elif index.file is not None and os.path.isfile(campaign) and index.file.name != os.path.basename(campaign):
        other = f"was last run from {index.file.name}, so these are that file's runs"
        warnings.warn(f"{folder.path} {other}. Give each campaign file a name or a --dir of its own", stacklevel=2)
    return Campaign(index)


def index_of(campaign: Campaign) -> RunIndex:
    """For Perdure's own commands. It is a function because every attribute of a `Campaign` is public."""
    return campaign._index  # noqa: SLF001
