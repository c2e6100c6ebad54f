"""How long a run had trained by each step. Rows hold no times, since they are exact."""

import contextlib
import json

from perdure.store import layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.store.metrics import read_lines
from perdure.store.records import Heartbeat

#: The least gap between two notes: in seconds, and as a fraction of the attempt's age. A week takes 550 notes.
MIN_GAP, GAP_SHARE = 2.0, 0.02


class Clock:
    def __init__(self, attempt: AttemptFolder) -> None:
        self._path = attempt / layout.CLOCK
        self._due = MIN_GAP

    def note(self, beat: Heartbeat) -> None:
        if beat.seconds >= self._due:
            self._due = beat.seconds + max(MIN_GAP, GAP_SHARE * beat.seconds)
            with contextlib.suppress(OSError), self._path.open("a") as file:
                file.write(json.dumps({"step": beat.step, "seconds": beat.seconds}) + "\n")


def read_times(history: History) -> list[tuple[float, float]]:
    """Pairs of step and seconds, to interpolate between. Steps that were trained again count once."""
    times: list[tuple[float, float]] = [(0, 0)]
    for segment in history.segments:
        ending, before = segment.attempt.outcome() or segment.attempt.heartbeat(), times[-1][1]
        noted = [(row["step"], row.get("seconds", 0)) for row in read_lines(segment.attempt / layout.CLOCK)]
        for step, seconds in noted + ([(ending.step, ending.seconds)] if ending else []):
            last_step, last_seconds = times[-1]
            if last_step < (kept := min(step, segment.last)):
                share = (kept - last_step) / (step - last_step)
                times.append((kept, round(last_seconds + share * (before + seconds - last_seconds), 3)))
    return times
