"""What a planned run waits for: its parent, or a search's decision at a rung."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence

from perdure.errors import Damaged
from perdure.results.record import RunRecord, is_finished, stored
from perdure.store.history import History
from perdure.store.plan import Trial
from perdure.store.records import Cause, State

#: The config value that an experiment's fork sets to its last step.
LENGTH = "steps"

_STUCK = {
    State.FAILED: ", which has failed",
    State.DIVERGED: ", which has diverged",
    State.PAUSED: ", which is paused",
}


def kept_step(history: History) -> int:
    """The step up to which no attempt will train the run again, even if a pruned trial's checkpoint is deleted."""
    outcome = history.attempts[-1].outcome() if history.attempts else None
    is_at_rung = outcome is not None and (outcome.state, outcome.cause) == (State.INTERRUPTED, Cause.RUNG)
    return outcome.step if outcome and is_at_rung else history.resume_step()


def kept_step_of(run: RunRecord) -> int:
    with contextlib.suppress(Damaged):
        return kept_step(stored(run).history()) if run.attempts else 0
    return 0


def parent_obstacle(parent: RunRecord, forked_at: int) -> str | None:
    """What a run waits for before it can branch off at that step, or with 0, come after the parent."""
    if not forked_at:
        return None if parent.state == State.DONE else parent.name + _STUCK.get(State(parent.state), "")
    if parent.state == State.DONE and parent.steps is None:
        return f'{parent.name}, which has no loop over run.steps or perdure.loop to fork. Use "after"'
    if type(length := parent.config.get(LENGTH)) is int and parent.steps not in (None, length):
        return (
            f'{parent.name}, whose loop has {parent.steps} steps, although "{LENGTH}" is {length} in its config. '
            f'A fork sets "{LENGTH}" to its own last step, so give that value another name'
        )
    if parent.state == State.DONE:
        ended = f'{parent.name}, which has ended at step {parent.step}, before step {forked_at}. Lower "at"'
        return None if parent.step >= forked_at else ended
    has_passed = parent.step > forked_at if is_finished(parent) else kept_step_of(parent) >= forked_at
    return None if has_passed else parent.name + _STUCK.get(State(parent.state), "")


def is_pruned(stops: Iterable[int | None], kept_step: int) -> bool:
    """Whether every group that uses a run has stopped it, and the run has reached each of those rungs.

    `stops` has the rung at which each group stopped the run, or None for a group that has not.
    """
    return all(stop is not None and kept_step >= stop for stop in stops)


def as_trial(run: RunRecord, uses: Sequence[Trial | None]) -> RunRecord:
    """The run with its trial and its state in the search. `uses` has an entry for each group that has the run."""
    trials = [trial for trial in uses if trial is not None]
    if trials:
        run = dataclasses.replace(run, trial=trials[0].number, confirms=trials[0].confirms)
    if run.state != State.INTERRUPTED:
        return run
    if not uses:
        return _pruned(run, run.step) if run.cause == Cause.RUNG else run
    step = kept_step_of(run) if trials else 0
    if is_pruned((trial.pruned_at if trial else None for trial in uses), step):
        return _pruned(run, step)
    rungs = [trial.pruned_at or trial.next_rung for trial in trials]
    if len(trials) < len(uses) or not all(rung is not None and step >= rung for rung in rungs):
        return dataclasses.replace(run, state=State.PENDING.value) if run.cause == Cause.RUNG else run
    return dataclasses.replace(run, state=State.PENDING.value, waits_for=f"other results at step {step}")


def _pruned(run: RunRecord, step: int) -> RunRecord:
    """The run marked as pruned, and without a final window, since it will never have one."""
    files = dataclasses.replace(stored(run), window=None)
    window: dict[str, list[int]] = {key: [] for key in run.window}
    return dataclasses.replace(run, state=State.PRUNED.value, step=step, window=window, evaluation=None, _stored=files)


def as_child(run: RunRecord, parent: RunRecord, forked_at: int) -> RunRecord:
    """The run with its parent. It inherits the parent's stale and steered marks."""
    changes = [change["step"] or 0 for change in parent.changes if change["command"] in ("steer", "stop")]
    is_steered = parent.steered and (not forked_at or not changes or min(changes) <= forked_at)
    waits = not is_finished(run) and run.state != State.RUNNING and not (forked_at and run.attempts)
    return dataclasses.replace(
        run,
        parent={"id": parent.id, "step": forked_at or None},
        stale=run.stale or (parent.stale and run.attempts > 0),
        steered=run.steered or is_steered,
        warnings=run.warnings + [f"it starts from {parent.name}, which was steered"] * is_steered,
        waits_for=run.waits_for or (parent_obstacle(parent, forked_at) if waits else None),
    )
