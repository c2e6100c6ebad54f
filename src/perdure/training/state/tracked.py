"""The objects that a loop names as its state: captured as values, and restored in place."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from perdure.errors import BadInput
from perdure.formatting import listing
from perdure.training.rng import KINDS, get_state, set_state
from perdure.training.state import codec
from perdure.training.state.codec import Packed, Slot, join, unsaveable

#: No keyword argument can have this name.
GENERATORS = "(generators)"


_CONTAINERS = (dict, list, deque, set)
_DATA = (torch.Tensor, np.ndarray, *_CONTAINERS)


def has_state_dict(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_object(value: object) -> bool:
    """Whether only the set-up code can make it."""
    return isinstance(value, KINDS) or has_state_dict(value)


class TrackedState:
    """Whatever exists when the loop begins has an origin: its path at that moment.

    The next attempt's set-up makes the same objects at the same paths. So one that is still in use is restored in
    place, wherever the loop has moved it, and data that the loop made itself is simply rebuilt.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = dict(objects)
        self._by_origin: dict[str, Any] = {}
        self._origins: dict[int, str] = {}
        for name, value in objects.items():
            _check_restorable(name, value)
            self._register(value, name, 0)

    def _register(self, value: Any, path: str, depth: int) -> None:
        if id(value) in self._origins or depth > codec.MAX_DEPTH:
            return
        if _is_object(value) or isinstance(value, _DATA):
            while path in self._by_origin:
                path += "'"
            self._by_origin[path] = value
            self._origins[id(value)] = path
        if isinstance(value, dict | list | tuple | deque) and not _is_object(value):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if not isinstance(item, int | float | str):
                    self._register(item, join(path, key), depth + 1)

    def tracks(self, value: object) -> bool:
        return id(value) in self._origins

    def capture(self, reuse: Packed | None = None) -> Packed:
        return codec.encode(self.objects, adapt=self._adapt, reuse=reuse.tensors if reuse else None)

    def _adapt(self, value: Any, path: str) -> Any:
        _refuse_loader(path, value)
        origin = self._origins.get(id(value))
        if _is_object(value):
            if origin is None and type(self._by_origin.get(path)) is not type(value):
                what = f"a {type(value).__name__} that was not there when the loop began"
                raise unsaveable(path, what, "Make it before run.steps, or keep its state_dict() instead.")
            content = get_state(value) if isinstance(value, KINDS) else value.state_dict()
            return Slot(origin or path, content, _beyond_state_dict(value))
        if origin is None:
            return value
        if isinstance(value, torch.Tensor):
            return Slot(origin, value.detach(), _gradient_state({"": value}) if value.is_leaf else None)
        if isinstance(value, np.ndarray):
            return Slot(origin, value.view())
        return Slot(
            origin, dict(value) if isinstance(value, dict) else set(value) if type(value) is set else list(value)
        )

    def restore(self, packed: Packed) -> None:
        saved = [name for name, _ in packed.tree["pairs"]]
        if set(saved) != set(self.objects):
            raise _changed(f"it holds {_names(saved)}, but run.steps was given {_names(self.objects)}")
        codec.decode(packed, fill=self._fill)

    def _fill(self, slot: Slot) -> Any:
        target, value = self._by_origin.get(slot.origin), slot.value
        if target is None:
            raise _changed(f'it holds "{slot.origin}", which the state given to run.steps does not')
        try:
            if isinstance(target, KINDS):
                set_state(target, value)
            elif has_state_dict(target):
                target.load_state_dict(value)
            elif isinstance(target, torch.Tensor):
                if (target.shape, target.dtype) == (value.shape, value.dtype):
                    target.detach().copy_(value)
                else:
                    target.data = value
            elif isinstance(target, np.ndarray):
                if target.flags.writeable:
                    target[...] = value
            else:
                _refill(target, value)
            if slot.extra is not None:
                _restore_extra(target, slot.extra)
        except (KeyError, RuntimeError, ValueError) as error:
            raise _changed(f'"{slot.origin}" cannot load it ({" ".join(str(error).split())[:500]})') from error
        return target


def _refill(container: Any, value: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in value.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(value)
    else:
        container.extend(value)


def _names(names: Any) -> str:
    return listing(name for name in names if name.isidentifier())


def _changed(detail: str) -> BadInput:
    return BadInput(f"The checkpoint does not fit the code: {detail}. Undo the change, or start anew with --force.")


def _check_restorable(path: str, value: Any) -> None:
    _refuse_loader(path, value)
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            _check_restorable(join(path, index), item)
    elif isinstance(value, bool | int | float | str | bytes | np.generic):
        raise BadInput(
            f'The state at "{path}" is a plain {type(value).__name__}, which cannot be restored in place. '
            f'Keep it in a dict, and pass that: totals = {{"{path}": ...}}.'
        )


def _refuse_loader(path: str, value: object) -> None:
    if isinstance(value, DataLoader) and not has_state_dict(value):
        hint = "Use perdure.Batches(dataset, size=..., seed=run.seed), which resumes in mid-epoch."
        raise unsaveable(path, "a DataLoader", hint)


def _beyond_state_dict(value: Any) -> dict[str, Any] | None:
    """What a loop can change in a module that its state dict leaves out."""
    if not isinstance(value, torch.nn.Module):
        return None
    evaluating = [name for name, module in value.named_modules() if not module.training]
    return {"(eval mode)": evaluating} | _gradient_state(dict(value.named_parameters()))


def _gradient_state(parameters: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    # Gradients are state too, when they are accumulated over several steps.
    return {
        "(frozen)": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "(gradients)": {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None},
    }


def _restore_extra(target: Any, extra: dict[str, Any]) -> None:
    parameters = {"": target}
    if isinstance(target, torch.nn.Module):
        parameters = dict(target.named_parameters())
        evaluating = set(extra["(eval mode)"])
        for name, module in target.named_modules():
            module.training = name not in evaluating
    frozen = set(extra["(frozen)"])
    for name, parameter in parameters.items():
        parameter.requires_grad_(name not in frozen)
        gradient = extra["(gradients)"].get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device)
