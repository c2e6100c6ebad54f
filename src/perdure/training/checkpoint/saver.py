"""What a loop saves, and when: checkpoints, the best weights and the final window."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.config.goal import Goal
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.training.checkpoint.adapters import adapters_in
from perdure.training.checkpoint.frozen import Frozen
from perdure.training.checkpoint.ranks import Followers
from perdure.training.checkpoint.resume import Checkpoint, state_to_restore
from perdure.training.checkpoint.snapshots import Snapshots
from perdure.training.checkpoint.window import WindowPlan, WindowSaver
from perdure.training.checkpoint.writer import CheckpointWriter, Taken
from perdure.training.metrics import Log
from perdure.training.rng import GlobalGenerators
from perdure.training.state.codec import Packed
from perdure.training.state.tracked import GENERATORS, TrackedState
from perdure.training.state.weights import PLAIN_WEIGHTS, PlainWeights, is_plain, kept_of

#: With this much unsaved work, the step before the last is saved, so that a crash after the loop costs one step.
WORTH_SAVING_SECONDS = 10.0
#: The rows of this many steps after a checkpoint are written at once, so that a resume has some to compare.
FLUSHED_STEPS = 16


@dataclass(frozen=True)
class SaveSettings:
    #: An integer is a number of steps, and a float is seconds.
    every: int | float
    keep: int
    goal: Goal | None
    patience: int | None
    cuda: bool
    window: WindowPlan
    #: Steps whose checkpoints are kept, for the runs that branch off there.
    branch_steps: frozenset[int] = frozenset()


class Saver:
    """Until `track` or `use` is called, it has no state to save."""

    def __init__(
        self,
        before: History,
        attempt: AttemptFolder,
        settings: SaveSettings,
        followers: Followers,
        before_commit: Callable[[], None],
    ) -> None:
        def make_durable() -> None:
            self.log.sync()
            before_commit()

        self._run = before.run
        self.attempt = attempt
        self.settings = settings
        self.log = Log(before, attempt)
        self.writer = CheckpointWriter(before, attempt, settings.keep, make_durable, settings.branch_steps)
        self.followers = followers
        self.snapshots = Snapshots(before.run, attempt, self.writer, followers, {})
        self._window = WindowSaver(attempt, self.writer, followers, {}, ())
        self.state = TrackedState({})
        self._saved_at = 0.0
        self._flush_until = 0
        #: As of the newest checkpoint. It is replaced and never changed, since the heartbeat's thread reads it.
        self.last_rows: dict[str, int] = {}

    @property
    def captured(self) -> Packed | None:
        """The last capture. The next one overwrites its tensors."""
        return self.state.captured

    def track(self, objects: Mapping[str, Any], in_snapshots: Sequence[str], total: int, ignore: Sequence[str]) -> None:
        kept = kept_of(objects, in_snapshots)
        given = {**objects, GENERATORS: GlobalGenerators(cuda=self.settings.cuda)}
        if plain := {name: value for name, value in kept.items() if is_plain(value)}:
            given[PLAIN_WEIGHTS] = PlainWeights(plain)
        self.use(TrackedState(given, ignore), kept, total)

    def use(self, state: TrackedState, kept: Mapping[str, Any], total: int) -> None:
        """`kept` is what snapshots hold."""
        self.state = state
        # What cannot be saved is refused now, and not at the first checkpoint.
        self.writer.frozen = Frozen(self._run, self.capture())
        self.writer.notes = {"adapters": adapters} if (adapters := adapters_in(kept)) else {}
        self.snapshots = Snapshots(self._run, self.attempt, self.writer, self.followers, kept)
        self._window = WindowSaver(self.attempt, self.writer, self.followers, kept, self.settings.window(total))

    def begin(self, resume: Checkpoint | None) -> list[str]:
        """Returns the paths of what did not come back as it was saved."""
        lost = []
        if resume is None:
            self.log.close_row(0)
        else:
            assert self.captured is not None
            assert self.writer.frozen is not None
            self.writer.frozen.add(resume.frozen)
            lost = self.state.restore(state_to_restore(resume, self.captured, 1 + len(self.followers.links)))
            self.snapshots.restore(resume.about)
            self.last_rows = resume.about.get("last_rows", {})
            self.log.exact.open, self.log.exact.last = {}, resume.about["last"]
            self.log.media.open = {}
            if self.out_of_patience:
                self.snapshots.waited = 0  # A fork of a run that patience ended.
        self.writer.note_emptied_attempts()
        self._saved_at = time.monotonic()
        return lost

    def end_step(self, step: int) -> None:
        """Take the snapshots that this step is due, and close its row."""
        goal = self.settings.goal
        if goal is not None and goal.metric in self.log.exact.open:
            self.snapshots.update_best(goal, float(self.log.exact.open[goal.metric]), step)
        if step in self._window.steps:
            self._window.save(step)
        self.log.close_row(step)
        if step <= self._flush_until:
            self.log.flush()

    @property
    def out_of_patience(self) -> bool:
        return self.snapshots.waited >= (self.settings.patience or math.inf)

    def is_due(self, step: int, total: int, now: float) -> bool:
        """One that goes by the clock is put off while the last is still being written, rather than hold training up."""
        every, unsaved = self.settings.every, now - self._saved_at
        if (isinstance(every, int) and step % every == 0) or step in self.settings.branch_steps:
            return True
        is_time = (type(every) is float and unsaved >= every) or (step == total - 1 and unsaved >= WORTH_SAVING_SECONDS)
        return is_time and not self.writer.is_busy

    def capture(self) -> Packed:
        """This process's own state."""
        self.writer.wait_for_checkpoint()
        return self.state.capture()

    def take(self, step: int) -> Taken:
        """The state of all ranks at this boundary."""
        self.writer.wait_for_checkpoint()
        others = self.followers.take("state", self.attempt.checkpoint(step).path)
        return Taken(self.capture(), others)

    def take_last(self, step: int, *, final: bool) -> Taken:
        """The state of all ranks as they left the loop."""
        assert self.captured is not None
        path = self.attempt.checkpoint(step, final=final).path
        return Taken(self.captured, self.followers.take("end", path, described=final))

    def save(self, step: int, state: Taken, journal: int, *, final: bool = False) -> None:
        """The checkpoint is written in the background. `journal` is how many entries that has."""
        self.log.flush()
        self.last_rows = self.last_rows | self.log.last_rows()
        about = self.snapshots.commit() | {"last": dict(self.log.exact.last)}
        if not final:  # The outcome has these, and the final file's bytes depend on the state alone.
            about |= {"last_rows": self.last_rows, "journal": journal}
        self.writer.write(self.attempt.checkpoint(step, final=final), state, about)
        self._saved_at, self._flush_until = time.monotonic(), step + FLUSHED_STEPS

    def bytes_needed(self) -> int:
        """The least that one more checkpoint takes."""
        if self.writer.size is not None or self.captured is None:
            return self.writer.size or 0
        return sum(tensor.nbytes for tensor in self.captured.tensors.values())

    def close(self) -> None:
        self.followers.are_doubtful = True
        self.writer.close()
        self.log.close()
