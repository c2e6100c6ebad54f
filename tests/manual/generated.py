"""Run this file to write the reference of the commands from their help, and that of the API from its docstrings."""

import ast
import functools
import importlib
import inspect
import re
import subprocess
import textwrap
from pathlib import Path

import typer
from ruff import find_ruff_bin

import perdure
from perdure.cli.app import SECTIONS, application
from perdure.cli.recipes import TOOLS
from perdure.training.update import Update

REFERENCE = Path(__file__).parents[2] / "docs/reference"
NOTE = "<!-- `make docs` writes this page from the code. Edit the {} instead. -->"
API = {
    "Resuming a script or a trainer": ["loop", "fit", "log", "log_media"],
    "Writing a training function": ["Run", "steerable", "missing_data", "Snapshot", "WindowSnapshot"],
    "Data, updates and schedules": ["Stream", "Batches", "Updater", "schedules"],
    "Running campaigns and reading results": ["run_campaign", "load", "Campaign", "RunRecord", "save_figure"],
    "Exceptions": ["BadInput", "Diverged"],
}
#: Users are given these, and never make them.
GIVEN = ("Run", "Snapshot", "WindowSnapshot", "Campaign", "RunRecord", "Update")


def commands():
    """The parser of each of `perdure`'s commands, and of each recipe's."""
    found = dict(typer.main.get_command(application()).commands)
    for name in TOOLS:
        found[name] = typer.main.get_command(importlib.import_module(f"perdure.recipes.{name}.tools").app)
    return found


def as_markdown(text):
    """Help is plain text. Flags become code, so that their dashes stay, and nothing else may be taken for markup."""
    parts = re.split(r"(`[^`]*`|(?<![\w-])--[a-z][\w-]*)", text)
    parts[::2] = [re.sub(r"([*<\[\]|])", r"\\\1", part).replace("\\<", "&lt;") for part in parts[::2]]
    parts[1::2] = [f"`{part.strip('`')}`" for part in parts[1::2]]
    return "".join(parts)


def without_type(name):
    """Typer adds one to an argument's name. A bar would end the table's cell."""
    return (name if name.startswith("-") else name.partition(" <")[0]).replace("|", "/")


def command_section(path, command, level):
    context = command.context_class(command, info_name=path)
    yield f"{'#' * level} `{path}`"
    yield f"```text\n{' '.join([path, *command.collect_usage_pieces(context)])}\n```"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        is_literal = paragraph.startswith("\b")
        yield f"```text\n{textwrap.dedent(paragraph[2:])}\n```" if is_literal else as_markdown(paragraph)
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    rows = [f"| `{without_type(name)}` | {as_markdown(' '.join(text.split()))} |" for name, text in records]
    if rows:
        yield "\n".join(["| Argument | Meaning |", "| --- | --- |", *rows])
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_section(f"{path} {name}", inner, level + 1)


def cli_page():
    yield "# Command reference"
    yield NOTE.format("help texts")
    yield (
        "`perdure COMMAND --help` prints the same text. [Running campaigns](runs.md) explains how to name a\n"
        "campaign and a run, and what the exit statuses mean."
    )
    found = commands()
    for heading, names in SECTIONS.items():
        yield f"## {heading}"
        for name in names:
            yield from command_section(f"perdure {name}", found[name], 3)


def signature(name, function):
    """As it is written in the source."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    for arguments in (node.args.args, node.args.posonlyargs):
        arguments[:] = [argument for argument in arguments if argument.arg != "self"]
    returns = f" -> {ast.unparse(node.returns)}" if node.name != "__init__" else ""
    source = f"def {name}({ast.unparse(node.args)}){returns}: ..."
    command = [find_ruff_bin(), "format", "--line-length", "100", "-"]
    formatted = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    return "```text\n" + formatted.removeprefix("def ").removesuffix(": ...\n") + "\n```"


def attributes(kind):
    """Each with the `#:` comment above it, or with the docstring of its property."""
    source = inspect.getsource(kind)
    for comment, name in re.findall(r"((?:^ +#: .*\n)+) +(?:self\.)?([a-z]\w*)[:, ]", source, re.MULTILINE):
        yield name, comment.replace("#:", "")
    for name, member in vars(kind).items():
        if not name.startswith("_") and isinstance(member, property | functools.cached_property):
            yield name, inspect.getdoc(member) or ""


def api_section(path, value, level):
    yield f"{'#' * level} `{path}`"
    name = path.rpartition(".")[2]
    if inspect.isfunction(value):
        yield signature(name, value)
    elif inspect.isclass(value) and name not in GIVEN and "__init__" in vars(value):
        yield signature(name, value.__init__)
    yield inspect.getdoc(value) or ""
    if inspect.ismodule(value):
        for inner in value.__all__:
            yield from api_section(f"{path}.{inner}", getattr(value, inner), level + 1)
    elif inspect.isclass(value):
        if rows := [f"| `{inner}` | {' '.join(text.split())} |" for inner, text in attributes(value)]:
            yield "\n".join(["| Attribute | Meaning |", "| --- | --- |", *rows])
        for inner, member in vars(value).items():
            if inspect.isfunction(member) and (inner == "__call__" or not inner.startswith("_")):
                yield from api_section(f"{name}.{inner}", member, level + 1)
        if value is perdure.Updater:
            yield from api_section("Update", Update, level + 1)


def api_page():
    yield "# Python reference"
    yield NOTE.format("docstrings")
    yield "Everything here is in the package `perdure`. The functions of a recipe are on that recipe's page."
    for heading, names in API.items():
        yield f"## {heading}"
        for name in names:
            yield from api_section(f"perdure.{name}", getattr(perdure, name), 3)


def pages():
    return {REFERENCE / name: "\n\n".join(page()) + "\n" for name, page in (("cli.md", cli_page), ("api.md", api_page))}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
