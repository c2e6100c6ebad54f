"""Checking the environments that a config names."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

import gymnasium

from perdure.recipes.marl.batched import Batched
from perdure.recipes.marl.environments import Environments, Spaces, Teams

#: For each config key that names an environment: the class that opens it, from its name, arguments and count.
OPENERS: dict[str, Callable[[str, dict[str, Any], int], Environments]] = {"env": Teams, "batched_env": Batched}
_TAKES = {
    "env": 'a module such as "mpe2.simple_spread_v4", a "module:factory", or a Gymnasium id such as "CartPole-v1"',
    "batched_env": 'a "module:factory" such as "perdure.recipes.marl:SimpleSpread", or a Gymnasium id',
}


def check_environments(env: str | None, batched_env: str | None, arguments: dict[str, Any]) -> None:
    named = {key: name for key, name in (("env", env), ("batched_env", batched_env)) if name is not None}
    if not named:
        raise ValueError('it needs "env" or "batched_env"')
    first, *others = (_shape(key, name, json.dumps(arguments)) for key, name in named.items())
    if others and others != [first]:
        raise ValueError(
            f'"env" is {env} and "batched_env" is {batched_env}, which are different tasks: {first}, and {others[0]}. '
            'Use the same task in both, or set env = { none = true } to evaluate on "batched_env"'
        )


@functools.cache
def _shape(key: str, name: str, arguments: str) -> Spaces:
    try:
        with contextlib.closing(OPENERS[key](name, json.loads(arguments), 1)) as environments:
            return environments.shape
    except (ImportError, AttributeError, TypeError, AssertionError, gymnasium.error.Error) as error:
        raise ValueError(
            f'the environment "{name}" cannot be used: {str(error).rstrip(".")}. "{key}" takes {_TAKES[key]}'
        ) from None
