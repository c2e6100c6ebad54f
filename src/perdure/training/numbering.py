"""The numbers of the rows that a function logs outside a loop and without `step=`.

Such a function may resume from its own files. Its first logged values then show which row it resumed from.
"""

from collections import defaultdict
from collections.abc import Callable

from perdure.store.metrics import Row


class Numbering:
    def __init__(self, earlier_rows: Callable[[], list[Row]]) -> None:
        self._earlier_rows = earlier_rows
        #: For each metric of the earlier attempts, its value by step. Empty once this attempt has found its place.
        self._earlier: dict[str, dict[int, float]] | None = None
        self._names: set[str] = set()
        self.step = 0
        self.warning: str | None = None

    def number(self, values: Row, step: int | None) -> int:
        """A name that the row already has begins the next one."""
        if step is None:
            step = self._placed(values, self.step + (self.step == 0 or not self._names.isdisjoint(values)))
        else:
            self._earlier = {}
        self._names = {*values, *(self._names if step == self.step else ())}
        self.step = step
        return step

    def _placed(self, values: Row, step: int) -> int:
        if self._earlier is None:
            self._earlier = defaultdict(dict)
            for row in self._earlier_rows():
                for name, value in row.items():
                    self._earlier[name][row["step"]] = value
        series = {name: self._earlier[name] for name in values if name in self._earlier}
        # A metric that never repeats itself, as an epoch or a loss, tells one row from the others.
        telling = {name: each for name, each in series.items() if len(set(each.values())) == len(each) > 1}
        same = [at for name, each in telling.items() for at, value in each.items() if value == values[name]]
        if same:
            self._earlier = {}
            return max(same[0], step)
        if not series or (not telling and any(each.get(step) == values[name] for name, each in series.items())):
            return step
        last, self._earlier = max(self._earlier["step"]), {}
        counters = [name for name, each in series.items() if type(values[name]) is int and last in each]
        if step <= last and not any(values[name] == series[name][last] + 1 for name in counters):
            self.warning = (
                f"the function restarted after row {last}, and Perdure assumed that its new rows follow that row. "
                "Pass step= to run.log to number the rows yourself"
            )
        return max(last + 1, step)
