"""A ranking in words and cells, which every format shares."""

import math
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass

from perdure.formatting import counted, listing, number, suggest
from perdure.report.groups import Group
from perdure.report.ranking import Comparison, Ranking
from perdure.report.statistics import MAX_NEEDED
from perdure.results.groups import metric_names
from perdure.results.studies import LUCK, race_verdict
from perdure.results.values import same_seeds_warning, seed_has_no_effect
from perdure.store.exactness import DOUBTS, MARKS, Exactness
from perdure.store.records import State

#: Runs that one note names. The JSON has them all.
MAX_LISTED = 12
MAX_ADVISED = 3
#: A run in one of these states has no value only because it has not finished yet.
TO_COME = (State.PENDING, State.QUEUED, State.RUNNING)

_SOURCES = {
    "result": "the result that it returned",
    "window": "the mean of its final window",
    "partial window": "the mean of an incomplete final window",
    "last": "its last logged value",
}
_INEXACT = {
    Exactness.DIFFERS: "Known to differ from an uninterrupted run",
    Exactness.AT_RISK: "At risk of differing after a resume (see the run's warnings)",
}


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    #: The columns that hold numbers.
    numeric: list[int]


def title(ranking: Ranking) -> str:
    goal = ranking.goal
    return f"{goal.metric} ({'higher' if goal.maximise else 'lower'} is better)" if goal else "No results yet"


def formatter(ranking: Ranking) -> Callable[[float | None], str]:
    """The same decimals for the whole table: those of a typical mean, or more if that would hide a typical interval."""
    found = [group.estimate for group in ranking.groups]
    size = statistics.median_high([abs(each.mean) for each in found if each.mean is not None] or [0])
    reach = statistics.median_high([e.high - e.low for e in found if e.high is not None and e.low is not None] or [0])
    place = math.floor(math.log10(reach)) - 1 if reach > size * 1e-13 else None

    def formatted(value: float | None) -> str:
        if value is None:
            return "-"
        text = number(value, like=size if abs(value) <= size * 1000 else None)
        if place is not None and value and "e" in text:
            return f"{value:.{max(3, min(12, math.floor(math.log10(abs(value))) - place))}e}"
        if place is not None and "e" not in text and len(text.partition(".")[2]) < -place:
            text = f"{value:.{-place}f}"
        return number(value) if value and not float(text) else text  # What is not zero never shows as zero.

    return formatted


def interval(low: float | None, high: float | None, shown: Callable[[float | None], str]) -> str:
    return "-" if low is None else f"[{shown(low)}, {shown(high)}]"


def group_table(ranking: Ranking) -> Table:
    shown, usual, rows = formatter(ranking), ranking.usual_source, []
    for group in ranking.groups:
        found, count = group.estimate, f"{len(group.values)}/{len(group.members.runs)}"
        figures = [shown(found.mean), interval(found.low, found.high, shown), shown(found.median), shown(found.iqm)]
        rows.append([group.name, count, *figures, _remarks(group, usual)])
    return Table(["group", "runs", "mean", "95% interval", "median", "IQM", ""], rows, [1, 2, 3, 4, 5])


def _remarks(group: Group, usual: str | None) -> str:
    odd = [id for id, source in group.sources.items() if source != usual]
    to_come = [id for id, reason in group.missing.items() if reason in TO_COME]
    lists = {"unfinished": to_come, "missing": [id for id in group.missing if id not in to_come]}
    lists |= {"diverged": group.diverged, "stale": group.stale, "from another source": odd}
    lists["steered and counted"] = [id for id in group.steered if id in group.values]
    lists["steered and left out"] = [id for id in group.steered if id not in group.values]
    lists |= {MARKS[kind]: group.with_exactness(kind) for kind in DOUBTS}
    remarks, members = [f"{len(ids)} {what}" for what, ids in lists.items() if ids], group.members
    remarks += ["dropped"] if members.race and group.name in members.race.dropped else []
    return ", ".join(remarks)


def comparison_table(ranking: Ranking, comparisons: list[Comparison]) -> Table:
    shown, rows = formatter(ranking), []
    for comparison in comparisons:
        tested, p = comparison.tested, comparison.p
        figures = [shown(tested.difference), interval(tested.low, tested.high, shown)]
        figures += ["-" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}", f"{comparison.probability:.2f}"]
        verdict = {"better": "A is better", "worse": "B is better"}.get(comparison.verdict, comparison.verdict)
        if p is not None and tested.pairs < max(len(comparison.a.values), len(comparison.b.values)):
            verdict += f" ({counted(tested.pairs, 'pair')})" if tested.pairs else " (unpaired)"
        rows.append([comparison.a.name, comparison.b.name, *figures, verdict])
    return Table(
        ["A", "B", "A - B", "95% interval", "p" if ranking.race else "p (Holm)", "P(A better)", ""], rows, [2, 3, 4, 5]
    )


def conclusion(ranking: Ranking) -> str:
    groups, headline = ranking.groups, ranking.headline
    if ranking.race is not None:
        return race_verdict(ranking.race) or "No group is shown to be best yet."
    if not groups and any(each.search.is_confirmed for each in ranking.searches):
        return "No trial has been confirmed yet."
    if not groups or not groups[0].values:
        named = f' for "{ranking.goal.metric}"' if ranking.goal else ""
        known = metric_names(run for group in groups for run in group.members.runs)
        if ranking.goal and known and ranking.goal.metric not in known:
            return f"No finished run has a value{named}. {suggest(ranking.goal.metric, known)}"
        return f"No run has a value{named} yet."
    first = groups[0]
    lacking = sum(not group.whole for group in groups)
    caveat = f" In {counted(lacking, 'group')}, some runs are left out of the mean." if lacking else ""
    if not headline:
        mean = formatter(ranking)(first.estimate.mean)
        return f"{first.name} has a mean of {mean}. There is no other group to compare it with.{caveat}"
    by_baseline = ranking.choices.baseline is not None
    found: dict[str, list[str]] = {}
    for comparison in headline:
        found.setdefault(comparison.verdict, []).append(comparison.a.name if by_baseline else comparison.b.name)
    if set(found) == {"too few runs"}:
        return f"{first.name} comes first, but there are too few runs for a test.{caveat}"
    if set(found) <= {"too few runs", "no spread"}:
        return f"{first.name} comes first, but the runs do not vary, so no test is possible.{caveat}"
    words = {"better": "better than", "worse": "worse than", "not distinguishable": "not distinguishable from"}
    if by_baseline:
        words |= {"better": "worse than", "worse": "better than"}
    words["too few runs"] = "untested (too few runs) against"
    words["no spread"] = "untested (the runs do not vary) against"
    parts = [f"{words[key]} {_some(found[key], len(headline), key)}" for key in words if key in found]
    among = " among the planned groups that have all their runs" if _is_outscored(ranking) else ""
    subject = f"The baseline, {ranking.choices.baseline}," if by_baseline else f"{first.name} comes first{among}. It"
    return f"{subject} is {', and '.join(parts)}.{caveat}"


def seeds_advice(ranking: Ranking) -> str:
    undecided = [each for each in ranking.headline if each.seeds_needed is not None]
    sentences = [
        f"{f'about {each.seeds_needed:,}' if each.seeds_needed else f'over {MAX_NEEDED:,}'} for {each.a.name} "
        f"against {each.b.name}"
        for each in undecided[:MAX_ADVISED]
    ]
    lead = "A rough estimate of the seeds needed to confirm the measured difference"
    return f"{lead}: {'; '.join(sentences)}." if sentences else ""


def _is_outscored(ranking: Ranking) -> bool:
    means = [group.estimate.mean for group in ranking.groups if group.estimate.mean is not None]
    return means[0] != (max(means) if ranking.goal and ranking.goal.maximise else min(means))


def _some(names: list[str], others: int, verdict: str) -> str:
    if len(names) <= 2:
        return " and ".join(names)
    whole = "any" if verdict == "not distinguishable" else "each"
    return f"{whole if len(names) == others else f'{len(names):,}'} of the {others:,} others"


def warnings(ranking: Ranking, *, but: Collection[str] = ()) -> list[str]:
    """Lists every run that is not counted, or is counted with a caveat. Skips the states in `but`."""
    names = {run.id: run.name for group in ranking.groups for run in group.members.runs}
    found: dict[str, list[str]] = {}
    usual = ranking.usual_source
    for group in ranking.groups:
        kinds = [(f"Missing ({reason})", id) for id, reason in group.missing.items() if reason not in but]
        kinds += [("Diverged, and not counted", id) for id in group.diverged]
        kinds += [(f"Steered, and {'counted' if id in group.values else 'left out'}", id) for id in group.steered]
        kinds += [
            ("Stale (its code or data has changed since), and counted", id) for id in group.stale if id in group.values
        ]
        odd = ((id, source) for id, source in group.sources.items() if source != usual or source == "partial window")
        kinds += [(f"Value taken from {_SOURCES[source]}", id) for id, source in odd]
        kinds += [("Only some episodes have the metric", id) for id in group.sparse]
        kinds += [(words, id) for kind, words in _INEXACT.items() for id in group.with_exactness(kind)]
        for kind, id in kinds:
            found.setdefault(kind, []).append(names[id])
    lines = [f"{kind}: {listing(runs, MAX_LISTED, '; ')}" for kind, runs in found.items()]
    if same := [group.name for group in ranking.groups if seed_has_no_effect(group.members.runs)]:
        lines.append(same_seeds_warning(listing(same, MAX_LISTED, "; ")))
    if any(group.whole for group in ranking.groups) and any(g.values and not g.whole for g in ranking.groups):
        lines.append("Incomplete groups are ranked last, because a mean of only the remaining runs may be biased.")
    if len({(g.members.folds, frozenset(run.fold for run in g.members.runs)) for g in ranking.groups if g.values}) > 1:
        lines.append("The groups are planned on different folds, so rely on the paired comparisons, not on the means.")
    lines += [LUCK] if any(each.goal and not each.search.is_confirmed for each in ranking.searches) else []
    if ranking.apart:
        others = listing(ranking.apart, MAX_LISTED, "; ")
        lines.append(f"Left out because they have another goal (pass --metric to include them): {others}")
    return lines + ranking.to_come


def method(ranking: Ranking) -> str:
    sources = ranking.sources
    if not sources:
        return ""
    each = [f"{_SOURCES[source]} ({counted(count, 'run')})" for source, count in sources.items()]
    parts = [f"A run's value is {' or '.join(each) if len(each) > 1 else _SOURCES[next(iter(sources))]}."]
    if ranking.holds_at_any_look:
        adjusted = f", and p is adjusted for {ranking.family:,} comparisons" if ranking.family > 1 else ""
        how = (
            "Seeds were added as results came in, so intervals and tests use Lai's sequential method, which stays "
            "valid however often you check."
        )
        return f"{parts[0]} {how} Tests are paired by seed{adjusted}."
    folded = any(group.sample.overlap for group in ranking.groups)
    parts += [
        "Intervals use Student's t" + (", corrected for overlapping folds (Nadeau and Bengio)." if folded else ".")
    ]
    if any(comparison.p is not None for comparison in ranking.comparisons):
        adjusted = f"; p is adjusted for {ranking.family:,} comparisons" if ranking.family > 1 else ""
        has_unpaired = any(each.p is not None and not each.tested.pairs for each in ranking.comparisons)
        unpaired = " unless marked" if has_unpaired else ""
        parts += [f"Tests are paired by {'fold and seed' if folded else 'seed'}{unpaired}{adjusted}."]
    return " ".join(parts)
