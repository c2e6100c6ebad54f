"""Which runs are compared as one group, by which metric, and in what order."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from perdure.config.goal import Goal
from perdure.config.identity import text_digest
from perdure.config.values import canonical
from perdure.errors import BadInput
from perdure.formatting import suggest
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_own_fork, last_logged, stored
from perdure.store.plan import PlannedRace, PlannedSearch, Trial
from perdure.store.records import Spec, State

_LOWER_IS_BETTER = re.compile(
    r"(?<![a-z])(loss|error|err|perplexity|ppl|nll|mse|rmse|mae|wer|cer|fid|regret)(?![a-z])", re.I
)


@dataclass(frozen=True)
class Members:
    name: str
    runs: list[RunRecord]
    folds: int | None
    #: False for `perdure fork`'s runs, those of `--set`, and those that have left the plan.
    planned: bool = True
    #: The goal of its experiment.
    goal: Goal | None = None
    trial: Trial | None = None
    search: PlannedSearch | None = None
    #: Set if its number of seeds depends on results.
    race: PlannedRace | None = None

    @property
    def is_ranked(self) -> bool:
        """A pruned trial is in no mean, and a search with `confirm` is judged by the confirmation runs alone."""
        if self.trial is None or self.search is None:
            return not any(run.state == State.PRUNED for run in self.runs)
        return self.trial.confirms or not (self.search.is_confirmed or self.trial.pruned_at)


def planned_groups(campaign: RunIndex) -> list[Members]:
    """Each experiment at each point of its grid."""
    if (plan := campaign.plan) is None:
        return []
    runs, searches = {run.id: run for run in campaign}, {search.name: search for search in plan.searches}
    races = {name: race for race in plan.races for name in race.groups}
    return [
        Members(
            variant.name,
            [runs[run.id] for run in variant.runs],
            variant.folds,
            goal=Goal.parse(variant.goal) if variant.goal else campaign.goal,
            trial=variant.trial,
            search=searches.get(variant.trial.search) if variant.trial else None,
            race=races.get(variant.name),
        )
        for variant in plan.variants
    ]


def by_goal(everyone: list[Members], own: Goal | None) -> dict[Goal | None, list[Members]]:
    """The campaign's own goal comes first if a group has it, and then the others from the last experiment back."""
    goals = dict.fromkeys(members.goal for members in reversed(everyone)) or {own: None}
    return {
        goal: [members for members in everyone if members.goal == goal]
        for goal in sorted(goals, key=lambda goal: goal is None or goal != own)
    }


def members_of(campaign: RunIndex) -> list[Members]:
    """The planned groups, each set of runs once, and then the runs outside the plan. A fork stands alone."""
    distinct: dict[object, Members] = {}
    for members in planned_groups(campaign):  # Two experiments may be one config.
        distinct.setdefault((*(run.id for run in members.runs), members.goal, members.trial and members.name), members)
    found = list(distinct.values())
    others: dict[tuple[str, int | None], list[RunRecord]] = {}
    specs = {run.id: spec for run in campaign if (spec := stored(run).spec)}
    for run in campaign:
        if run.id not in campaign.planned and run.id in specs:
            others.setdefault((_settings(specs[run.id], specs), specs[run.id].identity.folds), []).append(run)
    names = {members.name for members in found}
    for (_, folds), same in others.items():
        first = same[0]
        parts = [
            part for part in first.name.split(",") if is_own_fork(first) or not part.startswith(("seed=", "fold="))
        ]
        name = ",".join(parts) or first.experiment
        names.add(name := f"{name} ({first.id[:8]})" if name in names else name)
        found.append(Members(name, same, folds, planned=False, goal=campaign.goal_of(first)))
    return found


def _settings(spec: Spec, specs: dict[str, Spec]) -> str:
    """A key that is equal for runs that differ only in seed and fold. Confirmation runs get a key of their own."""
    after = spec.identity.after
    origin = _settings(specs[after], specs) if after in specs else after
    shared = vars(spec.identity) | {"seed": 0, "fold": 0, "after": origin}
    return text_digest(canonical([shared, spec.is_confirmation]).encode())


def rank_key(members: Members, mean: float | None, goal: Goal | None, *, whole: bool) -> tuple[float, ...]:
    """The best sorts first. A group that lacks runs comes after the whole ones, since its mean is of its survivors.

    So does one that has been dropped from a range of seeds, whose mean is of fewer seeds.
    """
    if mean is None or math.isnan(mean):
        return True, not members.planned
    race = members.race
    is_dropped = race is not None and race.goal == str(goal) and members.name in race.dropped
    return False, not members.planned, is_dropped, not whole, -mean if goal is None or goal.maximise else mean


def metric_names(runs: Iterable[RunRecord]) -> list[str]:
    """The metrics of the done runs: those of the window, then of the results, then of the log."""
    done = [run for run in runs if run.state == State.DONE]
    names = [name for run in done if run.evaluation for name in run.evaluation["metrics"]]
    names += [name for run in done for name, value in (run.results or {}).items() if isinstance(value, int | float)]
    return list(dict.fromkeys(names + [name for run in done for name in last_logged(run)]))


def goal_among(runs: list[RunRecord], own: Goal | None, others: list[Goal], metric: str | None) -> Goal | None:
    """From a name, or from "min NAME" or "max NAME". None if there is nothing to rank by yet."""
    known = metric_names(runs)
    own = next((goal for goal in (own, *others) if goal and goal.metric == metric), own)
    if metric is None:
        return own or (guessed_goal(known[0]) if known else None)
    if metric not in known and metric.startswith(("min ", "max ")) and metric[4:].strip():
        goal = Goal.parse(metric)
    else:
        goal = own if own and own.metric == metric else guessed_goal(metric)
    if known and goal.metric not in known and not (own and own.metric == goal.metric):
        raise BadInput(f'No run that is done has the metric "{goal.metric}". {suggest(goal.metric, known)}')
    return goal


def guessed_goal(metric: str) -> Goal:
    return Goal(metric, not _LOWER_IS_BETTER.search(re.sub(r"(?=[A-Z][a-z])", " ", metric)))
