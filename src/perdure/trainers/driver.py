"""What is the same for every trainer: the boundary between two steps, the rows, and the ways in which a run ends.

The boundary lies just after the fetch of a step's first batch. Validation, plateau schedulers and the hooks of an
epoch's end and beginning have run by then, and a resume can tell whether it has come to the same batch.
"""

import abc
import contextlib
import numbers
import re
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from perdure.errors import BadInput, Diverged
from perdure.script.api import current_run
from perdure.script.process import ScriptProcess
from perdure.trainers.epoch import Epoch
from perdure.trainers.state import Parts, TrainerState
from perdure.training.loop import Loop
from perdure.training.run import Run
from perdure.training.stream import draws
from perdure.training.stream.hashes import batch_hash

T = TypeVar("T")

#: The number of steps of a trainer that cannot tell how many it will take.
UNKNOWN_STEPS = 10**9
#: What `ignore` takes for the comparison of batches.
BATCHES = "batches"

#: The times, rates and sizes that the libraries log, which cannot be exact.
_MEASURED = re.compile(
    r"_runtime$|_per_sec(ond)?$|_mem_|_preparation_time$|^DeviceStatsMonitor|^(train|validate)/time$"
)
_ABSENT = object()


class Stop(BaseException):
    """Leaves the trainer's loop, because the run has no further step. Users' handlers let it pass."""


def refuse(what: str, fix: str) -> None:
    raise BadInput(f"perdure.fit cannot resume exactly with {what}. {fix}.")


class Driver(abc.ABC):
    """Its life is `begin`, then `open_epoch`, `fetch` and `boundary` as the trainer goes along, all inside `drive`."""

    def __init__(self, trainer: Any, package: str, ignore: list[str], script: ScriptProcess | None) -> None:
        self.trainer = trainer
        self.package = package
        self.epoch = Epoch()
        self.state: TrainerState | None = None
        #: The step under way.
        self.step = 0
        #: Whether the trainer has returned, in this process or an earlier one, and what it returned.
        self.has_returned = False
        self.result: Any = None
        #: The batch at the boundary. After a resume, the trainer continues with it.
        self.batch: Any = None
        self._ignore = ignore
        self._script = script
        self._run: Run[Any] | None = None
        self._steps: Generator[int, None, None] | None = None
        self._has_stopped = False
        self._set_up_places: list[bytes] = []
        self._row: dict[str, Any] = {}
        self._is_measured: dict[str, bool] = {}
        self._patches = contextlib.ExitStack()

    @abc.abstractmethod
    def notes(self) -> dict[str, Any]:
        """What the library keeps in a form that cannot be saved, as plain values."""

    @abc.abstractmethod
    def read_notes(self, notes: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def make_iterator(self, *, is_first: bool) -> None:
        """Create the training loader's iterator for a replay. `is_first` if it replaces the one from the setup."""

    @abc.abstractmethod
    def fetch_again(self, is_last: bool) -> Any:
        """What `fetch` was given, for a replay."""

    def patch(self, target: object, name: str, replacement: Callable[..., Any]) -> None:
        """While the trainer trains. `replacement` is given the original, and then the call's arguments."""
        original, own = getattr(target, name), vars(target).get(name, _ABSENT)

        def patched(*arguments: Any, **keywords: Any) -> Any:  # A lambda's code would count as part of the setup.
            return replacement(original, *arguments, **keywords)

        vars(target)[name] = patched
        if own is _ABSENT:
            self._patches.callback(vars(target).pop, name, None)
        else:
            self._patches.callback(vars(target).__setitem__, name, own)

    def drive(self, train: Callable[[], Any]) -> Any:
        with self._patches:
            self._run = current_run()
            try:
                if self._run.world_size > 1:
                    refuse("several processes", 'Remove "processes" from [resources], or write the loop with run.steps')
                with contextlib.suppress(Stop):
                    self.result = train()
                self._end()
            except Diverged:
                if self._steps is not None:
                    self._close_row()
                    self._steps.close()
                raise
            except BaseException as error:
                if self._loop is not None:
                    self._loop.abandon(error)  # Even if the script catches it, the run is not done.
                raise
        return self.result

    @property
    def _loop(self) -> Loop | None:
        """None for a script that has already finished."""
        return vars(self._run).get("_loop")

    def begin(self, parts: Parts, total: float) -> None:
        """Before the first fetch. After a resume, `batch` is the trainer's next batch."""
        run, self._set_up_places = current_run(), draws.places()
        self.state = state = TrainerState(parts, self._ignore, self, cuda=run.device.type == "cuda")
        self._run = run = self._script.run_for(state) if self._script else run
        self.epoch.data, self.epoch.is_from_set_up = state.take_data(), True
        self._close_row()
        total = max(total if 0 < total < UNKNOWN_STEPS else UNKNOWN_STEPS, run._steps_done() + 1)  # noqa: SLF001
        self._steps = run._steps_with(int(total), state)  # noqa: SLF001
        self._next()

    def open_epoch(self) -> None:
        """Just before the trainer makes the loader's iterator."""
        self.epoch = Epoch(self.state.take_data() if self.state else None)

    def fetch(self, take: Callable[[], T]) -> T:
        assert self.state is not None
        return self.epoch.fetch(take, self.state.generators)

    def boundary(self, batch: Any) -> None:
        """A step has ended, and this is the next one's first batch."""
        loop = self._loop
        assert loop is not None
        if loop.total == loop.step:
            loop.total += 1  # A callback has made the trainer take more steps than it said.
        self.batch = batch
        self._close_row()
        self._next()
        self.batch = None

    def _next(self) -> None:
        assert self._steps is not None
        try:
            self.step = next(self._steps)
        except StopIteration:
            self._has_stopped = True
            raise Stop from None

    def _end(self) -> None:
        self._close_row()
        if self.has_returned:
            assert self.state is not None
            self.state.restore_again()  # The hooks of the trainer's teardown have run a second time.
        elif self._steps is not None and not self._has_stopped:
            assert self._loop is not None
            self.has_returned, self._loop.total = True, self._loop.step
            next(self._steps, None)

    def log(self, values: Mapping[str, Any]) -> None:
        """The last value of each name in a step is kept."""
        self._row.update(values)

    def _close_row(self) -> None:
        if not self._row:
            return
        assert self._run is not None
        row, self._row = self._row, {}
        exact: dict[str, Any] = {}
        measured: dict[str, Any] = {}
        for name, value in row.items():
            if type(value) is float or _is_number(value):
                if name not in self._is_measured:
                    self._note_metric(name)
                (measured if self._is_measured[name] else exact)[name] = value
        exact.pop("step", None)
        self._run.log(exact)
        if measured:
            self._run.log_system(measured)

    def _note_metric(self, name: str) -> None:
        self._is_measured[name] = bool(_MEASURED.search(name))
        if self.state is not None and self._loop is not None and self.state.clocks.reach(name):
            self.state.clocks.keys.add(name)
            self._loop.exactness.findings.set_timed(self.state.clocks.keys)

    def write(self) -> dict[str, Any]:
        return {
            "library": self.notes(),
            "epoch": None if self.has_returned else dict(vars(self.epoch)),
            "batch": batch_hash(self.batch, 0, waits=True),
            "result": self.result,
        }

    def read(self, notes: dict[str, Any]) -> None:
        self.read_notes(notes["library"])
        self.has_returned, self.result = notes["epoch"] is None, notes["result"]

    def resume(self, notes: dict[str, Any]) -> None:
        assert self.state is not None
        self.read(notes)
        if self._loop is None:
            return
        if self.has_returned:
            raise BadInput(
                "The trainer had already finished at this step, so it cannot continue. Fork the run at an earlier step."
            )
        made, epoch = self.epoch, Epoch(**notes["epoch"])
        assert epoch.data is not None
        self.state.put_data(epoch.data)

        def make_iterator() -> None:
            # The one that setup has made will do for the first epoch, unless the script seeds no generator.
            if not (epoch.is_from_set_up and made.began_like(epoch, self._set_up_places)):
                self.make_iterator(is_first=epoch.is_from_set_up)

        self.epoch, self.batch = epoch, epoch.replay(make_iterator, self.fetch_again, self.state.generators)
        if batch_hash(self.batch, 0, waits=True) != notes["batch"]:
            self._on_other_batch(self._loop)

    def _on_other_batch(self, loop: Loop) -> None:
        assert self.state is not None
        found = f"the loader returned a different batch for step {loop.step + 1} than the first time"
        is_fork = loop.step in loop.steering.eras_ends
        is_wanted = is_fork or self.state.accepts_other_data or BATCHES in self._ignore
        if self.batch is None or not is_wanted:
            raise BadInput(
                f"To resume, Perdure read this epoch's batches again, but {found}. Either the data has changed, or "
                "the loader uses an unseeded random generator. Undo the change, or seed the generator and train from "
                f'scratch with --force. To continue with different batches, pass ignore="{BATCHES}" to perdure.fit.'
            )
        loop.exactness.findings.add(f"at the resume from step {loop.step}, {found}", differs=not is_fork)


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, numbers.Real) or (
        isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf"
    )
