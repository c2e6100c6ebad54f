"""Which changes a run's config takes. Fields are described in JSON Schema, so no user code is needed to check."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from perdure.config.identity import Era
from perdure.config.values import Values, too_deep
from perdure.errors import BadInput
from perdure.formatting import listing, suggest

#: The JSON Schema of each steerable field, by dotted name.
Steerable = dict[str, dict[str, Any]]


def check_changes(changes: Mapping[str, Any], steerable: Steerable) -> None:
    """Refuse all of them if any is bad."""
    if not steerable:
        raise BadInput("Nothing in this config can be steered. Declare a field as lr: float = perdure.steerable(...).")
    choices = "; ".join(f"{name} ({allowed(schema)})" for name, schema in steerable.items())
    if not changes:
        raise BadInput(f"Pass at least one KEY=VALUE. These can be steered: {choices}.")
    for name, value in changes.items():
        if name not in steerable:
            near = suggest(name, steerable)
            near = f" {near}" if near.startswith("Did") else ""
            raise BadInput(
                f'"{name:.200}" cannot be steered.{near} These can be steered: {choices}. Nothing was changed.'
            )
        if not admits(steerable[name], value):
            shown = "that" if too_deep(value) else json.dumps(value, default=str)[:80]
            raise BadInput(f'"{name}" cannot be {shown}: it takes {allowed(steerable[name])}. Nothing was changed.')


def admits(schema: Mapping[str, Any], value: Any) -> bool:
    from jsonschema import Draft202012Validator  # Slow to import, and `status` has no need of it.

    return not too_deep(value) and _finite(value) and Draft202012Validator(schema).is_valid(value)


def _finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def allowed(schema: Mapping[str, Any]) -> str:
    """A field's values, in words."""
    if "enum" in schema or "const" in schema:
        return f"one of {listing(schema.get('enum') or [schema['const']])}"
    kinds = {"number": "a number", "integer": "an integer", "boolean": "true or false", "string": "text"}
    kinds |= {"array": "a list", "object": "a table", "null": "null"}
    if items := schema.get("prefixItems"):
        return f"a list of {len(items)}: {listing(map(allowed, items))}"
    if items := schema.get("items"):
        return f"a list, each {allowed(items)}"
    words = " or ".join(map(allowed, schema.get("anyOf", []))) or kinds.get(schema.get("type", ""), "any value")
    bounds = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}
    return " ".join([words, *(f"{word} {schema[key]:g}" for key, word in bounds.items() if key in schema)])


def config_at(step: int, first: Values, changes: Iterable[Any], lineage: list[Era]) -> Values:
    """The config that trained a step. `changes` has the step and the values of each."""
    if (era := next((era for era in lineage if era["until"] >= step), None)) is not None:
        first, changes = era["config"], era["changes"]
    return steered(first, [values for at, values in changes if at <= step])


def steered(config: Values, changes: Iterable[Mapping[str, Any]]) -> Values:
    """A config after changes by dotted name. Each value replaces the old one whole."""
    result: Values = json.loads(json.dumps(config))
    for change in changes:
        for name, value in change.items():
            *parents, key = name.split(".")
            table = result
            for parent in parents:
                if not isinstance(table.get(parent), dict):
                    table[parent] = {}
                table = table[parent]
            table[key] = value
    return result
