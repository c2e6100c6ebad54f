"""Config fields that may change while a run trains."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_KEY = "perdure.steerable"


@dataclasses.dataclass(frozen=True)
class Bounds:
    min: float | None
    max: float | None

    def admit(self, value: object) -> bool:
        if not isinstance(value, int | float):
            return True
        if isinstance(value, float) and math.isnan(value):
            return False
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)

    def __str__(self) -> str:
        if self.min is not None and self.max is not None:
            return f"from {self.min} to {self.max}"
        if self.min is not None:
            return f"at least {self.min}"
        return "a number" if self.max is None else f"at most {self.max}"


def steerable(default: T, *, min: float | None = None, max: float | None = None) -> T:
    """A config field that may change between steps. The inclusive bounds hold for the campaign file too."""
    return dataclasses.field(default=default, metadata={_KEY: Bounds(min, max)})


def bounds_of(field: "dataclasses.Field[Any]") -> Bounds | None:
    """None if the field is not steerable."""
    return field.metadata.get(_KEY)


def steerable_fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Bounds]]:
    """The dotted name, value and bounds of each steerable field of a config."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        if _KEY in field.metadata:
            yield prefix + field.name, value, field.metadata[_KEY]
        elif dataclasses.is_dataclass(value):
            yield from steerable_fields(value, f"{prefix}{field.name}.")
