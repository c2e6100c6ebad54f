"""A run's curves, kept up to date by reading only what it has logged since."""

import numpy as np

from perdure.report.thinning import Curve
from perdure.store.evaluations import Window
from perdure.store.history import History
from perdure.store.metrics import Row
from perdure.store.tail import RowTail

#: Of one run, besides the one that is ranked by.
MAX_METRICS = 40
MAX_BUCKETS, MIN_BUCKETS = 500, 6


class Curves:
    def __init__(self, budget: int, wanted: str | None) -> None:
        """`budget` is the buckets of all its curves together."""
        self.by_name: dict[str, Curve] = {}
        self.left_out = False
        self._budget = budget
        self._wanted = wanted
        self._tail = RowTail()

    @property
    def buckets(self) -> int:
        return max(MIN_BUCKETS, min(MAX_BUCKETS, self._budget // max(len(self.by_name), 1)))

    def follow(self, history: History) -> None:
        if self._tail.begins_again(history):
            self.by_name = {}
        for rows in self._tail.new_rows(history):
            self.add(rows)

    def add(self, rows: list[Row]) -> None:
        for name in dict.fromkeys(name for names in dict.fromkeys(map(tuple, rows)) for name in names):
            if name == "step" or name in self.by_name or not any(_is_number(row.get(name)) for row in rows):
                continue
            if len(self.by_name) < MAX_METRICS or name == self._wanted:
                self.by_name[name] = Curve()
            else:
                self.left_out = True
        for name, curve in self.by_name.items():
            having = [row for row in rows if type(row.get(name)) is float or _is_number(row.get(name))]
            steps, values = (np.array([row[key] for row in having], np.float64) for key in ("step", name))
            curve.add(steps, values, self.buckets)


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300)


def window_curves(window: Window, budget: int, wanted: str | None) -> Curves:
    curves = Curves(budget, wanted)
    curves.add([means | {"step": step} for step, means in window.means.items()])
    return curves
