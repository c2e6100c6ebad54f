"""Values that a campaign file gives as text of a certain form, such as durations."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d{1,12})?) ?(ms|s|m|h|d) ?")


def parse_duration(text: Any) -> float:
    """Seconds, from text such as "90s", "5m" or "1h30m"."""
    if not isinstance(text, str) or not text or _DURATION_PART.sub("", text):
        raise ValueError('it should be a duration such as "30s", "5m" or "2h"')
    return sum(float(number) * _UNITS[unit] for number, unit in _DURATION_PART.findall(text))


def positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("it should be longer than 0 seconds")
    return seconds


def matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"it should be {what}")
        return text

    return AfterValidator(check)


DurationText = Annotated[str, Field(pattern=r"^([0-9.]+ ?(ms|s|m|h|d) ?)+$")]
Duration = Annotated[float, PlainValidator(parse_duration, json_schema_input_type=DurationText)]
PositiveDuration = Annotated[Duration, AfterValidator(positive)]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
