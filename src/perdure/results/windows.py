"""Final windows as people read them: what was evaluated, and exactly what is missing."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from perdure.formatting import listing, number, table
from perdure.store.evaluations import Window

ACCOUNTS = ("planned", "available", "completed", "missing")
MAX_ROWS = 200


def totals(windows: Iterable[Window]) -> dict[str, int]:
    accounts = [window.accounts() for window in windows]
    return {name: sum(account[name] for account in accounts) for name in ACCOUNTS}


def episodes_line(windows: Iterable[Window]) -> str:
    return "Episodes: " + ", ".join(f"{count:,} {name}" for name, count in totals(windows).items())


def spans(steps: Sequence[int], planned: Sequence[int]) -> str:
    """Such as "64 to 70, 85", where each span is of neighbours among the planned steps."""
    places = {step: place for place, step in enumerate(planned)}
    found: list[list[int]] = []
    for step in steps:
        if found and places[step] == places[found[-1][1]] + 1:
            found[-1][1] = step
        else:
            found.append([step, step])
    return listing((str(first) if first == last else f"{first} to {last}" for first, last in found), 8)


def _gaps(window: Window) -> list[str]:
    kinds = {"no snapshot at": window.unsaved, "not evaluated at": [file.step for file in window.todo]}
    return [f"{kind} {spans(steps, window.planned)}" for kind, steps in kinds.items() if steps]


def window_table(windows: Mapping[str, Window], stale: Collection[str]) -> str:
    """A row for each run and metric."""
    rows = []
    for name, window in windows.items():
        accounts, sparse = window.accounts(), window.sparse()
        label = [name, f"{accounts['completed']:,}/{accounts['planned']:,}"]
        remarks = (["stale"] if name in stale else []) + [f"incomplete: {gap}" for gap in _gaps(window)]
        for metric, figures in window.metrics().items() or [("-", {})]:
            cells = [number(figures[key]) if figures else "-" for key in ("mean", "min", "max")]
            remarks += [f"in only {sparse[metric]:,} of the episodes"] if metric in sparse else []
            rows.append([*label, metric, *cells, "; ".join(remarks)])
            label, remarks = ["", ""], []
    text = table(["run", "episodes", "metric", "mean", "min", "max", ""], rows[:MAX_ROWS], right=[1, 3, 4, 5])
    return text + (f"\nand {len(rows) - MAX_ROWS:,} more rows" if len(rows) > MAX_ROWS else "")
