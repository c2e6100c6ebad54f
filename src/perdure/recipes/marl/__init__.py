"""Multi-agent PPO. In a campaign file: "perdure.recipes.marl:train", and "perdure.recipes.marl:evaluate"."""

from importlib.util import find_spec

import perdure

if find_spec("gymnasium") is None:
    raise perdure.BadInput("This needs gymnasium, from the marl extra. In Perdure's folder: pip install '.[marl]'")

from perdure.recipes.marl.config import Config
from perdure.recipes.marl.evaluation import evaluate
from perdure.recipes.marl.training import train

#: Raise this with any change that alters what a run computes. Finished runs are then marked stale.
BEHAVIOUR = 1

__all__ = ["Config", "evaluate", "train"]
