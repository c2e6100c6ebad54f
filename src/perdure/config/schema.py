"""The user's config class: its fields, which of them can be steered, and its values as plain data."""

import contextlib
import dataclasses
import json
import math
import types
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import PydanticSerializationError, to_jsonable_python

from perdure.config.fields import EXTRA, ConfigField, fields_of, hints_of, is_config_class, is_model
from perdure.config.steering import Steerable
from perdure.config.validation import Invalid, validate
from perdure.config.values import KeyPath, Values, canonical, lookup, merge, nest, to_plain
from perdure.errors import BadInput
from perdure.formatting import suggest

T = TypeVar("T")

_KEY = "perdure.steerable"


_WRAPPERS = (typing.Union, types.UnionType, typing.Annotated)
#: A field's path, its type, and the field.
_Field = tuple[KeyPath, Any, ConfigField]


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
    """Declare a config field that can be changed while the run trains, with `perdure steer`.

    Use it as the field's default, as in `lr: float = perdure.steerable(3e-4, min=0.0)`, and read the value from
    `run.config` inside the loop.

    - `default`: the field's default value.
    - `min`, `max`: the lowest and highest values allowed. They also apply to values in the campaign file.

    Returns a field for a dataclass or a pydantic model.
    """
    return dataclasses.field(default=default, metadata={EXTRA: {_KEY: [min, max]}})


def bounds_of(field: ConfigField) -> Bounds | None:
    """None if the field is not steerable."""
    return Bounds(*field.extra[_KEY]) if _KEY in field.extra else None


def steerable_fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Bounds]]:
    """The dotted name, value and bounds of each steerable field of a config."""
    for field in fields_of(type(config)):
        value = getattr(config, field.attribute, None)
        if (bounds := bounds_of(field)) is not None:
            yield prefix + field.key, value, bounds
        elif is_config_class(type(value)):
            yield from steerable_fields(value, f"{prefix}{field.key}.")


class UntypedConfig(dict[str, Any]):
    """The campaign's values, for a function that names no config class: a dict whose keys are attributes too."""

    def __init__(self, values: Values) -> None:
        super().__init__({key: UntypedConfig(v) if isinstance(v, dict) else v for key, v in values.items()})
        self.__dict__ = self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f'The campaign has no config value "{name}". {suggest(name, self)}')

    def __reduce__(self) -> tuple[Any, ...]:
        return UntypedConfig, (dict(self),)


class ConfigType:
    """The dataclass or pydantic model that a training function names, or none."""

    def __init__(self, kind: type | None) -> None:
        self._kind = kind
        self._fields: list[_Field] = []
        if kind is not None:
            try:
                self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
                self._adapter.rebuild(raise_errors=True)
                self._fields = list(_fields(kind, (), frozenset()))
            except (PydanticUserError, NameError) as error:
                raise BadInput(
                    f"{kind.__name__} has a field whose type cannot be written in a campaign file. Use numbers, "
                    "strings, paths, enums, lists, dicts and config classes. "
                    f"({str(error).splitlines()[0].partition('. Set ')[0]})"
                ) from None

    def build(self, values: Values) -> Any:
        """The object that the function sees. Raises `Invalid`."""
        if self._kind is None:
            return UntypedConfig(json.loads(json.dumps(values)))
        config = validate(self._adapter, self._kind, values, self._kind.__name__)
        for name, value, bounds in steerable_fields(config):
            if not bounds.admit(value):
                raise Invalid(tuple(name.split(".")), f" = {value}, but it should be {bounds}.")
        return config

    def over_defaults(self, values: Values) -> Values:
        """Merge each given table into its field's default, so that keys which it omits keep their default."""
        for path, _, field in self._fields:
            given = lookup(values, path)
            if isinstance(given, dict) and given and (below := self._own_values(field.default(), path)):
                values = merge(values, nest(path, merge(below, given)))
        return values

    def resolve(self, values: Values) -> Values:
        """The whole config in one spelling, defaults included. Raises `Invalid`."""
        if self._kind is None:
            return typing.cast(Values, self._plain(values, ()))
        given = self._plain(self.build(values), ())
        # Defaults are not validated the first time, and a worker builds its config from what this returns.
        resolved: Values = self._plain(self.build(given), ())
        for name, value in resolved.items():
            if value != given[name] and canonical(value) != canonical(given[name]):
                what = "a validator" if is_model(self._kind) else "__post_init__"
                raise Invalid(
                    (name,), f", which {what} changes again each time. Compute that value in a property instead."
                )
        return resolved

    def fields(self) -> tuple[list[KeyPath], Values]:
        """Every field's path, outer ones first, and the defaults by dotted name."""
        defaults = {}
        for path, hint, field in self._fields:
            default = field.default()
            if default is not dataclasses.MISSING:
                holder = dataclasses.make_dataclass("Holder", [("value", hint)])
                with contextlib.suppress(Invalid):  # No run can have a default that its own type refuses.
                    typed: Any = validate(TypeAdapter(holder), holder, {"value": self._plain(default, path)}, "")
                    defaults[".".join(path)] = self._plain(typed.value, path)
        return [path for path, _, _ in self._fields], defaults

    def steerable(self) -> Steerable:
        schemas = {}
        for path, hint, field in self._fields:
            if (bounds := bounds_of(field)) is not None:
                limits = {"minimum": bounds.min, "maximum": bounds.max}
                finite = {key: limit for key, limit in limits.items() if limit is not None and math.isfinite(limit)}
                schemas[".".join(path)] = TypeAdapter(hint).json_schema() | finite
        return schemas

    def _own_values(self, default: Any, path: KeyPath) -> Values:
        """The values in which a default differs from its class's own. The rest is left out, to be derived again."""
        if not isinstance(default, dict) and not self._is_table(type(default)):
            return {}
        try:
            usual = self._plain(type(default)(), path)
        except (TypeError, ValueError):  # Its class has fields without defaults.
            usual = {}
        return {k: value for k, value in self._plain(default, path).items() if k not in usual or usual[k] != value}

    def _is_table(self, kind: type) -> bool:
        # A model inside a dataclass is one value, spelled by pydantic: the ids of existing runs depend on that.
        return is_config_class(kind) if is_model(self._kind) else dataclasses.is_dataclass(kind)

    def _plain(self, value: Any, path: KeyPath) -> Any:
        return to_plain(value, self._part, lambda key: str(self._plain(key, path)), path)

    def _part(self, value: Any, path: KeyPath) -> Any:
        if self._is_table(type(value)):
            return {field.key: getattr(value, field.attribute) for field in fields_of(type(value))}
        if isinstance(value, set | frozenset):
            return sorted((self._plain(item, path) for item in value), key=canonical)
        if is_model(self._kind) and hasattr(value, "get_secret_value"):
            raise Invalid(
                path, ", a secret, but Perdure stores and displays configs. Read it from the environment instead."
            )
        try:
            return to_jsonable_python(value)
        except PydanticSerializationError:
            raise Invalid(
                path, f" = {value!r}, which is not plain data. Use a string that names the choice instead."
            ) from None


def _fields(kind: Any, prefix: KeyPath, above: frozenset[type]) -> Iterator[_Field]:
    hints = hints_of(kind)
    for field in fields_of(kind):
        path, hint = (*prefix, field.key), hints[field.attribute]
        yield path, hint, field
        members = typing.get_args(hint) if typing.get_origin(hint) in _WRAPPERS else (hint,)
        inner = [member for member in members if is_config_class(member) and member not in above]
        if len(inner) == 1:
            yield from _fields(inner[0], path, above | {kind})
