"""The space of a search: for each setting, a range of numbers or a list of choices."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from perdure.config.values import KeyPath, Values, distinct, with_nones
from perdure.formatting import suggest

MAX_SETTINGS = 100
MAX_CHOICES = 10_000
MAX_INTEGER = 10**15
MAX_NUMBER = 1e100

#: How other tools name a distribution.
DISTRIBUTION = re.compile(r"(q|int_?)?log_?(uniform|normal)(_values)?|(q|int)_?uniform|q?(log)?randint")
_THEIR_KEYS = re.compile(rf"{DISTRIBUTION.pattern}|uniform|range|values|choices?|categorical")
_FORMS = 'a range such as { low = 1e-5, high = 0.1, log = true }, or a list of choices such as ["adam", "sgd"]'


@dataclass(frozen=True)
class Range:
    """A range that includes both of its ends."""

    low: float
    high: float
    log: bool
    is_integer: bool

    def at(self, share: float) -> float:
        """The value at a fraction of the range, from 0 to below 1. The two end integers are not underweighted."""
        low, high = (self.low - 0.5, self.high + 0.5) if self.is_integer else (self.low, self.high)
        if self.log:
            return self.rounded(math.exp(math.log(low) + share * (math.log(high) - math.log(low))))
        return self.rounded(low + share * (high - low))

    def rounded(self, value: float) -> float:
        """To three digits of the range's width, or in a log range of the value itself if that is smaller."""
        if self.is_integer:
            return int(min(max(round(value), self.low), self.high))
        size = min(self.high - self.low, value if self.log else math.inf)
        return float(min(max(round(value, 2 - math.floor(math.log10(size))), self.low), self.high)) + 0.0


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    def at(self, share: float) -> Any:
        return self.values[min(int(share * len(self.values)), len(self.values) - 1)]


Space = dict[KeyPath, Range | Choices]


def read_space(table: Values, where: str) -> Space:
    """Raises `ValueError`. `where` names the table."""
    space: Space = {}
    for path, written in _settings_in(table, ()):
        try:
            space[path] = _dimension(path, written)
        except ValueError as error:
            raise ValueError(f'{where} has "{".".join(path)}", but {error}') from None
    if len(space) > MAX_SETTINGS:
        raise ValueError(f"{where} has {len(space):,} keys, and the limit is {MAX_SETTINGS}")
    return space


def _settings_in(table: Values, prefix: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Flatten the space. A table with a scalar value is a range; any other table contains more keys."""
    for key, value in table.items():
        if isinstance(value, dict) and value and all(isinstance(each, dict | list) for each in value.values()):
            yield from _settings_in(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def _dimension(path: KeyPath, written: Any) -> Range | Choices:
    if len(path) > 1 and _THEIR_KEYS.fullmatch(path[-1]):
        raise ValueError(f'"{path[-2]}" itself should be {_FORMS}')
    if isinstance(written, list):
        if len(written) > MAX_CHOICES:
            raise ValueError(f"it has over {MAX_CHOICES:,} choices, which is the limit")
        return Choices(distinct(json.loads(json.dumps(with_nones(written), default=str))))
    if not isinstance(written, dict) or not written:
        raise ValueError(f"it should be {_FORMS}. A fixed value goes in [config]")
    for key in written.keys() - {"low", "high", "log"}:
        meant = {"min": "low", "max": "high"}.get(key) or key
        raise ValueError(f'a range has no "{key}". {suggest(meant, ["low", "high", "log"]).rstrip(".")}')
    low, high, log = written.get("low"), written.get("high"), written.get("log", False)
    if not (_is_number(low) and _is_number(high)):
        raise ValueError(f'it needs a "low" and a "high" that are numbers of at most {MAX_NUMBER:g}, without quotes')
    if not isinstance(log, bool):
        raise ValueError('"log" should be true or false, without quotes')
    if low > high:
        raise ValueError(f'"low" is {low}, which is above "high", {high}. Swap them')
    if low == high:
        raise ValueError(f"its range from {low} to {high} is empty. Widen it, or put the value in [config]")
    if log and low <= 0:
        raise ValueError(
            'a log range cannot reach 0 or below. Raise "low" to a small number such as 1e-6, or remove "log"'
        )
    is_integer = type(low) is int and type(high) is int
    if is_integer and max(-low, high) > MAX_INTEGER:
        raise ValueError(f"a range of integers must stay within {MAX_INTEGER:.0e}")
    return Range(low, high, log, is_integer)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) <= MAX_NUMBER
