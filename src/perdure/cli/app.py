"""The `perdure` command. Each subcommand imports what it needs, so that those that only read start quickly."""

import gc
import io
import os
import re
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any

import typer

import perdure
from perdure.cli import recipes
from perdure.errors import BadInput, Damaged
from perdure.formatting import printable

#: The headings of the help, each with its commands and the module that has them.
SECTIONS = {
    "Train": dict.fromkeys(("init", "run"), "train") | {"eval": "evaluate"},
    "Look at runs": dict.fromkeys(("status", "logs", "metrics"), "inspect")
    | dict.fromkeys(("report", "ui", "export"), "report"),
    "Control runs": dict.fromkeys(("pause", "resume", "save", "stop", "steer", "fork"), "control"),
    "Check and reproduce": {"verify": "train", "doctor": "doctor", "source": "record", "reproduce": "record"},
    "Manage storage": {"push": "mirror", "pull": "mirror", "clean": "clean"},
    "Other tools": {"guard": "guard", "agent": "agent"},
    "Tools of the recipes": dict.fromkeys(recipes.TOOLS, "recipes"),
}
COMMANDS = {name: module for commands in SECTIONS.values() for name, module in commands.items()}
#: Flags that take several values, as in `--seeds 0 1 2`.
SEVERAL = ("--groups", "--exp", "--folds", "--seeds", "--set")


class Sectioned(typer.core.TyperGroup):
    """Lists the commands by their purpose."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for heading, names in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(100)) for name in names])


class WithSetHint(typer.core.TyperCommand):
    """For `--lr 0.1`, which a script would take, it names the flag that changes a config."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as raised:
            error: Any = raised  # Typer does not export the class of an unknown option's error.
            if hasattr(error, "possibilities") and re.fullmatch(r"--\w[\w.-]*", error.option_name):
                hint = f"To change a value of the config, pass --set {error.option_name[2:].replace('-', '_')}=VALUE."
                error.message, error.possibilities = f"{error.format_message()}\n{hint}", None
            raise


def _version(asked: bool) -> None:
    if asked:
        print(f"perdure {perdure.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show Perdure's version and exit.")
    ] = False,
) -> None:
    pass


def application(wanted: str | None = None) -> typer.Typer:
    """With only the `wanted` command, if there is such a one, so that it starts sooner."""
    app = typer.Typer(
        cls=Sectioned,
        help="Train PyTorch models so that an interrupted run ends with exactly the same result.",
        epilog="Start with 'perdure init script'. For a command's flags, use 'perdure COMMAND --help'.",
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module = import_module(f"perdure.cli.{COMMANDS[name]}")
        if name == "agent":
            app.add_typer(module.app, name=name)
        elif name in recipes.TOOLS:
            app.command(name, help=recipes.TOOLS[name], context_settings=recipes.PASS_THROUGH)(recipes.tools)
        else:
            function = getattr(module, "evaluate" if name == "eval" else name)
            kind = WithSetHint if name in ("run", "verify") else None
            app.command(name, cls=kind, context_settings={"allow_interspersed_args": name != "guard"})(function)
    return app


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
        wanted, arguments = next(iter(sys.argv[1:]), None), repeat_flags(sys.argv[1:])
        if wanted == "eval":
            arguments = import_module("perdure.cli.evaluate").give_cuda_a_value(arguments)
        application(wanted)(arguments, prog_name="perdure")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (BadInput, Damaged, OSError) as error:
        print(printable(str(error)).rstrip(), file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
    finally:
        if "--inline" not in sys.argv:  # Only the user's code may leave files for the last collection to flush.
            gc.freeze()
