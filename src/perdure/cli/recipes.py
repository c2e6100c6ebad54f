"""Each recipe's own tools, imported only when they are called."""

from importlib import import_module

import typer

TOOLS = {
    "ataxx": "The Ataxx recipe's tools: perft, duel, play, uai and export.",
    "chess": "The chess recipe's tools: perft, predict and sample.",
    "nodules": "The lung-nodule recipe's tools: froc, score and detect.",
}
#: So that everything after the recipe's name, --help included, is left for its own parser.
PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def tools(context: typer.Context) -> None:
    name = context.info_name
    import_module(f"perdure.recipes.{name}.tools").app(context.args, prog_name=f"perdure {name}")
