"""Numbers, times and tables as people read them."""

import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from perdure.config.values import strict_json
from perdure.errors import printable


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def number(value: float, like: float | None = None) -> str:
    """About four figures. With `like`, the decimals that that value gets."""
    size = abs(value if like is None else like)
    if not (size == 0 or 0.01 <= size < 1e6):
        return f"{value:.3e}"
    return f"{value:.{4 if size < 2 else 2 if size < 100 else 1}f}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Plain aligned text, which is never cut to a terminal's width, so that names can be copied whole."""
    cells = [[" ".join(printable(cell).split("\n")) for cell in row] for row in (header, *rows)]
    widths = [max(_width(row[column]) for row in cells) for column in range(len(header))]
    lines = []
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [
            gap + cell if index in right else cell + gap
            for index, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        ]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def spreadsheet_cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    if isinstance(value, dict | list):
        return strict_json(value)
    if not isinstance(value, str):
        return value
    return printable(f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
