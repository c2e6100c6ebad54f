"""The boundary between steps: the only place where a run is saved, steered or stopped."""

import contextlib
import enum
import math
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from perdure.errors import BadInput, Interrupted
from perdure.formatting import suggest
from perdure.store.records import Cause, Handover
from perdure.training import device_generators
from perdure.training.checkpoint.resume import Checkpoint
from perdure.training.checkpoint.saver import Saver
from perdure.training.checks import LoopChecks
from perdure.training.distributed import RankLost
from perdure.training.exactness.checks import ExactnessChecks
from perdure.training.found.set_up import OtherData, describe
from perdure.training.found.state import FoundState
from perdure.training.state import fsdp
from perdure.training.state.codec import Packed
from perdure.training.state.weights import MODEL
from perdure.training.steering import Steering
from perdure.training.steps import Steps

#: How often the loop flushes its rows and looks outside.
POLL_SECONDS = 0.25

CALLED_TWICE = (
    "A run has one loop: perdure.loop, perdure.fit or run.steps can be called only once in a run. Put all the phases "
    "of training in one loop, or make the other loop an ordinary Python loop. For cross-validation, make each fold a "
    "separate run, for example with a --fold argument."
)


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


class Observer(Protocol):
    def on_boundary(self, loop: "Loop") -> bool:
        """It ends the loop by returning True."""

    def on_finish(self, step: int, state: Packed) -> None: ...


class Gate(Protocol):
    """A search's rungs."""

    steps: frozenset[int]

    def check(self, total: int) -> None: ...

    def holds(self, step: int, row: Mapping[str, Any]) -> bool: ...


class Loop:
    """Its life is `prepare`, `begin`, an `end_step` for each step, and `finish` once the function has returned."""

    def __init__(
        self,
        saver: Saver,
        resume: Checkpoint | None,
        steering: Steering,
        exactness: ExactnessChecks,
        shutdown: Shutdown,
    ) -> None:
        self.saver = saver
        self.steering = steering
        self.checks = LoopChecks(steering, saver)
        self.exactness = exactness
        self.followers = saver.followers
        self.followers.shared = lambda: {"values": steering.values, "pins": dict(saver.snapshots.pins)}
        #: Whether the other ranks have yet to report what they failed to restore, or what their setup changed.
        self._awaits_losses = resume is not None
        self.phase = Phase.SETUP
        #: The step under way, and the last one completed.
        self.step = self.completed = resume.step if resume else 0
        self.total: int | None = None
        self.observer: Observer | None = None
        self.gate: Gate | None = None
        #: What this step has logged, if it is one of the gate's.
        self._gated_row: Mapping[str, Any] | None = None
        #: The checkpoint to resume from, until the loop has begun.
        self.resume = resume
        self._shutdown = shutdown
        self._poll_at = 0.0
        #: The step and the time at which this attempt's steps began, and at which the last was completed.
        self._began = self._latest = (0, 0.0)
        self.failure: BaseException | None = None
        #: By the wall clock.
        self.ended_at = math.inf
        self._unannounced: FoundState | None = None
        self._sharded: list[Any] = []

    def start_followers(self) -> None:
        self.followers.tell(
            "start",
            step=self.step,
            checkpoint=self.resume and str(self.resume.path),
            saved_by=self.resume and self.resume.ranks,
        )

    def prepare(self, total: int, objects: Mapping[str, Any], snapshot: Sequence[str], ignore: Sequence[str]) -> Steps:
        for name in snapshot:
            if name not in objects:
                raise BadInput(
                    f'snapshot= lists "{name}", but no state of that name was passed to run.steps. '
                    f"{suggest(name, objects)}"
                )
        total = self.steering.length(total)
        self._check_total(total, "run.steps")
        self.exactness.findings.ignore(ignore)
        self.saver.track(objects, snapshot, total, ignore)
        self.checks.check_state(objects, has_snapshots=MODEL in objects or bool(snapshot))
        self.total = total
        return Steps(self._iterate(), total - self.step, self.checks.on_list if objects else lambda: None)

    def prepare_found(self, total: int, state: FoundState) -> Generator[int, None, None]:
        """For `perdure.loop`."""
        try:
            if (needed := self.steering.length(total)) > total:
                raise BadInput(
                    f"This fork ends after step {needed}, but {state.called} was given only {total} steps. Read the "
                    'number of steps from "steps" in the config, which a fork sets to its last step.'
                )
            self._check_total(total := needed, state.called)
            self.exactness.findings.ignore(state.ignore)
            self.exactness.use_found_state(state.scope, state.clocks.keys)
            self._check_set_up(state)
            self.saver.use(state, state.kept, total)
        except BaseException as error:
            self.abandon(error)
            raise
        self.checks.check_state({}, has_snapshots=True)
        self.total, self._unannounced = total, None if self.step else state
        return self._iterate()

    def _check_total(self, total: int, called: str) -> None:
        if self.total is not None:
            raise BadInput(CALLED_TWICE)
        if self.resume is not None and total <= self.resume.step:
            hint = "Undo the change, or train from scratch with --force."
            if self.step == self.steering.forked_at:
                hint = "Fork it again with more steps, or at an earlier step."
            raise BadInput(f"{called} was given {total} steps, but the run has already done {self.step}. {hint}")
        if self.gate is not None and self.steering.replay_until == math.inf:
            self.gate.check(total)

    def _check_set_up(self, state: FoundState) -> None:
        """Check that the setup produced the same data. Skipped where a fork begins, since its config is different."""
        if self.resume is None or self.step in self.steering.eras_ends:
            return
        if names := state.differences(self.resume.state):
            earlier = self.exactness.earlier
            is_resharded = self.resume.ranks != 1 + len(self.followers.links)
            if not (state.accepts_other_data or is_resharded or (earlier and earlier.edited)):
                raise OtherData(names, state.called)
            self.exactness.findings.add(f"at the resume from step {self.step}, {describe(names)}", names[0])

    def _iterate(self) -> Generator[int, None, None]:
        try:
            has_next = self.begin()
            while has_next:
                yield self.step
                has_next = self.end_step()
        except GeneratorExit:
            self._end_early()
        except BaseException as error:
            self.abandon(error)
            raise

    def begin(self) -> bool:
        """Restore the checkpoint, if there is one. Returns whether there is a step to do, which is then `step`."""
        resume, self.resume = self.resume, None
        self._sharded = fsdp.sharded_modules()
        fsdp.reshard(self._sharded)
        lost = self.saver.begin(resume)
        if self.exactness.earlier is not None:
            self.checks.on_restore(self.exactness.earlier.attempt)
        self.phase = Phase.LOOP
        if self._shutdown.poll():
            raise Interrupted
        self.steering.poll(self.step)
        self.steering.advance(self.step)
        if self.steering.holds(self.step):
            raise Handover(Cause.PAUSE)
        self.steering.saved(self.step)
        assert self.total is not None
        self.exactness.begin(self.step, self.total, lost)
        self._began = self._latest = self.step, time.monotonic()
        return self._advance(self.step != self.total)

    @property
    def step_seconds(self) -> float | None:
        (first, began), (last, ended) = self._began, self._latest
        return (ended - began) / (last - first) if last > first else None

    def end_step(self) -> bool:
        """Returns whether there is a further step to do. Raises `Interrupted`, after saving, to end the attempt."""
        if self._sharded:
            fsdp.reshard(self._sharded)
        self._complete_step()
        if self.step >= self.exactness.due:
            self._announce()
            self.exactness.look(self.step)
        return self._advance(not self._ends_at_boundary())

    def _announce(self) -> None:
        """After the first step, which shows what changes, and long before a resume needs what cannot be saved."""
        if self._unannounced is not None:
            state, self._unannounced = self._unannounced, None
            self.saver.capture()
            self.exactness.findings.say(state.summary())
            self.exactness.on_capture()

    def _complete_step(self) -> None:
        if self.gate is not None:
            self._gated_row = dict(self.saver.log.exact.open) if self.step in self.gate.steps else None
        self.saver.end_step(self.step)
        self.completed, self._latest = self.step, (self.step, time.monotonic())
        if self.checks.replaced:
            self.checks.after_first_step_of_fork()

    def _advance(self, has_next: bool) -> bool:
        if has_next:
            self.step += 1
            device_generators.begin_step()
            self.followers.tell("next")
        else:
            self.saver.writer.wait_for_checkpoint()  # The others are about to overwrite their copies.
            self.followers.tell("end")
            self._end()
        return has_next

    def _ends_at_boundary(self) -> bool:
        step, total, saver, steering = self.step, self.total, self.saver, self.steering
        assert total is not None
        if step == steering.replay_until:
            self.save_and_raise(Handover(Cause.FORK))
        observed_end = self.observer is not None and self.observer.on_boundary(self)
        if observed_end or step == total or saver.out_of_patience:
            return True
        if self.gate is not None and self._gated_row is not None:
            saver.log.flush()  # Other trials wait for this row.
            if self.gate.holds(step, self._gated_row):
                self.save_and_raise(Handover(Cause.RUNG))
        now = time.monotonic()
        if now >= self._poll_at:
            self._poll_at = now + POLL_SECONDS
            saver.log.flush()
            saver.writer.check()
            self._shutdown.poll()
            steering.poll(step)
        if step >= steering.due:
            if step >= steering.stop_after:
                return True
            steering.advance(step)
            if steering.holds(step):
                self.save_and_raise(Handover(Cause.PAUSE))
        if self._shutdown.asked:
            self.save_and_raise(Interrupted())
        if steering.wants_save:
            self.save()
            saver.writer.wait()
            steering.saved(step)
        elif saver.is_due(step, total, now):
            self.save()
        return False

    def capture(self) -> Packed:
        """The state of all ranks at this boundary, for its digest."""
        return self.followers.describe(self.saver.capture())

    def save(self) -> None:
        self.exactness.look(self.step)
        state = self.saver.take(self.step)
        self._note_losses()
        self.exactness.on_capture()
        self.saver.save(self.step, state, self.steering.journal_length)

    def _note_losses(self) -> None:
        if self._awaits_losses:
            self._awaits_losses = False
            for rank, link in enumerate(self.followers.links, 1):
                report, step = link.receive("restored"), self._began[0]
                self.exactness.on_lost(report["lost"], rank)
                if (names := report["other"]) and step not in self.steering.eras_ends:
                    text = f"at the resume from step {step}, on rank {rank}, {describe(names)}"
                    self.exactness.findings.add(text, names[0], differs=True)

    def save_and_raise(self, reason: Interrupted) -> NoReturn:
        self.save()
        self.saver.writer.wait()
        raise reason

    def _end_early(self) -> None:
        """After `break`, `return` or an exception in the loop's body. Python ignores what is raised from here."""
        if self.phase is not Phase.LOOP:
            return
        try:
            self.exactness.on_early_end(self.step)
            self.followers.have_left = True
            self._complete_step()
            if self._shutdown.poll():
                raise Interrupted  # The function may have left its loop because it saw the signal itself.
            with contextlib.suppress(RankLost):
                self.followers.tell("break")
            self._end()
        except BaseException as error:
            self.abandon(error)

    def _end(self) -> None:
        self.saver.capture()
        self.saver.log.flush()
        if self.exactness.raised_at is None:  # Otherwise this is the middle of a step, which no resume will start from.
            self.exactness.on_capture()
        self.exactness.end()
        self.phase, self.ended_at = Phase.ENDED, time.time()

    def abandon(self, error: BaseException) -> None:
        self.phase, self.failure = Phase.ABANDONED, error

    def finish(self, *, alone: bool = False) -> str | None:
        """Once the function has returned: make its rows and its final state durable, and give that state's digest."""
        self._end_early()  # It may still hold the iterator.
        if alone:
            self.followers.links, self.followers.are_doubtful = [], True
            self.saver.writer.continue_alone()
            if isinstance(self.failure, RankLost):
                self.failure = None
                self._end()
        if self.failure is not None:
            raise self.failure
        if not alone:
            self.exactness.on_return()
        if self.phase is Phase.SETUP:
            self._finish_without_steps()
            return None
        saver, replay_until = self.saver, self.steering.replay_until
        self.followers.tell("finish", step=self.step)
        self._note_losses()
        if self.step == replay_until:
            # The parent left its loop here. Only the function's return shows that this was no crash in mid-step.
            saver.log.exact.open = {}
            saver.save(self.step, saver.take_last(self.step, final=False), self.steering.journal_length)
            saver.writer.wait()
            raise Handover(Cause.FORK)
        if replay_until != math.inf:
            raise BadInput(
                f"The replay of the fork's parent ended at step {self.step}, before step {replay_until}. Either the "
                "code has changed since the parent was trained, or it is not exact. Use perdure verify to check."
            )
        if self.observer is not None:
            assert saver.captured is not None
            self.observer.on_finish(self.step, self.followers.describe(saver.captured))
        saver.log.close_row(self.step)
        saver.save(self.step, saver.take_last(self.step, final=True), self.steering.journal_length, final=True)
        saver.writer.wait()
        self.followers.tell("done")
        return saver.writer.digest

    def _finish_without_steps(self) -> None:
        if self.total is not None or self.resume is not None:
            raise BadInput(
                "The function returned without looping over its steps. Loop over run.steps(...) in every attempt."
            )
        self.followers.tell("finish", step=None)
        for link in self.followers.links:
            link.receive()
        log = self.saver.log
        log.system.close_row(log.numbering.step)
        log.flush()
        log.sync()

    def warnings(self) -> list[str]:
        return self.checks.warnings(self.completed) + self.exactness.findings.texts

    def close(self) -> None:
        self.phase = Phase.ABANDONED if self.phase is Phase.LOOP else self.phase
        self.exactness.end()
        self.saver.close()
