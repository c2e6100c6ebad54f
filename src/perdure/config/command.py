"""How a run's values reach a program: as whole arguments and as environment variables, never through a shell."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perdure.config.identity import Identity
from perdure.config.values import Values, flatten
from perdure.errors import BadInput
from perdure.formatting import suggest

RESERVED = ("seed", "fold", "folds", "folder", "config_file")

#: What follows the name in {amp?--amp}. It may hold placeholders itself.
_TEXT = r"(?:[^{}]|\{[\w.-]+\})+"
_PLACEHOLDER = re.compile(
    rf"\{{(?P<escaped>\{{[\w.-]+(?:\?{_TEXT})?\}})\}}|(?<!\$)\{{(?P<name>[\w.-]+)(?:\?(?P<text>{_TEXT}))?\}}"
)
_FORMATTED = re.compile(r"(?<![${])\{([\w.-]+)[:!][^{}\s]{0,20}\}")
_SPACED_FLAG = re.compile(r"\{\s*([\w.-]+)\s*\?\s*(-\S*)\s*\}")
# Linux refuses to start a program if one environment variable is over 128 KiB.
_MAX_VARIABLE = 30_000


def placeholders(config: Values, seed: int, fold: int | None, folds: int | None, folder: str, file: str) -> Values:
    for name in RESERVED:
        if name in config:
            raise BadInput(
                f'the config has a key "{name}", but Perdure uses that name for a placeholder. Rename the key.'
            )
    values = config | {".".join(path): value for path, value in flatten(config)}
    values |= {"seed": seed, "folder": folder, "config_file": file}
    return values if fold is None else values | {"fold": fold, "folds": folds}


def of_origin(parent: str | None, forked_at: int | None) -> Values:
    """The values of {parent} and {forked_at}. They are empty without a parent, so one command suits all runs."""
    return {"parent": parent or "", "forked_at": forked_at or ""}


def substitute(command: list[str], values: Mapping[str, Any]) -> list[str]:
    """Fill each `{name}` and `{name?text}`, once. Doubled braces give single ones, and any others are left alone."""

    def value_of(name: str) -> Any:
        if name not in values:
            hint = "Add a count, such as folds = 5." if name in ("fold", "folds") else suggest(name, values)
            raise BadInput(f'"command" uses {{{name}}}, which has no value. {hint}')
        return values[name]

    def fill(match: re.Match[str]) -> str:
        if escaped := match["escaped"]:
            return escaped
        name, text = match["name"], match["text"]
        if text is None:
            if "\0" in (text := _text(value_of(name))):
                raise BadInput(
                    f'"{name}" contains a NUL character, which cannot be passed in an argument. Read the value from '
                    f"{{config_file}} instead."
                )
            return text
        if name not in values and match[0] != match.string and not text.startswith("-"):
            return f"{{{name}?{_PLACEHOLDER.sub(fill, text)}}}"  # Another language's, such as awk's {n?a:b}.
        if isinstance(value := value_of(name), str) and value.lower() in ("false", "no", "off", "0", "none"):
            raise BadInput(f'"command" uses {match[0]}, but "{name}" is the text "{value}". Write false, unquoted.')
        return _PLACEHOLDER.sub(fill, text) if value else ""

    for match in (match for argument in command for match in _FORMATTED.finditer(argument)):
        if match[1] in values:
            raise BadInput(f'"command" uses {match[0]}, but a value cannot be formatted. Write {{{match[1]}}}.')
    for match in filter(None, map(_SPACED_FLAG.fullmatch, command)):
        if match[1] in values and match[0] != (meant := f"{{{match[1]}?{match[2]}}}"):
            raise BadInput(f'"command" has {match[0]}, with spaces. Write {meant}.')
    filled = [(_PLACEHOLDER.sub(fill, argument), _PLACEHOLDER.fullmatch(argument)) for argument in command]
    return [text for text, whole in filled if text or not (whole and whole["text"])]


def environment(identity: Identity, folder: Path, config_file: Path) -> dict[str, str]:
    variables: Values = {"SEED": identity.seed, "FOLDER": str(folder), "CONFIG": str(config_file)}
    if identity.fold is not None:
        variables |= {"FOLD": identity.fold, "FOLDS": identity.folds}
    for path, value in flatten(identity.config):
        variables["CONFIG_" + re.sub(r"[^A-Z0-9]", "_", "_".join(path).upper())] = value
    texts = {f"PERDURE_{name}": _text(value) for name, value in variables.items()}
    return {name: text for name, text in texts.items() if len(text) <= _MAX_VARIABLE and "\0" not in text}


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
