"""The `perdure` command. Each subcommand imports what it needs, so that those that only read start quickly."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

import perdure
from perdure.cli import agent, evaluation, mirroring, reading, recipes, reporting, steering, training
from perdure.errors import BadInput, Damaged, printable

app = typer.Typer(
    help="Run a campaign of training runs, kill it at any moment, and finish with the same bits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (
    (training.init, training.run, training.verify, reading.status, reading.logs, reading.metrics),
    (steering.steer, steering.pause, steering.resume, steering.save, steering.stop, steering.fork),
    (reporting.report, reporting.ui, reporting.export, mirroring.push, mirroring.pull),
):
    for command in commands:
        app.command()(command)
app.command("eval")(evaluation.evaluate)
app.command(context_settings={"allow_interspersed_args": False})(evaluation.guard)
app.add_typer(agent.app, name="agent")
for recipe, about in recipes.TOOLS.items():
    app.command(recipe, help=about, context_settings=recipes.PASS_THROUGH)(recipes.tools)

#: Flags that take several values, as in `--seeds 0 1 2`.
SEVERAL = ("--groups", "--exp", "--folds", "--seeds", "--set")


def _version(asked: bool) -> None:
    if asked:
        print(f"perdure {perdure.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print it.")] = False,
) -> None:
    pass


def repeat_flags(arguments: list[str]) -> list[str]:
    """`--seeds 0 1` as `--seeds 0 --seeds 1`, which is all that the parser knows."""
    if arguments and arguments[0] in ("guard", *recipes.TOOLS):
        return arguments  # The rest is for another parser.
    repeated: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("-") and not argument[1:].isdecimal():
            flag = name if (name := argument.partition("=")[0]) in SEVERAL else None
        elif argument.endswith(".toml") and "=" not in argument:
            flag = None
        elif flag is not None:
            numbers = flag in ("--folds", "--seeds")
            for value in filter(None, argument.split(",")) if numbers else [argument]:
                repeated += [value] if repeated[-1] == flag else [flag, value]
            continue
        repeated.append(argument)
    return repeated


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *place, **more: f"warning: {printable(str(message))}\n"
    try:
        app(repeat_flags(sys.argv[1:]), prog_name="perdure")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (BadInput, Damaged, OSError) as error:
        print(printable(str(error)).rstrip(), file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
