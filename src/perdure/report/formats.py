"""A ranking for a terminal, a spreadsheet, Markdown and LaTeX. In each, users' names stay text."""

import csv
import io
import re

from perdure.formatting import printable, spreadsheet_cell, table
from perdure.report import prose
from perdure.report.prose import Table
from perdure.report.ranking import Ranking, comparison_json, group_json
from perdure.report.search_prose import search_notes, trial_table

#: Rows of a table in the terminal.
MAX_ROWS = 50

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}", "-": "{-}", "`": "{`}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}"}


def _tables(ranking: Ranking) -> list[Table]:
    found = [prose.group_table(ranking), prose.comparison_table(ranking, ranking.headline), trial_table(ranking)]
    return [each for each in found if each.rows]


def _notes(ranking: Ranking) -> list[str]:
    return list(filter(None, [prose.seeds_advice(ranking), *search_notes(ranking), *prose.warnings(ranking)]))


def _one_line(text: str) -> str:
    return re.sub(r"[\n\t\u2028\u2029]", " ", printable(text))


def as_terminal(ranking: Ranking) -> str:
    parts = [_one_line(prose.title(ranking))]
    for each in _tables(ranking):
        more = f"\nand {len(each.rows) - MAX_ROWS:,} more" if len(each.rows) > MAX_ROWS else ""
        parts.append(table(each.header, each.rows[:MAX_ROWS], right=each.numeric) + more)
    notes = [prose.conclusion(ranking), *_notes(ranking), prose.method(ranking)]
    return "\n\n".join([*parts, "\n".join(map(_one_line, filter(None, notes)))])


def as_csv(*rankings: Ranking, comparisons: bool) -> str:
    """Numbers have full precision, and lists of ids are joined by spaces."""
    columns = ["name", "planned", "n", "mean", "low", "high", "median", "iqm"]
    columns += ["missing", "diverged", "stale", "steered", "source"]
    if comparisons:
        columns = ["a", "b", "difference", "low", "high", "p", "p_unadjusted", "probability", "pairs", "verdict"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["metric", *columns])
    for ranking in rankings:
        groups = (group_json(g) | {"source": "; ".join(sorted(set(g.sources.values())))} for g in ranking.groups)
        for row in map(comparison_json, ranking.comparisons) if comparisons else groups:
            cells = [ranking.goal and ranking.goal.metric, *(row[column] for column in columns)]
            writer.writerow(spreadsheet_cell(" ".join(cell) if isinstance(cell, list) else cell) for cell in cells)
    return text.getvalue().removesuffix("\n")


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!@]|:(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= ))", r"\\\1", _one_line(text))


def as_markdown(ranking: Ranking) -> str:
    parts = [f"**{_markdown(prose.title(ranking))}**"]
    for each in _tables(ranking):
        rule = ["---:" if column in each.numeric else "---" for column in range(len(each.header))]
        rows = [[cell if c in each.numeric else _markdown(cell) for c, cell in enumerate(row)] for row in each.rows]
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in [each.header, rule, *rows]))
    parts += [_markdown(prose.conclusion(ranking)), "\n".join(f"- {_markdown(w)}" for w in _notes(ranking))]
    return "\n\n".join(filter(None, [*parts, _markdown(prose.method(ranking))]))


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in _one_line(text))


def _latex_number(text: str) -> str:
    """In maths, so that a minus is a minus."""
    return "--" if text == "-" else "$" + re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", text) + "$"


def as_latex(ranking: Ranking) -> str:
    notes = [prose.title(ranking) + ".", prose.method(ranking), *(f"{w.rstrip('.')}." for w in prose.warnings(ranking))]
    lines = ["% Needs \\usepackage{booktabs}.", r"\begin{table}", r"\centering\small"]
    lines.append(rf"\caption{{{_latex(' '.join(filter(None, notes)))}}}")
    for each in _tables(ranking):
        lines += [r"\par\medskip", *_tabular(each)]
    return "\n".join([*lines, r"\end{table}"])


def _tabular(each: Table) -> list[str]:
    """Two long names a row would not fit a page, so the group that all are compared with is named once, on top."""
    columns = [c for c in range(len(each.header)) if each.header[c] or any(row[c] for row in each.rows)]
    top = []
    if each.header[:2] == ["A", "B"] and any(len({row[side] for row in each.rows}) == 1 for side in (0, 1)):
        columns.remove(same := 0 if len({row[0] for row in each.rows}) == 1 else 1)
        top = [rf"\multicolumn{{{len(columns)}}}{{l}}{{{each.header[same]} is {_latex(each.rows[0][same])}}} \\"]
    shape = "".join("r" if column in each.numeric else "l" for column in columns)
    rows = [[_latex_number(row[c]) if c in each.numeric else _latex(row[c]) for c in columns] for row in each.rows]
    head, *body = [" & ".join(row) + r" \\" for row in [[_latex(each.header[c]) for c in columns], *rows]]
    return [
        rf"\begin{{tabular}}{{{shape}}}",
        r"\toprule",
        *top,
        head,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
