"""Image classification. In a campaign file: train = "perdure.recipes.classify:train"."""

from perdure.recipes.classify.config import Config
from perdure.recipes.classify.models import build_model
from perdure.recipes.classify.training import train

#: Raise this with any change that alters what a run computes. Finished runs are then marked stale.
BEHAVIOUR = 2

__all__ = ["Config", "build_model", "train"]
