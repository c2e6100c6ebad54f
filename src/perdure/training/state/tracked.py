"""The objects that a loop names as its state: captured as values, and restored in place."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from perdure import modules
from perdure.errors import BadInput
from perdure.formatting import listing
from perdure.training.state.capture import Capture, refuse_loader
from perdure.training.state.codec import Packed, Unsaveable, join, without_collections
from perdure.training.state.digest import missing_parts
from perdure.training.state.graph import Ignored
from perdure.training.state.objects import Kind
from perdure.training.state.origins import Origins
from perdure.training.state.restore import Misfit, Restore
from perdure.training.state.shards import Meshes
from perdure.training.state.weights import PLAIN_WEIGHTS

#: No keyword argument can have this name.
GENERATORS = "(generators)"
#: Adding or removing these keeps a checkpoint usable. A list that is given as `ignore=` is saved too.
_OPTIONAL = ("ignore", PLAIN_WEIGHTS)


class TrackedState:
    """Whatever exists when the loop begins has an origin: its path at that moment.

    The next attempt's setup makes the same objects at the same paths. So one that is still in use is restored in
    place, wherever the loop has moved it, and what the loop made itself is rebuilt.
    """

    capturer = Capture
    #: How a message introduces the objects.
    source = "run.steps was given"

    def __init__(
        self, objects: Mapping[str, Any], ignore: Collection[str] = (), walk: Callable[..., Origins] = Origins
    ) -> None:
        self.objects = dict(objects)
        for name, value in objects.items():
            _check_restorable(name, value)
        self.origins = walk(objects, Ignored(ignore))
        self._modules = modules.imported_so_far()
        #: The last capture. The next one overwrites its tensors.
        self.captured: Packed | None = None
        #: What the last capture had to leave out.
        self.left_out: list[Unsaveable] = []
        #: A hash of each set in the last capture, by its path.
        self.sets: dict[str, int] = {}
        self._meshes = Meshes()

    @without_collections()
    def capture(self) -> Packed:
        capture = self.capturer(self.origins, self._modules, self.captured.tensors if self.captured else None)
        self.captured, self.left_out, self.sets = capture.take(self.objects), capture.left_out, capture.sets
        self._meshes.update(capture.meshes)
        return self.captured

    @without_collections()
    def restore(self, packed: Packed) -> list[str]:
        """Returns the paths of the parts that did not come back as they were saved."""
        pairs = [pair for pair in packed.tree["pairs"] if pair[0] in self.objects or pair[0] not in _OPTIONAL]
        packed, saved = (
            Packed(packed.tree | {"pairs": pairs}, packed.tensors, packed.hashes),
            [name for name, _ in pairs],
        )
        if {*saved, *_OPTIONAL} != {*self.objects, *_OPTIONAL}:
            raise Misfit(f"it contains {_names(saved)}, but {self.source} {_names(self.objects)}")
        devices = (self.captured or self.capture()).tree["devices"]
        Restore(packed, self.origins, self._meshes).run(
            on_same_devices=set(devices) <= set(packed.tree.get("devices", ["cpu"]))
        )
        self._put_back()
        _keep_hooks_apart(self.origins)
        if GENERATORS not in self.objects:
            return missing_parts(packed, self.capture())
        generators = self.objects[GENERATORS]
        drawn = generators.state_dict()
        lost = missing_parts(packed, self.capture())
        generators.load_state_dict(drawn)  # A loader's `state_dict` may draw a seed.
        return [path for path in lost if not path.startswith(GENERATORS)]

    def _put_back(self) -> None:
        """Called once the objects have been restored."""


def _keep_hooks_apart(origins: Origins) -> None:
    """Torch numbers hooks from 0 in each process, so a new one would take the place of one that was restored."""
    found = (origin.value for origin in origins.by_id.values() if origin.kind is Kind.OBJECT)
    owners = (value for value in found if isinstance(value, torch.nn.Module | Optimizer))
    tables = (table for owner in owners for name, table in vars(owner).items() if name.endswith("_hooks"))
    numbers = [key for table in tables if isinstance(table, dict) for key in table if type(key) is int]
    RemovableHandle.next_id = max(RemovableHandle.next_id, max(numbers, default=-1) + 1)


def _names(names: Any) -> str:
    return listing(name for name in names if name.isidentifier())


def _check_restorable(path: str, value: Any) -> None:
    refuse_loader(path, value)
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            _check_restorable(join(path, index), item)
    elif isinstance(value, bool | int | float | str | bytes | np.generic):
        raise BadInput(
            f'The state at "{path}" is a plain {type(value).__name__}, which cannot be restored in place. '
            f'Keep it in a dict, and pass the dict instead: totals = {{"{path}": ...}}.'
        )
