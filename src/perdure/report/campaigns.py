"""The campaigns that one report or dashboard is about, as if they were one."""

import dataclasses
import functools
import os
from collections.abc import Sequence

from perdure.config.goal import Goal
from perdure.errors import BadInput
from perdure.results.groups import Members, goal_among, members_of
from perdure.results.index import RunIndex
from perdure.results.record import RunRecord
from perdure.store.plan import PlannedRace

MAX_CAMPAIGNS = 50


class Campaigns:
    """With several campaigns, names get the campaign as a prefix, as in "old/lr=0.1", and ids get its number."""

    def __init__(self, indexes: Sequence[RunIndex]) -> None:
        self.indexes = list({index.folder.path: index for index in indexes}.values())
        if len(self.indexes) > MAX_CAMPAIGNS:
            raise BadInput(f"You gave {len(self.indexes):,} campaigns, but the limit is {MAX_CAMPAIGNS}.")
        self.labels = [index.file.stem if index.file else index.folder.path.name for index in self.indexes]
        if len(set(self.labels)) < len(self.labels):
            shared = os.path.commonpath([index.folder.path.parent for index in self.indexes])
            self.labels = [os.path.relpath(index.folder.path, shared) for index in self.indexes]
        self.title = ", ".join(self.labels)
        self.goal = next((index.goal for index in self.indexes if index.goal), None)
        self.goals = [goal for index in self.indexes for goal in (index.goal, *index.goals.values()) if goal]
        self.to_come = [self._prefix(n, ": ") + each for n, index in enumerate(self.indexes) for each in index.to_come]

    def _prefix(self, number: int, end: str = "/") -> str:
        return self.labels[number] + end if len(self.indexes) > 1 else ""

    def _labelled(self, number: int, run: RunRecord) -> RunRecord:
        if len(self.indexes) == 1:
            return run
        return dataclasses.replace(run, id=f"{number}-{run.id}", name=self._prefix(number) + run.name)

    def locate(self, id: str) -> tuple[int, str]:
        """The number of a run's campaign, and its id there."""
        if len(self.indexes) == 1:
            return 0, id
        number, _, own = id.partition("-")
        if number not in map(str, range(len(self.indexes))):
            raise BadInput(f'There is no run "{id[:80]}".')
        return int(number), own

    def read_again(self, id: str) -> RunRecord:
        number, own = self.locate(id)
        return self._labelled(number, self.indexes[number][own])

    def goal_for(self, metric: str | None) -> Goal | None:
        return goal_among(self.runs, self.goal, self.goals, metric)

    @functools.cached_property
    def runs(self) -> list[RunRecord]:
        return [self._labelled(number, run) for number, index in enumerate(self.indexes) for run in index]

    @functools.cached_property
    def members(self) -> list[Members]:
        if len(self.indexes) == 1:
            return members_of(self.indexes[0])
        return [self._renamed(n, each) for n, index in enumerate(self.indexes) for each in members_of(index)]

    def _renamed(self, number: int, members: Members) -> Members:
        prefix, trial, search = self._prefix(number), members.trial, members.search
        return dataclasses.replace(
            members,
            name=prefix + members.name,
            runs=[self._labelled(number, run) for run in members.runs],
            goal=members.goal or self.goal,
            trial=trial and dataclasses.replace(trial, search=prefix + trial.search),
            search=search and dataclasses.replace(search, name=prefix + search.name),
            race=members.race and _renamed_race(prefix, members.race),
        )


def _renamed_race(prefix: str, race: PlannedRace) -> PlannedRace:
    dropped = {
        prefix + name: dataclasses.replace(each, by=each.by and prefix + each.by) for name, each in race.dropped.items()
    }
    return dataclasses.replace(race, groups=[prefix + name for name in race.groups], dropped=dropped)
