"""A snapshot plays the evaluation's episodes, with no exploration."""

import contextlib

import perdure
from perdure.recipes.marl.config import Config
from perdure.recipes.marl.environments import Team
from perdure.recipes.marl.networks import Actor
from perdure.recipes.marl.rollouts import final_numbers, play

#: Environments that are open at a time.
SIDE_BY_SIDE = 32


def evaluate(snapshot: "perdure.WindowSnapshot[Config]") -> list[dict[str, float]]:
    """Episode `i` has the seed `snapshot.seed + i`, whatever the run and the step."""
    config, records = snapshot.config, []
    seeds = range(snapshot.seed, snapshot.seed + snapshot.episodes)
    with contextlib.ExitStack() as stack:
        teams = [
            stack.enter_context(contextlib.closing(Team(config.env, config.env_args))) for _ in seeds[:SIDE_BY_SIDE]
        ]
        actor = Actor(teams[0].shape, config.hidden).to(snapshot.device)
        actor.load_state_dict(snapshot.weights)
        for first in range(0, len(seeds), SIDE_BY_SIDE):
            some = seeds[first : first + SIDE_BY_SIDE]
            played = play(teams[: len(some)], some, actor, config.max_length, explore=False)
            for total, length, infos in zip(played.returns(), played.lengths(), played.infos, strict=True):
                reported = {name: value for name, value in final_numbers(infos).items() if name not in ("run", "step")}
                records.append(reported | {"return": float(total), "length": float(length)})
    return records
