"""From what an evaluator returned to numbers that can be trusted."""

import json
import math
import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

from perdure.errors import BadInput, counted
from perdure.store.scores import Numbers

MAX_METRICS = 1_000
MAX_NAME = 256
#: For one snapshot. It keeps a score within the longest line that is read back.
MAX_NUMBERS = 500_000
MAX_DEPTH = 8


def numbers_of(returned: Any, episodes: int) -> Numbers:
    """From a function's dict for all episodes, or its dict for each."""
    if isinstance(returned, Mapping):
        return _columns([_record(returned, strict=True)])
    if isinstance(returned, Iterator):
        returned = [record for record, _ in zip(returned, range(episodes + 1), strict=False)]
    if not isinstance(returned, list | tuple) or not all(isinstance(record, Mapping) for record in returned):
        kind = "None" if returned is None else f"a {type(returned).__name__}"
        raise BadInput(f'it returned {kind}. Return a dict such as {{"return": 1.5}}, or one dict for each episode')
    if len(returned) != episodes:
        raise BadInput(f"it returned {counted(len(returned), 'record')} for {counted(episodes, 'episode')}")
    return _columns([_record(record, strict=True) for record in returned])


def numbers_in(record: Mapping[str, Any], numeric: Collection[str]) -> Numbers:
    """From a command's record, which may also hold names, paths and lists, but not under the `numeric` names."""
    for name, value in record.items():
        if name in numeric and not isinstance(value, int | float):
            raise BadInput(f'it returned {json.dumps(value):.40} for "{name}", which other records give a number')
    return _columns([_record(record, strict=False)])


def _columns(records: list[dict[str, float]]) -> Numbers:
    names = list(dict.fromkeys(name for record in records for name in record))
    if not all(records):
        raise BadInput("it returned a record without any number")
    if len(names) > MAX_METRICS or len(names) * len(records) > MAX_NUMBERS:
        raise BadInput(f"it returned over {MAX_METRICS:,} metrics or {MAX_NUMBERS:,} numbers, which are the limits")
    return {name: [record.get(name) for record in records] for name in names}


def _record(record: Mapping[Any, Any], *, strict: bool, prefix: str = "", depth: int = 0) -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in record.items():
        name = f"{prefix}{key}"
        if not 0 < len(name) <= MAX_NAME or depth > MAX_DEPTH:
            raise BadInput(f"a metric's name must have 1 to {MAX_NAME} characters, and nest at most {MAX_DEPTH} deep")
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()
        if isinstance(value, Mapping):
            found |= _record(value, strict=strict, prefix=f"{name}/", depth=depth + 1)
        elif isinstance(value, numbers.Real):
            if not abs(cast(float, value)) < 1e308:
                raise BadInput(f'it returned {"NaN" if value != value else "infinity"} for "{name}"')
            found[name] = float(value)
        elif strict:
            raise BadInput(f'it returned a {type(value).__name__} for "{name}", which should be one number')
    return found
