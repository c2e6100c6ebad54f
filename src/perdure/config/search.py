"""The keys of [search]. The comment on each is its description in campaign.schema.json."""

import itertools
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from perdure.config.seeds import Seed, Seeds

MAX_TRIALS = 10_000
MAX_RUNGS = 20


def _rising(steps: list[int]) -> list[int]:
    if any(first >= second for first, second in itertools.pairwise(steps)):
        raise ValueError("it should list each step once, in increasing order, such as [2, 6, 18]")
    return steps


class Confirm(BaseModel, frozen=True):
    #: How many of the best trials to train again.
    top: int = Field(default=3, ge=1, le=MAX_TRIALS)
    #: The seeds of the confirmation runs. They must differ from the seeds that the search uses.
    seeds: Seeds


class Search(BaseModel, frozen=True):
    #: How many configs to try. If you raise it later, the same search continues.
    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    #: How configs are proposed. "tpe" learns from earlier results, and needs the search extra.
    sampler: Literal["tpe", "random", "sobol"] = "tpe"
    #: The sampler's random seed. The runs themselves use the campaign's seeds.
    seed: Seed = 0
    #: How many full-length trials TPE may propose ahead of the results. Use about twice the number of slots.
    width: int = Field(default=8, ge=1, le=MAX_TRIALS)
    #: The steps at which trials are compared. Only the best third continue past each one.
    rungs: Annotated[list[Annotated[int, Field(ge=1)]], Field(max_length=MAX_RUNGS), AfterValidator(_rising)] = []
    #: Train the best trials again, to the end, on new seeds.
    confirm: Confirm | None = None
    #: For each config key, a range such as { low = 1e-5, high = 0.1, log = true }, or a list of choices.
    space: dict[str, Any] = {}
