"""The fields of a config class, which is a dataclass or a pydantic model."""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

#: The metadata key for a field's extras. Pydantic uses the same name, so `steerable` works in both kinds of class.
EXTRA = "json_schema_extra"


@dataclass(frozen=True)
class ConfigField:
    attribute: str
    #: As a campaign writes it, which for a model is its alias, if it has one.
    key: str
    #: Returns the default, or `dataclasses.MISSING` if there is none.
    default: Callable[[], Any]
    extra: Mapping[str, Any]


def is_model(kind: Any) -> bool:
    return typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def is_config_class(kind: Any) -> bool:
    return is_model(kind) or (isinstance(kind, type) and dataclasses.is_dataclass(kind))


def fields_of(kind: Any) -> list[ConfigField]:
    """The fields that can be given a value."""
    if is_model(kind):
        return [_of_model(name, field) for name, field in kind.model_fields.items()]
    return [_of_dataclass(field) for field in dataclasses.fields(kind) if field.init]


def hints_of(kind: Any) -> dict[str, Any]:
    """Each field's type with its constraints, by attribute."""
    if not is_model(kind):
        return typing.get_type_hints(kind, include_extras=True)
    return {
        name: Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
        for name, field in kind.model_fields.items()
    }


def _of_dataclass(field: "dataclasses.Field[Any]") -> ConfigField:
    default = field.default_factory if callable(field.default_factory) else lambda: field.default
    return ConfigField(field.name, field.name, default, _table(field.metadata.get(EXTRA)))


def _of_model(name: str, field: FieldInfo) -> ConfigField:
    def default() -> Any:
        if field.is_required() or field.default_factory_takes_validated_data:
            return dataclasses.MISSING
        return field.get_default(call_default_factory=True)

    choices = getattr(field.validation_alias, "choices", [field.validation_alias])
    key = next((alias for alias in choices if isinstance(alias, str)), name)
    return ConfigField(name, key, default, _table(field.json_schema_extra))


def _table(extra: Any) -> Mapping[str, Any]:
    return extra if isinstance(extra, Mapping) else {}
