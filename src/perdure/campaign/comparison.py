"""Where two trainings of one run first differ."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from perdure.config.values import canonical
from perdure.store import layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.store.metrics import Row, read_lines, read_rows
from perdure.store.records import Outcome


@dataclass(frozen=True)
class Difference:
    step: int
    #: Paths in the state, or names of metrics or results.
    names: list[str]
    kind: str


def first_difference(straight: History, other: History) -> Difference | None:
    """`straight` has one attempt. At one step, state is named before metrics, and those before results."""
    found = [_in_state(straight.attempts[0], attempt) for attempt in other.attempts]
    found += [_in_metrics(straight, other), _at_the_end(_outcome(straight), _outcome(other))]
    return min(filter(None, found), key=lambda difference: difference.step, default=None)


def _outcome(history: History) -> Outcome:
    outcome = history.attempts[-1].outcome()
    assert outcome is not None
    return outcome


def _states(attempt: AttemptFolder) -> Iterator[tuple[int, dict[str, str | None]]]:
    hashes: dict[str, str | None] = {}
    for row in read_lines(attempt / layout.TRACE):
        hashes.update(row["changed"])
        yield row["step"], hashes


def _in_state(straight: AttemptFolder, other: AttemptFolder) -> Difference | None:
    reference = _states(straight)
    for step, hashes in _states(other):
        expected = next((found for at, found in reference if at == step), None)
        if expected is None:
            return None  # It went on for longer, which its outcome shows.
        if names := [name for name in expected | hashes if expected.get(name) != hashes.get(name)]:
            return Difference(step, names, "state")
    return None


def _in_metrics(straight: History, other: History) -> Difference | None:
    absent: Row = {}
    for ours, theirs in itertools.zip_longest(read_rows(straight), read_rows(other), fillvalue=absent):
        if names := _differing(ours, theirs):
            step = min(row["step"] for row in (ours, theirs) if row)
            return Difference(step, [name for name in names if name != "step"] or names, "metrics")
    return None


def _at_the_end(ours: Outcome, theirs: Outcome) -> Difference | None:
    step = min(ours.step, theirs.step)
    if (ours.state, ours.step) != (theirs.state, theirs.step):
        return Difference(step, [f"{end.state} at step {end.step}" for end in (ours, theirs)], "ending")
    if ours.digest != theirs.digest:
        return Difference(step, ["the final state"], "state")
    names = _differing(ours.results or {}, theirs.results or {})
    return Difference(step, names, "results") if names else None


def _differing(ours: dict[str, object], theirs: dict[str, object]) -> list[str]:
    """By their spelling, so that NaN equals NaN."""
    return [name for name in ours | theirs if canonical(ours.get(name)) != canonical(theirs.get(name))]
