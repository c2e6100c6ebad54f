"""Strict validation by pydantic, with its errors in the user's terms."""

import json
import re
import typing
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from perdure.config.fields import fields_of, hints_of, is_config_class
from perdure.config.values import KeyPath
from perdure.formatting import suggest

T = TypeVar("T")

_SPELLED_AS = {"tuple_type": list, "set_type": list, "frozen_set_type": list, "dataclass_exact_type": dict}
#: The parts of a URL that may contain credentials: what comes before an @, and the query.
_KEYS_IN_A_URL = re.compile(r"""(?<=://)[^"]{1,4096}(?=@)|(?<=\?)\w{1,64}=[^"]*""")


@dataclass
class Invalid(Exception):
    """What is wrong with one key. The caller knows where that key was written."""

    path: KeyPath
    complaint: str  # The rest of a sentence that begins with the key.

    def __str__(self) -> str:
        return f'it has "{".".join(self.path)}"{self.complaint}' if self.path else self.complaint


def validate(adapter: TypeAdapter[T], model: type, values: dict[str, Any], owner: str) -> T:
    """Refuse text for a number and the like, but take `1e3` for an integer. `owner` names the model in errors."""
    text, strict = json.dumps(values, default=str), True
    while True:
        try:
            return adapter.validate_json(text, strict=strict, extra="forbid")
        except ValidationError as error:
            problems = error.errors()
        data = json.loads(text)
        spelled = [_within(data, problem["loc"]) for problem in problems if strict and _is_only_spelling(problem)]
        problems = [problem for problem in problems if _within(data, problem["loc"]) not in spelled]
        if not problems:
            strict = False
        elif not any([_make_whole(data, problem) for problem in problems]):  # noqa: C419 - fix all, not the first
            # A misspelled key also makes the right one missing, and the misspelling is the better message.
            unknown = [problem for problem in problems if _is_unknown_key(problem)]
            raise _explain((unknown or problems)[0], model, values, owner)
        text = json.dumps(data)


def _is_only_spelling(problem: ErrorDetails) -> bool:
    """After a validator of mode "before", strict pydantic no longer takes a list for a tuple, or text for a path."""
    return problem["type"] == "is_instance_of" or isinstance(problem["input"], _SPELLED_AS.get(problem["type"], ()))


def _is_unknown_key(problem: ErrorDetails) -> bool:
    return problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")


def _make_whole(data: Any, problem: ErrorDetails) -> bool:
    value = problem["input"]
    if problem["type"] != "int_type" or not isinstance(value, float) or not value.is_integer():
        return False
    *parents, last = _within(data, problem["loc"])
    for key in parents:
        data = data[key]
    if not isinstance(data[last], float):
        return False
    data[last] = int(value)
    return True


def _within(data: Any, location: tuple[int | str, ...]) -> list[int | str]:
    """A location without the names of union members, which pydantic mixes in among the keys."""
    keys = []
    key: Any
    for key in location:
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and key in range(len(data))):
            keys.append(key)
            data = data[key]
    return keys


def _explain(problem: ErrorDetails, model: type, values: dict[str, Any], owner: str) -> Invalid:
    path = tuple(key for key in _within(values, problem["loc"]) if isinstance(key, str))
    if _is_unknown_key(problem):
        return Invalid(path, f", which {owner} does not. {suggest(path[-1], _field_names(model, path[:-1]))}")
    if problem["type"] == "missing" and isinstance(problem["loc"][-1], str):
        return Invalid((*path, problem["loc"][-1]), ", which has no default. Give it a value.")
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ").rstrip(".")
    for theirs, ours in (("Input should", "it should"), ("a valid ", "a "), ("a integer", "an integer")):
        message = message.replace(theirs, ours)
    message = message.replace("a array", "a list").replace("an object", "a table").replace(" after validation", "")
    if not path:
        return Invalid((), f"{message}.")
    shown = _KEYS_IN_A_URL.sub("...", json.dumps(problem["input"], ensure_ascii=False, default=str))
    return Invalid(path, f" = {shown if len(shown) <= 80 else shown[:77] + '...'}, but {message}.")


def _field_names(kind: Any, path: KeyPath) -> list[str]:
    """The keys that the table at `path` may have."""
    if is_config_class(kind):
        hints = hints_of(kind)
        fields = {field.key: hints[field.attribute] for field in fields_of(kind)}
    else:
        inner = path[1:] if typing.get_origin(kind) is dict else path
        return [name for member in typing.get_args(kind) for name in _field_names(member, inner)]
    return _field_names(fields.get(path[0]), path[1:]) if path else list(fields)
