"""What a driver shows while it works: bars in a terminal, and plain lines in a pipe. All of it on standard error."""

import contextlib
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from perdure.formatting import duration, printable
from perdure.results.time_left import Effort, seconds_left
from perdure.store.records import Outcome, State

#: How often a pipe is told how far the active runs are.
PLAIN_SECONDS = 30.0

_STYLES = {
    "done": "green",
    "failed": "red",
    "diverged": "magenta",
    "warning": "yellow",
    "interrupted": "yellow",
    "cooling": "yellow",
}


@dataclass(frozen=True)
class Bar:
    name: str
    first: int
    step: int
    steps: int | None
    unit: str = "step"
    seconds: float = 0.0
    step_seconds: float | None = None


class Progress:
    def __init__(self, *, bars: bool, quiet: bool = False) -> None:
        self._quiet = quiet
        self._warned: set[str] = set()
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._bars = bars and sys.stderr.isatty() and not self._console.is_dumb_terminal
        self._total = self._settled = self._failed = 0
        self._efforts: dict[str, Effort] = {}
        #: False if results decide how much is still to be trained.
        self.can_foresee = True
        #: The time left, and when to work it out again.
        self._left: tuple[float | None, float] = None, 0.0
        self._began = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def begin(self, total: int, finished: int, efforts: dict[str, Effort] | None = None) -> None:
        """`efforts` has what is known of the runs, by name."""
        self._total, self._settled, self._efforts = total, finished, efforts or {}
        self._began = self._shown = time.monotonic()
        if self._bars:
            self._live.start()

    def add(self, runs: int) -> None:
        """The plan has grown."""
        self._total += runs

    def say(self, text: str | Text) -> None:
        # A closed terminal or a full disk must not stop the campaign.
        with contextlib.suppress(OSError):
            if self._bars:
                self._console.print(Text(printable(text)) if isinstance(text, str) else text, soft_wrap=True)
            elif not self._quiet:
                print(printable(str(text)), file=sys.stderr, flush=True)

    def event(self, what: str, name: str, detail: str = "") -> None:
        line = Text.assemble((f"{what:<12}", _STYLES.get(what, "")), printable(name))
        self.say(line + Text(f"  {printable(detail)}", "dim") if detail else line)

    def disk_is_full(self, folder: Path) -> None:
        self.say(f"The disk or the quota is full at {folder}. Waiting for free space; nothing is lost.")

    def warn_once(self, name: str, warnings: list[str]) -> None:
        """Show each warning once, since all runs of one function tend to have the same warnings."""
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self.event("warning", name, warning)

    def began(self, name: str, resumed: int, attempt: int, unit: str) -> None:
        if resumed:
            self.event("resumed", name, f"from {unit} {resumed}")
        elif attempt > 1 and unit == "step":
            self.event("restarted", name, f"attempt {attempt}; Perdure has no checkpoint to resume from")
        elif not self._bars:
            self.event("started", name)

    def ended(self, name: str, outcome: Outcome | None = None) -> None:
        """Leave this run out of the estimate of the time left."""
        effort = self._efforts.setdefault(name, Effort({}))
        effort.is_wanted = False
        if outcome is not None and outcome.state.finished:
            effort.step, effort.steps, effort.step_seconds = outcome.step, outcome.steps, outcome.step_seconds
            effort.seconds, effort.is_finished = outcome.seconds, True

    def _seconds_left(self, bars: list[Bar], now: float) -> float | None:
        for bar in bars:
            effort = self._efforts.setdefault(bar.name, Effort({}))
            effort.step, effort.steps, effort.is_wanted = max(bar.step, bar.first), bar.steps, True
            # An evaluation gives no rate of its own.
            timed = bar.seconds / (bar.step - bar.first) if bar.unit != "step" and bar.step > bar.first else None
            effort.seconds, effort.step_seconds = bar.seconds, bar.step_seconds or timed or effort.step_seconds
        if now >= self._left[1]:
            efforts = list(self._efforts.values())
            unknown = self._total - self._settled - sum(each.is_wanted and not each.is_finished for each in efforts)
            others = [Effort({}) for _ in range(0 if any(each.config for each in efforts) else unknown)]
            self._left = seconds_left(efforts + others, len(bars)), now + 0.5 + len(efforts) / 2000
        return self._left[0]

    def settled(self, word: str, name: str, detail: str) -> None:
        self.ended(name)
        self._settled += 1
        self._failed += word == State.FAILED
        self.event(word, name, f"{detail}  [{self._settled}/{self._total}]")

    def show(self, bars: list[Bar]) -> None:
        now = time.monotonic()
        if not self._bars and now - self._shown < PLAIN_SECONDS:
            return
        self._shown = now
        left = self._seconds_left(bars, now) if self.can_foresee else None
        parts = [f"{self._settled - self._failed}/{self._total} finished", f"{len(bars)} running"]
        parts += [f"{self._failed} failed"] if self._failed else []
        parts += [f"{duration(now - self._began)} so far"] + ([] if left is None else [f"about {duration(left)} left"])
        if not self._bars:
            for bar in bars:
                self.event("running", bar.name, f"{bar.unit} {_position(bar)}")
            self.say(", ".join(parts))
            return
        table = Table.grid(padding=(0, 2))
        for bar in bars:
            meter = ProgressBar(bar.steps or None, max(bar.step, bar.first), width=24)
            table.add_row(
                Text(_shortened(printable(bar.name), self._console.width - 42), no_wrap=True, overflow="ellipsis"),
                meter,
                _position(bar) + ("" if bar.unit == "step" else f" {bar.unit}s"),
            )
        with contextlib.suppress(OSError):
            self._live.update(Group(table, Text(", ".join(parts), "bold")), refresh=True)


def _shortened(name: str, room: int) -> str:
    """From the middle, since a name's end is what tells it from its neighbours."""
    third = max(room, 12) // 3
    return name if len(name) <= 3 * third else f"{name[: third - 1]}…{name[-2 * third :]}"


def _position(bar: Bar) -> str:
    return f"{max(bar.step, bar.first)}" + (f"/{bar.steps}" if bar.steps else "")
