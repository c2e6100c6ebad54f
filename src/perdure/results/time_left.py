"""How long a campaign still takes, from each run's steps and the time that a step takes."""

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from perdure.config.values import KeyPath, Values, canonical, flatten, lookup
from perdure.results.record import RunRecord, is_finished, stored
from perdure.store.records import State

_LENGTH = re.compile(r"step|epoch|iter|update|round|episode|frame|token", re.I)


@dataclass
class Effort:
    """What is known of one run's work."""

    config: Values
    step: int = 0
    #: The length of its loop, once that has begun.
    steps: int | None = None
    step_seconds: float | None = None
    seconds: float = 0.0
    is_finished: bool = False
    #: False for a run that has failed or is paused, which nothing waits for.
    is_wanted: bool = True

    def __post_init__(self) -> None:
        self.group = canonical(self.config)


def effort_of(run: RunRecord) -> Effort:
    is_wanted = run.state not in (State.FAILED, State.PAUSED)
    return Effort(run.config, run.step, run.steps, stored(run).step_seconds, run.seconds, is_finished(run), is_wanted)


def seconds_left_of(runs: Sequence[RunRecord]) -> float | None:
    """The time left if as many runs train at a time as now. None if no run is training."""
    running = sum(run.state == State.RUNNING for run in runs)
    return seconds_left([effort_of(run) for run in runs], running) if running else None


def seconds_left(efforts: list[Effort], at_once: int) -> float | None:
    """None while nothing has been measured. It leaves out the evaluations that have not begun."""
    forecast = _Forecast(efforts)
    each = [forecast.left(effort) for effort in efforts if effort.is_wanted and not effort.is_finished]
    known = [seconds for seconds in each if seconds is not None]
    if not known:
        return None
    return max(statistics.fmean(known) * len(each) / max(1, at_once), *known)


class _Forecast:
    """A run that has not begun is taken to be like the others of its config, or else like all the others."""

    def __init__(self, efforts: list[Effort]) -> None:
        looping = [each for each in efforts if each.steps]
        timed = [(each, each.step_seconds) for each in efforts if each.step_seconds]
        self._lengths = _Means((each.group, each.steps or 0) for each in looping)
        self._rates = _Means((each.group, rate) for each, rate in timed)
        self._set_up = _Means((each.group, max(0, each.seconds - each.step * rate)) for each, rate in timed)
        self._wholes = _Means((each.group, each.seconds) for each in efforts if each.is_finished)
        self._field = _field_of_the_length(list({each.group: each for each in looping}.values()))

    def left(self, effort: Effort) -> float | None:
        steps, rate = effort.steps or self._length(effort), effort.step_seconds or self._rates.of(effort.group)
        if steps and rate:
            set_up = 0 if effort.step_seconds else min(self._set_up.of(effort.group) or 0, steps * rate + 60)
            return max(0, steps - effort.step) * rate + set_up
        whole = self._wholes.of(effort.group)
        return whole - effort.seconds if whole is not None and whole > effort.seconds else None

    def _length(self, effort: Effort) -> float | None:
        if effort.group not in self._lengths.by_group and self._field is not None:
            path, factor = self._field
            if isinstance(value := lookup(effort.config, path), int | float):
                return value * factor
        return self._lengths.of(effort.group)


class _Means:
    def __init__(self, values: Iterable[tuple[str, float]]) -> None:
        groups: dict[str, list[float]] = {}
        for group, value in values:
            groups.setdefault(group, []).append(value)
        self.by_group = {group: statistics.fmean(each) for group, each in groups.items()}
        self._overall = statistics.fmean(self.by_group.values()) if groups else None

    def of(self, group: str) -> float | None:
        return self.by_group.get(group, self._overall)


def _field_of_the_length(known: list[Effort]) -> tuple[KeyPath, float] | None:
    """The config value, such as `steps` or `epochs`, that the lengths so far are in proportion to, and the factor."""
    found = []
    for path, first in flatten(known[0].config) if known else ():
        values = [lookup(each.config, path) for each in known]
        if all(type(value) is int and value > 0 for value in values):
            factors = [(each.steps or 0) / value for each, value in zip(known, values, strict=True)]
            is_named, varies = bool(_LENGTH.search(path[-1])), len(set(values)) > 1
            is_whole = (known[0].steps or 0) % first == 0
            if max(factors) <= 1.05 * min(factors) and (varies or factors[0] == 1 or (is_named and is_whole)):
                found.append(((varies, is_named, factors[0] == 1, -len(path[-1])), path, factors[0]))
    return max(found)[1:] if found else None
