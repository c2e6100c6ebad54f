"""Groups that get seeds in rounds, until one of them is shown to be best."""

from perdure.config.goal import WORST, Goal, mean_loss
from perdure.config.seeds import SeedRange
from perdure.store.plan import Dropped, PlannedRace
from perdure.store.records import State
from perdure.study import sequential
from perdure.study.planner import Group, Planner
from perdure.study.readings import Unjudgeable


class Race:
    """Adds seeds in rounds. It stores nothing, since every round follows from the results of the earlier ones."""

    def __init__(self, groups: list[Group], goal: str, seeds: SeedRange, planner: Planner) -> None:
        self._goal = Goal.parse(goal)
        self._most = seeds.max
        self._planner = planner
        #: By the name of the first. Groups with one config have the same runs, and run as one.
        self._groups: dict[str, list[Group]] = {}
        names: dict[tuple[str, ...], str] = {}
        for group in groups:
            name = names.setdefault(tuple(run.id for run in group.runs.values()), group.variant.name)
            self._groups.setdefault(name, []).append(group)
        self._dropped: dict[str, Dropped] = {}
        self._judged, self._seeds = 0, seeds.min
        #: The failed runs that have counted as the worst.
        self._failures: set[str] = set()
        self.problem: str | None = None

    @property
    def left(self) -> dict[str, list[Group]]:
        return {name: same for name, same in self._groups.items() if name not in self._dropped}

    @property
    def is_over(self) -> bool:
        return len(self.left) < 2 or self._judged == self._most

    @property
    def is_outdated(self) -> bool:
        """Whether a failed run that it has counted is being tried again."""
        return not all(map(self._has_failed, self._failures))

    def _has_failed(self, id: str) -> bool:
        return (reading := self._planner.readings[id]).has_failed or reading.is_old_failure

    def advance(self) -> None:
        try:
            while self.problem is None and not self.is_over and (losses := self._losses()) is not None:
                self._dropped |= sequential.drops(losses, len(self._groups))
                self._judged, self._seeds = self._seeds, sequential.next_round(self._seeds, self._most)
                for group in () if self.is_over else (group for same in self.left.values() for group in same):
                    for seed in range(self._judged, self._seeds):
                        for fold in group.variant.stage.folds:
                            self._planner.run(group, fold, seed)
        except Unjudgeable as problem:
            self.problem = str(problem)

    def _losses(self) -> dict[str, list[float]] | None:
        """For each group that is left and each seed, the mean over the folds. None while one is missing."""
        found: dict[str, list[float]] = {}
        for name, (group, *_) in self.left.items():
            for seed in reversed(range(self._seeds)):
                losses = [self._loss(group.runs[fold, seed].id) for fold in group.variant.stage.folds]
                if len(known := [loss for loss in losses if loss is not None]) < len(losses):
                    return None
                found.setdefault(name, []).insert(0, mean_loss(known))
        return found

    def _loss(self, id: str) -> float | None:
        """A run that can never begin, because an ancestor failed or diverged, counts as the worst too."""
        readings, each = self._planner.readings, id
        while not self._has_failed(each) and readings[each].record.state != State.DIVERGED:
            if (parent := self._planner.unready_parent(each)) is None:
                return readings[id].loss(self._goal, None)
            each = parent
        self._failures |= {each} if self._has_failed(each) else set()
        return WORST

    def to_come(self) -> str | None:
        if self.problem is not None:
            return f"No more seeds will be added: {self.problem}."
        if self.is_over or self._seeds == self._most:
            return None
        return f"{len(self.left):,} groups could still be the best, and will get up to {self._most:,} seeds."

    def planned(self) -> PlannedRace:
        return PlannedRace(
            goal=str(self._goal),
            groups=list(self._groups),
            dropped=dict(self._dropped),
            seeds=self._judged,
            most=self._most,
        )
