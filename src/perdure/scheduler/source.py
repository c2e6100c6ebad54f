"""Where a driver gets further tasks from, when its plan grows while it works."""

from collections.abc import Collection
from typing import Protocol

from perdure.scheduler.tasks import Task


class Source(Protocol):
    def hold(self, task: Task) -> None:
        """Take back a task that must wait for other runs. The driver may exit while it waits."""

    def settle(self, key: str) -> None:
        """The driver has done all that it will for this run."""

    def more(self, at_work: Collection[str]) -> tuple[list[Task], list[Task]]:
        """Waiting tasks that may now continue, and new tasks. `at_work` has the keys of runs that may have moved."""
