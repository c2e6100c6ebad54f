"""A resume's check of itself. It trains the steps after its checkpoint again, so their rows should be the same."""

import math
from collections.abc import Callable

from perdure.config.values import canonical
from perdure.formatting import counted, listing
from perdure.store import layout
from perdure.store.exactness import Comparison, is_ignored
from perdure.store.layout import AttemptFolder
from perdure.store.metrics import Row, rows_after
from perdure.training.exactness.findings import Findings


class RowComparison:
    """Compares rows with those of the attempt that wrote the checkpoint, which alone passed it without a resume."""

    def __init__(
        self, earlier: AttemptFolder, step: int, findings: Findings, last_step: Callable[[], float], *, edited: bool
    ) -> None:
        """`last_step` gives the last step before a change that the earlier attempt did not have."""
        self._resumed = step
        self._findings = findings
        self._last_step = last_step
        self._edited = edited
        self._rows = rows_after(earlier / layout.METRICS, step)
        self._next = next(self._rows, None)
        self._compared = step
        self._matched = 0
        #: No later step is compared.
        self.limit: float = math.inf

    def compare(self, rows: list[Row]) -> None:
        """Rows of this attempt, in order. Code after the loop may add a second one for the last step."""
        for row in rows:
            if self._next is None:
                return
            if row["step"] > min(self.limit, self._last_step()):
                self.close()
            elif row["step"] > self._compared:
                self._compare(row)

    def _compare(self, ours: Row) -> None:
        theirs = self._next
        assert theirs is not None
        step = self._compared = ours["step"]
        if theirs["step"] < step:
            self._judge({"step": theirs["step"]}, self._take())
            if self._next is not None:
                self._compare(ours)
        else:
            self._judge(ours, self._take() if theirs["step"] == step else {"step": step})

    def _take(self) -> Row:
        taken = self._next
        assert taken is not None
        self._next = next((row for row in self._rows if row["step"] > taken["step"]), None)
        return taken

    def _judge(self, ours: Row, theirs: Row) -> None:
        # An error may have cut the earlier attempt's last row short, and an edit may add or remove a metric.
        is_partial = self._edited or (self._next is None and len(ours) > len(theirs))
        names = [name for name in ours | theirs if name != "step" and not is_ignored(name, self._findings.uncompared)]
        names = [name for name in names if name in ours and name in theirs] if is_partial else names
        differing = [name for name in names if canonical(ours.get(name)) != canonical(theirs.get(name))]
        if differing:
            self._next = None
            self._findings.set_comparison(Comparison(self._matched, ours["step"], differing[:100]))
            self._findings.add(self._describe(differing, ours, theirs), differing[0], differs=True, of_rows=True)
        else:
            self._matched += bool(names)
            self._findings.set_comparison(Comparison(self._matched))
            if self._next is None:
                self._report_match()
            elif self._matched == 1:
                self._findings.write()

    def _describe(self, names: list[str], ours: Row, theirs: Row) -> str:
        now, then = (repr(row[names[0]]) if names[0] in row else "missing" for row in (ours, theirs))
        others = f" (also {listing(names[1:], 3)})" if names[1:] else ""
        cause = "The code was edited in between" if self._edited else "Use perdure verify to find the cause"
        return (
            f"the resume from step {self._resumed} logged different metrics than the attempt before it: at step "
            f'{ours["step"]}, "{names[0]}" is {now} and was {then}{others}. {cause}'
        )

    def _report_match(self) -> None:
        if self._matched:
            rows = counted(self._matched, "row")
            self._findings.say(
                f"the resume from step {self._resumed} logged the same metrics as the attempt before it ({rows} "
                "compared)"
            )
        self._findings.write()

    def close(self) -> None:
        if self._next is not None:
            self._next = None
            self._report_match()
        self._rows.close()
