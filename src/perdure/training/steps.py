"""What `run.steps` and `perdure.loop` hand to the user's `for` statement."""

import sys
from collections.abc import Callable, Generator, Iterator

from perdure.errors import BadInput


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
        # Only `list` and similar calls ask for the iterator and then the length within one instruction.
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
            raise BadInput(
                "The steps of a run can be looped over only once. Put all the phases of training in one loop."
            )
        return self._steps


def _callers_place() -> tuple[int, int]:
    frame = sys._getframe(2)  # noqa: SLF001
    return id(frame.f_code), frame.f_lasti
