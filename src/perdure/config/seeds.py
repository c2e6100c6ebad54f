"""A campaign's seeds: a list, or a range that is used until the comparison is decided."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Discriminator, Field, Tag, model_validator

from perdure.config.values import distinct

MAX_SEEDS = 1000

# Torch's CPU generator ignores the bits above 32, so larger seeds would silently repeat smaller ones.
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Seeds = Annotated[list[Seed], AfterValidator(distinct)]


class SeedRange(BaseModel, frozen=True):
    #: How many seeds every group gets. Seeds are numbered from 0.
    min: int = Field(ge=2, le=MAX_SEEDS)
    #: The most seeds that a group gets. Seeds are added only while the group could still be the best.
    max: int = Field(ge=2, le=MAX_SEEDS)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.max < self.min:
            raise ValueError('"min" is above "max". Swap them')
        return self


def _kind(value: Any) -> str:
    return "a range" if isinstance(value, dict | SeedRange) else "a list"


SeedsOrRange = Annotated[Annotated[Seeds, Tag("a list")] | Annotated[SeedRange, Tag("a range")], Discriminator(_kind)]
