"""`perdure ataxx`. Torch is imported only by the commands that need a network."""

import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import perdure
from perdure.recipes import tools
from perdure.recipes.ataxx import rules, terminal
from perdure.recipes.ataxx.ladder import LEVELS, LISTED, Opponent
from perdure.recipes.ataxx.matches import Match, Player, varied_openings
from perdure.recipes.ataxx.notation import fen_of, legal_moves, parse_fen
from perdure.recipes.ataxx.states import Ataxx, ways_from
from perdure.recipes.ataxx.uai import MAX_SIMULATIONS, UaiServer
from perdure.recipes.ataxx.uai_player import PREFIX, UaiPlayer
from perdure.recipes.kernels import key_of

if TYPE_CHECKING:
    from perdure.recipes.ataxx.trained import Trained

app = tools.toolbox(
    "Play, compare and export networks of the ataxx recipe.\n\nWrite a clone as b2, a jump as a1c3, and a pass as 0000."
)

_SNAPSHOTS = (
    "A run plays with its last weights. For other weights, write RUN@SNAPSHOT, where SNAPSHOT is champion, best, "
    "warm-up, untrained or iteration-N."
)
Run = Annotated[str, typer.Argument(metavar="RUN", help=f"A run's name or id. {_SNAPSHOTS}")]
Simulations = Annotated[
    int, typer.Option(min=1, max=MAX_SIMULATIONS, help="How many simulations a network searches for each move.")
]
Fen = Annotated[str, typer.Option(help='The position to start from, as a quoted FEN, or "startpos".')]
Threads = Annotated[int, typer.Option(min=1, max=1024, help="How many CPU threads the networks use.")]


def _trained(campaign: Path, run: str, dir: Path | None, threads: int = 1) -> "Trained":
    import torch

    from perdure.recipes.ataxx.trained import load_trained

    torch.set_num_threads(threads)
    return load_trained(campaign, run, dir)


@app.command()
def perft(
    fen: tools.Fen,
    depth: Annotated[
        int, typer.Argument(metavar="DEPTH", min=0, max=rules.MAX_DEPTH, help="How many plies, up to 12.")
    ],
) -> None:
    """Count the sequences of DEPTH legal plies from a position."""
    print(ways_from(parse_fen(fen), depth))


@app.command()
def duel(
    context: typer.Context,
    player: Annotated[
        str,
        typer.Argument(
            metavar="PLAYER",
            help=f'A level ({LISTED}), a UAI program as "uai:COMMAND", or a run of --campaign. {_SNAPSHOTS}',
        ),
    ],
    opponents: Annotated[
        list[str], typer.Argument(metavar="OPPONENT", help="One or more opponents, each written like PLAYER.")
    ],
    campaign: Annotated[
        list[Path] | None,
        typer.Option(
            "--campaign",
            "-c",
            help="The campaign that the runs belong to. If you give it twice, the first is for PLAYER and the second "
            "for the opponents.",
        ),
    ] = None,
    games: Annotated[
        int, typer.Option(min=2, max=100_000, help="How many games to play against each opponent. It must be even.")
    ] = 100,
    simulations: Simulations = 64,
    opening_plies: Annotated[
        int, typer.Option(min=0, max=100, help="How many random clone moves make each opening.")
    ] = 6,
    fen: Fen = "startpos",
    seed: tools.Seed = 0,
    threads: Threads = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each opponent.")] = False,
    dir: tools.Dir = None,
    go: Annotated[
        list[str] | None,
        typer.Option(
            help='A UAI program\'s limit for each move, such as "depth 4". By default, "movetime 100". If you give it '
            "twice, the first is for PLAYER and the second for the opponents."
        ),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An option to set in every UAI program. You can repeat it."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=86_400, help="How many seconds a UAI program may take to answer.")
    ] = 60,
) -> None:
    """Measure a player's score against one or more opponents.

    Each random opening is played twice, once with each colour. The command prints PLAYER's score against each
    opponent, from 0 to 1, with its 95% interval.
    """
    game, campaigns = Ataxx(), campaign or []
    if games % 2:
        raise perdure.BadInput("--games must be even, since each opening is played with both colours.")
    if len(campaigns) > 2:
        raise perdure.BadInput("--campaign may be given at most twice: for the player, and for the opponents.")
    if not legal_moves(parse_fen(fen)):
        raise perdure.BadInput(f"The game {fen} is over. Pass another --fen.")

    limits, options = _uai_settings(go, option, [player, *opponents])

    def found(name: str, side: int) -> Player:
        if name in LEVELS:
            return Opponent(name)
        if name.startswith(PREFIX):
            program = UaiPlayer(name.removeprefix(PREFIX), limits[side], options, timeout)
            return context.with_resource(contextlib.closing(program))
        if not campaigns:
            raise perdure.BadInput(
                f"{name!r:.80} is not a level ({LISTED}). For a run, give its --campaign. "
                'For a UAI program, write "uai:COMMAND".'
            )
        return _trained(campaigns[side], name, dir, threads).search(simulations)

    first, others = found(player, 0), [found(name, -1) for name in opponents]
    starts, match = varied_openings(game, [fen], opening_plies, key_of(seed), games // 2), Match(game)
    if repeats := len(starts) - len({fen_of(start) for start in starts}):
        print(
            f"warning: {repeats} openings repeat others, so intervals are too narrow. Raise --opening-plies.",
            file=sys.stderr,
        )
    for name, other in zip(opponents, others, strict=True):
        match.begin("first", ["other"], starts, key_of(seed, 1))
        while match.advance({"first": first, "other": other}.__getitem__, 10):
            pass
        tally = match.tally("other")
        low, high = tally.interval
        if as_json:
            figures = {**tally._asdict(), "score": tally.score, "low": low, "high": high, "repeats": repeats}
            print(json.dumps({"player": player, "opponent": name, **figures}), flush=True)
        else:
            results = f"{tally.wins} wins, {tally.draws} draws, {tally.losses} losses"
            print(f"{player} against {name}: {tally.score:.3f} ({low:.3f} to {high:.3f}), {results}", flush=True)


def _uai_settings(
    go: list[str] | None, options: list[str] | None, players: list[str]
) -> tuple[list[str], list[tuple[str, str]]]:
    """The limits and the options, each on one line, as a UAI program will get them."""
    if (go or options) and not any(name.startswith(PREFIX) for name in players):
        raise perdure.BadInput('--go and --option are for a UAI program, which is a player such as "uai:./program".')
    limits = [" ".join(limit.split()).removeprefix("go ") for limit in go or ["movetime 100"]]
    if len(limits) > 2:
        raise perdure.BadInput("--go may be given at most twice: for the player, and for the opponents.")
    parts = [" ".join(option.split()).partition("=") for option in options or []]
    if not all(name and equals for name, equals, _ in parts):
        raise perdure.BadInput("--option takes NAME=VALUE, as in Hash=64.")
    return limits, [(name.strip(), value.strip()) for name, _, value in parts]


@app.command()
def play(
    campaign: tools.Campaign,
    run: Run,
    side: Annotated[
        Literal["x", "o"], typer.Option(help="The side that you play. In the starting position, x moves first.")
    ] = "x",
    simulations: Simulations = 400,
    fen: Fen = "startpos",
    seed: tools.Seed = 0,
    dir: tools.Dir = None,
) -> None:
    """Play a game against a trained network in the terminal."""
    terminal.play(parse_fen(fen), side, _trained(campaign, run, dir).search(simulations), seed)


@app.command()
def uai(
    campaign: tools.Campaign, run: Run, simulations: Simulations = 400, seed: tools.Seed = 0, dir: tools.Dir = None
) -> None:
    """Run a trained network as a Universal Ataxx Interface program.

    It reads UAI commands from standard input, so that another Ataxx program can play against the network.
    --simulations applies to a go command that gives no limit.
    """
    network, c_puct = _trained(campaign, run, dir)
    server = UaiServer(network.judge, " ".join(["Perdure", *run.split()]), simulations, seed, c_puct)
    server.serve(line.decode(errors="replace") for line in sys.stdin.buffer)


@app.command()
def export(
    campaign: tools.Campaign,
    run: Run,
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")] = Path("ataxx.onnx"),
    force: tools.Force = False,
    dir: tools.Dir = None,
) -> None:
    """Export a trained network to ONNX.

    The file is written only if onnxruntime's outputs match PyTorch's.
    """
    from perdure.recipes.ataxx import export

    if output.is_dir() or not output.parent.is_dir():
        raise perdure.BadInput(f"--output must be a file in a folder that exists, and {output} is not.")
    tools.check_unused(force, output)
    try:
        difference = export.export(_trained(campaign, run, dir).network, output)
    except export.Mismatch as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {output}. Its outputs in onnxruntime are within {difference:.1g} of PyTorch's.")
