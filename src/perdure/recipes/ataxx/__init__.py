"""Self-play at Ataxx, with a gate and a league. In a campaign file: "perdure.recipes.ataxx:train"."""

from typing import TYPE_CHECKING

from perdure.recipes.extras import lazily, require

require("ataxx", "numba")

if TYPE_CHECKING:
    from perdure.recipes.ataxx.config import Config
    from perdure.recipes.ataxx.training import train
else:
    __getattr__ = lazily(__name__, Config="config", train="training")

#: Raise this with any change that alters what a run computes. Finished runs are then marked stale.
BEHAVIOUR = 1

__all__ = ["Config", "train"]
