"""What every reader returns: a dataset's arrays, and the notes and warnings about them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import perdure

#: `x` as samples x channels x height x width, and `y` as class numbers; `test_x` and `test_y` if there is a test split.
Arrays = dict[str, np.ndarray]

MAX_BYTES = 16 << 30
_EXAMPLES = 5


class Notice(NamedTuple):
    """A line for the log of every run on the data."""

    text: str
    #: The name under which the run's results have `number`.
    result: str | None = None
    number: int = 0

    @classmethod
    def counting(cls, result: str, what: str, names: Sequence[object]) -> list["Notice"]:
        """A warning, unless there are no `names`."""
        examples = ", ".join(map(str, names[:_EXAMPLES])) + (", ..." if len(names) > _EXAMPLES else "")
        return [cls(f"warning: {what}: {len(names):,} ({examples})", result, len(names))] if names else []


class Decoded(NamedTuple):
    arrays: Arrays
    notices: Sequence[Notice] = ()


def within_limit(size: int, path: Path) -> int:
    if size > MAX_BYTES:
        raise perdure.BadInput(f"{path} decodes to over {MAX_BYTES >> 30} GiB, which is the limit. Use smaller images.")
    return size
