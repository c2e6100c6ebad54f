"""Tools as every protocol needs them: a name, a description, a schema, and an answer in JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from perdure.config.steering import admits, allowed
from perdure.errors import BadInput
from perdure.formatting import listing, suggest

#: Clients give up on a call after 30 s. One that needs longer than this usually answers with how to wait for it.
CALL_SECONDS = 20.0


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    #: The JSON Schema of each argument.
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    required: tuple[str, ...] = ()

    @property
    def schema(self) -> dict[str, Any]:
        schema = {"type": "object", "properties": self.arguments, "additionalProperties": False}
        return schema | {"required": list(self.required)}

    def checked(self, arguments: object) -> dict[str, Any]:
        """Validates every argument. A null counts as an omitted argument, since models often send it that way."""
        if not isinstance(arguments, Mapping):
            raise BadInput(f"The arguments of {self.name} must be an object.")
        takes = listing(f"{name} ({allowed(schema)})" for name, schema in self.arguments.items())
        for name, value in arguments.items():
            if name not in self.arguments:
                raise BadInput(f'{self.name} has no argument "{name!s:.80}". It takes: {takes}. Nothing was changed.')
            if value is not None and not admits(self.arguments[name], value):
                raise BadInput(f'"{name}" of {self.name} takes {allowed(self.arguments[name])}. Nothing was changed.')
        given = {name: value for name, value in arguments.items() if value is not None}
        if missing := [name for name in self.required if name not in given]:
            raise BadInput(f"{self.name} needs {listing(missing)}. It takes: {takes}.")
        whole = {name for name in given if self.arguments[name].get("type") == "integer"}
        return {name: int(value) if name in whole else value for name, value in given.items()}


class Toolbox(Protocol):
    @property
    def tools(self) -> tuple[Tool, ...]: ...

    @property
    def instructions(self) -> str: ...

    def call(self, name: str, arguments: object, waited: float = 0) -> dict[str, Any]:
        """One at a time. `waited` is how long the call has queued. Raises `BadInput`, having changed nothing."""

    def close(self) -> None: ...


def tool_named(tools: tuple[Tool, ...], name: str) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    raise BadInput(f'There is no tool "{name:.80}". {suggest(name, (tool.name for tool in tools))}')
