"""A snapshot plays the evaluation's episodes, with no exploration."""

import contextlib

import perdure
from perdure.recipes.marl.config import Config
from perdure.recipes.marl.networks import Actor
from perdure.recipes.marl.rollouts import final_numbers, play

#: Environments that are open at a time.
SIDE_BY_SIDE = 32


def evaluate(snapshot: "perdure.WindowSnapshot[Config]") -> list[dict[str, float]]:
    """Score a snapshot by playing episodes without exploration.

    Under `[evaluate]` in a campaign file: `function = "perdure.recipes.marl:evaluate"`. Episode `i` has the seed
    `snapshot.seed + i`, so every run and every snapshot is scored on the same episodes.

    - `snapshot`: the snapshot, which Perdure passes in.

    Returns a dict for each episode, with its `return`, its `length` and any numbers in the agents' final `info`.
    """
    config, records = snapshot.config, []
    seeds = range(snapshot.seed, snapshot.seed + snapshot.episodes)
    at_once = min(len(seeds), SIDE_BY_SIDE) if config.env else len(seeds)
    with contextlib.closing(config.open_environments("env" if config.env else "batched_env", at_once)) as environments:
        actor = Actor(environments.shape, config.hidden).to(snapshot.device)
        actor.load_state_dict(snapshot.weights)
        for first in range(0, len(seeds), at_once):
            played = play(environments, seeds[first : first + at_once], actor, config.max_length, explore=False)
            for total, length, infos in zip(played.returns(), played.lengths(), played.infos, strict=True):
                reported = {name: value for name, value in final_numbers(infos).items() if name not in ("run", "step")}
                records.append(reported | {"return": float(total), "length": float(length)})
    return records
