"""How far a resume has come in reading batches again: a bar in a terminal, and a line now and then in a log."""

import random
import sys
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

#: A replay that is over sooner shows nothing.
QUIET_SECONDS = 1.0
BAR_SECONDS = 0.1
LINE_SECONDS = 30.0

_DOING = "Reading batches again to resume"


class Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._due = time.monotonic() + QUIET_SECONDS
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def advance(self) -> None:
        self._done += 1
        if (now := time.monotonic()) < self._due:
            return
        if sys.stderr.isatty():
            self._due = now + BAR_SECONDS
            drawn = random.getstate()  # Rich draws from it, and so may the source.
            self._draw()
            random.setstate(drawn)
        else:
            self._due = now + LINE_SECONDS
            print(f"{_DOING}: {self._done:,} of {self._total:,}", file=sys.stderr, flush=True)

    def _draw(self) -> None:
        if self._bar is None:
            import rich.progress  # Few runs ever draw a bar, and the import would slow the start of them all.
            from rich.console import Console

            self._bar = rich.progress.Progress(
                console=Console(stderr=True), auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(_DOING, total=self._total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done, refresh=True)
