"""The driver of a campaign on Slurm: it sees that every run has a job, and watches the files until they have ended."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from perdure import disk
from perdure.formatting import counted, duration
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_complete, stored
from perdure.scheduler.policy import RetryPolicy, Settled, Taken, Waiting
from perdure.scheduler.progress import Bar, Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.tasks import RunOptions, Task
from perdure.slurm.client import SlurmError, SlurmJob
from perdure.slurm.queue import BEING_SUBMITTED, NOT_SEEN_YET, REFUSED, WAITS_FOR_ROOM, SlurmQueue
from perdure.slurm.shared_disk import is_there, last_attempts, look_again
from perdure.slurm.submissions import Growth, Pack
from perdure.slurm.submit import Submitter
from perdure.store.files import last_line, size_of
from perdure.store.records import Spec, State
from perdure.study.source import StudySource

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
        source: StudySource | None = None,
    ) -> None:
        self._options = options
        self._specs = dict(specs)
        self._source = source
        self._index = index
        self._signals = signals
        self._policy = policy
        self._progress = progress
        self._queue = SlurmQueue(options.folder)
        growth = (
            None
            if source is None
            else Growth(selection=source.study.selection, overrides=source.study.overrides, cap=cap, adds=source.adds)
        )
        self._submitter = Submitter(options, self._queue, cap, progress, growth)
        #: The packs that there were before it had submitted anything. None until it has.
        self._earlier: set[Pack] | None = None
        self._runs: dict[str, WatchedRun] = {}
        #: The reasons for waiting that have been told, or are not worth telling.
        self._reasons = {"None", "Dependency", "JobArrayTaskLimit", BEING_SUBMITTED.reason, WAITS_FOR_ROOM.reason}
        #: Once the user has cancelled a job, the room that this makes is not filled from the waiting list.
        self._has_seen_cancel = False

    def watch(self, tasks: list[Task], *, detach: bool) -> None:
        """Until every run has settled or is paused, or a signal comes. The jobs continue without this driver."""
        self._runs = {task.key: WatchedRun(task) for task in tasks}
        for task in tasks:
            task.take_baseline()
        self._ask()
        began = asked = now = time.monotonic()
        earlier = set(self._queue.submissions.packs.values())
        waiting = self._place()
        self._earlier = earlier
        while waiting and not (detach and self._may_detach()) and self._signals.number is None:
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
                    self._progress.warn_once("Slurm", [f"{error}. Perdure will try again"])
                    continue
            self._look()
            if due or not self._runs or not (self._submitter.is_full or any(run.pack for run in self._runs.values())):
                waiting = self._place()
        if detach and (left := sum(run.reported == "no room" and not run.pack for run in self._runs.values())):
            self._progress.say(
                f"There is no job for {counted(left, 'run')}, since the site's submit limit is reached. Run this again "
                "later, or run it without --detach to wait for room in the queue."
            )

    def _may_detach(self) -> bool:
        """Not while a run may yet turn out to need a job, or waits only for the check to leave the queue."""
        for run in self._runs.values():
            if run.reported == "no room" and self._submitter.waits_for_check:
                return False
            if run.reported == NOT_SEEN_YET or (run.pack is None and run.reported is None):
                return False
        return True

    def _ask(self) -> None:
        """Waits out another driver's sbatch: until it answers, that array may fail, and ours cannot queue behind it."""
        self._queue.ask()
        while not self._queue.is_whole and self._signals.number is None:
            self._progress.event("waiting", "another driver", "it is submitting jobs")
            while self._queue.being_submitted() and self._signals.number is None:
                time.sleep(0.1)
            self._queue.ask()

    def _place(self) -> bool:
        """Find or submit a job for each run that needs one. Returns whether any run is still to be waited for."""
        waiting = self._place_known()
        while self._source is not None and (tasks := self._grow(self._source)):
            self._runs |= {task.key: WatchedRun(task) for task in tasks}
            waiting = self._place_known()
        return waiting

    def _grow(self, source: StudySource) -> list[Task]:
        released, new = source.more([id for id, run in self._runs.items() if run.pack or run.reported == "held"])
        for task in new:
            self._specs[task.key] = spec = source.study.planner.spec(task.key)
            self._index.add(spec)
        return released + new

    def _under_cap(self, ids: list[str]) -> list[str]:
        """Jobs that have this command's orders take further runs themselves, so those need not queue behind them."""
        if self._source is None or not self._source.adds or self._earlier is None:
            return ids
        free = [id for id in ids if self._queue.submissions.is_free(id)]
        left = set(free) - set(free[: self._submitter.under_cap()])
        for id in left:
            self._runs[id].reported = "held"
        return [id for id in ids if id not in left]

    def _place_known(self) -> bool:
        self._top_up()
        is_full = False
        while True:
            unplaced = {id: run for id, run in self._runs.items() if run.pack is None}
            for id in filter(self._has_job, unplaced):
                unplaced[id].pack = pack = self._queue.submissions.packs[id]
                unplaced[id].reported = NOT_SEEN_YET if self._queue.live_job(pack) == NOT_SEEN_YET else None
            wanted = self._under_cap(
                [id for id, run in unplaced.items() if run.pack is None and self._needs_job(id, run)]
            )
            if not wanted or is_full or self._signals.number is not None:
                self._report_no_room(wanted if is_full else [])
                return any(run.pack or run.reported in ("held", "no room") for run in self._runs.values())
            before = {id: self._queue.submissions.packs.get(id) for id in wanted}
            self._ask()
            # A job may even have taken one, and done it, since it was looked at.
            wanted = [id for id in wanted if self._queue.submissions.packs.get(id) is before[id] or not self._source]
            wanted = self._under_cap([id for id in wanted if not self._has_job(id) and self._signals.number is None])
            for spec in self._submitter.submit([self._specs[id] for id in wanted]):
                self._runs[spec.id].pack, self._runs[spec.id].reported = self._queue.submissions.packs[spec.id], None
            is_full = self._submitter.is_full
            self._ask()

    def _report_no_room(self, ids: list[str]) -> None:
        if new := [run for id in ids if (run := self._runs[id]).reported != "no room"]:
            until = "until the node check has ended" if self._submitter.waits_for_check else "by other jobs"
            self._progress.event("waiting", counted(len(new), "run"), f"the site's submit limit is reached {until}")
        for run in new:
            run.reported = "no room"

    def _top_up(self) -> None:
        packs = self._queue.submissions.packs
        waiting = [id for id in self._runs if id in packs and self._queue.job(packs[id]) == WAITS_FOR_ROOM]
        # A job that is ending may have been cancelled.
        is_ending = any(job.state == "COMPLETING" for job in self._queue.live_jobs())
        if waiting and not (self._has_seen_cancel or is_ending) and self._signals.number is None:
            last = self._queue.submissions.following().path
            try:
                self._submitter.top_up([self._specs[id] for id in waiting])
                if self._queue.submissions.following().path != last:
                    self._ask()
            except SlurmError as error:
                self._progress.warn_once("Slurm", [f"{error}. Perdure will try again"])

    def _has_job(self, id: str) -> bool:
        pack = self._queue.submissions.packs.get(id)
        return pack is not None and self._queue.live_job(pack) is not None

    def _needs_job(self, id: str, run: WatchedRun) -> bool:
        record, action = self._read_after_job(id), self._policy.next_action(run.task, time.monotonic())
        # A silent owner is then a job that has ended, which the next job sees to.
        was_submitted = id in self._queue.submissions.packs and record.pid is None
        if is_complete(record):
            self._settle(record)
        elif stored(record).is_held:
            self._report(run, "paused", "paused", record.name, f"at step {record.step}")
        elif self._source is not None and isinstance(action, Waiting):
            self._source.hold(self._runs.pop(id).task)
        elif self._source is not None and record.state == State.FAILED and self._was_given_up(id):
            self._settle(record)
        elif isinstance(action, Taken) and not was_submitted:
            self._report(run, "held", "waiting", record.name, f"{action.by} is running it")
        elif isinstance(action, Settled) and action.outcome.state is State.FAILED and not was_submitted:
            self._settle(record, State.FAILED, action.outcome.error)
        else:
            return True
        return False

    def _was_given_up(self, id: str) -> bool:
        """By a job that took it before this driver had heard of it."""
        pack = self._queue.submissions.packs.get(id)
        return pack is not None and pack.has_ended and self._earlier is not None and pack not in self._earlier

    def _read_after_job(self, id: str) -> RunRecord:
        """Read the run, bypassing NFS's cache where possible: a killed job leaves no list of its files to wait for."""
        if id in self._queue.submissions.packs:
            place = self._options.folder.place(self._specs[id].name, id)
            for attempt in last_attempts(place) if is_there(place.path) else ():
                look_again(attempt.path)
        return self._index.on_disk(id)

    def _report(self, run: WatchedRun, news: object, word: str, name: str, detail: str) -> None:
        if run.reported != news:
            run.reported = news
            self._progress.event(word, name, detail)

    def _look(self) -> None:
        bars = []
        reasons: Counter[str] = Counter()
        for id, run in self._runs.items():
            if run.pack and self._queue.is_answered(latest := self._queue.submissions.packs[id]):
                run.pack = latest  # It may have left a waiting list.
        # What becomes of a waiting list depends on how its jobs have ended, so they come first.
        for id, run in sorted(self._runs.items(), key=lambda item: bool(item[1].pack and item[1].pack.waits_for_room)):
            if (pack := run.pack) is None:
                continue
            job, live = self._queue.job(pack), self._queue.live_job(pack)
            if live and live.state == "PENDING" and not disk.exists(pack.log):
                reasons[live.reason] += 1
                continue
            record = self._index.on_disk(id) if live else self._read_after_job(id)
            if is_complete(record):
                self._settle(record)
            elif not live:
                self._after_job(run, pack, job, record)
            elif live == NOT_SEEN_YET:
                self._report(run, NOT_SEEN_YET, "waiting", record.name, f"its job has ended, but {live.reason}")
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
        run.pack, run.reported, log = None, None, pack.log
        if job is not None and job.state == REFUSED:
            raise self._options.file.error(f"{job.reason}.")
        had_job = not pack.waits_for_room and (job or not pack.submission.is_array or size_of(pack.folder.id_file))
        # Slurm keeps no record of a part of an array that is cancelled before it starts.
        was_cancelled = had_job and not pack.has_ended and (job.state == "CANCELLED" if job else not is_there(log))
        self._has_seen_cancel |= bool(was_cancelled)
        reached = record.state, record.step, len(record.window["evaluated"]), len(record.changes)
        if stored(record).is_held:
            return
        if self._source is not None and pack.has_left(record.id) and reached != run.reached:
            run.reached = reached
        elif not had_job:
            if self._has_seen_cancel:
                self._settle(record, "cancelled", "the jobs that could have taken it were cancelled")
        elif pack.has_ended and record.state not in (State.PENDING, State.INTERRUPTED):
            self._settle(record)
        elif was_cancelled:
            self._settle(record, "cancelled", "its job was cancelled, so it is not submitted again")
        else:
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
        scored = self._options.scored(self._specs[record.id], record.value)
        if self._source is not None:
            self._source.settle(record.id)
        self._progress.settled(word or record.state, record.name, error or duration(record.seconds) + scored)
