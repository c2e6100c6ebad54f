"""The recipe's settings. The defaults suit a CPU."""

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
    network: Literal["conv", "transformer"] = "conv"
    width: Annotated[int, Field(ge=1, le=4096)] = 32
    layers: Annotated[int, Field(ge=1, le=128)] = 2
    heads: Annotated[int, Field(ge=1, le=128)] = 8
    feed_forward: Annotated[int, Field(ge=1, le=16_384)] = 512

    #: Every game begins at one of these, and then has `opening_plies` random clones.
    starts: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_STARTS)] = (START,)
    opening_plies: Annotated[int, Field(ge=0, le=100)] = 6
    max_ply: Annotated[int, Field(ge=1, le=LONGEST)] = 400
    threefold: bool = True

    #: A step plays in each of `games` games, and then makes `updates` updates.
    warmup_steps: Annotated[int, Field(ge=0)] = 300
    iterations: Annotated[int, Field(ge=1, le=100_000)] = 20
    iteration_steps: Count = 100
    games: Games = 256
    simulations: Simulations = 16
    search: Literal["gumbel", "puct"] = "gumbel"
    #: The levels that the warm-up imitates, and that are opponents after it.
    teachers: Levels = ("hard", "gambit", "sentinel", "apex")
    #: The share of games against itself, at first and at last. The ladder and the league halve the rest.
    self_play: tuple[Share, Share] = (0.8, 1.0)

    buffer: Annotated[int, Field(ge=1, le=100_000_000)] = 100_000
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.03
    validation_positions: Annotated[int, Field(ge=1, le=1_000_000)] = 4096
    td_lambda: Share = 0.8
    updates: Annotated[int, Field(ge=1, le=10_000)] = 4
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 256
    lr: float = perdure.steerable(3e-3, min=0.0, max=1.0)
    weight_decay: float = perdure.steerable(0.01, min=0.0, max=10.0)
    clip: float = perdure.steerable(1.0, min=1e-6, max=1e6)
    log_every: int = perdure.steerable(10, min=1)
    precision: Precision = "fp32"
    tf32: bool = False
    compile: bool = False

    #: In iterations. The first level is the anchor of the ratings.
    evaluate_every: Count = 4
    levels: Levels = ("hard", "sentinel", "apex")
    #: Openings against each opponent, and in each round of the gate.
    pairs: Annotated[int, Field(ge=1, le=4096)] = 24
    evaluation_simulations: Simulations = 16
    gate_rounds: Annotated[int, Field(ge=1, le=100)] = 4
    gate_alpha: Rate = 0.05
    gate_beta: Rate = 0.05
    gate_margin: Rate = 0.1
    patience: int = perdure.steerable(2, min=1)
    delta: float = perdure.steerable(0.03, min=0.0, max=1.0)
    league_top: Annotated[int, Field(ge=1, le=32)] = 2
    #: Write model.onnx in the run's folder at the end.
    onnx: bool = False
    #: Write each new champion in the folder onnx.
    onnx_at_promotion: bool = False
    on_export_error: Literal["fail", "warn"] = "fail"

    #: What `perdure export` wrote, to begin with in place of random weights.
    start_from: Path | None = None
    #: The plies that a step of the warm-up plays in each game.
    warmup_plies: Annotated[int, Field(ge=1, le=1000)] = 4
    c_puct: Annotated[float, Field(gt=0, le=100)] = C_PUCT
    optimizer: Literal["adamw", "muon"] = "adamw"
    value_weight: float = perdure.steerable(0.5, min=0.0, max=1000.0)
    dropout: float = perdure.steerable(0.0, min=0.0, max=0.95)

    def __post_init__(self) -> None:
        if self.network == "transformer" and self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if len(set(self.levels)) < len(self.levels):
            raise ValueError("levels names a level twice")
        if self.max_ply <= self.opening_plies:
            raise ValueError(f"max_ply ({self.max_ply}) must be above opening_plies ({self.opening_plies})")
        if self.iterations > MAX_TOURNAMENTS * self.evaluate_every:
            raise ValueError(f"a run may have {MAX_TOURNAMENTS:,} evaluations: raise evaluate_every")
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
            raise ValueError(f'"starts" has a game that is over: {fen}')
