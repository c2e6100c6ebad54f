"""What a Slurm job runs: an ordinary driver for its own runs, and then for those that wait for room in the queue."""

import contextlib
import dataclasses
import functools
import os
import sys
import time
from pathlib import Path

from perdure.config.file import parse_campaign
from perdure.config.grid import expand
from perdure.engines.devices import local_slots
from perdure.engines.engine import Engine
from perdure.engines.local import start_engine
from perdure.errors import BadInput, Damaged
from perdure.formatting import counted
from perdure.processes import Process
from perdure.scheduler.driver import run_tasks
from perdure.scheduler.policy import RetryPolicy
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.tasks import RunOptions, Task, TrainTask
from perdure.slurm.growth import JobSource
from perdure.slurm.nodes import with_nodes
from perdure.slurm.requeue import Requeuer
from perdure.slurm.script import runs_at_once
from perdure.slurm.shared_disk import last_attempts
from perdure.slurm.submissions import SOME_FAILED, ArrayJob, Growth, JobOptions, Pack, SubmissionFolder, Submissions
from perdure.store import files
from perdure.store.layout import SCORES, CampaignFolder
from perdure.store.records import Spec
from perdure.study.asking import ask_worker
from perdure.study.configs import Configs
from perdure.study.study import Study


@dataclasses.dataclass
class Workplace:
    """What the runs of one command share."""

    given: JobOptions
    options: RunOptions
    engine: Engine
    source: JobSource | None


class JobDriver:
    def __init__(self, here: SubmissionFolder, index: int, signals: DriverSignals, progress: Progress) -> None:
        self._here = here
        self._record = here.record()  # Without it this job would find no runs, and end as if it had done them.
        self._job = ArrayJob(here.path.name, self._record.name, index)
        self._folder = CampaignFolder(here.path.parents[1])
        self._submissions = Submissions(self._folder)
        self._signals = signals
        self._progress = progress
        self._requeuer = Requeuer(self._record.name, signals, self._has_progressed, progress.say)
        self._stack = contextlib.ExitStack()
        self._workplace: Workplace | None = None
        self._tasks: list[Task] = []
        #: What the present runs had saved when this job came to them, and whether it has seen others to their end.
        self._saved_before: set[object] = set()
        self._has_ended_some = False

    def run(self) -> int:
        """Returns the job's exit status."""
        done = True
        with self._requeuer, contextlib.suppress(KeyboardInterrupt, SystemExit), self._stack:
            while self._signals.number is None and (
                pack := self._own_pack() or self._take_waiting() or self._take_ready()
            ):
                done &= self._do_runs(pack)
                if self._signals.number is None:
                    source = self._workplace and self._workplace.source
                    pack.end([task.folder for task in self._tasks], source.let_go() if source else ())
                    self._has_ended_some = True
        if self._signals.number is not None:
            return 128 + self._signals.number
        return 0 if done else SOME_FAILED

    def _own_pack(self) -> Pack | None:
        """Its first runs, or after a requeue those that it had taken."""
        self._submissions.refresh(also=self._job.folder)
        packs = self._submissions.packs.values()
        return next((pack for pack in packs if pack.job == self._job and not pack.has_ended), None)

    def _take_waiting(self) -> Pack | None:
        while (pack := self._next_waiting()) is not None:
            ids, options = self._submissions.runs_of(pack), pack.folder.options()
            if taken := self._take([spec for spec in options.specs if spec.id in ids], options):
                self._progress.say(f"This job takes {counted(len(ids), 'run')} from the waiting list.")
                return taken
            self._submissions.refresh()
        return None

    def _take_ready(self) -> Pack | None:
        """Runs that have become possible by the results so far. Those that it leaves get jobs of their own."""
        given = self._workplace.given if self._workplace else self._here.options()
        source = self._workplace_for(given).source if given.growth else None
        while source is not None and (ready := source.ready(is_last_look=True)):
            each = source.study.file.settings.slurm.pack
            if taken := self._take(ready[:each], given):
                source.submit(ready[each:])
                return taken
        return None

    def _take(self, specs: list[Spec], options: JobOptions) -> Pack | None:
        """None if another submission came first."""
        submission = dataclasses.replace(
            self._record,
            name=os.urandom(8).hex(),
            owner=Process.current(),
            time=time.time(),
            packs=[[spec.id for spec in specs]],
            taken_by=self._job,
        )
        is_ours = self._submissions.claim(submission, dataclasses.replace(options, specs=specs))
        return self._submissions.packs[specs[0].id] if is_ours else None

    def _next_waiting(self) -> Pack | None:
        """The job marks itself closed before its last look, so that no driver leaves it a list that it never sees."""
        closed = self._here.closed(self._job.index)
        if self._submissions.waiting(self._record.kind) is None:
            files.write_file(closed, [])
            self._submissions.refresh()
        if pack := self._submissions.waiting(self._record.kind):
            closed.unlink(missing_ok=True)
        return pack

    def _workplace_for(self, given: JobOptions) -> Workplace:
        """The workplace is reused for as long as the options differ only in their runs."""
        given = dataclasses.replace(given, specs=[])
        if self._workplace is None or self._workplace.given != given:
            self._stack.close()
            file, progress = parse_campaign(Path(given.file), given.text.encode()), self._progress
            settings = file.settings
            self._requeuer.warning = settings.slurm.warning_seconds
            if os.environ.get("SLURM_JOB_GPUS") and "gpus" not in settings.resources.model_fields_set:
                progress.say(
                    'note: this job has a GPU, but trains on the CPU. To use the GPU, set "gpus" under [resources].'
                )
            options = RunOptions(
                file, self._folder, settings.evaluation, given.fill_missing, given.pause_after, given.inputs
            )
            local = start_engine(file, progress.say, self._signals.check)
            engine = self._stack.enter_context(contextlib.closing(with_nodes(local, settings, progress.say)))
            source = self._plan(options, given.growth, local) if given.growth else None
            self._workplace = Workplace(given, options, engine, source)
        return self._workplace

    def _plan(self, options: RunOptions, growth: Growth, engine: Engine) -> JobSource | None:
        file, ask = options.file, functools.partial(ask_worker, engine=engine, check=self._signals.check)
        configs = self._stack.enter_context(contextlib.closing(Configs(file, ask)))
        try:
            study = Study(
                file,
                self._folder,
                options.inputs,
                configs,
                expand(file, growth.overrides, growth.selection),
                growth.selection,
            )
        except BadInput as error:
            self._progress.say(f"note: this job plans no further runs. {error}")
            return None
        configs.is_engine_busy = True
        return JobSource(study, options, growth, self._submissions, self._progress)

    def _do_runs(self, pack: Pack) -> bool:
        """Whether all that it trained is done."""
        given, ours, progress = pack.folder.options(), self._submissions.runs_of(pack), self._progress
        specs, begun = [spec for spec in given.specs if spec.id in ours], self._folder.runs()
        place = self._workplace_for(given)
        if place.source is not None and not place.source.knows(specs):
            progress.say(
                "note: a change to the code has changed the runs' configs since they were planned, "
                "so this job plans no further runs"
            )
            place.source = None
        options, source, settings = place.options, place.source, place.options.file.settings
        self._tasks = [
            source.task(spec.id, begun.get(spec.id))
            if source and spec.id in source.study.uses
            else TrainTask(options, spec, begun.get(spec.id))
            for spec in specs
        ]
        self._saved_before = self._saved()
        slots = local_slots(settings.resources.cores_per_node, settings.resources.gpus_per_node, runs_at_once(settings))
        progress.begin(len(self._tasks), 0)
        # A run is submitted only when no other driver has it, so a silent owner is a job that has ended.
        policy = RetryPolicy.of(settings, take_over=True)
        outcomes = run_tasks(options, self._tasks, place.engine, slots, policy, progress, self._signals, source)
        return all(outcome.state.finished for outcome in outcomes.values())

    def _saved(self) -> set[object]:
        """The checkpoints, scores and ends of the present runs. From the disk, since a run may still be at work."""
        found: set[object] = set()
        for attempt in (attempt for task in self._tasks for attempt in last_attempts(task.folder)):
            found.update(attempt.checkpoints())
            if files.size_of(attempt / SCORES) or ((outcome := attempt.outcome()) and outcome.state.finished):
                found.add(attempt.path)
        return found

    def _has_progressed(self) -> bool:
        return self._has_ended_some or bool(self._saved() - self._saved_before)


def main() -> None:
    verb, argument = sys.argv[1:3]
    try:
        if verb == "count-gpus":
            local_slots(1, int(argument), 1)
        elif verb == "check":
            files.write_file(Path(argument), [])
        else:
            here, index = SubmissionFolder(Path(argument)), int(os.environ["SLURM_ARRAY_TASK_ID"])
            with DriverSignals() as signals, Progress(bars=False) as progress:
                sys.exit(JobDriver(here, index, signals, progress).run())
    except (BadInput, Damaged, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
