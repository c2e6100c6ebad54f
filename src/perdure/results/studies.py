"""Searches and ranges of seeds in words, for the closing table, the status and the report alike."""

from collections import Counter
from collections.abc import Sequence

from perdure.config.grid import label
from perdure.formatting import counted, listing
from perdure.results.groups import Members
from perdure.store.plan import PlannedRace, Trial
from perdure.store.records import State

LUCK = (
    "The best of many trials looks better than it is, because it was partly lucky, and these numbers do not correct "
    'for that. Add "confirm" to [search] to measure the best trials on new seeds.'
)


def settings_of(trial: Trial) -> str:
    return " ".join(label((name,), value) for name, value in trial.values.items())


def trial_state(members: Members) -> str:
    """Of all its runs together."""
    states = {run.state for run in members.runs}
    ending = (State.FAILED, State.DIVERGED, State.RUNNING, State.QUEUED, State.PAUSED, State.INTERRUPTED, State.PENDING)
    return next((state.value for state in (*ending, State.PRUNED) if state in states), State.DONE.value)


def by_search(everyone: Sequence[Members]) -> dict[str, list[Members]]:
    """Each search's trials, and then the groups that confirm them."""
    found: dict[str, list[Members]] = {}
    for members in everyone:
        if members.trial is not None:
            found.setdefault(members.trial.search, []).append(members)
    return found


def trial_counts(groups: Sequence[Members]) -> str:
    """Such as "60 trials: 7 done, 53 pruned"."""
    states = Counter(trial_state(members) for members in groups if members.trial and not members.trial.confirms)
    return f"{counted(states.total(), 'trial')}: {', '.join(f'{count:,} {state}' for state, count in states.items())}"


def race_verdict(race: PlannedRace) -> str | None:
    """None while it continues, or if there was nothing to decide."""
    left, seeds = race.left, counted(race.seeds, "seed")
    unjudged = [name for name, dropped in race.dropped.items() if dropped.by is None]
    caveat = f" Dropped because a run failed or diverged: {listing(unjudged, 5, '; ')}." if unjudged else ""
    if len(race.groups) < 2 or (len(left) > 1 and race.seeds < race.most):
        return None
    if len(left) > 1:
        return (
            f"No group is shown to be best after {seeds}. These could still be best: {listing(left, 10, '; ')}.{caveat}"
        )
    if len(unjudged) == len(race.dropped):
        return f"{left[0] if left else 'No group'} is left after {seeds}, without a statistical test.{caveat}"
    return f"{left[0] if left else 'No group'} is shown to be best, after {seeds}.{caveat}"
