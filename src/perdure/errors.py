"""The exceptions that cross package boundaries."""

import errno
from collections.abc import Mapping
from typing import Any

NO_ROOM = "the disk or the quota is full"


class BadInput(ValueError):
    """An error that you must fix, such as a wrong config value or a missing file.

    Perdure raises it for invalid input, and commands then exit with status 2. Raise it in your own training function
    to fail the run without a retry. It is a subclass of `ValueError`.
    """


class Diverged(Exception):
    """Raise this in your training code to end the run in the state `diverged`.

    A diverged run counts as a result and not as a failure, so Perdure does not retry it.

    - `message`: why the run diverged.
    - `results`: a dict of results that the run can still report, such as the score of its best weights.
    """

    def __init__(self, message: str = "diverged", results: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        #: The results to store with the diverged run, or `None`.
        self.results = results


class Damaged(Exception):
    """A stored file cannot be read, or does not match its checksum."""


class Interrupted(BaseException):
    """Ends an attempt that was told to stop. It is not an `Exception`, so that users' handlers let it pass."""


def out_of_room(error: BaseException | None) -> bool:
    """Whether the error was caused by a full disk or quota."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
