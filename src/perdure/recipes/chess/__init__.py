"""A decoder that learns the rules of chess from random games. In a campaign file: "perdure.recipes.chess:train"."""

from typing import TYPE_CHECKING

from perdure.recipes.extras import lazily, require

require("chess", "numba")

if TYPE_CHECKING:
    from perdure.recipes.chess.config import Config
    from perdure.recipes.chess.training import train
else:
    __getattr__ = lazily(__name__, Config="config", train="training")

#: Raise this with any change that alters what a run computes. Finished runs are then marked stale.
BEHAVIOUR = 1

__all__ = ["Config", "train"]
