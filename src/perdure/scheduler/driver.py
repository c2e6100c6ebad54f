"""The driver's loop: it keeps the slots busy until every run has settled, is paused, or can never start."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from perdure import disk
from perdure.engines.engine import Ended, Engine, Stop
from perdure.errors import NO_ROOM, out_of_room
from perdure.scheduler.attempt import RunningAttempt, WorkerSlot
from perdure.scheduler.clock import WatchingClock
from perdure.scheduler.policy import (
    Begin,
    Next,
    Paused,
    Retry,
    RetryPolicy,
    Settled,
    Taken,
    Waiting,
    backoff,
    given_up,
)
from perdure.scheduler.progress import Bar, Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.source import Source
from perdure.scheduler.tasks import RunOptions, Task
from perdure.store import claims, files
from perdure.store.history import History
from perdure.store.records import Cause, Outcome, State
from perdure.thermal.cooling import Cooling, limits_of, watching

TICK_SECONDS = 0.2
#: How often the driver checks on runs that other drivers own, and on a full disk.
LOOK_SECONDS = 0.5
PAUSED_PER_LOOK = 100

BY_DESIGN = (Cause.PAUSE, Cause.FORK, Cause.RUNG)

#: Called with the step of each active task, by the task's key.
Observer = Callable[[Mapping[str, int]], None]


class Driver:
    def __init__(
        self,
        folder: Path,
        engine: Engine,
        slots: list[list[str]],
        policy: RetryPolicy,
        progress: Progress,
        signals: DriverSignals,
        cooling: Cooling,
        observer: Observer = lambda active: None,
        clock: Callable[[], float] = time.monotonic,
        source: Source | None = None,
    ) -> None:
        self._folder = folder
        self._engine = engine
        self._slots = [WorkerSlot(gpus) for gpus in slots]
        self._policy = policy
        self._progress = progress
        self._signals = signals
        self._cooling = cooling
        self._observer = observer
        self._clock = WatchingClock(clock)
        self._source = source
        #: Whether a run may have moved since the source was last asked, and the keys of those that have.
        self._has_news = True
        self._moved: set[str] = set()
        self._hot: set[str] = set()
        self._settled: dict[str, Outcome] = {}
        self._queue: deque[Task] = deque()
        self._retrying: list[Task] = []
        self._taken: dict[str, Task] = {}
        self._paused: deque[Task] = deque()
        self._active: dict[str, RunningAttempt] = {}
        #: While the disk is full: the bytes to wait for, and when to look again.
        self._full_disk: tuple[int, float] | None = None

    def drive(self, tasks: list[Task]) -> dict[str, Outcome]:
        """The outcomes by key, when all have settled, or when a signal has come and every worker has exited."""
        for task in tasks:
            task.take_baseline()
        self._queue.extend(tasks)
        looked = watched = 0.0
        while self._signals.number is None and self._has_work():
            if self._clock() - looked >= LOOK_SECONDS:
                looked = self._clock()
                self._poll_waiting()
                self._grow()
            self._fill_slots()
            if self._has_work():
                for ended in self._engine.wait(TICK_SECONDS):
                    self._after(ended)
            if self._clock() - watched >= TICK_SECONDS / 2:
                watched = self._clock()
                self._watch()
        self._wind_down()
        return self._settled

    def _next(self, task: Task) -> Next:
        return self._policy.next_action(task, self._clock())

    def _has_work(self) -> bool:
        """Paused runs do not keep a driver, but one that is resumed while it is still here gets its turn."""
        self._grow()
        if not (self._queue or self._retrying or self._taken or self._active):
            self._poll_paused(len(self._paused))
            self._grow()
        return bool(self._queue or self._retrying or self._taken or self._active)

    def _grow(self) -> None:
        """Runs that have waited go first, since later decisions wait for them in turn."""
        if self._source is not None and self._has_news:
            moved, self._moved, self._has_news = self._moved, set(), False
            released, new = self._source.more({*self._active, *self._taken, *moved})
            self._queue.extendleft(reversed(released))
            self._queue.extend(new)

    def _poll_paused(self, most: int) -> None:
        for _ in range(min(most, len(self._paused))):
            task = self._paused.popleft()
            action = self._next(task)
            if isinstance(action, Paused):
                self._paused.append(task)
            else:
                self._place(task, action)

    def _wind_down(self) -> None:
        if self._active:
            self._progress.say("Saving and stopping. Press Ctrl-C to stop at once.")
        self._watch_heat()
        for key in self._active:
            self._engine.stop(key, Stop.SAVE)
        while self._active:
            for key in self._active if self._signals.at_once else ():
                self._engine.stop(key, Stop.KILL)
            for ended in self._engine.wait(TICK_SECONDS):
                self._after(ended)
            self._watch()

    def _poll_waiting(self) -> None:
        self._has_news = True
        self._poll_paused(PAUSED_PER_LOOK)
        for task in list(self._taken.values()):
            if not isinstance(action := self._next(task), Taken):
                del self._taken[task.key]
                self._place(task, action)
        if self._full_disk is not None and self._clock() >= self._full_disk[1]:
            if files.has_room(self._folder, self._full_disk[0]):
                self._progress.say("The disk has free space again.")
                self._full_disk = None
            else:
                self._full_disk = self._full_disk[0], self._clock() + 2

    def _fill_slots(self) -> None:
        busy = [id(active.slot) for active in self._active.values()]
        idle = (slot for slot in self._slots if id(slot) not in busy and slot.free_at <= self._clock())
        free = deque(slot for slot in idle if not self._cooling.is_hot(slot.gpus))
        while free and self._full_disk is None and self._signals.number is None and (task := self._take()):
            action = self._next(task)
            if not isinstance(action, Begin):
                self._place(task, action)
            elif self._begin(task, action, free[0]):
                free.popleft()

    def _take(self) -> Task | None:
        """Retries come after all the other runs."""
        if self._queue:
            return self._queue.popleft()
        for index, task in enumerate(self._retrying):
            if task.not_before <= self._clock():
                return self._retrying.pop(index)
        return None

    def _place(self, task: Task, action: Next) -> None:
        self._moved.add(task.key)
        self._has_news = True
        match action:
            case Begin():
                self._queue.appendleft(task)
            case Taken(by):
                self._taken[task.key] = task
                self._progress.event("waiting", task.name, f"{by} is running it")
            case Retry(outcome, delay):
                task.not_before = self._clock() + delay
                self._retrying.append(task)
                self._progress.event("failed", task.name, f"{outcome.error} (it will be retried)")
            case Paused(at):
                self._paused.append(task)
                self._progress.ended(task.name)
                self._progress.event("paused", task.name, f"at step {at}")
            case Waiting() if self._source is not None:
                self._source.hold(task)
            case Settled(outcome):
                self._settle(task, outcome)

    def _settle(self, task: Task, outcome: Outcome) -> None:
        """A follow-up task, such as an evaluation, goes to the front of the queue, so results come as runs end."""
        self._settled[task.key] = outcome
        self._progress.warn_once(task.name, outcome.warnings)
        self._progress.ended(task.name, outcome)
        word, detail = task.describe(outcome)
        if (following := task.then(outcome)) is None:
            self._progress.settled(word, task.name, detail)
            if self._source is not None:
                self._source.settle(task.key)
            return
        self._progress.event(word, task.name, detail)
        following.take_baseline()
        self._queue.appendleft(following)

    def _begin(self, task: Task, action: Begin, slot: WorkerSlot) -> bool:
        try:
            if not disk.is_folder(task.folder.path):
                task.create()
            if action.note:
                self._progress.event("warning", task.name, action.note)
            active = RunningAttempt(task, task.folder.attempt(action.number), os.urandom(8).hex(), slot, self._clock)
            self._engine.start(task.key, task.job(action.number, active.token, slot.gpus))
        except OSError as error:
            if not out_of_room(error):
                raise
            self._queue.appendleft(task)
            self._wait_for_room(0, 1)
            return False
        self._active[task.key] = active
        return True

    def _wait_for_room(self, size: int, tries: int) -> None:
        if self._full_disk is None:
            self._progress.disk_is_full(self._folder)
        self._full_disk = (
            max(size, self._full_disk[0] if self._full_disk else 0),
            self._clock() + min(backoff(tries), 30),
        )

    def _watch(self) -> None:
        for active in self._active.values():
            self._refresh(active)
        self._watch_heat()
        bars = []
        for key, active in self._active.items():
            if (how := active.overdue(self._policy.timeout)) is not None:
                self._engine.stop(key, how)
            if active.start is not None:
                task, beat = active.task, active.beat
                first = active.start.resumed or 0
                bars.append(Bar(task.name, first, beat.step, beat.steps, task.unit, beat.seconds, beat.step_seconds))
        self._progress.show(bars)
        self._observer({key: active.beat.step for key, active in self._active.items()})

    def _watch_heat(self) -> None:
        for watcher in self._cooling.watchers:
            if (heat := watcher.heat).paused != (watcher.gpu in self._hot):
                self._hot ^= {watcher.gpu}
                self._progress.event("cooling" if heat.paused else "cooled", f"GPU {watcher.gpu}", str(heat))
        for key, active in self._active.items():
            # One that has been told to stop must be able to save.
            if how := active.cool(self._signals.number is None and self._cooling.is_hot(active.slot.gpus)):
                self._engine.stop(key, how)

    def _refresh(self, active: RunningAttempt) -> None:
        if active.refresh() and (start := active.start) is not None:
            name = active.task.name
            for warning in start.warnings:
                self._progress.event("warning", name, warning)
            if start.resumed is not None:
                self._progress.began(
                    name, start.resumed, active.attempt.number - active.task.inherited, active.task.unit
                )
        self._progress.warn_once(active.task.name, active.beat.warnings)

    def _after(self, ended: Ended) -> None:
        active = self._active.pop(ended.key)
        task, reply = active.task, ended.reply
        self._refresh(active)
        if active.start is not None:
            active.slot.free_at = self._clock() + self._policy.cooldown
        if not disk.is_folder(task.folder.path):  # Perhaps before its claim was ever seen.
            return self._place(task, self._next(task))
        is_own = active.start is not None and not claims.displaced(active.attempt, active.token)
        outcome = active.attempt.outcome() if is_own else None
        if outcome is None and reply is not None and reply.out_of_room:
            outcome = Outcome(state=State.INTERRUPTED, cause=Cause.DISK, error=NO_ROOM)
        elif outcome is None and reply is not None and reply.error is not None:
            return self._place(task, given_up(reply.error))
        elif (
            outcome is None
            and reply is None
            and not (active.start and claims.superseded(task.folder, active.attempt, active.token))
        ):
            outcome = self._record_death(active, ended)
            if outcome.state is State.FAILED and active.start is None:
                return self._place(task, Settled(outcome))
        if outcome is not None and outcome.state is State.INTERRUPTED and outcome.cause not in BY_DESIGN:
            return self._after_interruption(active, outcome)
        return self._place(task, self._next(task))

    def _record_death(self, active: RunningAttempt, ended: Ended) -> Outcome:
        outcome = active.diagnose(ended, self._policy.timeout)
        try:
            if active.start is not None:
                active.record(outcome)
        except OSError as error:
            if not out_of_room(error):
                raise
            return Outcome(state=State.INTERRUPTED, cause=Cause.DISK, error=NO_ROOM)
        return outcome

    def _after_interruption(self, active: RunningAttempt, outcome: Outcome) -> None:
        """Resume the task without using up a retry, unless it keeps being interrupted before it saves."""
        task, history = active.task, History(active.task.folder)
        saved = task.saved(history)
        task.count_stall(progressed=active.start is not None and saved > (active.start.resumed or 0))
        why = f"{outcome.error}; " if outcome.error else ""
        self._progress.event(
            "interrupted", task.name, why + (f"saved at {task.unit} {saved}" if saved else "nothing saved")
        )
        if not self._policy.may_resume(task.stalls):
            error = f"interrupted {task.stalls} times in a row without a new checkpoint: {outcome.error or 'a signal'}"
            self._place(task, given_up(error))
            return
        if outcome.cause is Cause.DISK:
            newest = history.checkpoints()[-1:]
            self._wait_for_room(outcome.room or sum(file.path.stat().st_size for file in newest), task.stalls)
        self._queue.appendleft(task)


def run_tasks(
    options: RunOptions,
    tasks: list[Task],
    engine: Engine,
    slots: list[list[str]],
    policy: RetryPolicy,
    progress: Progress,
    signals: DriverSignals,
    source: Source | None = None,
) -> dict[str, Outcome]:
    with watching(limits_of(options.file) if tasks else None, slots, progress.say) as cooling:
        return Driver(options.folder.path, engine, slots, policy, progress, signals, cooling, source=source).drive(
            tasks
        )
