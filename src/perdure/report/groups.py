"""Which runs make up each group, and the value of each. A run that does not count is always named."""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from perdure.campaign.api import Campaign
from perdure.config.goal import Goal
from perdure.config.values import canonical
from perdure.errors import BadInput
from perdure.formatting import suggest
from perdure.report.statistics import Estimate, Place, Sample, estimate
from perdure.results.record import RunRecord
from perdure.store.records import State

#: Squares of larger values would overflow.
MAX_VALUE = 1e150

_LOWER_IS_BETTER = re.compile(
    r"(?<![a-z])(loss|error|err|perplexity|ppl|nll|mse|rmse|mae|wer|cer|fid|regret)(?![a-z])", re.I
)


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user asked of a report."""

    metric: str | None = None
    baseline: str | None = None
    #: Whether steered runs count, and windows that lack snapshots.
    steered: bool = False
    allow_missing: bool = False


@dataclass(frozen=True)
class Members:
    name: str
    runs: list[RunRecord]
    folds: int | None
    #: False for a fork, a trial, or runs that have left the plan.
    planned: bool = True


@dataclass(frozen=True)
class Group:
    members: Members
    #: By run id: the values that count, and where each comes from.
    values: dict[str, float] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    #: By run id, why it has no value.
    missing: dict[str, str] = field(default_factory=dict)
    diverged: list[str] = field(default_factory=list)
    steered: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    #: Those whose window has the metric in only some episodes.
    sparse: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.members.name

    @property
    def whole(self) -> bool:
        return len(self.values) == len(self.members.runs)

    @functools.cached_property
    def sample(self) -> Sample:
        counted = (run for run in self.members.runs if run.id in self.values)
        values: dict[Place, float] = {(run.fold, run.seed): self.values[run.id] for run in counted}
        return Sample(values, self.members.folds, len({run.fold for run in self.members.runs}) == 1)

    @functools.cached_property
    def estimate(self) -> Estimate:
        return estimate(self.sample)


def members_of(campaign: Campaign) -> list[Members]:
    """Each experiment at each point of its grid. Of the runs outside the plan, a fork stands alone."""
    runs, found, seen = {run.id: run for run in campaign}, [], set()
    for variant in campaign._plan.variants if campaign._plan else []:
        if (ids := tuple(run.id for run in variant.runs)) not in seen:  # Two experiments may be one config.
            seen.add(ids)
            found.append(Members(variant.name, [runs[id] for id in ids], variant.folds))
    others: dict[str, list[RunRecord]] = {}
    for run in (run for run in campaign if run.id not in campaign._planned and run._spec is not None):
        assert run._spec is not None
        others.setdefault(canonical(vars(run._spec.identity) | {"seed": 0, "fold": 0}), []).append(run)
    names = {members.name for members in found}
    for same in others.values():
        first = same[0]
        parts = [part for part in first.name.split(",") if first.parent or not part.startswith(("seed=", "fold="))]
        name = ",".join(parts) or first.experiment
        names.add(name := f"{name} ({first.id[:8]})" if name in names else name)
        found.append(Members(name, same, first._spec.identity.folds if first._spec else None, planned=False))
    return found


def metric_names(runs: Iterable[RunRecord]) -> list[str]:
    """Those that a done run has: of its window, then of its results, then of its log."""
    done = [run for run in runs if run.state == State.DONE]
    names = [name for run in done if run.evaluation for name in run.evaluation["metrics"]]
    names += [name for run in done for name, value in (run.results or {}).items() if isinstance(value, int | float)]
    return list(dict.fromkeys(names + [name for run in done if run._outcome for name in run._outcome.last]))


def goal_for(campaign: Campaign, metric: str | None) -> Goal | None:
    """From a name, or from "min NAME" or "max NAME". None if there is nothing to rank by yet."""
    own, known = Goal.parse(campaign.goal) if campaign.goal else None, metric_names(campaign)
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


def judge(everyone: list[Members], metric: str | None, choices: Choices) -> list[Group]:
    runs = (run for members in everyone for run in members.runs)
    # Decided for all runs at once, so that one whose window is late never counts by its training log instead.
    of_window = any(run.evaluation and metric in run.evaluation["metrics"] for run in runs)
    groups = [Group(members) for members in everyone]
    for group in groups:
        for run in group.members.runs:
            _place(group, run, metric, of_window, choices)
    return groups


def _place(group: Group, run: RunRecord, metric: str | None, of_window: bool, choices: Choices) -> None:
    if run.stale or (of_window and run.evaluation and run.evaluation["stale"]):
        group.stale.append(run.id)
    if run.steered:
        group.steered.append(run.id)
    if run.state == State.DIVERGED:
        group.diverged.append(run.id)
    elif run.state != State.DONE:
        group.missing[run.id] = run.state
    elif choices.steered or not run.steered:
        value, source = run._sourced(metric or "", of_window=of_window, partial=choices.allow_missing)
        if value is None or not abs(value) < MAX_VALUE:
            group.missing[run.id] = (
                source if value is None else f"its value is {'NaN' if math.isnan(value) else 'infinite or over 1e150'}"
            )
        else:
            group.values[run.id], group.sources[run.id] = value, source
            if "window" in source and run.evaluation and metric in run.evaluation["sparse"]:
                group.sparse.append(run.id)
