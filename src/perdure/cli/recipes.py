"""Each recipe's own tools, imported only when they are called."""

from importlib import import_module

import typer

TOOLS = {
    "ataxx": "Play, compare and export networks of the ataxx recipe.",
    "chess": "Predict moves and sample games with a model of the chess recipe.",
    "nodules": "Score and apply lung-nodule detectors of the nodules recipe.",
}
#: So that everything after the recipe's name, --help included, is left for its own parser.
PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def tools(context: typer.Context) -> None:
    name = context.info_name
    import_module(f"perdure.recipes.{name}.tools").app(context.args, prog_name=f"perdure {name}")
