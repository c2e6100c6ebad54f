"""The driver of a campaign on Slurm: it sees that every run has a job, and watches the files until they have ended."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from perdure.formatting import counted, duration
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_complete, stored
from perdure.scheduler.policy import RetryPolicy, Settled, Taken
from perdure.scheduler.progress import Bar, Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.tasks import RunOptions, Task
from perdure.slurm.client import SlurmError, SlurmJob
from perdure.slurm.queue import BEING_SUBMITTED, REFUSED, SlurmQueue
from perdure.slurm.submissions import Pack
from perdure.slurm.submit import Submitter
from perdure.store.files import last_line
from perdure.store.records import Spec, State

LOOK_SECONDS = 0.5
#: The time between questions to Slurm grows with the time that it has watched, between these.
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 2.0, 60.0


@dataclass
class WatchedRun:
    task: Task
    pack: Pack | None = None
    #: What was last reported of it.
    reported: object = None
    #: How far it had come when its last job ended.
    reached: object = None


class SlurmMonitor:
    def __init__(
        self,
        options: RunOptions,
        specs: Mapping[str, Spec],
        index: RunIndex,
        policy: RetryPolicy,
        cap: int | None,
        progress: Progress,
        signals: DriverSignals,
    ) -> None:
        self._options = options
        self._specs = specs
        self._index = index
        self._signals = signals
        self._policy = policy
        self._progress = progress
        self._queue = SlurmQueue(options.folder)
        self._submitter = Submitter(options, self._queue, cap, progress)
        self._runs: dict[str, WatchedRun] = {}
        #: The reasons for waiting that have been told, or are not worth telling.
        self._reasons = {"None", "Dependency", "JobArrayTaskLimit", BEING_SUBMITTED.reason}

    def watch(self, tasks: list[Task], *, detach: bool) -> None:
        """Until every run has settled or is paused, or a signal comes. The jobs go on without it."""
        self._runs = {task.key: WatchedRun(task) for task in tasks}
        for task in tasks:
            task.take_baseline()
        self._ask()
        began = asked = now = time.monotonic()
        waiting = self._place()
        while not detach and waiting and self._signals.number is None:
            # A look at thousands of runs on a shared disk takes a while, and is then made less often.
            until = time.monotonic() + max(LOOK_SECONDS, min(4 * (time.monotonic() - now), MAX_POLL_SECONDS))
            while (now := time.monotonic()) < until and self._signals.number is None:
                time.sleep(0.1)
            due = now - asked >= min(MAX_POLL_SECONDS, MIN_POLL_SECONDS + (now - began) / 10)
            if due:
                asked = now
                try:
                    self._ask()
                except SlurmError as error:
                    self._progress.warn_once("Slurm", [f"{error}. It will be asked again"])
                    continue
            self._look()
            waiting = self._place() if due or not any(run.pack for run in self._runs.values()) else True

    def _ask(self) -> None:
        """Waits out another driver's sbatch: until it answers, that array may fail, and ours cannot queue behind it."""
        self._queue.ask()
        while not self._queue.is_whole and self._signals.number is None:
            self._progress.event("waiting", "another driver", "it is submitting jobs")
            while self._queue.being_submitted() and self._signals.number is None:
                time.sleep(0.1)
            self._queue.ask()

    def _place(self) -> bool:
        """Find or submit a job for each run that needs one. Returns whether any run has a job or another driver."""
        while True:
            unplaced = {id: run for id, run in self._runs.items() if run.pack is None}
            for id in filter(self._has_job, unplaced):
                unplaced[id].pack = self._queue.submissions.packs[id]
            wanted = [id for id, run in unplaced.items() if run.pack is None and self._needs_job(id, run)]
            if not wanted or self._signals.number is not None:
                return any(run.pack or run.reported == "held" for run in self._runs.values())
            self._ask()
            wanted = [id for id in wanted if not self._has_job(id) and self._signals.number is None]
            for spec in self._submitter.submit([self._specs[id] for id in wanted]):
                self._runs[spec.id].pack = self._queue.submissions.packs[spec.id]
            self._ask()

    def _has_job(self, id: str) -> bool:
        pack = self._queue.submissions.packs.get(id)
        return pack is not None and self._queue.live_job(pack) is not None

    def _needs_job(self, id: str, run: WatchedRun) -> bool:
        record, action = self._index.on_disk(id), self._policy.next_action(run.task, time.monotonic())
        # A silent owner is then a job that has ended, which the next job sees to.
        was_submitted = id in self._queue.submissions.packs and record.pid is None
        if is_complete(record):
            self._settle(record)
        elif record.state == State.PAUSED:
            self._report(run, "paused", "paused", record.name, f"at step {record.step}")
        elif isinstance(action, Taken) and not was_submitted:
            self._report(run, "held", "waiting", record.name, f"{action.by} has it")
        elif isinstance(action, Settled) and action.outcome.state is State.FAILED and not was_submitted:
            self._settle(record, State.FAILED, action.outcome.error)
        else:
            return True
        return False

    def _report(self, run: WatchedRun, news: object, word: str, name: str, detail: str) -> None:
        if run.reported != news:
            run.reported = news
            self._progress.event(word, name, detail)

    def _look(self) -> None:
        bars = []
        reasons: Counter[str] = Counter()
        for id, run in list(self._runs.items()):
            if (pack := run.pack) is None:
                continue
            job, live = self._queue.job(pack), self._queue.live_job(pack)
            if live and live.state == "PENDING" and not pack.folder.log(pack.index).exists():
                reasons[live.reason] += 1
                continue
            record = self._index.on_disk(id)
            if is_complete(record):
                self._settle(record)
            elif not live:
                self._after_job(run, pack, job, record)
            elif record.state == State.RUNNING:
                word = "resumed" if record.attempts > 1 else "started"
                self._report(run, record.attempts, word, record.name, f"in job {live.id}")
                rate = stored(record).step_seconds
                bars.append(Bar(record.name, 0, record.step, record.steps, seconds=record.seconds, step_seconds=rate))
        for reason in reasons.keys() - self._reasons:
            self._reasons.add(reason)
            self._progress.event("queued", counted(reasons[reason], "run"), f"Slurm's reason: {reason}")
        self._progress.show(bars)

    def _after_job(self, run: WatchedRun, pack: Pack, job: SlurmJob | None, record: RunRecord) -> None:
        run.pack, log = None, pack.folder.log(pack.index)
        if job is not None and job.state == REFUSED:
            raise self._options.file.error(f"{job.reason}.")
        if record.state == State.PAUSED:
            return
        if pack.has_ended and record.state not in (State.PENDING, State.INTERRUPTED):
            self._settle(record)
        # Slurm keeps no record of a part of an array that is cancelled before it starts.
        elif not pack.has_ended and (job.state == "CANCELLED" if job else not log.exists()):
            self._settle(record, "cancelled", "its job was cancelled, so it is not submitted again")
        else:
            reached = record.state, record.step, len(record.window["evaluated"]), len(record.changes)
            run.task.count_stall(progressed=reached != run.reached)
            run.reached = reached
            ending = f"its job ended{f' as {job.state}' if job and not job.is_live else ''}"
            if self._policy.may_resubmit(run.task.stalls):
                self._progress.event("interrupted", record.name, ending)
            else:
                self._settle(record, State.FAILED, f"{ending}: {last_line(log)} (see {log})")

    def _settle(self, record: RunRecord, word: str | None = None, detail: str | None = None) -> None:
        del self._runs[record.id]
        self._progress.warn_once(record.name, record.warnings)
        error = detail or record.error or (record.evaluation or {}).get("error")
        scored = self._options.scored(record.value)
        self._progress.settled(word or record.state, record.name, error or duration(record.seconds) + scored)
