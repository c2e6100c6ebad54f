"""Which runs are compared as one group, by which metric, and in what order."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from perdure.config.goal import Goal
from perdure.config.values import canonical
from perdure.errors import BadInput
from perdure.formatting import suggest
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, last_logged, stored
from perdure.store.records import State

_LOWER_IS_BETTER = re.compile(
    r"(?<![a-z])(loss|error|err|perplexity|ppl|nll|mse|rmse|mae|wer|cer|fid|regret)(?![a-z])", re.I
)


@dataclass(frozen=True)
class Members:
    name: str
    runs: list[RunRecord]
    folds: int | None
    #: False for a fork, a trial, or runs that have left the plan.
    planned: bool = True


def planned_groups(campaign: RunIndex) -> list[Members]:
    """Each experiment at each point of its grid."""
    runs, variants = {run.id: run for run in campaign}, campaign.plan.variants if campaign.plan else []
    return [Members(variant.name, [runs[run.id] for run in variant.runs], variant.folds) for variant in variants]


def members_of(campaign: RunIndex) -> list[Members]:
    """The planned groups, each set of runs once, and then the runs outside the plan. A fork stands alone."""
    distinct: dict[tuple[str, ...], Members] = {}
    for members in planned_groups(campaign):  # Two experiments may be one config.
        distinct.setdefault(tuple(run.id for run in members.runs), members)
    found = list(distinct.values())
    others: dict[tuple[str, int | None], list[RunRecord]] = {}
    for run in campaign:
        if run.id not in campaign.planned and (spec := stored(run).spec):
            settings = canonical(vars(spec.identity) | {"seed": 0, "fold": 0})
            others.setdefault((settings, spec.identity.folds), []).append(run)
    names = {members.name for members in found}
    for (_, folds), same in others.items():
        first = same[0]
        parts = [part for part in first.name.split(",") if first.parent or not part.startswith(("seed=", "fold="))]
        name = ",".join(parts) or first.experiment
        names.add(name := f"{name} ({first.id[:8]})" if name in names else name)
        found.append(Members(name, same, folds, planned=False))
    return found


def rank_key(
    mean: float | None, goal: Goal | None, *, whole: bool, planned: bool = True
) -> tuple[bool, bool, bool, float]:
    """The best sorts first. A group that lacks runs comes after the whole ones, since its mean is of its survivors."""
    if mean is None or math.isnan(mean):
        return True, not planned, True, 0.0
    return False, not planned, not whole, -mean if goal is None or goal.maximise else mean


def metric_names(runs: Iterable[RunRecord]) -> list[str]:
    """Those that a done run has: of its window, then of its results, then of its log."""
    done = [run for run in runs if run.state == State.DONE]
    names = [name for run in done if run.evaluation for name in run.evaluation["metrics"]]
    names += [name for run in done for name, value in (run.results or {}).items() if isinstance(value, int | float)]
    return list(dict.fromkeys(names + [name for run in done for name in last_logged(run)]))


def goal_for(campaign: RunIndex, metric: str | None) -> Goal | None:
    """From a name, or from "min NAME" or "max NAME". None if there is nothing to rank by yet."""
    own, known = campaign.goal, metric_names(campaign)
    if metric is None:
        return own or (goal_for(campaign, known[0]) if known else None)
    if metric not in known and metric.startswith(("min ", "max ")) and metric[4:].strip():
        goal = Goal.parse(metric)
    else:
        goal = (
            own
            if own and own.metric == metric
            else Goal(metric, not _LOWER_IS_BETTER.search(re.sub(r"(?=[A-Z][a-z])", " ", metric)))
        )
    if known and goal.metric not in known and not (own and own.metric == goal.metric):
        raise BadInput(f'No run that is done has the metric "{goal.metric}". {suggest(goal.metric, known)}')
    return goal
