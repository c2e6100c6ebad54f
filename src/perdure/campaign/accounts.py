"""Final windows as people read them: what was evaluated, and exactly what is missing."""

from collections.abc import Iterable, Mapping, Sequence

from perdure.campaign.wording import number, table
from perdure.errors import listing
from perdure.store.windows import Window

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


def window_table(windows: Mapping[str, Window]) -> str:
    """A row for each run and metric."""
    rows = []
    for name, window in windows.items():
        accounts = window.accounts()
        label = [name, f"{accounts['completed']:,}/{accounts['planned']:,}"]
        remark = f"missing steps {spans(window.missing, window.planned)}" if window.missing else ""
        for metric, figures in window.metrics().items() or [("-", {})]:
            cells = [number(figures[key]) if figures else "-" for key in ("mean", "min", "max")]
            rows.append([*label, metric, *cells, remark])
            label, remark = ["", ""], ""
    text = table(["run", "episodes", "metric", "mean", "min", "max", ""], rows[:MAX_ROWS], right=[1, 3, 4, 5])
    return text + (f"\nand {len(rows) - MAX_ROWS:,} more rows" if len(rows) > MAX_ROWS else "")
