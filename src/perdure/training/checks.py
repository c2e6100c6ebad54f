"""Likely mistakes in a loop, which would otherwise silently give a wrong result."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from perdure.training.checkpoint.saver import Saver
from perdure.training.checkpoint.snapshots import MODEL
from perdure.training.steering import Steering
from perdure.training.update import Updater

LISTED = "list(run.steps(...)) uses up the steps, and records the state, before any is trained. Loop over it directly"


#: The numbers that optimizers and schedulers were made with, by the state's name and their own.
OptimizerSettings = dict[tuple[str, int, str], float]


class LoopChecks:
    def __init__(self, steering: Steering, saver: Saver) -> None:
        self._steering = steering
        self._saver = saver
        self._found: list[str] = []
        #: Each of a fork's changes that its parent's state has undone, with that state's name.
        self._overwritten: dict[str, str] = {}
        #: Whether the loop's body has read `run.config`.
        self.reads_config = False
        #: Whether the steps were put in a list, which uses them up before any is trained.
        self.listed = False

    def check_state(self, objects: Mapping[str, Any], *, has_snapshots: bool) -> None:
        """Of what was given to `run.steps`, once it has been captured."""
        saver, found = self._saver, self._found
        assert saver.captured is not None
        for name, value in objects.items():
            if isinstance(value, LRScheduler | Updater) and not saver.state.tracks(value.optimizer):
                found.append(f'run.steps was given "{name}" but not its optimizer, so a resume may not be exact')
            # Torch's schedulers leave the first mark on their optimizer, and the second in any state that holds them.
            scheduled = isinstance(value, Optimizer) and hasattr(value.step, "_wrapped_by_lr_sched")
            if scheduled and '"last_epoch"' not in json.dumps(saver.captured.tree):
                found.append(f'run.steps was given "{name}" but not its scheduler, so a resume may not be exact')
        has_module = any(isinstance(value, torch.nn.Module) for value in objects.values())
        if saver.settings.goal and has_module and not has_snapshots:
            found.append(f'run.steps was given no state named "{MODEL}", so the best weights are not kept')

    def on_list(self) -> None:
        self.listed = True
        self._found.append(LISTED)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        made = _settings_of(self._saver.state.objects)
        yield
        restored = _settings_of(self._saver.state.objects)
        self._overwritten = {
            field: place[0]
            for field, (old, new) in self._steering.forked_with.items()
            for place in made
            if (made[place], restored.get(place)) == (new, old)
        }

    def warnings(self, completed: int) -> list[str]:
        found = self._found + self._steering.warnings + self._changes_without_effect(completed)
        if (name := self._saver.log.exact.repeated) is not None:
            found.append(f'"{name}" was logged more than once for one step, and only the last value is kept')
        return found

    def _changes_without_effect(self, completed: int) -> list[str]:
        """A loop that reads its config may set an optimizer's values anew, but hardly a scheduler's."""
        undone = [
            f'the fork\'s "{field}" went into "{name}" before the loop, where its parent\'s state has replaced it'
            for field, name in self._overwritten.items()
            if completed > self._steering.forked_at
            and not (self.reads_config and isinstance(self._saver.state.objects[name], Optimizer))
        ]
        return undone + [
            f'"{field}" was steered, but the loop has not read run.config, so that has had no effect'
            for field, step in self._steering.applied.items()
            if step <= completed and not self.reads_config
        ]


def _settings_of(objects: Mapping[str, Any]) -> OptimizerSettings:
    tables = {name: value.param_groups for name, value in objects.items() if isinstance(value, Optimizer)}
    tables |= {name: [value.state_dict()] for name, value in objects.items() if isinstance(value, LRScheduler)}
    return {
        (name, index, key): value
        for name, some in tables.items()
        for index, table in enumerate(some)
        for key, value in table.items()
        if type(value) in (int, float)
    }
