"""What the page shows of its campaigns, as JSON. The report holds it once, and the dashboard asks for it again."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from perdure.config.goal import Goal
from perdure.errors import BadInput
from perdure.formatting import counted, duration
from perdure.report import prose, runs, table
from perdure.report.campaigns import Campaigns
from perdure.report.details import Details, is_pooled, key_of
from perdure.report.groups import Choices
from perdure.report.ranking import Ranking, rank, rankings_of
from perdure.report.search_prose import search_notes, trial_table
from perdure.results.figures import read_figures
from perdure.results.groups import Members, guessed_goal, metric_names
from perdure.results.record import RunRecord, stored
from perdure.results.time_left import seconds_left_of
from perdure.store.forks import INHERITED
from perdure.store.records import State

#: The most rows in a ranking's tables. The CSV has them all.
MAX_ROWS = 300
#: The groups whose single runs are drawn in a ranking.
MAX_DOTTED = 30
#: Failed runs whose tracebacks are at hand without asking.
MAX_TRACEBACKS = 20
#: For campaigns of up to so many runs, how many metrics a report can be ranked by. The dashboard can rank by any.
RANKED_METRICS = {300: 12, 2000: 4}


class Views:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        #: By id, a record and its row.
        self._rows: dict[str, tuple[RunRecord, dict[str, Any]]] = {}

    def report(self, campaigns: Campaigns, rankings: list[Ranking]) -> dict[str, Any]:
        """Includes all that the dashboard would fetch later. Failed runs and the best groups get room first."""
        most = next((count for size, count in RANKED_METRICS.items() if len(campaigns.runs) <= size), 2)
        metrics = [each.goal.metric for each in rankings if each.goal] + metric_names(campaigns.runs)
        goals = [Goal(name, up) for name in itertools.islice(dict.fromkeys(metrics), most) for up in (True, False)]
        groups = [group.members for ranking in rankings for group in ranking.groups] + campaigns.members
        urgent = [run for run in campaigns.runs if run.state in (State.FAILED, State.RUNNING)]
        ordered = {run.id: run for run in urgent + [run for each in groups for run in each.runs] + campaigns.runs}
        wanted = rankings[0].goal.metric if rankings[0].goal else None
        details = Details(self._choices).of(list(ordered.values()), campaigns.members, wanted, with_media=True)
        return self._view(campaigns, rankings, goals) | {"details": details}

    def live(self, campaigns: Campaigns, asked: str | None) -> dict[str, Any]:
        """`asked` is a further ranking, such as "min loss"."""
        goals = []
        with contextlib.suppress(BadInput):  # An address may name a metric that these runs lack.
            goals += [goal] if asked and (goal := campaigns.goal_for(asked)) else []
        return self._view(campaigns, rankings_of(campaigns, self._choices), goals)

    def _view(self, campaigns: Campaigns, rankings: list[Ranking], goals: Sequence[Goal]) -> dict[str, Any]:
        everyone, records = campaigns.members, campaigns.runs
        further = [rank(everyone, goal, self._choices) for goal in goals if all(goal != r.goal for r in rankings)]
        places = {members.name: place for place, members in enumerate(everyone)}
        self._rows = {run.id: self._row(run) for run in records}
        rows = [row for _, row in self._rows.values()]
        known = {goal.metric: goal for goal in reversed([*filter(None, (r.goal for r in rankings)), *campaigns.goals])}
        names = dict.fromkeys(
            [*(r.goal.metric for r in rankings if r.goal), *(n for row in rows for n in row["values"])]
        )
        failed = itertools.islice((run for run in records if self._rows[run.id][1].get("error")), MAX_TRACEBACKS)
        changed = "The campaign file has changed since it was last run. This page shows the plan as it was then."
        return {
            "title": campaigns.title,
            "time": duration(sum(run.seconds for run in records)),
            "left": _time_left(campaigns),
            "notes": [changed] if any(index.changed for index in campaigns.indexes) else [],
            "toCome": campaigns.to_come,
            "runs": rows,
            "groups": [self._group(members) for members in everyone],
            "settings": table.swept(campaigns),
            "metrics": [vars(known.get(name) or guessed_goal(name)) for name in list(names)[: table.MAX_METRICS]],
            "rankings": [_ranking(ranking, places) for ranking in (*rankings, *further)],
            "goals": len(rankings),
            "tracebacks": {run.id: runs.traceback_of(run) for run in failed},
            "places": _places(records),
            "figures": [figure for index in campaigns.indexes for figure in read_figures(index.folder.path)],
        }

    def _row(self, run: RunRecord) -> tuple[RunRecord, dict[str, Any]]:
        before = self._rows.get(run.id)
        return before if before and stored(before[0]) is stored(run) else (run, table.row_of(run))

    def _group(self, members: Members) -> dict[str, Any]:
        group = {
            "key": key_of(members),
            "name": members.name,
            "runs": [run.id for run in members.runs],
            "apart": [run.id for run in members.runs if not is_pooled(run, self._choices)],
        }
        if (trial := members.trial) is None:
            return group
        about = {"search": trial.search, "number": trial.number, "confirms": trial.confirms, "pruned": trial.pruned_at}
        return group | {"trial": about}


def _time_left(campaigns: Campaigns) -> str | None:
    left = seconds_left_of(campaigns.runs) if all(index.can_foresee for index in campaigns.indexes) else None
    return None if left is None else duration(left)


def _ranking(ranking: Ranking, places: dict[str, int]) -> dict[str, Any]:
    headline = ranking.headline
    groups = prose.group_table(ranking)
    return {
        "metric": ranking.goal and ranking.goal.metric,
        "maximise": ranking.goal is None or ranking.goal.maximise,
        "title": prose.title(ranking),
        "conclusion": prose.conclusion(ranking),
        "warnings": [each for each in prose.warnings(ranking, but=prose.TO_COME) if each not in ranking.to_come],
        "advice": prose.seeds_advice(ranking),
        "method": prose.method(ranking),
        "searches": search_notes(ranking),
        "trials": vars(trial_table(ranking)),
        "groups": [
            {"place": places[group.name], "whole": group.whole, "mean": group.estimate.mean}
            | (
                {"values": group.values, "low": group.estimate.low, "high": group.estimate.high}
                if row < MAX_DOTTED
                else {}
            )
            for row, group in enumerate(ranking.groups)
        ],
        "table": vars(groups) | {"rows": groups.rows[:MAX_ROWS]},
        "headline": vars(prose.comparison_table(ranking, headline[:MAX_ROWS])),
        "others": vars(prose.comparison_table(ranking, ranking.comparisons[len(headline) : MAX_ROWS])),
    }


def _places(records: list[RunRecord]) -> dict[str, Any]:
    """What ran where: a row for each host and set of versions."""
    found: dict[tuple[tuple[str, str], ...], set[str]] = {}
    for run in records:
        for start in (start for start in stored(run).starts if start.token != INHERITED):
            found.setdefault((("host", start.owner.host), *start.environment.items()), set()).add(run.id)
    keys = list(dict.fromkeys(key for place in found for key, _ in place))
    rows = [[counted(len(ids), "run"), *(dict(place).get(key, "") for key in keys)] for place, ids in found.items()]
    return {"header": ["", *keys], "rows": rows, "numeric": []}
