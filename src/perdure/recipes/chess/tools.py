"""`perdure chess`. Torch is imported only by the commands that need a model."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import perdure
from perdure.recipes import tools
from perdure.recipes.chess import game
from perdure.recipes.chess.fen import parse_fen
from perdure.recipes.chess.tokens import VOCABULARY

if TYPE_CHECKING:
    from perdure.recipes.chess.playing import Player

app = tools.toolbox(
    "Predict moves and sample games with a model of the chess recipe.\n\n"
    "Write moves in UCI notation: e2e4, e1g1 to castle, e7e8q to promote."
)

Best = Annotated[
    bool, typer.Option("--best/--last", help="Use the weights with the best value of the goal, or the last weights.")
]
Outcome = Annotated[
    Literal["white-mates", "black-mates", "stalemate", "draw-by-rule", "ply-limit"] | None,
    typer.Option(
        help="Tell the model how the game will end. By default, ply-limit, or white-mates for a run that was trained "
        "with discard_ply_limit."
    ),
]


def _player(campaign: Path, run: str, dir: Path | None, best: bool, outcome: str | None) -> "Player":
    from perdure.recipes.chess.config import Config
    from perdure.recipes.chess.playing import Player

    return Player(tools.open_run(campaign, run, dir, Config), "best" if best else "last", outcome)


@app.command()
def perft(
    fen: tools.Fen,
    depth: Annotated[int, typer.Argument(metavar="DEPTH", min=0, max=10, help="How many plies, up to 10.")],
) -> None:
    """Count the sequences of DEPTH legal plies from a position."""
    print(game.perft(parse_fen(fen), depth))


@app.command()
def predict(
    campaign: tools.Campaign,
    run: tools.Run,
    moves: Annotated[
        list[str] | None, typer.Argument(metavar="MOVE", help="The moves of the game so far, such as e2e4 e7e5.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, max=VOCABULARY, help="How many moves to list.")] = 10,
    outcome: Outcome = None,
    best: Best = False,
    as_json: tools.Json = False,
    dir: tools.Dir = None,
) -> None:
    """List the model's likeliest next moves, and mark the illegal ones."""
    played = " ".join(moves or []).replace(",", " ").split()
    predictions = _player(campaign, run, dir, best, outcome).predict(played, top)
    if as_json:
        print(json.dumps([prediction._asdict() for prediction in predictions]))
        return
    for move, probability, legal in predictions:
        print(f"{move:6} {probability:7.2%}{'' if legal else '  illegal'}")


@app.command()
def sample(
    campaign: tools.Campaign,
    run: tools.Run,
    games: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many games to play.")] = 10,
    temperature: Annotated[
        float, typer.Option(min=0, max=100, help="The sampling temperature. At 0, the model always plays its top move.")
    ] = 1.0,
    seed: tools.Seed = 0,
    outcome: Outcome = None,
    best: Best = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each game.")] = False,
    dir: tools.Dir = None,
) -> None:
    """Print games that the model plays against itself.

    A game stops at the model's first illegal move. Each line starts with the number of legal plies.
    """
    if math.isnan(temperature):
        raise perdure.BadInput("--temperature must be a number from 0 to 100.")
    plies = whole = 0
    for played in _player(campaign, run, dir, best, outcome).sample(games, temperature, seed):
        plies, whole = plies + len(played.moves), whole + (played.illegal is None)
        if as_json:
            print(json.dumps({"length": len(played.moves), **played._asdict()}))
        else:
            print(
                f"{len(played.moves):3} ",
                *played.moves,
                f"({played.end} {played.illegal})" if played.illegal else f"({played.end})",
            )
    print(f"{plies / games:.1f} legal plies on average; {whole:,} of {games:,} had no illegal move", file=sys.stderr)
