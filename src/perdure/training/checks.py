"""Likely mistakes in a loop, which would otherwise silently give a wrong result."""

from collections.abc import Mapping
from typing import Any

import torch

from perdure.store.layout import AttemptFolder
from perdure.training.checkpoint.saver import Saver
from perdure.training.cores import too_few_cores
from perdure.training.exactness.fork_settings import (
    ReplacedSettings,
    Settings,
    read_settings,
    settings_in,
    write_settings,
)
from perdure.training.state.weights import MODEL
from perdure.training.steering import Steering

LISTED = (
    "list(run.steps(...)) uses up the steps and records the final state before anything is trained. Loop over "
    "run.steps(...) directly"
)


class LoopChecks:
    def __init__(self, steering: Steering, saver: Saver) -> None:
        self._steering = steering
        self._saver = saver
        self._found: list[str] = []
        self._set_up: Settings = {}
        self._too_few_cores: str | None = None
        #: In a fork's first step, its changes that its parent's state has undone.
        self.replaced: ReplacedSettings | None = None
        #: Whether the loop's body has read `run.config`.
        self.reads_config = False
        #: Whether the steps were put in a list, which uses them up before any is trained.
        self.listed = False

    def check_state(self, objects: Mapping[str, Any], *, has_snapshots: bool) -> None:
        """Check the state that was passed to `run.steps`, once it has been captured."""
        self._set_up = self._settings()
        write_settings(self._saver.attempt, self._set_up)
        has_module = any(isinstance(value, torch.nn.Module) for value in objects.values())
        if self._saver.settings.goal and has_module and not has_snapshots:
            self._found.append(
                f'run.steps was given no state named "{MODEL}", so the best weights are not kept. Pass the network as '
                f"{MODEL}=..."
            )

    def _settings(self) -> Settings:
        assert self._saver.captured is not None
        return settings_in(self._saver.captured)

    def on_list(self) -> None:
        self.listed = True
        self._found.append(LISTED)

    def on_restore(self, saved_by: AttemptFolder) -> None:
        if fields := self._steering.forked_with:
            self.replaced = ReplacedSettings(fields, self._set_up, read_settings(saved_by), self._settings())

    def after_first_step_of_fork(self) -> None:
        replaced, self.replaced = self.replaced, None
        assert replaced is not None
        self._saver.capture()
        undone = replaced.still_replaced(self._settings(), self._saver.state.objects, reads_config=self.reads_config)
        self._found += [
            (
                f'the fork\'s new "{field}" was put into "{name}" before the loop, and restoring the parent\'s state '
                "overwrote it. Apply the value inside the loop, from run.config"
            )
            for field, name in undone
        ]

    def warnings(self, completed: int) -> list[str]:
        found = self._found + self._steering.warnings
        found += [
            (f'"{field}" was steered, but the loop has not read run.config, so the change has had no effect')
            for field, step in self._steering.applied.items()
            if step <= completed and not self.reads_config
        ]
        if (name := self._saver.log.exact.repeated or self._saver.log.media.repeated) is not None:
            found.append(f'"{name}" was logged more than once for one step, and only the last value is kept')
        if completed and self._too_few_cores is None:
            self._too_few_cores = too_few_cores()
        return found + ([self._too_few_cores] if self._too_few_cores else [])
