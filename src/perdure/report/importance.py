"""Which settings of a search mattered: a random forest's permutation importance (Breiman, 2001), on held-out trials."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from perdure.config.values import Values, canonical

MIN_TRIALS = 15
#: Only this many of a search's first trials are used.
MAX_TRIALS = 2000
#: The share of the variance that the forest must explain, or its importances are noise.
MIN_EXPLAINED = 0.15
FOLDS, TREES, SHUFFLES = 5, 40, 10


def importances(settings: Sequence[Values], outcomes: Sequence[float]) -> dict[str, float] | None:
    """Each setting's share, the largest first. Empty if the settings explain nothing, and None with too few trials."""
    if len(settings) < MIN_TRIALS:
        return None
    return dict(_importances(json.dumps([settings[:MAX_TRIALS], outcomes[:MAX_TRIALS]])))


@functools.lru_cache(256)  # The dashboard asks again and again.
def _importances(trials: str) -> list[tuple[str, float]]:
    import numpy as np
    from sklearn.ensemble import RandomForestRegressor

    settings, outcomes = json.loads(trials)
    names, targets = list(settings[0]), np.array(outcomes)
    inputs = np.array([_ranks([each[name] for each in settings]) for name in names]).T
    random, errors = np.random.default_rng(0), np.zeros(1 + len(names))
    for fold in range(FOLDS):
        held = np.arange(len(targets)) % FOLDS == fold
        forest = RandomForestRegressor(TREES, min_samples_leaf=2, random_state=0).fit(inputs[~held], targets[~held])
        copies = np.tile(inputs[held], (1 + len(names), SHUFFLES, 1, 1))
        for column in range(len(names)):
            copies[1 + column, :, :, column] = random.choice(inputs[:, column], copies.shape[1:3])
        predicted = forest.predict(copies.reshape(-1, len(names))).reshape(copies.shape[:3])
        errors += ((predicted - targets[held]) ** 2).mean(1).sum(1)
    gains = np.maximum(errors[1:] - errors[0], 0)
    if not errors[0] < (1 - MIN_EXPLAINED) * targets.var() * len(targets) or not gains.any():
        return []
    return sorted(zip(names, (gains / gains.sum()).tolist(), strict=True), key=lambda pair: -pair[1])


def _ranks(values: list[Any]) -> list[int]:
    """Ranks make the scale of a range irrelevant, and give categorical values a number."""
    keys = values if all(type(value) in (int, float) for value in values) else list(map(canonical, values))
    order = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return [order[key] for key in keys]
