"""The exceptions that cross package boundaries, and the wording that messages share."""

import difflib
import errno
import re
from collections.abc import Iterable, Mapping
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
    """Ends an attempt that was told to leave. It is not an `Exception`, so that users' handlers let it pass."""


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that names the option nearest to a wrong word, or lists the options if none is near."""
    known = list(options)
    near = difflib.get_close_matches(word[:200], known, n=1)
    return f'Did you mean "{near[0]}"?' if near else f"The choices are: {listing(known)}."


def listing(items: Iterable[object], most: int = 30, between: str = ", ") -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (between.join(names[:most]) or "none") + more


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def missing_extra(who: str, extra: str) -> str:
    return f"{who} needs the {extra} extra. In Perdure's folder: pip install '.[{extra}]'"


def out_of_room(error: BaseException | None) -> bool:
    """Whether a full disk or quota lies behind an error."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
