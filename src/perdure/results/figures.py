"""Figures that a run or a recipe adds to the report. They are data, so that showing one imports no code."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, TypeAdapter, model_validator

from perdure.config.identity import text_digest
from perdure.config.validation import Invalid, validate
from perdure.errors import BadInput
from perdure.formatting import strict_json
from perdure.store import files

FOLDER = "figures"
MAX_BYTES = 1_000_000
MAX_FIGURES = 20

Label = Annotated[str, Field(max_length=300)]
Numbers = list[float | None]


class Line(BaseModel):
    x: Numbers
    y: Numbers
    low: Numbers | None = None
    high: Numbers | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.low is None) != (self.high is None) or any(
            len(v) != len(self.x) for v in vars(self).values() if v is not None
        ):
            raise ValueError(
                '"x" and "y" should have the same length, and so should "low" and "high", which must be given together'
            )
        return self


class Cells(BaseModel):
    rows: list[Label | int | float]
    columns: list[Label | int | float]
    values: list[Numbers]

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if [len(row) for row in self.values] != [len(self.columns)] * len(self.rows):
            raise ValueError('"values" should have a list for each of "rows", with a number for each of "columns"')
        return self


class Figure(BaseModel):
    title: Label
    x: Label = ""
    y: Label = ""
    log_x: bool = False
    log_y: bool = False
    lines: Annotated[dict[Label, Line], Field(max_length=200)] | None = None
    cells: Cells | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.lines is None) == (self.cells is None):
            raise ValueError('it should have either "lines" or "cells"')
        return self


def _checked(text: bytes) -> dict[str, Any]:
    """With null for every number that is not finite. Raises `ValueError`."""
    if len(text) > MAX_BYTES:
        raise ValueError("it is over 1 MB, which is the limit.")
    try:
        data = json.loads(text, parse_constant=lambda name: None)
        return validate(TypeAdapter(Figure), Figure, data, "a figure").model_dump(exclude_none=True)
    except (Invalid, RecursionError) as problem:
        raise ValueError(str(problem)) from None


def _listed(value: Any) -> Any:
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, Iterable) else str(value)


def save_figure(
    folder: str | os.PathLike[str],
    title: str,
    *,
    lines: Mapping[str, Mapping[str, Any]] | None = None,
    cells: Mapping[str, Sequence[Any] | Any] | None = None,
    x: str = "",
    y: str = "",
    log_x: bool = False,
    log_y: bool = False,
) -> Path:
    """Add a line plot or a heat map to the report. It replaces any figure in that folder with the same title.

    - `folder`: `run.folder` for a figure about one run, or a `Campaign`'s `folder` for one about the campaign.
    - `title`: the figure's title.
    - `lines`: for a line plot, a dict from each line's name to a dict with the lists `x` and `y`. Add `low` and `high`
      to draw a band around the line.
    - `cells`: for a heat map, a dict with the labels `rows` and `columns`, and `values`, which has a list of numbers
      for each row.
    - `x`, `y`: the labels of the axes.
    - `log_x`, `log_y`: whether each axis is logarithmic.

    Pass either `lines` or `cells`. Arrays and tensors can be used instead of lists.

    Returns the path of the JSON file that it wrote. Raises `BadInput` if the data has the wrong shape, or is over 1 MB.
    """
    given = {"title": title, "x": x, "y": y, "log_x": log_x, "log_y": log_y, "lines": lines, "cells": cells}
    try:
        figure = _checked(json.dumps(given, default=_listed).encode())
    except (TypeError, ValueError) as error:
        raise BadInput(f'The figure "{title!s:.80}" cannot be saved: {error}') from None
    name = f"{re.sub(r'[^A-Za-z0-9]+', '_', title)[:60]}-{text_digest(json.dumps(title).encode())[:8]}.json"
    files.make_folder(Path(folder, FOLDER).absolute())
    files.write_file(path := Path(folder, FOLDER, name), [strict_json(figure).encode()])
    return path


def read_figures(folder: Path) -> Iterator[dict[str, Any]]:
    """One that cannot be shown has only a `title` and an `error`."""
    names = (
        sorted(n for n in files.names_in(folder / FOLDER) if n.endswith(".json")) if (folder / FOLDER).is_dir() else []
    )
    for name in names[:MAX_FIGURES]:
        try:
            with (folder / FOLDER / name).open("rb") as file:
                yield _checked(file.read(MAX_BYTES + 1))
        except (OSError, ValueError) as error:
            yield {"title": name, "error": f"It cannot be shown: {error}"}
    if len(names) > MAX_FIGURES:
        yield {"title": f"{len(names) - MAX_FIGURES:,} more", "error": f"A folder shows at most {MAX_FIGURES} figures."}
