"""The exceptions that cross package boundaries."""

import errno
from collections.abc import Mapping
from typing import Any

NO_ROOM = "the disk or the quota is full"


class BadInput(ValueError):
    """The user must change something. Commands exit with status 2, and a run that raises it is not retried."""


class Diverged(Exception):
    """Raise this in a training function to end the run as `diverged`: a result, which is never retried."""

    def __init__(self, message: str = "diverged", results: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        #: What the run still has to report, such as the score of its best weights.
        self.results = results


class Damaged(Exception):
    """A stored file cannot be read, or does not match its checksum."""


class Interrupted(BaseException):
    """Ends an attempt that was told to stop. It is not an `Exception`, so that users' handlers let it pass."""


def out_of_room(error: BaseException | None) -> bool:
    """Whether a full disk or quota lies behind an error."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
