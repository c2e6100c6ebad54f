"""LUNA16's CSV files, as spreadsheets and other programs save them."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import perdure
from perdure.recipes.files import write_whole

MAX_BYTES = 256 << 20
#: The header is looked for among this many lines.
_TITLE_LINES = 20
_ID = re.compile(r"\w[\w.+-]{0,199}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)

SCAN, PROBABILITY, DIAMETER = "seriesuid", "probability", "diameter_mm"
_COORDINATES = "coordX", "coordY", "coordZ"

#: [point, 4]: x, y and z in world millimetres, and then a probability or a diameter.
Points = NDArray[np.float64]
NO_POINTS: Points = np.empty((0, 4))


def scan_id(text: str) -> str:
    """One that is all digits is a number, since spreadsheets drop its leading zeros, and may add ".0"."""
    digits = text.removesuffix(".0")
    return digits.lstrip("0") or "0" if digits.isdecimal() else text.lower()


def read_points(path: Path, last: str) -> dict[str, Points]:
    """By scan. `last` names the fourth column."""
    lines, wanted = _lines(path), (SCAN, *_COORDINATES, last)
    header = _header(lines)
    if header is None:
        raise perdure.BadInput(f"{path} has no header row. It needs one with the columns {', '.join(wanted)}.")
    at, delimiter, names = header
    if wrong := [name for name in wanted if names.count(name.lower()) != 1]:
        raise perdure.BadInput(f"{path} needs exactly one column {wrong[0]}, but has {', '.join(names):.200}.")
    places, found = [names.index(name.lower()) for name in wanted], dict[str, list[list[float]]]()
    for where, cells in _rows(path, lines, at + 1, delimiter):
        if len(cells) <= max(places) or any(cells[len(names) :]):
            hint = " Are its decimal commas unquoted?" if delimiter == "," and len(cells) > len(names) else ""
            raise perdure.BadInput(f"{where} has {len(cells)} values, but the header has {len(names)}.{hint}")
        numbers = [_number(where, name, cells[place]) for name, place in zip(wanted[1:], places[1:], strict=True)]
        found.setdefault(_checked_id(where, cells[places[0]]), []).append(numbers)
    return {scan: np.array(rows) for scan, rows in found.items()}


def read_scans(path: Path) -> list[str]:
    """One id on each line, or the column seriesuid."""
    lines = _lines(path)
    at, delimiter, names = _header(lines) or (-1, ",", [SCAN])
    place = names.index(SCAN)
    if at < 0:
        lines = [line.strip(";\t ") for line in lines]
    rows = list(_rows(path, lines, at + 1, delimiter))
    if at < 0 and len(rows) > 1 and _is_title(rows[0][1][0], rows[1][1][0]):
        del rows[0]
    scans: dict[str, None] = {}
    for where, cells in rows:
        if any(cells[len(names) :]):
            raise perdure.BadInput(f"{where} has {len(cells)} values. Give one id on each line, or a column {SCAN}.")
        text = "".join(cells[place : place + 1])
        if (scan := _checked_id(where, text)) in scans:
            raise perdure.BadInput(f"{where} lists the scan {text} again.")
        scans[scan] = None
    if not scans:
        raise perdure.BadInput(f"{path} lists no scans.")
    return list(scans)


def write_points(path: Path, points: Mapping[str, Points], last: str) -> None:
    rows = ([scan, *row] for scan, some in points.items() for row in some.tolist())
    _write(path, itertools.chain([[SCAN, *_COORDINATES, last]], rows))


def write_scans(path: Path, scans: Iterable[str]) -> None:
    _write(path, ([scan] for scan in scans))


def usable_id(name: str) -> str:
    """For a file's name. It never begins as a spreadsheet's formula does."""
    return re.sub(r"[^\w.+-]|^\W", "_", name)[:200] or "_"


def _write(path: Path, rows: Iterable[Iterable[object]]) -> None:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    write_whole(path, text.getvalue().encode())


def _lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise perdure.BadInput(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise perdure.BadInput(f"{path} is over {MAX_BYTES >> 20} MB, which is the limit.")
    text = content.decode(json.detect_encoding(content), errors="replace")
    if "\0" in text:
        raise perdure.BadInput(f"{path} is not text. Save it as CSV.")
    return re.split("\r\n|\r|\n", text)


def _header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Its line, its delimiter and its names."""
    for at, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in ",;\t| ":
            names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
            if SCAN in names and (delimiter != " " or "coordx" in names):  # Else it may be a title.
                return at, delimiter, list(filter(None, names)) if delimiter == " " else names
    return None


def _rows(path: Path, lines: list[str], first: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Those with any value, each after the words for where it is."""
    lines = [line.strip() for line in lines[first:]] if delimiter == " " else lines[first:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("# "):
                yield f"{path}, line {first + reader.line_num},", cells
    except csv.Error as error:
        raise perdure.BadInput(f"{path}, line {first + reader.line_num}, is not CSV: {error}.") from None


def _is_title(first: str, second: str) -> bool:
    numeric = re.compile("[0-9.]+").fullmatch
    return " " in first or bool(numeric(second) and not numeric(first))


def _checked_id(where: str, text: str) -> str:
    if not _ID.fullmatch(text):
        raise perdure.BadInput(f"{where} has {text!r:.80}, which is not a scan's id.")
    return scan_id(text)


def _number(where: str, name: str, text: str) -> float:
    plain = text.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if len(plain) > 100 or not _NUMBER.fullmatch(plain) or not math.isfinite(number := float(plain)):
        raise perdure.BadInput(f"{where} has {text!r:.40} for {name}, which is not a number.")
    return number
