"""A search's result in words and cells, which every format shares."""

from perdure.report.importance import MIN_TRIALS
from perdure.report.prose import Table, formatter, interval
from perdure.report.ranking import Ranking
from perdure.report.searches import SearchResult
from perdure.results.studies import settings_of, trial_counts

#: The trials listed for each search, besides the confirmed ones. The JSON has them all.
MAX_TRIALS = 5


def trial_table(ranking: Ranking) -> Table:
    shown, rows = formatter(ranking), []
    for result in ranking.searches:
        for place, each in enumerate(result.ranked if result.goal else result.trials):
            if place < MAX_TRIALS or each.confirming or not result.goal:
                found = each.confirming.estimate if each.confirming and each.confirming.whole else None
                confirmed = [shown(found.mean), interval(found.low, found.high, shown)] if found else ["-", "-"]
                remark = f"pruned at step {each.trial.pruned_at}" if each.trial.pruned_at else ""
                remark = "confirmation incomplete" if each.confirming and not found else remark
                rows.append([each.members.name, settings_of(each.trial), shown(each.value), *confirmed, remark])
    header = ["trial", "settings", "in the search", "confirmed", "95% interval", ""]
    if any(result.search.is_confirmed for result in ranking.searches):
        return Table(header, rows, [2, 3, 4])
    return Table([*header[:3], ""], [[*row[:3], row[-1]] for row in rows], [2])


def search_notes(ranking: Ranking) -> list[str]:
    shown, notes = formatter(ranking), []
    for result in ranking.searches:
        name = f"{result.search.name}: " if len(ranking.searches) > 1 else ""
        parts = [f"{name}{trial_counts([each.members for each in result.trials])}."]
        if result.search.is_confirmed and (best := result.best):
            first, number = result.ranked[0], best.trial.number
            parts += [f"On new seeds trial {number} is best, with {shown(best.confirmed)}."]
            if first is best and first.value is not None:
                parts += [f"It was also the top trial of the search, where it scored {shown(first.value)}."]
            elif first.value is not None and first.confirmed is not None:
                own = f"The search's top trial, {first.trial.number}, scored {shown(first.value)} in the search"
                parts += [f"{own}, and {shown(first.confirmed)} on new seeds."]
        notes.append(" ".join([*parts, *([_mattered(result)] if result.goal else [])]))
    return notes


def _mattered(result: SearchResult) -> str:
    if (shares := result.importances) is None:
        return f"At least {MIN_TRIALS} trials with a result are needed to tell which settings matter."
    if not shares:
        return "No setting has a detectable effect."
    return f"What mattered: {', '.join(f'{name} {share:.0%}' for name, share in shares.items())}."
