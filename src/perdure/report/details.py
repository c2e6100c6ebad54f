"""What the page needs to draw runs and groups. A report holds it for all, and the dashboard asks for some."""

import contextlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from perdure.config.identity import text_digest
from perdure.errors import Damaged
from perdure.formatting import strict_json
from perdure.report import runs
from perdure.report.curves import MAX_METRICS, MIN_BUCKETS, Curves, window_curves
from perdure.report.groups import Choices, Group
from perdure.report.media import ROOM_BYTES, RUN_BYTES, media_of
from perdure.report.thinning import Curve, band
from perdure.results.figures import read_figures
from perdure.results.groups import Members
from perdure.results.record import RunRecord, stored
from perdure.store.records import State

#: Together these keep a page near 10 MB, however much was logged.
MAX_RUNS = 2000
BUCKETS = 100_000
FIGURE_BYTES = 2_000_000
#: Fewer than a run's own curve has, since a band of single noisy steps hides what it is drawn for.
BAND_BUCKETS = 120
#: How many runs' reading positions are remembered.
MAX_FOLLOWED = 300

_NO_ROOM = "This figure was left out to keep the report small. Use perdure ui to see it."


def key_of(members: Members) -> str:
    """For the page's address."""
    return f"g{text_digest(members.name.encode(errors='replace'))[:10]}"


def is_pooled(run: RunRecord, choices: Choices) -> bool:
    return run.state not in (State.DIVERGED, State.FAILED, State.PRUNED) and (choices.steered or not run.steered)


class Details:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._followed: OrderedDict[str, Curves] = OrderedDict()

    def of(
        self, records: Sequence[RunRecord], groups: Sequence[Members], wanted: str | None, *, with_media: bool = False
    ) -> dict[str, Any]:
        """The first runs come first when there is no room for all. `wanted` is the metric that must have a curve."""
        begun = list({run.id: run for run in records if run.attempts}.values())
        budget, room, left_out = BUCKETS // max(1, min(len(begun), MAX_RUNS)), FIGURE_BYTES, False
        details, thinned = {run.id: runs.details(run, None) for run in records[:MAX_RUNS] if not run.attempts}, {}
        media_room = ROOM_BYTES
        for run in begun[:MAX_RUNS]:
            with contextlib.suppress(Damaged):  # Its record says so.
                history, curves, window = stored(run).history(), self._curves(run.id, wanted), stored(run).window
                curves.follow(history)
                thinned[run.id], left_out = curves.thinned(budget), left_out or bool(curves.left_out)
                figures = list(read_figures(history.run.output))
                if (room := room - len(strict_json(figures))) < 0:
                    figures = [{"title": figure["title"], "error": _NO_ROOM} for figure in figures]
                details[run.id] = runs.details(run, history) | {
                    "curves": _lines(thinned[run.id]),
                    "window": _lines(window_curves(window, wanted).thinned(budget // 4)) if window else {},
                    "figures": figures,
                }
                if with_media:
                    with contextlib.suppress(OSError):
                        media, used = media_of(history, min(media_room, RUN_BYTES))
                        details[run.id] |= media
                        media_room -= used
        notes = []
        if len(begun) > MAX_RUNS:
            notes.append(f"This report has curves and pages for only {MAX_RUNS:,} runs. Use perdure ui to see all.")
        if left_out:
            notes.append(f"Curves are shown for each run's first {MAX_METRICS} metrics.")
        bands = {key_of(members): self._bands(members, thinned, budget) for members in groups if len(members.runs) > 1}
        return {"runs": details, "bands": bands, "notes": notes}

    def _curves(self, id: str, wanted: str | None) -> Curves:
        curves = self._followed.pop(id, None)
        self._followed[id] = Curves(wanted) if curves is None or wanted in curves.left_out else curves
        if len(self._followed) > MAX_FOLLOWED:
            self._followed.popitem(last=False)
        return self._followed[id]

    def _bands(self, members: Members, thinned: dict[str, dict[str, Curve]], budget: int) -> dict[str, Any]:
        pooled = [thinned[run.id] for run in members.runs if run.id in thinned and is_pooled(run, self._choices)]
        names, bands = dict.fromkeys(name for curves in pooled for name in curves), {}
        most = min(BAND_BUCKETS, max(MIN_BUCKETS, budget // max(1, len(names))))
        for name in names:
            if len(having := [curves[name] for curves in pooled if name in curves]) > 1:
                bands[name] = band(having, Group(members).sample.overlap, most)
        return bands


def _lines(curves: dict[str, Curve]) -> dict[str, Any]:
    return {name: curve.line() for name, curve in curves.items()}
