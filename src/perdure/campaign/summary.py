"""What a command prints at its end: the experiments ranked by the goal, and what is left to do."""

import shlex
import statistics
from collections import Counter

from perdure.config.goal import Goal
from perdure.formatting import counted, listing, number, printable, table
from perdure.results.groups import Members, by_goal, planned_groups, rank_key
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord, is_complete, is_finished, is_own_fork, last_logged, stored
from perdure.results.studies import LUCK, by_search, race_verdict, settings_of, trial_counts
from perdure.results.values import (
    NOT_FINITE,
    counted_value,
    has_spread,
    is_of_window,
    same_seeds_warning,
    seed_has_no_effect,
)
from perdure.results.windows import episodes_line
from perdure.scheduler.progress import Progress
from perdure.store.exactness import MARKS
from perdure.store.reads import describe_source
from perdure.store.records import Cause, State

#: How many failed runs are listed at the end.
MAX_LISTED = 10


MAX_ROWS = 50
#: Results besides the goal that get a column.
MAX_OTHER_METRICS = 2

_LEFT_OUT = dict.fromkeys(NOT_FINITE, "NaN or infinite, and left out") | {"no such value": "without a value"}


def print_summary(campaign: RunIndex, shown: str, progress: Progress) -> None:
    forks = (run for run in campaign if run.id not in campaign.planned)
    everyone = planned_groups(campaign) + [
        Members(run.name, [run], None, False, campaign.goal_of(run)) for run in forks
    ]
    for goal, some in reversed(by_goal(everyone, campaign.goal).items()):
        print(f"\n{_ranked_table(some, goal)}", flush=True)
    for verdict in filter(None, map(race_verdict, campaign.plan.races if campaign.plan else [])):
        print(printable(verdict), flush=True)
    failed = [run for run in campaign if run.state == State.FAILED]
    for run in failed[:MAX_LISTED]:
        progress.say(f"\n{run.name} failed: {run.error}\n  perdure logs {shlex.quote(shown)} {run.id[:8]}")
    for run in [run for run in campaign if stored(run).losses][:MAX_LISTED]:
        progress.say(f"\nwarning: {run.name}: {'; '.join(stored(run).losses)}.")
    if same := [members.name for members in everyone if seed_has_no_effect(members.runs)]:
        progress.say(f"\nwarning: {same_seeds_warning(listing(same, MAX_LISTED, '; '))}")
    if stale := sum(run.stale and run.state != State.FAILED for run in campaign):
        changed = dict.fromkeys(describe_source(name) for run in campaign for name in stored(run).unaccepted)
        progress.say(
            f"\n{counted(stale, 'run')} used code or data that has since changed: {listing(changed, 5, '; ')}. Pass "
            "--stale rerun to train from scratch, or --stale accept if the change does not matter."
        )
    if campaign.windows:
        progress.say(f"\n{episodes_line(campaign.windows.values())}")
        window_advice(campaign, shown, progress)
    for what, count in list(Counter(run.waits_for for run in campaign if run.waits_for).items())[:MAX_LISTED]:
        progress.say(f"\n{counted(count, 'run')} {'waits' if count == 1 else 'wait'} for {what}.")
    for sentence in campaign.to_come:
        progress.say(f"\n{sentence}")
    if not all(is_finished(run) for run in campaign):
        paused = any(stored(run).is_held for run in campaign)
        advice = f"Use perdure resume {shlex.quote(shown)}, then run" if paused else "Run the same command to try"
        left = (run for run in campaign if not is_finished(run) and not run.waits_for)
        hopeless = all(run.cause in (Cause.CONFIG, Cause.DAMAGE) for run in left)
        hopeless |= any(search.has_stopped for search in campaign.plan.searches) if campaign.plan else False
        progress.say(f"\n{campaign.state_counts}." + ("" if hopeless else f" {advice} again."))


def window_advice(campaign: RunIndex, shown: str, progress: Progress) -> None:
    evaluated = [(run, run.evaluation) for run in campaign if run.evaluation and run.state == State.DONE]
    for run, evaluation in [pair for pair in evaluated if pair[1]["error"]][:MAX_LISTED]:
        logs = f"perdure logs {shlex.quote(shown)} {run.id[:8]}"
        progress.say(f"\nThe window of {run.name} is incomplete: {evaluation['error']}\n  {logs}")
    if sparse := {name: None for _, evaluation in evaluated for name in evaluation["sparse"]}:
        progress.say(
            f"\nOnly some episodes have {listing(sparse)}. Each mean is over the episodes that have the metric."
        )
    if stale := sum(evaluation["stale"] for _, evaluation in evaluated):
        progress.say(
            f"\n{counted(stale, 'window')} had an evaluator whose code has since changed. Use perdure eval with "
            "--stale rerun to evaluate again, or with --stale accept to keep the scores."
        )
    if unsaved := sum(len(window.unsaved) for run, _ in evaluated if (window := stored(run).window)):
        progress.say(
            f"\nThe windows lack {counted(unsaved, 'snapshot')}. Pass --fill-missing to recreate them by exact "
            "replay, or --allow-missing to do without them."
        )


def _ranked_table(everyone: list[Members], goal: Goal | None) -> str:
    groups = [members for members in everyone if members.is_ranked]
    campaign = [run for members in groups for run in members.runs]
    results = [name for run in campaign for name in run.results or {} if run.value(name) is not None]
    results = [name for run in campaign if run.evaluation for name in run.evaluation["metrics"]] + results
    others = [name for name in dict.fromkeys(results) if goal is None or name != goal.metric][:MAX_OTHER_METRICS]
    metrics = ([goal.metric] if goal else []) + others
    judged = {metric: _judged(campaign, metric) for metric in metrics}

    def values(runs: list[RunRecord], metric: str) -> list[float]:
        return [value for run in runs if (value := judged[metric][run.id][0]) is not None and not _left_out(run)]

    if goal is not None:
        groups.sort(key=lambda group: _rank(group, values(group.runs, goal.metric), goal))
    first = judged[metrics[0]] if metrics else {}
    left_out = {id: _LEFT_OUT[why] for id, (_, why) in first.items() if why in _LEFT_OUT}
    rows = [
        [group.name, f"{sum(run.state == State.DONE for run in group.runs)}/{len(group.runs)}"]
        + [_cell(values(group.runs, metric)) for metric in metrics]
        + ["; ".join(filter(None, [*_about(group), _remarks(group.runs, left_out)]))]
        for group in groups[:MAX_ROWS]
    ]
    lines = [table(["group", "done", *metrics, ""], rows, right=[1])] if rows else []
    if len(groups) > MAX_ROWS:
        lines.append(f"and {len(groups) - MAX_ROWS:,} more")
    if any("±" in cell for row in rows for cell in row[2:]):
        lines.append("Means over the runs that are done, ± their standard deviation.")
    done = [run for run in campaign if run.state == State.DONE and is_complete(run) and not run.steered]
    if goal is not None and any(_has_fallen_back(run, goal) for run in done):
        lines.append(f"Each run is scored by the last {goal.metric} that it logged, not by its best.")
    if goal is not None and done and all(run.value(goal.metric) is None for run in done):
        logged = [name for run in done for name in last_logged(run)]
        lines.append(
            f'No run logged or returned the goal, "{goal.metric}". Their metrics are: '
            f"{listing(sorted({*results, *logged}))}."
        )
    searches = by_search(everyone)
    lines += [
        f"{printable(name)}: " * (len(searches) > 1) + f"{trial_counts(some)}." for name, some in searches.items()
    ]
    lines += [LUCK] if goal and any(group.trial and not group.trial.confirms for group in groups) else []
    return "\n".join(lines)


def _about(group: Members) -> list[str]:
    if group.race and (dropped := group.race.dropped.get(group.name)):
        return [f"dropped after {counted(dropped.seeds, 'seed')}"]
    if (trial := group.trial) is None:
        return []
    seen = trial.scores[-1] if trial.confirms and group.search and len(trial.scores) > len(group.search.rungs) else None
    return [settings_of(trial), "" if seen is None else f"scored {number(seen)} in the search"]


def _has_fallen_back(run: RunRecord, goal: Goal) -> bool:
    logged_only = goal.metric not in {*(run.results or {}), *(run.evaluation or {}).get("metrics", {})}
    return logged_only and run.best is not None and run.best["score"] != run.value(goal.metric)


def _judged(campaign: list[RunRecord], metric: str) -> dict[str, tuple[float | None, str]]:
    of_window = is_of_window(campaign, metric)
    return {run.id: counted_value(run, metric, of_window=of_window) for run in campaign}


def _left_out(run: RunRecord) -> bool:
    """A fork has a row to itself, so it distorts no mean."""
    return run.steered and run.state == State.DONE and not is_own_fork(run)


def _rank(group: Members, values: list[float], goal: Goal) -> tuple[float, ...]:
    mean = statistics.fmean(values) if values else None
    return rank_key(group, mean, goal, whole=len(values) == len(group.runs))


def _cell(values: list[float]) -> str:
    if not values:
        return "-"
    mean = statistics.fmean(values)
    return f"{number(mean)} ± {number(statistics.stdev(values), like=mean)}" if has_spread(values) else number(mean)


def _remarks(runs: list[RunRecord], left_out: dict[str, str]) -> str:
    counts = Counter(run.state for run in runs if run.state != State.DONE) + Counter(
        "stale" for run in runs if run.stale
    )
    counts += Counter(left_out[run.id] for run in runs if run.id in left_out)
    counts += Counter("with an incomplete window" for run in runs if is_finished(run) and not is_complete(run))
    counts += Counter(
        "evaluated by older code" for run in runs if run.evaluation and run.evaluation["stale"] and not run.stale
    )
    counts += Counter("steered and left out" if _left_out(run) else "steered" for run in runs if run.steered)
    counts += Counter(MARKS[run.exactness] for run in runs if run.exactness in MARKS)
    return ", ".join(f"{count} {what}" for what, count in counts.items())
