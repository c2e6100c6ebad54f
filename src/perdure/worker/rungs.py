"""A trial's side of a search: at each rung it continues if it is sure to pass, and otherwise saves and exits."""

from collections.abc import Mapping, Sequence
from typing import Any

from perdure.config.goal import Goal
from perdure.formatting import listing
from perdure.store import files, layout
from perdure.store.layout import AttemptFolder
from perdure.store.records import Cause, Rung
from perdure.worker.work import Failure


class Rungs:
    def __init__(self, attempt: AttemptFolder, rungs: Sequence[Rung]) -> None:
        self._attempt = attempt
        self._rungs = {rung.step: rung for rung in rungs}
        self.steps = frozenset(self._rungs)

    def check(self, total: int) -> None:
        if (last := max(self.steps, default=0)) > total:
            raise Failure(
                f'"rungs" has step {last}, but the loop has {total} steps. Rungs count the steps of run.steps or '
                "perdure.loop, so use lower numbers",
                Cause.RUNG,
            )

    def holds(self, step: int, row: Mapping[str, Any]) -> bool:
        rung = self._rungs[step]
        if (metric := Goal.parse(rung.goal).metric) not in row:
            raise Failure(
                f'the goal, "{metric}", was not logged in step {step}, which is a rung. That step logged: '
                f'{listing(row, 10)}. Log the goal in that step, or set "rungs" to steps that log it',
                Cause.RUNG,
            )
        later = (files.read_table(self._attempt / layout.RUNGS) or {}).get(str(step))
        return not (rung if later is None else Rung.parse(later)).passes(float(row[metric]))
