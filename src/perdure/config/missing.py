"""Data that a config needs before anything trains, but that a dry run can do without."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from perdure.errors import BadInput

_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)


def missing_data(message: str) -> None:
    """Report that data which a run needs is missing. Call this in your config's `__post_init__`.

    - `message`: what is missing, and how to get it.

    Raises `BadInput` with the message, before anything trains. Under `perdure run --dry-run` it returns instead, and
    Perdure prints the message with the plan, so that you can check a campaign before you have the data.
    """
    if (noted := _noted.get()) is None:
        raise BadInput(message)
    noted.append(message)


@contextlib.contextmanager
def noting_missing_data(is_dry_run: bool) -> Iterator[list[str]]:
    noted: list[str] = []
    token = _noted.set(noted if is_dry_run else None)
    try:
        yield noted
    finally:
        _noted.reset(token)
