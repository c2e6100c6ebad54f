"""The recipe's config."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

import perdure
from perdure.recipes.ataxx.ladder import LEVELS, Level
from perdure.recipes.ataxx.network import Network, Shape
from perdure.recipes.ataxx.notation import START, parse_fen
from perdure.recipes.ataxx.states import LONGEST, Ataxx
from perdure.recipes.extras import require
from perdure.recipes.fields import Count, Precision, Share
from perdure.recipes.selfplay.search import C_PUCT
from perdure.recipes.weights import check_weights

MAX_TOURNAMENTS = 1000
MAX_STARTS = 20_000

Games = Annotated[int, Field(ge=1, le=16_384)]
Simulations = Annotated[int, Field(ge=1, le=100_000)]
Rate = Annotated[float, Field(gt=0, lt=0.5)]
Levels = Annotated[tuple[Level, ...], Field(min_length=1, max_length=len(LEVELS))]


@dataclass(frozen=True)
class Config:
    """The settings of the `ataxx` recipe. The defaults suit a CPU."""

    #: The kind of network: residual convolutions, or a transformer over the squares.
    network: Literal["conv", "transformer"] = "conv"
    #: The number of channels, or the transformer's width.
    width: Annotated[int, Field(ge=1, le=4096)] = 32
    #: The number of residual or transformer blocks.
    layers: Annotated[int, Field(ge=1, le=128)] = 2
    #: The number of attention heads of a transformer.
    heads: Annotated[int, Field(ge=1, le=128)] = 8
    #: The width of a transformer's feed-forward layers.
    feed_forward: Annotated[int, Field(ge=1, le=16_384)] = 512

    #: The starting positions, as FENs. Each game starts from one of them.
    starts: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_STARTS)] = (START,)
    #: How many random clone moves are played at the start of each game.
    opening_plies: Annotated[int, Field(ge=0, le=100)] = 6
    #: A game in training or in a tournament is drawn after this many plies.
    max_ply: Annotated[int, Field(ge=1, le=LONGEST)] = 400
    #: Whether threefold repetition draws a game in training or in a tournament.
    threefold: bool = True

    #: How many steps the network imitates the `teachers` before self-play starts.
    warmup_steps: Annotated[int, Field(ge=0)] = 300
    #: The number of iterations of self-play.
    iterations: Annotated[int, Field(ge=1, le=100_000)] = 20
    #: The number of steps in an iteration. A step plays one ply in every game, and then updates the network.
    iteration_steps: Count = 100
    #: How many games are played at the same time.
    games: Games = 256
    #: How many simulations the search runs for each move in self-play.
    simulations: Simulations = 16
    #: The search in self-play: Gumbel search, or PUCT with noise at the root.
    search: Literal["gumbel", "puct"] = "gumbel"
    #: The levels that the network imitates in the warm-up. They are also opponents in self-play.
    teachers: Levels = ("hard", "gambit", "sentinel", "apex")
    #: The share of games that the network plays against itself, at the start and at the end of the run.
    self_play: tuple[Share, Share] = (0.8, 1.0)

    #: How many positions the replay buffer keeps.
    buffer: Annotated[int, Field(ge=1, le=100_000_000)] = 100_000
    #: The share of games that are held out for validation.
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.03
    #: How many positions of the held-out games are kept.
    validation_positions: Annotated[int, Field(ge=1, le=1_000_000)] = 4096
    #: How the value target mixes later search values with the game's result. At 1, it is the result alone.
    td_lambda: Share = 0.8
    #: The number of optimizer updates in each step.
    updates: Annotated[int, Field(ge=1, le=10_000)] = 4
    #: The number of positions in each update.
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 256
    #: The initial learning rate, which decays on a cosine. Steerable.
    lr: float = perdure.steerable(3e-3, min=0.0, max=1.0)
    #: The optimizer's weight decay. Steerable.
    weight_decay: float = perdure.steerable(0.01, min=0.0, max=10.0)
    #: The norm to which gradients are clipped. Steerable.
    clip: float = perdure.steerable(1.0, min=1e-6, max=1e6)
    #: The number of steps between logs of the loss. Steerable.
    log_every: int = perdure.steerable(10, min=1)
    #: The precision of the network's forward passes: "fp32", or "bf16" or "fp16" for mixed precision.
    precision: Precision = "fp32"
    #: Whether a GPU may use TF32 in matrix products and convolutions.
    tf32: bool = False
    #: Whether the updates use `torch.compile`. The search never does.
    compile: bool = False

    #: The number of iterations between tournaments.
    evaluate_every: Count = 4
    #: The levels that a tournament scores the network against. The first is rated 0.
    levels: Levels = ("hard", "sentinel", "apex")
    #: The number of openings against each opponent, and in each round of the gate. Each is played with both colours.
    pairs: Annotated[int, Field(ge=1, le=4096)] = 24
    #: How many simulations the search runs for each move in a tournament.
    evaluation_simulations: Simulations = 16
    #: The maximum number of rounds of the gate.
    gate_rounds: Annotated[int, Field(ge=1, le=100)] = 4
    #: The highest chance that the gate promotes a candidate that is no better than the champion.
    gate_alpha: Rate = 0.05
    #: The highest chance that the gate rejects a candidate whose true score is 0.5 + `gate_margin`.
    gate_beta: Rate = 0.05
    #: How far above 0.5 a candidate's true score must be for `gate_beta` to apply.
    gate_margin: Rate = 0.1
    #: Roll back to the best network after this many tournaments in a row score over `delta` below it. Steerable.
    patience: int = perdure.steerable(2, min=1)
    #: How far below the best score a tournament must be to count towards `patience`. Steerable.
    delta: float = perdure.steerable(0.03, min=0.0, max=1.0)
    #: How many of the league's highest rated networks are opponents in self-play and in tournaments.
    league_top: Annotated[int, Field(ge=1, le=32)] = 2
    #: Whether to write `model.onnx` in the run's output folder at the end.
    onnx: bool = False
    #: Whether to write each new champion to `onnx/` in the run's output folder.
    onnx_at_promotion: bool = False
    #: Whether a failed ONNX export fails the run, or only prints a warning.
    on_export_error: Literal["fail", "warn"] = "fail"

    #: Weights written by `perdure export`, to start from instead of random weights.
    start_from: Path | None = None
    #: How many plies a warm-up step plays in each game.
    warmup_plies: Annotated[int, Field(ge=1, le=1000)] = 4
    #: The weight of exploration in PUCT.
    c_puct: Annotated[float, Field(gt=0, le=100)] = C_PUCT
    #: The optimizer: AdamW, or Muon for the hidden weight matrices and AdamW for the rest.
    optimizer: Literal["adamw", "muon"] = "adamw"
    #: The weight of the value loss, relative to the policy loss. Steerable.
    value_weight: float = perdure.steerable(0.5, min=0.0, max=1000.0)
    #: The dropout rate inside each block, during updates only. Steerable.
    dropout: float = perdure.steerable(0.0, min=0.0, max=0.95)

    def __post_init__(self) -> None:
        if self.network == "transformer" and self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if len(set(self.levels)) < len(self.levels):
            raise ValueError("levels lists a level twice")
        if self.max_ply <= self.opening_plies:
            raise ValueError(f"max_ply ({self.max_ply}) must be above opening_plies ({self.opening_plies})")
        if self.iterations > MAX_TOURNAMENTS * self.evaluate_every:
            raise ValueError(f"a run may have at most {MAX_TOURNAMENTS:,} tournaments: raise evaluate_every")
        if self.buffer < self.batch_size:
            raise ValueError(f"buffer ({self.buffer:,}) must hold at least batch_size ({self.batch_size:,}) positions")
        _check_starts(tuple(self.starts))
        if self.start_from is not None:
            check_weights(self.start_from, lambda: Network(self.shape()))
        if self.onnx or self.onnx_at_promotion:
            require("ataxx", "onnxruntime", "onnxscript")

    def shape(self) -> Shape:
        return Shape(self.network, self.width, self.layers, self.heads, self.feed_forward)

    def game(self) -> Ataxx:
        return Ataxx(self.max_ply, self.threefold)


@functools.lru_cache(8)
def _check_starts(starts: tuple[str, ...]) -> None:
    """Cached, because each point of a grid and each steer makes a new config with the same opening book."""
    for fen in starts:
        if not Ataxx().moves(parse_fen(fen)[None]).counts[0]:
            raise ValueError(f'"starts" has a position in which the game is over: {fen}')
