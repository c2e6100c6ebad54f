"""The boundary between steps: the only place where a run is saved, judged, steered or stopped."""

import contextlib
import enum
import math
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from torch.optim import Optimizer

from perdure.config.goal import Goal
from perdure.errors import BadInput, Interrupted
from perdure.formatting import suggest
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.records import Cause, Handover
from perdure.training import checks
from perdure.training.checkpoint.codec import Packed
from perdure.training.checkpoint.digest import state_digest
from perdure.training.checkpoint.file import Checkpoint, parts_of
from perdure.training.checkpoint.snapshots import MODEL, Snapshots
from perdure.training.checkpoint.state import TrackedState
from perdure.training.checkpoint.window import WindowPlan, WindowSaver
from perdure.training.checkpoint.writer import CheckpointWriter
from perdure.training.distributed import Followers, RankLost
from perdure.training.metrics import Log
from perdure.training.rng import GlobalGenerators
from perdure.training.steering import Steering

#: No keyword argument can have this name.
GENERATORS = "(generators)"
#: How often the loop flushes its rows and looks outside.
POLL_SECONDS = 0.25
#: With this much unsaved work, the step before the last is saved, so that a crash after the loop costs one step.
WORTH_SAVING_SECONDS = 10.0

CALLED_TWICE = "run.steps can be called once in a run. Put all the phases of training in one loop."


LISTED = "list(run.steps(...)) uses up the steps, and records the state, before any is trained. Loop over it directly"


class Phase(enum.Enum):
    SETUP = enum.auto()
    LOOP = enum.auto()
    ENDED = enum.auto()
    #: Left by an interruption or an error of Perdure's own, which the function may have swallowed.
    ABANDONED = enum.auto()


class Shutdown(Protocol):
    """Whether the attempt has been told to stop."""

    asked: bool

    def poll(self) -> bool: ...


@dataclass(frozen=True)
class LoopRules:
    #: An integer is a number of steps, and a float is seconds.
    every: int | float
    keep: int
    goal: Goal | None
    patience: int | None
    cuda: bool
    window: WindowPlan


class Steps:
    """The steps still to do.

    It gives its generator away to the `for` statement. That is then the only reference, so `break` closes the
    generator at once, and the state is captured before any code after the loop can change it.
    """

    def __init__(self, steps: Generator[int, None, None], count: int, on_list: Callable[[], None]) -> None:
        self._steps: Generator[int, None, None] | None = steps
        self._count = count
        self._on_list = on_list
        self._taken_at: tuple[int, int] | None = None

    def __len__(self) -> int:
        # Only `list` and its like ask for the iterator and then the length within one instruction.
        if self._taken_at == _callers_place():
            self._on_list()
        return self._count

    def __iter__(self) -> Iterator[int]:
        steps, self._steps = self._held(), None
        self._taken_at = _callers_place()
        return steps

    def __next__(self) -> int:
        return next(self._held())

    def _held(self) -> Generator[int, None, None]:
        if self._steps is None:
            raise BadInput("The steps of a run can be looped over once. Put all the phases of training in one loop.")
        return self._steps


def _callers_place() -> tuple[int, int]:
    frame = sys._getframe(2)  # noqa: SLF001
    return id(frame.f_code), frame.f_lasti


class Loop:
    def __init__(
        self,
        run: RunFolder,
        attempt: AttemptFolder,
        rules: LoopRules,
        resume: Checkpoint | None,
        steering: Steering,
        shutdown: Shutdown,
        followers: Followers,
        before_commit: Callable[[], None],
    ) -> None:
        def make_durable() -> None:
            self.log.sync()
            before_commit()

        self._run = run
        self._attempt = attempt
        self._rules = rules
        self._resume = resume
        self._shutdown = shutdown
        self.followers = followers
        self._told: dict[str, Any] = {}
        self.steering = steering
        self.log = Log(attempt)
        self.writer = CheckpointWriter(run, attempt, rules.keep, make_durable)
        self.snapshots = Snapshots(run, self.writer, {})
        self._window = WindowSaver(attempt, self.writer, {}, ())
        self.phase = Phase.SETUP
        #: The step under way, and the last one completed.
        self.step = self.completed = resume.step if resume else 0
        self.total: int | None = None
        #: Counts calls to `log`, which are signs of life within a long step.
        self.logged = 0
        #: Called after each step. It ends the loop by returning True.
        self.observer: Callable[[Loop], bool] | None = None
        self._state = TrackedState({})
        self._packed: Packed | None = None
        self._saved_at = self._poll_at = 0.0
        self._failure: BaseException | None = None
        self._doubts: list[str] = []
        self._overwritten: dict[str, str] = {}
        #: Whether the loop's body has read `run.config`.
        self.reads_config = False
        #: Whether the steps were put in a list, which uses them up before any is trained.
        self.listed = False

    def start_followers(self) -> None:
        self.tell("start", step=self.step, checkpoint=self._resume and str(self._resume.path))

    def tell(self, what: str, **details: Any) -> None:
        """Each message to the other ranks also brings them up to date with the config and the pins."""
        if self.followers.links:
            now = {"values": self.steering.values, "pins": dict(self.snapshots.pins)}
            news = {name: value for name, value in now.items() if self._told.get(name) != value}
            self._told = now
            self.followers.tell(what, **details, **news)

    def prepare(self, total: int, objects: Mapping[str, Any], snapshot: Sequence[str]) -> Steps:
        if self.total is not None:
            raise BadInput(CALLED_TWICE)
        for name in snapshot:
            if name not in objects:
                raise BadInput(
                    f'snapshot= has "{name}", which is not state given to run.steps. {suggest(name, objects)}'
                )
        if self._resume is not None and total <= self._resume.step:
            hint = "Undo the change, or start anew with --force."
            if self.step == self.steering.forked_at:
                hint = "Fork it again with more steps, or at an earlier step."
            raise BadInput(f"run.steps was given {total} steps, but the run has already done {self.step}. {hint}")
        self._state = TrackedState({**objects, GENERATORS: GlobalGenerators(cuda=self._rules.cuda)})
        packed = self._capture_own()  # What cannot be saved is refused now, and not at the first checkpoint.
        names = [name for name in objects if name == MODEL or name in snapshot]
        kept = {name: objects[name] for name in names}
        self.snapshots = Snapshots(self._run, self.writer, kept)
        self._window = WindowSaver(self._attempt, self.writer, kept, self._rules.window(total))
        self._doubts = checks.about_state(objects, self._state, packed, wants_best=bool(self._rules.goal and not names))
        self.total = total
        return Steps(self._iterate(total), total - self.step, self._on_list if objects else lambda: None)

    def _on_list(self) -> None:
        self.listed = True
        self._doubts.append(LISTED)

    def warnings(self) -> list[str]:
        name = self.log.exact.repeated
        repeat = f'"{name}" was logged more than once for one step, and only the last value is kept'
        return self._doubts + self.steering.warnings + self._idle_changes() + ([] if name is None else [repeat])

    def _idle_changes(self) -> list[str]:
        """A loop that reads its config may set an optimizer's values anew, but hardly a scheduler's."""
        found = [
            checks.undone(field, name)
            for field, name in self._overwritten.items()
            if self.completed > self.steering.forked_at
            and not (self.reads_config and isinstance(self._state.objects[name], Optimizer))
        ]
        unread = [] if self.reads_config else [f for f, step in self.steering.applied.items() if step <= self.completed]
        return found + list(map(checks.unread, unread))

    def _iterate(self, total: int) -> Generator[int, None, None]:
        try:
            self._begin()
            for self.step in range(self.step + 1, total + 1):  # noqa: B020
                self.tell("next")
                try:
                    yield self.step
                except GeneratorExit:
                    self._end_early()
                    return
                if self._boundary(total):
                    break
            self.tell("end")
            self.end()
        except BaseException as error:
            self._abandon(error)
            raise

    def _begin(self) -> None:
        resume, self._resume = self._resume, None
        if resume is None:
            self.log.close_row(0)
        else:
            made = checks.settings_of(self._state.objects)
            self._state.restore(parts_of(resume.state)[0])
            restored = checks.settings_of(self._state.objects)
            self._overwritten = checks.overwritten(self.steering.forked_with, made, restored)
            self.snapshots.restore(resume.about)
            self.log.exact.open, self.log.exact.last = {}, resume.about["last"]
            if self.snapshots.waited >= (self._rules.patience or math.inf):
                self.snapshots.waited = 0  # A fork of a run that patience ended.
        self._saved_at = time.monotonic()
        self.phase = Phase.LOOP
        if self._shutdown.poll():
            raise Interrupted
        self.steering.look(self.step)
        self.steering.advance(self.step)
        if self.steering.holds(self.step):
            raise Handover(Cause.PAUSE)
        self.steering.saved(self.step)

    def _boundary(self, total: int) -> bool:
        """Whether the loop ends here."""
        self._close_step()
        step, rules, steering = self.step, self._rules, self.steering
        if step == steering.replay_until:
            self._save_and_stop(Handover(Cause.FORK))
        observed_end = self.observer is not None and self.observer(self)
        if observed_end or step == total or self.snapshots.waited >= (rules.patience or math.inf):
            return True
        now = time.monotonic()
        if now >= self._poll_at:
            self._poll_at = now + POLL_SECONDS
            self.log.flush()
            self.writer.check()
            self._shutdown.poll()
            steering.look(step)
        if step >= steering.due:
            if step >= steering.stop_after:
                return True
            steering.advance(step)
            if steering.holds(step):
                self._save_and_stop(Handover(Cause.PAUSE))
        if self._shutdown.asked:
            self._save_and_stop(Interrupted())
        unsaved = now - self._saved_at
        due = step % rules.every == 0 if isinstance(rules.every, int) else unsaved >= rules.every
        if steering.wants_save:
            self.save()
            self.writer.wait()
            steering.saved(step)
        elif due or (step == total - 1 and unsaved >= WORTH_SAVING_SECONDS):
            self.save()
        return False

    def _save_and_stop(self, reason: Interrupted) -> NoReturn:
        self.save()
        self.writer.wait()
        raise reason

    def _close_step(self) -> None:
        goal = self._rules.goal
        if goal is not None and goal.metric in self.log.exact.open:
            self.snapshots.judge(goal, float(self.log.exact.open[goal.metric]), self.step)
        if self.step in self._window.steps:
            self._window.save(self.step)
        self.log.close_row(self.step)
        self.completed = self.step

    def capture(self) -> Packed:
        """The state of all ranks at this boundary, in a buffer that the next capture overwrites."""
        self.tell("gather")
        return self.followers.gather(self._capture_own())

    def _capture_own(self) -> Packed:
        self.writer.wait()
        self._packed = self._state.capture(self._packed)
        return self._packed

    def save(self) -> None:
        self.writer.write(self._checkpoint(self.capture()))
        self._saved_at = time.monotonic()

    def _checkpoint(self, state: Packed) -> Checkpoint:
        self.log.flush()
        return Checkpoint(self.step, state, self.snapshots.commit() | {"last": dict(self.log.exact.last)})

    def _end_early(self) -> None:
        """After `break`, `return` or an exception in the loop's body. Python ignores what is raised from here."""
        if self.phase is not Phase.LOOP:
            return
        try:
            self._close_step()
            if self._shutdown.poll():
                raise Interrupted  # The function may have left its loop because it saw the signal itself.
            with contextlib.suppress(RankLost):
                self.tell("break")
            self.end()
        except BaseException as error:
            self._abandon(error)

    def end(self) -> None:
        self._capture_own()
        self.log.flush()
        self.phase = Phase.ENDED

    def _abandon(self, error: BaseException) -> None:
        self.phase, self._failure = Phase.ABANDONED, error

    def finish(self, *, alone: bool = False) -> str | None:
        """Once the function has returned: make its rows and its final state durable, and give that state's digest."""
        self._end_early()  # It may still hold the iterator.
        if alone:
            self.followers = Followers()
            if isinstance(self._failure, RankLost):
                self._failure = None
                self.end()
        if self._failure is not None:
            raise self._failure
        if self.phase is Phase.SETUP:
            if self.total is not None or self._resume is not None:
                raise BadInput("The function returned without looping over run.steps, which it had begun to use.")
            self.tell("finish", step=None)
            for link in self.followers.links:
                link.receive()
            self.log.system.close_row(self.log.loose_step)
            self.log.flush()
            self.log.sync()
            return None
        assert self._packed is not None
        self.tell("finish", step=self.step)
        state = self.followers.gather(self._packed)
        if self.step == self.steering.replay_until:
            # The parent left its loop here. Only the function's return shows that this was no crash in mid-step.
            self.log.exact.open = {}
            self.writer.write(self._checkpoint(state))
            self.writer.wait()
            raise Handover(Cause.FORK)
        if self.steering.replay_until != math.inf:
            raise BadInput(
                f"The replay of the fork's parent ended at step {self.step}, before step {self.steering.replay_until}. "
                "The code has changed since, or is not exact: see perdure verify."
            )
        self.log.close_row(self.step)
        self.writer.write(self._checkpoint(state), final=True)
        self.writer.wait()
        return state_digest(state)

    def bytes_needed(self) -> int:
        """The least that one more checkpoint takes."""
        return sum(tensor.nbytes for tensor in self._packed.tensors.values()) if self._packed else 0

    def close(self) -> None:
        self.phase = Phase.ABANDONED if self.phase is Phase.LOOP else self.phase
        self.writer.close()
        self.log.close()
