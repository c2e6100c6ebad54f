"""What all kinds of attempt have in common."""

import json
import math
import os
import warnings
from typing import Any, Protocol

from perdure.config.values import MAX_DEPTH, KeyPath, to_plain, too_deep
from perdure.errors import BadInput
from perdure.store import layout
from perdure.store.history import History
from perdure.store.inbox import Command
from perdure.store.layout import AttemptFolder
from perdure.store.metrics import read_lines, reported_rows
from perdure.store.records import Cause, Heartbeat, Outcome
from perdure.worker.kernels import refusal_behind

MAX_RESULTS_BYTES = 1_000_000


class Reporter(Protocol):
    """What an attempt needs of its work, whoever sets that going."""

    def environment(self) -> dict[str, str]:
        """What its exactness depends on, besides the user's code."""

    def open(self, history: History) -> tuple[int, list[str]]:
        """Before the claim: the step that it will resume from, and any warnings. Raises `Damaged`."""

    def report(self) -> Heartbeat: ...

    def bytes_needed(self) -> int: ...

    def close(self, outcome: Outcome) -> None:
        """After the outcome is durable."""


class Work(Reporter, Protocol):
    def do(self, attempt: AttemptFolder, journal: list[Command]) -> Outcome:
        """A finished outcome, or an exception."""


class Failure(Exception):
    """A failure whose message says it all, with no traceback to show."""

    def __init__(self, message: str, cause: Cause = Cause.ERROR) -> None:
        super().__init__(message)
        self.cause = cause


def describe_error(error: BaseException) -> tuple[Cause, str]:
    if isinstance(error, Failure):
        return error.cause, str(error)
    if isinstance(error, BadInput):
        return Cause.CONFIG, str(error)
    if isinstance(error, SystemExit):
        return (
            Cause.ERROR,
            f"the function called sys.exit({error.code!r}). A run is done only when its function returns",
        )
    if refusal := refusal_behind(error):
        return Cause.CONFIG, refusal
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return Cause.MEMORY, f"out of memory ({message.rstrip(': ')})"
    return Cause.ERROR, message


def plain_results(returned: Any) -> dict[str, Any]:
    try:
        results = to_plain({} if returned is None else returned, _result_part, str)
        nested = too_deep(results)
    except RecursionError:
        nested = True
    if nested:
        raise BadInput(f"The run's results are nested more than {MAX_DEPTH} deep, which is the limit.")
    if isinstance(results, int | float):
        return {"result": results}
    if not isinstance(results, dict):
        raise BadInput(
            f'A run\'s results must be a dict, such as {{"accuracy": 0.9}}, not a {type(returned).__name__}.'
        )
    if len(json.dumps(results)) > MAX_RESULTS_BYTES:
        raise BadInput("The run's results are over 1 MB, which is the limit. Write large results to run.folder.")
    return results


def _result_part(value: Any, path: KeyPath) -> Any:
    """Of all that JSON lacks, tensors, arrays and NumPy's scalars are taken."""
    what = f'The result "{"/".join(path)}"' if path else "What the function returned"
    if not hasattr(value, "tolist"):
        raise BadInput(
            f"{what} is a {type(value).__name__}. Return numbers and text in a dict, and write the rest to run.folder."
        )
    count = math.prod(getattr(value, "shape", (2,)))
    if count > MAX_RESULTS_BYTES:
        raise BadInput(f"{what} has {count:,} numbers. Write large results to run.folder.")
    return value.item() if count == 1 else value.tolist()


def last_reported(history: History) -> tuple[int, dict[str, float], list[str]]:
    """For a run that numbers its own rows: its last step and values, and a warning of lines that are not rows."""
    last: dict[str, Any] = {"step": 0}
    with warnings.catch_warnings(record=True, action="always") as caught:
        # An earlier attempt may have got further than the one that ended the run.
        own = sorted(read_lines(history.attempts[-1] / layout.LOOSE_METRICS), key=lambda row: row["step"])
        for row in (*reported_rows(history), *own):
            last |= {name: value for name, value in row.items() if isinstance(value, int | float)}
    found = [str(warning.message).rpartition(os.sep)[2] for warning in caught or []]
    if "run" in last:
        found.append('the run logged a metric named "run", which tables replace with the run\'s id. Rename it')
    return last.pop("step"), last, found
