"""Numbers, times, lists and tables as people read them."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rich.cells import cell_len


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that names the option nearest to a wrong word, or lists the options if none is near."""
    known = list(options)
    near = difflib.get_close_matches(word[:200], known, n=1)
    return f'Did you mean "{near[0]}"?' if near else f"The choices are: {listing(known)}."


def listing(items: Iterable[object], most: int = 30, between: str = ", ") -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (between.join(names[:most]) or "none") + more


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def missing_extra(who: str, extra: str) -> str:
    return f"{who} needs Perdure's {extra} extra. Install it with: pip install 'perdure[{extra}]'"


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
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header))]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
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


def strict_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they become the strings "NaN", "Infinity" and "-Infinity"."""
    try:
        return json.dumps(value, allow_nan=False, default=str)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=str))
