"""Likely mistakes in a loop, which would otherwise give a wrong result without a word."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from perdure.training.checkpoint.codec import Packed
from perdure.training.checkpoint.snapshots import MODEL
from perdure.training.checkpoint.state import TrackedState
from perdure.training.update import Updater

#: The numbers that optimizers and schedulers were made with, by the state's name and their own.
OptimizerSettings = dict[tuple[str, int, str], float]


def about_state(objects: Mapping[str, Any], state: TrackedState, packed: Packed, *, wants_best: bool) -> list[str]:
    """In what was given to `run.steps`."""
    found = []
    for name, value in objects.items():
        if isinstance(value, LRScheduler | Updater) and not state.tracks(value.optimizer):
            found.append(f'run.steps was given "{name}" but not its optimizer, so a resume may not be exact')
        # Torch's schedulers leave the first mark on their optimizer, and the second in any state that holds them.
        scheduled = isinstance(value, Optimizer) and hasattr(value.step, "_wrapped_by_lr_sched")
        if scheduled and '"last_epoch"' not in json.dumps(packed.tree):
            found.append(f'run.steps was given "{name}" but not its scheduler, so a resume may not be exact')
    if wants_best and any(isinstance(value, torch.nn.Module) for value in objects.values()):
        found.append(f'run.steps was given no state named "{MODEL}", so the best weights are not kept')
    return found


def settings_of(objects: Mapping[str, Any]) -> OptimizerSettings:
    tables = {name: value.param_groups for name, value in objects.items() if isinstance(value, Optimizer)}
    tables |= {name: [value.state_dict()] for name, value in objects.items() if isinstance(value, LRScheduler)}
    return {
        (name, index, key): value
        for name, some in tables.items()
        for index, table in enumerate(some)
        for key, value in table.items()
        if type(value) in (int, float)
    }


def overwritten(
    changes: Mapping[str, tuple[Any, Any]], made: OptimizerSettings, restored: OptimizerSettings
) -> dict[str, str]:
    """Of a fork's changes, each from and to, those that its parent's state has undone; with that state's name."""
    return {
        field: place[0]
        for field, (old, new) in changes.items()
        for place in made
        if (made[place], restored.get(place)) == (new, old)
    }


def undone(field: str, name: str) -> str:
    return f'the fork\'s "{field}" went into "{name}" before the loop, where its parent\'s state has replaced it'


def unread(field: str) -> str:
    return f'"{field}" was steered, but the loop has not read run.config, so that has had no effect'
