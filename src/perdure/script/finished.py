"""The run of a script that is started again after it has finished. It writes nothing."""

import contextlib
from collections.abc import Generator, Mapping
from typing import Any

from perdure.errors import BadInput, Damaged
from perdure.formatting import listing, printable
from perdure.script.work import device
from perdure.store.history import History
from perdure.store.layout import RunFolder
from perdure.store.media import Entry
from perdure.store.records import Spec
from perdure.training.checkpoint.resume import Checkpoint
from perdure.training.found.state import OTHER_EXIT, FoundState
from perdure.training.loop import CALLED_TWICE
from perdure.training.media.entries import entries_of
from perdure.training.run import Run
from perdure.training.state.digest import state_digest
from perdure.worker.output import note


class FinishedRun(Run[Any]):
    def __init__(self, spec: Spec, folder: RunFolder, final: Checkpoint, warnings: list[str]) -> None:
        self._describe(spec.identity, device(), folder.output)
        self._name = printable(spec.name)
        self._warnings = warnings
        #: What has been logged before the loop, in case the data has changed and the run must train from scratch.
        self.first_row: dict[str, Any] = {}
        self.first_media: dict[str, Entry] = {}
        self._final: Checkpoint | None = final
        #: The state that it puts back. Only doing the last steps again can reach a `return` inside the loop.
        self._start = _before(final, folder) if final.state.tree.get(OTHER_EXIT) else final

    @property
    def config(self) -> Any:
        return {}

    def _steps_done(self) -> int:
        return self._start.step if self._start else 0

    def _steps_with(self, total: int, state: FoundState) -> Generator[int, None, None]:
        final, self._final = self._final, None
        if final is None:
            raise BadInput(CALLED_TWICE)
        again = range(self._steps_done() + 1, final.step + 1)
        repeats = f"repeats steps {again.start} to {final.step}, to exit its loop in the same way as before"
        note(
            f"perdure: {self._name} has already finished, at step {final.step}, so the script "
            f"{repeats if again else 'continues after its loop'}. Set PERDURE_FORCE=1 to train from scratch"
        )
        for warning in self._warnings:  # What could not be saved is missing after the loop too.
            note(printable(f"perdure: warning: {warning}"))
        state.capture()
        if self._start and (lost := state.restore(self._start.state)):
            note(f"perdure: warning: {listing(lost, 4)} was not restored as it was saved")
        try:
            yield from again
        finally:
            if again and state_digest(state.capture()) != state_digest(final.state):
                note(
                    "perdure: warning: the repeated steps ended in a different state than the first time. Use perdure "
                    "verify to find the cause"
                )

    def log(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        if self._final is not None:
            self.first_row |= {**(mapping or {}), **values}

    def log_media(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        if self._final is not None:
            values = {name: value for name, value in {**(mapping or {}), **values}.items() if name != "step"}
            self.first_media |= entries_of(values, {})

    def log_system(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Its rows are complete."""


def _before(final: Checkpoint, folder: RunFolder) -> Checkpoint | None:
    for file in reversed(History(folder).resumable()):
        if file.step < final.step:
            with contextlib.suppress(Damaged):
                return Checkpoint.read(file)
    return None
