"""The parts of a found state that differ between two runs without mattering. The digest leaves them out."""

from collections.abc import Callable

from perdure.training import rng
from perdure.training.state.codec import Packed
from perdure.training.state.digest import part_hash, parts
from perdure.training.state.origins import Origins
from perdure.training.state.tracked import GENERATORS


class Uncompared:
    """What was read from a clock, and random generators that the loop has not drawn from, which few scripts seed."""

    def __init__(self, origins: Origins, is_timed: Callable[[str], bool]) -> None:
        self._is_timed = is_timed
        generators = [path for path, origin in origins.by_path.items() if isinstance(origin.value, rng.KINDS)]
        self._generators = tuple(f"{path}/" for path in (GENERATORS, *generators))
        #: The hash of each part of a generator before the run's first step.
        self._first: dict[str, str] | None = None

    def resume_from(self, saved: Packed) -> None:
        self._first = saved.tree.get("first-draws", {})

    def mark(self, packed: Packed, given: set[str]) -> None:
        """State dicts, which are `given` under these names, go by no name in the user's code, and are never times."""
        timed, drawn = [], {}
        pairs = [pair for pair in packed.tree["pairs"] if pair[0] == GENERATORS or pair[0] not in given]
        for path, node in parts(Packed(packed.tree | {"pairs": pairs}, packed.tensors)):
            if f"{path}/".startswith(self._generators):
                drawn[path] = part_hash(packed, node)
            elif self._is_timed(path):
                timed.append(path)
        self._first = first = drawn if self._first is None else self._first
        packed.tree["first-draws"] = first
        packed.tree["uncompared"] = sorted({*timed, *(path for path in drawn if drawn[path] == first.get(path))})
