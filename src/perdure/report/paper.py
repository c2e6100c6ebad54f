"""A report's figures as files, drawn by Matplotlib from what the page holds, so that it takes no browser."""

import io
import re
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perdure.formatting import printable
from perdure.store import files

#: The most groups in a ranking figure, and in a figure of curves.
MAX_RANKED, MAX_DRAWN = 20, 8
MAX_METRICS, MAX_SETTINGS = 12, 12
#: Users' text is neither mathematics nor LaTeX, and stays text in the file.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

View = dict[str, Any]


def save_figures(view: View, folder: Path, format: str) -> list[Path]:
    files.make_folder(folder.absolute())
    saved: list[Path] = []
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for title, axes in _figures(view):
            stem = re.sub(r"\W+", "-", printable(title)).strip("-")[:80] or "figure"
            names = (f"{stem}{f'-{number}' if number > 1 else ''}.{format}" for number in range(1, len(saved) + 2))
            saved.append(folder / next(name for name in names if folder / name not in saved))
            figure, content = axes.get_figure(), io.BytesIO()
            assert isinstance(figure, Figure)
            figure.savefig(content, format=format, dpi=300, bbox_inches="tight")
            files.write_file(saved[-1], [content.getvalue()])
    return saved


def _figures(view: View) -> Iterator[tuple[str, Axes]]:
    rankings = view["rankings"][: view["goals"]]
    for ranking in rankings:
        if valued := [group for group in ranking["groups"] if group["mean"] is not None]:
            yield f"ranking {ranking['metric']}", _ranking(view, ranking["metric"], valued[:MAX_RANKED])
            for setting in view["settings"][:MAX_SETTINGS]:
                if len(points := _points(view, ranking)) > 1:
                    yield f"{ranking['metric']} by {setting['name']}", _against(ranking["metric"], setting, points)
    places = [group["place"] for ranking in rankings for group in ranking["groups"]] or range(len(view["groups"]))
    details = view["details"]["runs"]
    for metric in list(dict.fromkeys(name for each in details.values() for name in each.get("curves", ())))[
        :MAX_METRICS
    ]:
        groups = (view["groups"][place] for place in places)
        having = [g for g in groups if any(metric in details.get(id, {}).get("curves", ()) for id in g["runs"])]
        if having:
            yield f"curves {metric}", _curves(view, metric, having[:MAX_DRAWN])
    yield from ((figure["title"], _added(figure)) for figure in view["figures"] if "error" not in figure)


def _axes(x: str, y: str, height: float = 3.2) -> Axes:
    return Figure((5.5, height)).add_subplot(xlabel=_label(x), ylabel=_label(y))


def _label(text: object, width: int = 60) -> str:
    """Whole, in lines that break between a name's parts."""
    return textwrap.fill(printable(str(text)).replace(",", ", "), width, break_on_hyphens=False)


def _legend(axes: Axes, lines: dict[str, Any]) -> None:
    axes.legend(lines.values(), [_label(name, 45) for name in lines], loc="upper left", bbox_to_anchor=(1, 1))


def _log_scale(axes: Axes, which: str) -> None:
    """Its usual labels are mathematics."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _ranking(view: View, metric: str, groups: list[View]) -> Axes:
    names = [_label(view["groups"][group["place"]]["name"], 45) for group in groups]
    axes = _axes(metric, "", 0.6 + len(groups) * (0.12 + 0.16 * max(name.count("\n") + 1 for name in names)))
    for row, group in enumerate(groups):
        reach = None if group["low"] is None else group["high"] - group["mean"]
        axes.errorbar(group["mean"], row, xerr=reach, fmt="o", color="C0", mfc="C0" if group["whole"] else "white")
        if len(values := list(group["values"].values())) > 1:
            axes.plot(values, [row + 0.27] * len(values), ".", color="C0", alpha=0.4, ms=4)
    axes.set_yticks(range(len(groups)), names)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    return axes


def _points(view: View, ranking: View) -> dict[int, float]:
    """By its place, the value of each whole group. A search's trials count by their own runs, unless pruned."""
    done = {run["id"]: run["values"].get(ranking["metric"]) for run in view["runs"] if run["state"] == "done"}
    points = {group["place"]: group["mean"] for group in ranking["groups"] if group["whole"]}
    for place, group in enumerate(view["groups"]):
        if "trial" in group:
            points.pop(place, None)
            if not group["trial"]["confirms"] and None not in (values := [done.get(id) for id in group["runs"]]):
                points[place] = float(np.mean(np.array(values)))
    return points


def _against(metric: str, setting: View, points: dict[int, float]) -> Axes:
    axes, numbers = _axes(setting["name"].strip("()"), metric), setting["numbers"]
    indices = [setting["of"][place] for place in points]
    if numbers and None not in numbers and len(numbers) > 6:
        axes.plot([numbers[index] for index in indices], list(points.values()), "o", alpha=0.7, ms=4)
        if setting["log"]:
            _log_scale(axes, "x")
    else:
        axes.plot(indices, list(points.values()), "o", alpha=0.7, ms=4)
        axes.set_xticks(range(len(setting["values"])), [_label(value, 16) for value in setting["values"]])
        axes.set_xlim(-0.5, len(setting["values"]) - 0.5)
    return axes


def _curves(view: View, metric: str, groups: list[View]) -> Axes:
    """Each group's mean and 95% interval, dotted where only some runs continue. Excluded runs are dashed."""
    axes, lines, details = _axes("step", metric), {}, view["details"]
    for number, group in enumerate(groups):
        color, band = f"C{number}", details["bands"].get(group["key"], {}).get(metric)
        for id in group["apart"] if band else group["runs"]:
            if curve := details["runs"].get(id, {}).get("curves", {}).get(metric):
                dashes = "--" if id in group["apart"] else "-"
                (lines[group["name"]],) = axes.plot(curve["x"], curve["y"], dashes, color=color, lw=1.2)
        if band:
            axes.plot(band["x"], band["y"], ":", color=color, lw=1)
            x, y, reach = (np.array(band[key])[np.array(band["n"]) == max(band["n"])] for key in ("x", "y", "reach"))
            (lines[group["name"]],) = axes.plot(x, y, color=color, lw=1.2)
            axes.fill_between(x, y - reach, y + reach, color=color, alpha=0.15, lw=0)
    _legend(axes, lines)
    return axes


def _added(figure: View) -> Axes:
    axes, lines = _axes(figure["x"], figure["y"]), {}
    axes.set_title(_label(figure["title"]))
    if cells := figure.get("cells"):
        values = np.array(cells["values"], float).reshape(len(cells["rows"]), len(cells["columns"]))
        if values.size:
            axes.figure.colorbar(axes.imshow(values, cmap="Blues", aspect="auto"))
        axes.set_xticks(range(len(cells["columns"])), [_label(each, 12) for each in cells["columns"]])
        axes.set_yticks(range(len(cells["rows"])), [_label(each, 30) for each in cells["rows"]])
        return axes
    for name, line in figure["lines"].items():
        x, y = (np.array(line[key], float) for key in "xy")
        (lines[name],) = axes.plot(x, y)
        if "low" in line:
            low, high = (np.array(line[key], float) for key in ("low", "high"))
            axes.fill_between(x, low, high, color=lines[name].get_color(), alpha=0.15, lw=0)
    for which in (which for which in "xy" if figure[f"log_{which}"]):
        _log_scale(axes, which)
    _legend(axes, lines)
    return axes
