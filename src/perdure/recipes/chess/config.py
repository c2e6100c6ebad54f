"""The recipe's config."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

import perdure
from perdure.recipes.chess.generator import Generator
from perdure.recipes.chess.model import SIZES, Decoder, Shape
from perdure.recipes.chess.tokens import DEFAULT_PLY, MAX_PLY
from perdure.recipes.fields import Count, Precision, Share
from perdure.recipes.weights import check_weights


@dataclass(frozen=True)
class Config:
    """The settings of the `chess` recipe. The defaults are the published ones, for a GPU."""

    #: A preset for `width`, `layers`, `heads` and `feed_forward`.
    size: Literal["toy", "small", "base", "large"] = "small"
    #: The model's width. By default, that of `size`.
    width: Annotated[int, Field(ge=2, le=16_384)] | None = None
    #: The number of transformer blocks. By default, that of `size`.
    layers: Annotated[int, Field(ge=1, le=256)] | None = None
    #: The number of attention heads. By default, that of `size`.
    heads: Annotated[int, Field(ge=1, le=256)] | None = None
    #: The width of the feed-forward layers. By default, that of `size`.
    feed_forward: Annotated[int, Field(ge=1, le=65_536)] | None = None
    #: Whether moves share vectors for their source, target and promotion in the output layer. It learns faster.
    factored_head: bool = False
    #: Weights written by `perdure export`, to start from instead of random weights.
    start_from: Path | None = None

    #: A game ends after this many plies.
    max_ply: Annotated[int, Field(ge=1, le=MAX_PLY)] = DEFAULT_PLY
    #: The probability that a random game plays a mate in one, when there is one.
    mate_boost: Share = 0.0
    #: Whether to leave out the games that reach `max_ply`.
    discard_ply_limit: bool = False
    #: Whether sequences start with padding instead of the game's outcome.
    no_outcome_token: bool = False
    #: How many threads generate the next step's games while the current step trains.
    generator_threads: Annotated[int, Field(ge=1, le=256)] = 1

    #: The number of training steps.
    steps: Count = 100_000
    #: The number of games in a batch.
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 256
    #: The number of batches whose gradients are accumulated in each step.
    accumulate: Annotated[int, Field(ge=1, le=1024)] = 1
    #: The number of steps over which the learning rate rises to `lr`.
    warmup_steps: Annotated[int, Field(ge=0)] = 1000
    #: The precision of training: "fp32", or "bf16" or "fp16" for mixed precision.
    precision: Precision = "fp32"
    #: Whether to use `torch.compile`.
    compile: bool = False

    #: The peak learning rate. Steerable.
    lr: float = perdure.steerable(3e-4, min=0.0, max=1.0)
    #: The optimizer's weight decay. Steerable.
    weight_decay: float = perdure.steerable(0.01, min=0.0, max=10.0)
    #: The norm to which gradients are clipped. Steerable.
    clip: float = perdure.steerable(1.0, min=1e-6, max=1e6)

    #: The number of steps between logs of the training metrics. Steerable.
    log_every: int = perdure.steerable(10, min=1)
    #: The number of steps between validations. Steerable.
    validate_every: int = perdure.steerable(500, min=1)
    #: The number of validation games.
    validation_games: Annotated[int, Field(ge=1, le=1_000_000)] = 512
    #: The seed of the validation games. It is not the run's seed, so all runs are scored on the same games.
    validation_seed: Annotated[int, Field(ge=0)] = 0

    #: Whether the output layer has only padding and the 1,968 moves that some piece can make.
    compact_vocabulary: bool = False
    #: Whether Black's moves have separate embeddings from White's.
    embed_sides: bool = False
    #: The share of `lr` at which the cosine decay ends.
    lr_floor: Share = 0.1
    #: The optimizer: AdamW, or Muon for the hidden weight matrices and AdamW for the rest.
    optimizer: Literal["adamw", "muon"] = "adamw"

    def __post_init__(self) -> None:
        shape = self.shape()
        if shape.width % (2 * shape.heads):
            raise ValueError(f"width ({shape.width}) must be a multiple of twice the heads ({shape.heads})")
        if self.batch_size * self.accumulate > 1 << 20:
            raise ValueError("batch_size x accumulate can be at most 1,048,576 games")
        self.generator()
        if self.start_from is not None:
            check_weights(self.start_from, lambda: Decoder(shape))

    def shape(self) -> Shape:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Shape)}
        return dataclasses.replace(SIZES[self.size], **{name: value for name, value in given.items() if value})

    def generator(self) -> Generator:
        return Generator(self.max_ply, self.mate_boost, self.discard_ply_limit, self.no_outcome_token)
