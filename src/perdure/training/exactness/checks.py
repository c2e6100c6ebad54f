"""When each check runs in the life of a loop. None of them ever fails a run."""

import contextlib
import functools
import io
import math
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from perdure.formatting import listing
from perdure.store.layout import AttemptFolder
from perdure.training.checkpoint.saver import Saver
from perdure.training.code import nested_code
from perdure.training.exactness import messages, statements
from perdure.training.exactness.bytecode import Instruction, program_of
from perdure.training.exactness.carried import CarriedState
from perdure.training.exactness.findings import Findings
from perdure.training.exactness.frames import Call, is_generator, locals_of, user_frames
from perdure.training.exactness.rows import RowComparison
from perdure.training.exactness.scope import Scope
from perdure.training.state import objects
from perdure.training.state.graph import MAX_OBJECTS
from perdure.training.steering import Steering
from perdure.training.stream.endless import Stream, listen

#: Looks at the loop's variables may take this long, and this share of the loop's time.
FREE_SECONDS = 0.25
SHARE = 0.01

_TORCH_SETTINGS: dict[str, Callable[[], object]] = {
    "torch.set_default_dtype": torch.get_default_dtype,
    "torch.set_float32_matmul_precision": torch.get_float32_matmul_precision,
    "torch.set_num_threads": torch.get_num_threads,
    "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
}
#: Classes with a state dict that does not bring back the same batches.
_INEXACT = {
    "torchdata.stateful_dataloader": "a StatefulDataLoader, which draws different random numbers after a resume",
    "datasets.iterable_dataset": "a streaming dataset, whose state_dict leaves out its shuffle buffer",
}


@dataclass(frozen=True)
class Earlier:
    """The attempt that wrote the checkpoint from which this one continues."""

    attempt: AttemptFolder
    #: Whether the code has been edited since.
    edited: bool


class ExactnessChecks:
    def __init__(self, findings: Findings, steering: Steering, saver: Saver, earlier: Earlier | None) -> None:
        self.findings = findings
        self.earlier = earlier
        self._steering = steering
        self._saver = saver
        #: `look` has nothing to do before this step.
        self.due: float = math.inf
        self._carried: CarriedState | None = None
        self._scope: Scope | None = None
        self._comparison: RowComparison | None = None
        #: The frame of the `for` statement, and that statement's instruction.
        self._statement: tuple[Call, Instruction] | None = None
        self._first = self._total = self._looked = 0
        self._began = self._spent = 0.0
        self._torch_settings: dict[str, object] = {}
        self._sets: dict[str, int] = {}
        self._unclean_exit: str | None = None
        #: The place of the exception that ended the loop, if one did.
        self.raised_at: str | None = None

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._carried = None
            self.findings.add(
                f"the check for unsaved state failed ({error!r:.120}). Use perdure verify to check that the run "
                "resumes exactly"
            )

    def use_found_state(self, scope: Scope, timed: Collection[str]) -> None:
        """Under `perdure.loop`, whatever the loop carries is saved. `timed` are the metrics that depend on a clock."""
        self._scope = scope
        self.findings.set_timed(timed)

    def begin(self, step: int, total: int, lost: list[str]) -> None:
        """At the boundary before this attempt's first step. `lost` is what its restore did not bring back."""
        self._first, self._looked, self._total = step, step, total
        self.on_lost(lost)
        if self.earlier is not None:
            last_step = self._steering.last_step_shared_with(self.earlier.attempt)
            self._comparison = RowComparison(
                self.earlier.attempt, step, self.findings, last_step, edited=self.earlier.edited
            )
            self._saver.log.exact.on_flush = self._comparison.compare
            self.findings.write()
        with self._never_failing():
            self._check_given()
            self._sets = self._saver.state.sets
            self._watch_frames()
            self._torch_settings = _torch_settings()
        self.due, self._began = step + 1, time.monotonic()

    def on_lost(self, paths: list[str], rank: int = 0) -> None:
        if paths:
            names = [messages.dotted(path) for path in paths]
            of_rank = f" on rank {rank}" if rank else ""
            text = f"the resume from step {self._first} did not restore {listing(names, 4)}{of_rank} as it was saved"
            self.findings.add(text, names[0], differs=True)

    def _check_given(self) -> None:
        origins = self._saver.state.origins
        for origin in (group.root for group in origins.groups):
            for package, what in _INEXACT.items():
                if objects.comes_from(type(origin.value), [package]):
                    name = messages.dotted(origin.path)
                    self.findings.add(f'"{name}" is {what}. Use perdure.Stream({name}) for an exact resume', name)
        for origin in origins.by_id.values():
            if type(origin.value) is Stream:
                listen(origin.value, functools.partial(_report_source, self.findings, origin.path))
        if origins.cut_at is not None:
            name = messages.dotted(origins.cut_at)
            text = (
                f'"{name}" refers to more than {MAX_OBJECTS:,} objects, and changes in those past that limit are not '
                "saved"
            )
            self.findings.add(f"{text}. Keep large data in tensors or arrays", name)

    def _watch_frames(self) -> None:
        found = self._scope
        frames, users = user_frames(sys._getframe(), found.users.package if found else None)  # noqa: SLF001
        for frame in frames:
            if wrapper := statements.counting_wrapper(frame):
                self.findings.add(messages.of_wrapper(*wrapper, is_found=bool(found)), wrapper[0])
            if not is_generator(frame):
                if collector := statements.collector(frame, through_generator=frame is not frames[0]):
                    self.findings.add(messages.of_collector(*collector, is_found=bool(found)), collector[0])
                self._statement = Call.of(frame), statements.current_instruction(frame)
                break
        if found:
            return
        for name, value in (pair for frame in frames for pair in locals_of(frame).items()):
            if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter) and _is_output(value):
                self.findings.add(messages.of_open_file(name, value.name, getattr(value, "mode", "w")), name)
        also = {messages.CONFIG: self._steering.config}
        self._carried = CarriedState(frames, users, self._saver.state.origins, ignore=self.findings.ignored, also=also)
        self._scope = self._carried.scope

    def look(self, step: int) -> None:
        """Check for unsaved state. Called after 1, 2, 4, 8 ... steps, before each checkpoint, and in the last two."""
        if step == self._looked:
            return
        began, done = time.monotonic(), step - self._first
        follows_a_look, wants_next_step = self._looked == step - 1, False
        if self._spent <= FREE_SECONDS + SHARE * (began - self._began):
            self._looked = step
            with self._never_failing():
                self._check_torch_settings()
                if self._carried is not None:
                    for found in self._carried.look(follows_a_look=follows_a_look, is_last=step == self._total):
                        is_given = self._saver.state.origins.covers(found.value)
                        self.findings.add(messages.of_variable(found, is_given=is_given), found.name)
                    wants_next_step = self._carried.wants_next_step and (not follows_a_look or done < 64)
            self._spent += time.monotonic() - began
        doubled = self._first + (1 << done.bit_length())
        self.due = step + 1 if wants_next_step or step >= self._total - 1 else min(doubled, self._total - 1)

    def _check_torch_settings(self) -> None:
        if torch.backends.cudnn.benchmark:
            text = (
                "torch.backends.cudnn.benchmark is on, so a resume on a GPU may choose different kernels and give "
                "different results. Turn it off"
            )
            self.findings.add(text, "cudnn.benchmark")
        for name, value in _torch_settings().items():
            if self._torch_settings.get(name, value) != value:
                self.findings.add(
                    f"the loop calls {name}, and a resume would not restore that setting. Call it before the loop", name
                )

    def on_capture(self) -> None:
        """Report the problems that the last capture of the state found."""
        state = self._saver.state
        for problem in state.left_out:
            self.findings.add(messages.of_left_out(problem), messages.dotted(problem.path))
        changed = [path for path, items in state.sets.items() if self._sets.get(path, 0) not in (items, -1)]
        if changed and self._scope is not None:
            self._sets = self._sets | dict.fromkeys(changed, -1)  # No hash is -1, so each is judged once.
            with self._never_failing():
                self._check_sets(changed, self._scope)
        self.findings.write()

    def _check_sets(self, paths: list[str], scope: Scope) -> None:
        by_path = self._saver.state.origins.by_path
        called = [program_of(each).instructions for code in scope.functions for each in nested_code(code)]
        instructions = [each for some in (scope.instructions, *called) for each in some]
        for path in paths[:100]:
            names = {path.rpartition("/")[2], scope.names.get(id(by_path[path].value), "") if path in by_path else ""}
            if use := statements.use_of_order(instructions, names):
                name = messages.dotted(path)
                text = (
                    f'"{name}" is a set whose order is used at {use.place}, and the order may be different after a '
                    "resume"
                )
                self.findings.add(f"{text}. Use sorted({name.rpartition('.')[2]}), a list or a dict", name)

    def on_early_end(self, step: int) -> None:
        """Called when the loop has dropped its iterator early, or the function has returned without exhausting it."""
        if self._comparison is not None:
            self._comparison.limit = step - 1  # An exception may have cut this step's row short.
        if self._statement is None:
            return
        (call, boundary), where = self._statement, f"at step {step} of {self._total}"
        at = statements.current_instruction(frame) if (frame := call.frame()) else None
        if at is None or at.operation.startswith("RETURN"):
            self._unclean_exit = (
                f"the loop ({boundary.place}) exited {where} while a variable still referred to its iterator, so "
                "Perdure recorded the state at the end of the function as the final state. Loop directly over "
                "run.steps(...) or perdure.loop(...), without storing it in a variable"
            )
        elif boundary.operation == "FOR_ITER" and not statements.is_clean_exit(at, boundary):
            self.raised_at = at.place
            self._unclean_exit = (
                f"an exception from {at.place} ended the loop {where}, and the function caught it, so the run counts "
                "as done. Do not catch the exception if the run should be retried. To stop early on purpose, use break"
            )

    def on_return(self) -> None:
        """The function has returned, and so has caught whatever ended its loop."""
        if self._unclean_exit is not None:
            self.findings.add(self._unclean_exit)
        if self.raised_at is not None:
            self.on_capture()

    def end(self) -> None:
        """Drop the references to the loop's variables, and write the findings."""
        self._carried, self._scope, self._statement, self.due = None, None, None, math.inf
        if self._comparison is not None:
            self._comparison.close()
        self.findings.finish_writing()


def _report_source(findings: Findings, stream: str, problem: str, part: str, differs: bool) -> None:
    name = messages.dotted(f"{stream}/{part}" if part else stream)
    findings.add(f'{"" if part else "the source of "}"{name}" {problem}', name, differs=differs)


def _is_output(file: Any) -> bool:
    """Logs are not meant to be exact."""
    path = getattr(file, "name", None)
    is_named = isinstance(path, str) and os.path.isfile(path) and not path.endswith(".log")
    return is_named and not file.closed and file.writable()


def _torch_settings() -> dict[str, object]:
    settings = {}
    for name, read in _TORCH_SETTINGS.items():
        with contextlib.suppress(RuntimeError):  # Torch refuses to give a precision that was set in two ways.
            settings[name] = read()
    return settings
