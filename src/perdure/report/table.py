"""The page's table of runs: a row for each, with the settings that vary and its values."""

import contextlib
import math
import re
from typing import Any

from perdure.config.goal import MAX_VALUE
from perdure.config.values import flatten
from perdure.errors import Damaged
from perdure.formatting import duration
from perdure.report.campaigns import Campaigns
from perdure.report.runs import shown
from perdure.results.record import RunRecord, last_logged, stored
from perdure.store.exactness import MARKS
from perdure.store.records import State
from perdure.store.tail import latest_values

MAX_METRICS = 100
MAX_SETTINGS = 100

_ABSENT = object()


def row_of(run: RunRecord) -> dict[str, Any]:
    """What is null or false is left out."""
    keys = ("id", "name", "seed", "fold", "state", "step", "steps", "seconds", "stale", "steered", "waits_for")
    error = run.error or (run.evaluation or {}).get("error")
    values = _values(run)
    row = {key: getattr(run, key) for key in keys} | {
        "time": duration(run.seconds),
        "error": error and error[:500],
        "exact": MARKS.get(run.exactness),
        "values": {name: float(f"{value:.8g}") for name, value in values.items() if abs(value) < MAX_VALUE},
        "odd": [name for name, value in values.items() if not abs(value) < MAX_VALUE] or None,
    }
    return {key: value for key, value in row.items() if value is not None and value is not False}


def _values(run: RunRecord) -> dict[str, float]:
    """The values that the run is ranked by, or its last logged values until it is done."""
    found: dict[str, Any] = {}
    if run.state == State.DONE:
        names = [*(run.evaluation or {}).get("metrics", {}), *(run.results or {}), *last_logged(run)]
        found = {name: run.value(name) for name in names[:MAX_METRICS]}
    elif run.attempts:
        with contextlib.suppress(Damaged, OSError):
            found = dict(list(latest_values(stored(run).history()).items())[: MAX_METRICS + 1])
    return {name: value for name, value in found.items() if name != "step" and isinstance(value, int | float)}


def _settings_of(run: RunRecord, *, is_of_a_script: bool) -> dict[str, Any]:
    """A script that was started by itself has only its arguments, so those that name a value are taken apart."""
    if not is_of_a_script:
        return {".".join(path): value for path, value in flatten(run.config)}
    found: dict[str, list[str]] = {}
    values = found.setdefault("(arguments)", [])
    for word in map(str, run.config.get("args", [])):
        if named := re.fullmatch(r"--?([A-Za-z][^=]*)(?:=(.*))?|\+*([A-Za-z][\w.]*)=(.*)", word, re.S):
            values = found[named[1] or named[3]] = [each for each in (named[2], named[4]) if each is not None]
        else:
            values.append(word)
    return {
        name: _number_or_text(" ".join(words)) if words else True
        for name, words in found.items()
        if words or name[0] != "("
    }


def _number_or_text(text: str) -> object:
    with contextlib.suppress(ValueError):
        return int(text) if text.isdecimal() else float(text)
    return text


def swept(campaigns: Campaigns) -> list[dict[str, Any]]:
    """Each setting that differs between groups: its values in order, and which of them each group has."""
    firsts = [members.runs[0] for members in campaigns.members]
    plans = [campaigns.indexes[campaigns.locate(run.id)[0]].plan for run in firsts]
    configs = [
        _settings_of(run, is_of_a_script=bool(plan and plan.is_of_a_script))
        for run, plan in zip(firsts, plans, strict=True)
    ]
    columns: dict[str, list[Any]] = {
        "(campaign)": [campaigns.labels[campaigns.locate(run.id)[0]] for run in firsts],
        "(experiment)": [run.experiment for run in firsts],
        "(forked at)": [(run.parent and run.parent["step"]) or _ABSENT for run in firsts],
    }
    columns |= {
        name: [config.get(name, _ABSENT) for config in configs] for name in dict.fromkeys(n for c in configs for n in c)
    }
    found = (_setting(name, column) for name, column in columns.items() if len(set(map(repr, column))) > 1)
    return list(found)[:MAX_SETTINGS]


def _setting(name: str, column: list[Any]) -> dict[str, Any]:
    unlike = {repr(each): each for each in column}
    texts = {key: "-" if each is _ABSENT else "None" if each is None else shown(each) for key, each in unlike.items()}
    distinct = {texts[key]: None if each is _ABSENT else each for key, each in unlike.items()}
    given = [value for value in distinct.values() if value is not None]
    is_numeric = bool(given) and all(type(value) in (int, float) and abs(value) < MAX_VALUE for value in given)
    if is_numeric:
        distinct = dict(sorted(distinct.items(), key=lambda item: -math.inf if item[1] is None else item[1]))
    order = {text: place for place, text in enumerate(distinct)}
    numbers = list(distinct.values()) if is_numeric else None
    return {
        "name": name,
        "values": list(order),
        "numbers": numbers,
        "log": is_numeric and _suits_a_log_scale(sorted(given)),
        "of": [order[texts[repr(each)]] for each in column],
    }


def _suits_a_log_scale(numbers: list[float]) -> bool:
    """Whether their median is nearer to the middle of such a scale than to that of a linear one."""
    low, middle, high = numbers[0], numbers[len(numbers) // 2], numbers[-1]
    if low <= 0 or high < 8 * low:
        return False
    return abs(math.log(middle / low, high / low) - 0.5) < abs((middle - low) / (high - low) - 0.5)
