"""One search: its trials, which of them continue at each rung, and which are confirmed."""

import dataclasses
import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from perdure.config.goal import WORST, Goal, mean_loss
from perdure.config.grid import Variant
from perdure.config.identity import text_digest
from perdure.config.space import Space
from perdure.config.values import Values, canonical
from perdure.store.plan import PlannedSearch, PlannedVariant, Trial
from perdure.store.records import CONFIRMATION, Rung
from perdure.study import halving
from perdure.study.configs import Refusal, as_stored
from perdure.study.decisions import Decisions
from perdure.study.planner import Group, Planner
from perdure.study.probing import at_point
from perdure.study.readings import Reading, Unjudgeable
from perdure.study.samplers import Point, Sampler

#: If this many trials fail before any other ends, the fault is taken to be in the code.
MAX_FIRST_FAILURES = 20


@dataclass(eq=False)
class Proposed:
    """A trial, as its search keeps it."""

    number: int
    values: Values
    config: Values
    group: Group
    standing: halving.Standing
    has_failed: bool = False
    #: As of the last look at its runs.
    lacks_loss: bool = False
    ids: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.ids = [run.id for run in self.group.runs.values()]


class RunningSearch:
    def __init__(self, variant: Variant, space: Space, parent: Group | None, planner: Planner) -> None:
        stage = variant.stage
        assert stage.search is not None
        self.variant = variant
        self.settings = stage.search
        self._space = space
        self._parent = parent
        self._planner = planner
        self._goal = Goal.parse(stage.goal) if stage.goal else None
        self._sampler = Sampler(self.settings, space)
        self.decisions = Decisions(planner.folder, self._key())
        #: Fewer than were asked for once a small space has been used up.
        self.wanted: int = self.settings.trials or 0
        self.trials: list[Proposed] = []
        self._standings: list[halving.Standing] = []
        #: The trials that still have results or decisions to come.
        self._open: list[Proposed] = []
        self._confirming: dict[int, Group] = {}
        self._top: list[Proposed] | None = None
        #: Why it has stopped.
        self.problem: str | None = None

    def _key(self) -> str:
        """A hash of everything that the decisions depend on, so that an edited search never reads old ones."""
        variant, planner = self.variant, self._planner
        unresolved = planner.group(variant, as_stored(variant.values), self._parent)
        about = [
            self.settings.model_dump(exclude={"trials", "confirm", "space"}),
            [[path, vars(each)] for path, each in self._space.items()],
            variant.stage.goal,
            [planner.identity(unresolved, *place).hashed() for place in variant.places()],
            planner.configs.classes[variant.stage.function].defaults,
            (evaluation := planner.file.settings.evaluation) and vars(evaluation),
        ]
        return text_digest(canonical(about).encode())

    def advance(self, changed: Set[str] | None = None) -> None:
        """Decide all that the results so far allow. `changed` has the only runs that may have moved, if known."""
        try:
            while self.problem is None:
                self._open = [trial for trial in self._open if self._is_quiet(trial, changed) or self._judge(trial)]
                self._check_failures()
                if not self._propose():
                    self._choose_top()
                    return
        except Unjudgeable as problem:
            self.problem = str(problem)

    @staticmethod
    def _is_quiet(trial: Proposed, changed: Set[str] | None) -> bool:
        return trial.lacks_loss and changed is not None and changed.isdisjoint(trial.ids)

    def _readings(self, trial: Proposed) -> list[Reading]:
        return [self._planner.readings[id] for id in trial.ids]

    def _losses(self, trial: Proposed, level: int) -> list[float | None]:
        assert self._goal is not None
        rung = self.settings.rungs[level] if level < len(self.settings.rungs) else None
        return [reading.loss(self._goal, rung) for reading in self._readings(trial)]

    def _judge(self, trial: Proposed) -> bool:
        """Apply the trial's new results. Returns whether it has more results or decisions to come."""
        standing, rungs = trial.standing, self.settings.rungs
        while not standing.is_stopped:
            if standing.awaits_loss:
                losses = self._losses(trial, standing.passed)
                known = [loss for loss in losses if loss is not None]
                trial.lacks_loss = len(known) < len(losses)
                if trial.lacks_loss:
                    return True
                standing.losses.append(mean_loss(known))
                trial.has_failed = WORST in known and any(each.has_failed for each in self._readings(trial))
            if standing.passed == len(rungs):
                return False
            key = f"{trial.number}@{rungs[standing.passed]}"
            if (goes_on := self.decisions.get(key)) is None:
                goes_on = halving.goes_on(self._standings[: trial.number], standing.passed, standing.losses[-1])
                if goes_on is None:
                    return True
                if not trial.has_failed:  # The next command tries it again, and then judges it by what it gives.
                    self.decisions.add(key, goes_on)
            standing.passed, standing.is_stopped = standing.passed + goes_on, not goes_on
        return False

    def _check_failures(self) -> None:
        first = self.trials[:MAX_FIRST_FAILURES]
        if self.wanted > MAX_FIRST_FAILURES == len(first) and all(trial.has_failed for trial in first):
            raise Unjudgeable(f"its first {MAX_FIRST_FAILURES} trials have all failed")

    def _propose(self) -> bool:
        """Returns whether there are new trials."""
        sampler, first = self._sampler, len(self.trials)
        while (number := len(sampler.points)) < self.wanted:
            point: Point | None = self.decisions.get(str(number))
            if point is None:
                if (places := self._places(number) if sampler.learns else []) is None:
                    break
                if (point := sampler.propose(places)) is None:
                    self.wanted = number
                    break
                self.decisions.add(str(number), point)
            sampler.add(point)
            self._standings.append(halving.Standing())
        self._plan(first, sampler.points[first:])
        return len(self.trials) > first

    def _places(self, number: int) -> list[float | None] | None:
        """None while a result that this proposal sees is missing."""
        if (steps := self._steps() if self.settings.rungs else 1) is None:
            return None
        begin = self.variant.forked_at or 0
        lags = halving.lags([rung - begin for rung in self.settings.rungs], steps - begin, self.settings.width)
        seen = halving.seen_by(number, self._standings, lags if self.settings.rungs else [self.settings.width])
        return None if seen is None else halving.places(seen)

    def _steps(self) -> int | None:
        """The length of the first trial that has reached a rung."""
        if (steps := self.decisions.get("steps")) is not None:
            return int(steps)
        for trial in self.trials:
            if not trial.standing.losses:
                return None
            if trial.standing.losses[0] != WORST:
                if (steps := self._readings(trial)[0].record.steps) is not None:
                    self.decisions.add("steps", steps)
                return steps
        return self.settings.rungs[-1] if len(self.trials) == len(self._standings) else None

    def _plan(self, first: int, points: Sequence[Point]) -> None:
        """Values that the config refuses are planned as they are, and so fail as a trial."""
        variants = [self._variant(number, point) for number, point in enumerate(points, first)]
        answers = self._planner.configs.try_each(variants)
        for number, (point, variant, answer) in enumerate(zip(points, variants, answers, strict=True), first):
            config = as_stored(variant.values) if isinstance(answer, Refusal) else answer
            group = self._planner.filled(variant, config, self._parent)
            values = {".".join(path): value for path, value in zip(self._space, point, strict=True)}
            self.trials.append(Proposed(number, values, config, group, self._standings[number]))
        self._open += self.trials[first:] if self._goal else []

    def _variant(self, number: int, point: Point, *parts: str) -> Variant:
        return at_point(self.variant, self._space, point, f"trial={number}", *parts)

    def _choose_top(self) -> None:
        """The best of those that have come furthest. A failure that is tried again may change them."""
        confirm, self._top = self.settings.confirm, None
        if confirm is None or len(self.trials) < self.wanted:
            return
        if not all(any(each.is_old_failure for each in self._readings(trial)) for trial in self._open):
            return
        ended = (each for each in self.trials if each not in self._open and each.standing.losses[-1] != WORST)
        ranked = sorted(ended, key=lambda each: halving.best_first(each.standing.losses))
        self._top = ranked[: confirm.top]
        for trial in (trial for trial in self._top if trial.number not in self._confirming):
            variant = self._variant(trial.number, list(trial.values.values()), CONFIRMATION)
            self._confirming[trial.number] = self._planner.filled(variant, trial.config, self._parent, confirm.seeds)

    def confirming(self) -> list[Group]:
        return [self._confirming[trial.number] for trial in self._top or []]

    def next_rung(self, trial: Proposed) -> float:
        """The next rung that the trial has not passed, or infinity if it has passed them all."""
        rungs, passed = self.settings.rungs, trial.standing.passed
        return rungs[passed] if passed < len(rungs) else math.inf

    def pruned_at(self, trial: Proposed) -> int | None:
        """The rung at which the trial was stopped. None if it has not been."""
        return self.settings.rungs[trial.standing.passed] if trial.standing.is_stopped else None

    def rungs_for(self, trial: Proposed, id: str) -> list[Rung]:
        """The rungs that the trial has not passed, with what this run needs to pass each without stopping."""
        found = []
        for level in range(trial.standing.passed, len(self.settings.rungs)):
            try:
                losses = self._losses(trial, level) if len(trial.ids) > 1 else [None]
            except Unjudgeable:
                losses = [None] * len(trial.ids)
            others = [loss for other, loss in zip(trial.ids, losses, strict=True) if other != id]
            known = [loss for loss in others if loss is not None and loss != WORST]
            may_pass = len(known) == len(others) and not trial.standing.is_stopped
            bar = halving.bars(self._standings[: trial.number], level)[0] if may_pass else None
            found.append(Rung(step=self.settings.rungs[level], goal=str(self._goal), bar=bar, others=known))
        return found

    def runs_to_come(self) -> int:
        stage, confirm = self.variant.stage, self.settings.confirm
        confirming = min(confirm.top, self.wanted) * len(confirm.seeds) if confirm and self._top is None else 0
        return len(stage.folds) * ((self.wanted - len(self.trials)) * len(stage.seeds) + confirming)

    def to_come(self) -> str | None:
        name = f"The search of {self.variant.name}" if self.variant.parts else "The search"
        if self.problem is not None:
            return f"{name} has stopped: {self.problem}."
        if len(self.trials) < self.wanted:
            return f"{name} has proposed {len(self.trials):,} of its {self.wanted:,} trials."
        if self.settings.confirm and self._top is None:
            return f"{name} will confirm its best trials when all have ended."
        return None

    def planned(self) -> PlannedSearch:
        settings = self.settings
        return PlannedSearch(
            name=self.variant.name,
            goal=self.variant.stage.goal,
            sampler=settings.sampler,
            rungs=settings.rungs,
            is_confirmed=settings.confirm is not None,
            has_stopped=self.problem is not None,
        )

    def variants(self) -> list[tuple[Group, PlannedVariant]]:
        found = [(trial.group, self._about(trial)) for trial in self.trials]
        for trial in self._top or []:
            about = dataclasses.replace(self._about(trial), confirms=True, pruned_at=None, next_rung=None)
            found.append((self._confirming[trial.number], about))
        return [(group, dataclasses.replace(group.planned, trial=about)) for group, about in found]

    def _about(self, trial: Proposed) -> Trial:
        standing, rung = trial.standing, None if (step := self.next_rung(trial)) == math.inf else int(step)
        return Trial(
            search=self.variant.name,
            number=trial.number,
            values=trial.values,
            scores=[self._goal.value(loss) for loss in standing.losses] if self._goal else [],
            pruned_at=self.pruned_at(trial),
            next_rung=None if standing.is_stopped else rung,
        )
