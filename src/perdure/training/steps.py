"""What `run.steps` returns, and the mistakes that can be seen in how it is called."""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from perdure.errors import BadInput
from perdure.training.snapshots import MODEL
from perdure.training.state import TrackedState
from perdure.training.update import Updater

LISTED = "list(run.steps(...)) uses up the steps, and records the state, before any is trained. Loop over it directly"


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
    frame = sys._getframe(2)
    return id(frame.f_code), frame.f_lasti


def doubts(objects: Mapping[str, Any], state: TrackedState, *, wants_best: bool) -> list[str]:
    """Likely mistakes in what was given to `run.steps`."""
    found = []
    for name, value in objects.items():
        if isinstance(value, LRScheduler | Updater) and not state.tracks(value.optimizer):
            found.append(f'run.steps was given "{name}" but not its optimizer, so a resume may not be exact')
    if wants_best and any(isinstance(value, torch.nn.Module) for value in objects.values()):
        found.append(f'run.steps was given no state named "{MODEL}", so the best weights are not kept')
    return found
