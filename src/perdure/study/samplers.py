"""Proposing a trial's values. Each proposal depends on its number and on what it is shown, and on nothing else."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from perdure.config.search import Search
from perdure.config.space import Space
from perdure.config.values import canonical

if TYPE_CHECKING:
    from perdure.study.tpe import Tpe

#: For each setting of the space, in its order.
Point = list[Any]

#: TPE draws at random until it sees this many trials.
STARTUP = 10
#: A small space counts as used up when this many draws for each trial so far have given nothing new.
DRAWS = 50


class Sampler:
    def __init__(self, search: Search, space: Space) -> None:
        self._search = search
        self._space = space
        self.points: list[Point] = []
        self._taken: set[str] = set()

    @property
    def learns(self) -> bool:
        return self._search.sampler == "tpe" and len(self.points) >= STARTUP

    def add(self, point: Point) -> None:
        self.points.append(point)
        self._taken.add(canonical(point))

    def propose(self, places: Sequence[float | None] = ()) -> Point | None:
        """A point that no earlier trial has, if there is one. `places` ranks the earlier trials, where visible."""
        return next((point for point in self._candidates(places) if canonical(point) not in self._taken), None)

    def _candidates(self, places: Sequence[float | None]) -> Iterator[Point]:
        number = len(self.points)
        if self._search.sampler == "sobol":
            yield self._at(
                self._sobol.reset().fast_forward(number).random(1)[0] if number else self._sobol.reset().random(1)[0]
            )
        elif self.learns and sum(place is not None for place in places) >= STARTUP:
            for tries in range(3):
                yield self._tpe.propose(self.points, places, int(self._share("tpe", tries) * 2**32))
        for tries in range(DRAWS * (number + 1)):
            yield self._at([self._share(path, tries) for path in self._space])

    def _at(self, shares: Iterable[float]) -> Point:
        return [each.at(float(share)) for each, share in zip(self._space.values(), shares, strict=True)]

    def _share(self, what: object, tries: int) -> float:
        """Uniform, from a hash, so that no library's version changes it."""
        digest = hashlib.sha256(canonical([self._search.seed, len(self.points), what, tries]).encode()).digest()
        return (int.from_bytes(digest[:8]) >> 11) / 2**53

    @functools.cached_property
    def _sobol(self) -> Any:
        from scipy.stats import qmc

        return qmc.Sobol(len(self._space), seed=self._search.seed)

    @functools.cached_property
    def _tpe(self) -> "Tpe":
        from perdure.study.tpe import Tpe

        return Tpe(self._space)
