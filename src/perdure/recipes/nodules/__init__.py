"""Lung-nodule detection under the ten-fold LUNA16 protocol. In a campaign file: "perdure.recipes.nodules:train"."""

from typing import TYPE_CHECKING

from perdure.recipes.extras import lazily

if TYPE_CHECKING:
    from perdure.recipes.nodules.config import Config
    from perdure.recipes.nodules.training import train
else:
    __getattr__ = lazily(__name__, Config="config", train="training")

#: Raise this with any change that alters what a run computes. Finished runs are then marked stale.
BEHAVIOUR = 1

__all__ = ["Config", "train"]
