"""Perdure's public surface, a name on each line. Run this file to record additions, and to write the schema."""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import typer

import perdure
from perdure.cli.app import application
from perdure.cli.recipes import TOOLS
from perdure.spec.settings import Settings

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("names.txt")
SCHEMA = ROOT / "campaign.schema.json"
MODULES = ["schedules", *(f"recipes.{name}" for name in ("ataxx", "chess", "classify", "marl", "nodules", "selfplay"))]


def arguments(name, function):
    for place, parameter in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        how = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"in place {place}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.name}{default}) {how}"


def members(name, value):
    yield name
    if inspect.isfunction(value):
        yield from arguments(name, value)
    elif inspect.isclass(value):
        # Users are given these, and never make them.
        if value not in (perdure.Run, perdure.Campaign) and not dataclasses.is_dataclass(value):
            own = vars(value).get("__init__")
            yield from arguments(name, own) if own else ()
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        source = inspect.getsource(value) if issubclass(value, Exception) or not fields else ""
        for member in {*vars(value), *fields, *re.findall(r"self\.(\w+)(?=.* =)", source)}:
            if not member.startswith("_"):
                found = vars(value).get(member)
                yield from members(f"{name}.{member}", found if inspect.isfunction(found) else None)


def flags(name, command):
    yield name
    for place, parameter in enumerate(command.params):
        if parameter.param_type_name == "argument":
            yield f"{name} <argument {place}>"
        else:
            yield from (f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {inner}", subcommand)


def tables(schema, node, path=()):
    """The path and the schema of each key."""
    for option in node.get("anyOf", [node.get("additionalProperties") if "properties" not in node else None]):
        if isinstance(option, dict):
            yield from tables(schema, option, path if "anyOf" in node else (*path, "NAME"))
    node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    for key, inner in node.get("properties", {}).items():
        yield (*path, key), inner
        yield from tables(schema, inner, (*path, key))


def schema():
    found = Settings.model_json_schema()
    for _, node in list(tables(found, found)):
        node.pop("title", None)
        # TOML has no null, and a duration's default is kept in seconds.
        node.pop("default", None) if not isinstance(node.get("default"), bool | int | str) else None
    for table in (found, *found["$defs"].values()):
        table["additionalProperties"] = False
    about = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A Perdure campaign"}
    return json.dumps(found | about, indent=1, ensure_ascii=False) + "\n"


def names():
    found = set(flags("perdure", typer.main.get_command(application())))
    for recipe in TOOLS:
        tools = importlib.import_module(f"perdure.recipes.{recipe}.tools").app
        found |= set(flags(f"perdure {recipe}", typer.main.get_command(tools)))
    for path in ["", *MODULES]:
        module = getattr(perdure, path, None) or importlib.import_module(f"perdure.{path}".rstrip("."))
        for name in module.__all__:
            found |= set(members(f"perdure.{path}.{name}".replace("..", "."), getattr(module, name)))
    whole = Settings.model_json_schema()
    found |= {f"campaign file: {'.'.join(path)}" for path, _ in tables(whole, whole)}
    routes = re.findall(r'Route\("(.*?)"', (ROOT / "src/perdure/report/dashboard.py").read_text())
    return found | {f"dashboard: {route}" for route in routes}


def json_keys(prefix, value):
    """Those under keys that users name are theirs."""
    if isinstance(value, list):
        return {name for item in value for name in json_keys(prefix, item)}
    if not isinstance(value, dict) or prefix.endswith((".config", ".results", ".values", ".metrics", ".sources")):
        return set()
    return {name for key, item in value.items() for name in (f"{prefix}.{key}", *json_keys(f"{prefix}.{key}", item))}


if __name__ == "__main__":
    old = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{name}\n" for name in sorted({*old, *names()})))
    SCHEMA.write_text(schema())
