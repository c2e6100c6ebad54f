"""What every command that trains or evaluates works with: the campaign file, its folder, its plan and an engine."""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from perdure.campaign.backends import Backend, Workload
from perdure.config.file import CampaignFile, read_campaign
from perdure.config.grid import EVERYTHING, Selection, expand
from perdure.config.inputs import Input
from perdure.config.values import Values
from perdure.config.window import Evaluation
from perdure.engines.engine import Engine
from perdure.engines.inline import InlineEngine
from perdure.engines.local import start_engine
from perdure.errors import BadInput, Damaged, out_of_room
from perdure.formatting import counted, listing
from perdure.results.index import RunIndex, locate, read_folder, read_plan
from perdure.results.record import RunRecord, is_complete, is_finished, stored
from perdure.results.stale import OnStale, accept, refresh_evaluation
from perdure.results.time_left import effort_of
from perdure.scheduler.policy import RetryPolicy
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.tasks import RunOptions, Task, TrainTask, window_task
from perdure.slurm.queue import SlurmQueue
from perdure.store import drivers, files
from perdure.store.evaluations import read_window
from perdure.store.history import History
from perdure.store.layout import CampaignFolder
from perdure.store.plan import Plan
from perdure.store.records import Cause, Spec, State
from perdure.store.status import read_status
from perdure.study.asking import ask_worker
from perdure.study.configs import Configs
from perdure.study.inputs import read_inputs
from perdure.study.notes import former_tables, former_trials, small_spaces, suspicious_keys
from perdure.study.planner import save_plan
from perdure.study.source import StudySource
from perdure.study.study import Study
from perdure.thermal.cooling import limits_of


@dataclass
class Session:
    file: CampaignFile
    folder: CampaignFolder
    progress: Progress
    signals: DriverSignals
    engine: Engine
    #: `stored_study` covers the whole file, and its plan is stored. `study` has the overrides, and is what trains.
    stored_study: Study
    study: Study
    #: What the chosen runs are evaluated by.
    evaluation: Evaluation | None
    inputs: dict[str, Input]
    #: The forks to train beside the chosen runs.
    forks: list[Spec] = dataclasses.field(default_factory=list)
    #: False if the command trains only `forks`.
    has_planned_runs: bool = True

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        file: CampaignFile,
        folder: CampaignFolder,
        progress: Progress,
        selection: Selection = EVERYTHING,
        overrides: Values | None = None,
        *,
        inline: bool = False,
        trains: bool = True,
        dry_run: bool = False,
        evaluation: Evaluation | None = None,
    ) -> Iterator[Self]:
        """All bad input is refused by the time this yields, and nothing has been written.

        `evaluation` replaces the file's own, for the chosen runs alone. Unless its engine `trains`, it starts sooner.
        """
        evaluation = evaluation or file.settings.evaluation
        if not file.root.is_dir():
            raise file.error(f'"root" is {file.root}, which is not a folder.')
        limits_of(file)
        variants = expand(file)
        overridden = expand(file, overrides, selection) if overrides else variants
        selection.check(file, overridden)
        inputs = read_inputs(file, folder)
        with DriverSignals() as signals:
            engine = InlineEngine() if inline else start_engine(file, progress.say, signals.check, trains=trains)
            configs = Configs(file, functools.partial(ask_worker, engine=engine, check=signals.check), dry_run=dry_run)
            with contextlib.closing(engine), contextlib.closing(configs):
                evaluator = evaluation.function if evaluation else None
                whole = Study(
                    file, folder, inputs, configs, variants, EVERYTHING if overrides else selection, evaluator
                )
                is_typed = any(configs.classes[each.stage.function].fields for each in variants)
                notes = [] if is_typed else suspicious_keys(file, variants, overrides or {})
                for note in (
                    notes + former_tables(file, folder, whole) + former_trials(folder, whole) + small_spaces(whole)
                ):
                    progress.say(f"note: {note}")
                study = Study(file, folder, inputs, configs, overridden, selection) if overrides else whole
                for message in sorted(configs.missing):
                    progress.say(f"note: without --dry-run, this would be an error: {message}")
                signals.check()
                yield cls(file, folder, progress, signals, engine, whole, study, evaluation, inputs)

    @property
    def whole(self) -> Plan:
        return self.stored_study.whole()

    @property
    def chosen(self) -> Plan:
        """The plan with the overrides, and with only what was selected."""
        plan = self.study.chosen() if self.has_planned_runs else self.study.planner.plan([])
        return dataclasses.replace(plan, evaluation=self.evaluation)

    def specs(self) -> dict[str, Spec]:
        return self.chosen.specs() | {spec.id: spec for spec in self.forks}

    def runs(self) -> RunIndex:
        """The chosen runs and the forks, read again."""
        return RunIndex(
            self.folder, self.chosen, SlurmQueue(self.folder).with_job, also=[spec.id for spec in self.forks]
        )

    def add_forks(self, selection: Selection, *, done: bool = False) -> None:
        """Add the forks that have work left, or with `done` those that are done. Only `fork` retries a failed one.

        A fork is selected with its parent.
        """
        planned, chosen, evaluation = self.stored_study.uses, self.study.selected, self.evaluation
        functions, inputs = self.file.settings.functions, self.study.planner.input_digests
        everything = not any(vars(selection).values())
        for id, run in self.folder.runs().items():
            with contextlib.suppress(Damaged):
                spec = None if id in planned else run.spec()
                is_current = spec and spec.identity.function in functions and spec.identity.inputs == inputs
                if spec and spec.parent and spec.is_own_fork and is_current:
                    status = read_status(history := History(run))
                    if status.state is State.DONE:
                        needed = done or bool(evaluation and read_window(history, status, evaluation).missing)
                    else:
                        needed = not done and status.state not in (State.DIVERGED, State.FAILED)
                    if needed and (everything or spec.parent["id"] in chosen):
                        self.forks.append(spec)

    def save_plan(self) -> None:
        """Store the plan. If the disk is full, wait until there is room."""
        for tries in itertools.count():
            try:
                self.stored_study.record()
                self.study.record()
                save_plan(self.folder, self.whole, self.stored_study.planner.assumptions)
                break
            except OSError as error:
                if not out_of_room(error):
                    raise
            if not tries:
                self.progress.disk_is_full(self.folder.path)
            time.sleep(1)
            self.signals.check()

    def with_descendants(self, runs: Sequence[RunRecord]) -> list[RunRecord]:
        """These runs and those that started from them, which must be trained again too, even if not selected."""
        ids = {run.id for run in runs}
        if not (further := self.study.with_descendants(ids) - ids):
            return list(runs)
        index = RunIndex(self.folder, self.study.whole())
        return [*runs, *(index[id] for id in index.planned if id in further and id in index.run_folders)]

    def prepare(
        self,
        before: RunIndex,
        redo: Sequence[RunRecord] = (),
        stale: OnStale = "keep",
        *,
        windows_only: bool = False,
        force: bool = False,
        fill_missing: bool = False,
    ) -> None:
        """Save the plan, set `redo` aside, and do what `stale` says to the rest. `force` is for the evaluations."""
        if running := [run.name for run in redo if run.state == State.RUNNING]:
            raise BadInput(
                f"A run cannot be set aside while it is running: {listing(running)}. Use perdure pause first."
            )
        again = {run.id for run in redo}
        kept = [(run, stored(run)) for run in before if run.id not in again]
        for run, on_disk in () if fill_missing else kept:
            from_scratch = force or (stale == "rerun" and run.evaluation and run.evaluation["stale"])
            if from_scratch and on_disk.window and set(on_disk.window.means) - set(on_disk.window.saved):
                raise BadInput(
                    f"{run.name} cannot be evaluated again, because its snapshots are gone. Add --fill-missing."
                )
        self.save_plan()
        if moved := [self.folder.set_aside(folder) for run in redo if (folder := stored(run).folder)]:
            self.progress.say(f"Moved {counted(len(moved), 'old run')} to {moved[0].parent}.")
            if self.study.grows:
                self.study.start_over(again)
                if self.stored_study is not self.study:
                    self.stored_study.start_over(again)
                self.save_plan()
        for run, on_disk in kept:
            if stale == "accept" and run.stale and on_disk.folder and not windows_only:
                accept(on_disk.folder, on_disk.changes)
            if on_disk.has_lost_spec and on_disk.folder and on_disk.spec:
                files.write_json(on_disk.folder.spec_file, on_disk.spec)
            if on_disk.window is not None:
                refresh_evaluation(self.folder, on_disk.window, before.code, stale, force=force)

    def drive(
        self,
        backend: Backend,
        index: RunIndex,
        *,
        only: Sequence[RunRecord] | None = None,
        take_over: bool = False,
        pause_after: int | None = None,
        train: bool = True,
        fill_missing: bool = False,
    ) -> None:
        """Train the runs that are not finished, and evaluate those that are done: all of `index`, or `only` some."""
        runs, specs, progress = index.runs if only is None else only, self.specs(), self.progress
        options = RunOptions(self.file, self.folder, self.evaluation, fill_missing, pause_after, self.inputs)
        source = self._source(options, index, adds=only is None) if train and self.has_planned_runs else None
        tasks: list[Task] = []
        for run in runs:
            folder = stored(run).folder
            ended = folder.latest_outcome() if folder and run.cause == Cause.CONFIG else None
            if ended is not None and ended.state.finished:
                continue  # It lacks a file that has been required since, and no further attempt would write that.
            if train and not is_finished(run):
                is_planned = source is not None and run.id in self.study.uses
                tasks.append(
                    source.task(run.id, folder) if source and is_planned else TrainTask(options, specs[run.id], folder)
                )
                if folder is None and (place := tasks[-1].folder).begun_file.exists() and not place.path.exists():
                    progress.event(
                        "warning", run.name, "its folder has been moved or deleted, so it starts from scratch"
                    )
                if run.stale and run.checkpoints:
                    progress.event(
                        "warning",
                        run.name,
                        "its code or data has changed since it began; it continues with the new version",
                    )
            elif folder and is_finished(run) and not is_complete(run):
                tasks += filter(None, [window_task(options, run.id, run.name, folder)])
        efforts = {run.name: effort_of(run) for run in runs if train}
        for task in (task for task in tasks if task.name in efforts):
            efforts[task.name].is_wanted = True  # One that had failed is tried again.
        progress.begin(len(runs), len(runs) - len(tasks), efforts)
        policy = RetryPolicy.of(self.file.settings, take_over=take_over)
        if source is not None:
            for id in {run.id for run in runs} - {task.key for task in tasks}:
                source.settle(id)
        with drivers.at_work(self.folder):
            backend.run(Workload(tasks, source, options, policy, specs, index, self.engine, progress, self.signals))
        if source is not None:
            source.survey()
        if self.signals.number is not None and not (after := self.runs()).complete:
            progress.say(f"{after.state_counts}. Run the same command to continue.")
            self.signals.check()

    def _source(self, options: RunOptions, index: RunIndex, *, adds: bool) -> StudySource | None:
        study = self.study
        if not study.grows:
            return None
        study.advance(list(study.planner.runs))  # Windows may have been set aside, and other drivers been at work.
        study.stand_by()
        self.progress.can_foresee = index.can_foresee
        return StudySource(study, options, self.progress, index.planned, adds=adds, stores=study is self.stored_study)


def check_writable(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(
            f"The results go in {folder}, but {nearest} is not a folder that can be written to. Pass {flag}."
        )


def folder_for(file: CampaignFile, dir: str | os.PathLike[str] | None) -> CampaignFolder:
    folder = CampaignFolder.of_file(file.path, None if dir is None else Path(dir))
    check_writable(folder.path, "--dir")
    read_plan(folder)  # Refuses a newer format.
    return folder


def locate_file(path: Path, dir: Path | None) -> tuple[CampaignFile, CampaignFolder]:
    """From a campaign file, or from its runs directory."""
    if path.is_dir():
        if (found := read_folder(locate(path)).file) is None:
            raise BadInput(
                f"The campaign file of {path} cannot be found, and this command needs it. Pass the campaign file, and "
                "give the runs directory with --dir."
            )
        path, dir = found, path
    file = read_campaign(path)
    return file, folder_for(file, dir)
