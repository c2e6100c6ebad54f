"""A fork's values that setup puts into the state, where restoring the parent's checkpoint then replaces them."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash
from torch.optim import Optimizer

from perdure.config.values import canonical
from perdure.store import files, layout
from perdure.store.layout import AttemptFolder
from perdure.training.state.codec import Packed
from perdure.training.state.digest import parts, tensor_hash
from perdure.training.state.tracked import GENERATORS

#: How many values are kept of each sort, and the largest tensor that counts as a setting.
MAX_SETTINGS = 2000
MAX_NUMBERS = 16

#: The text of each value that is not a large tensor, by its path in the state.
Settings = dict[str, str]


def settings_in(state: Packed) -> Settings:
    plain, tensors = [], []
    for path, node in parts(state):
        if type(node) is dict and "name" in node:
            tensors.append((path, state.tensors[node["name"]]))
        else:
            plain.append((path, node))
    small = itertools.islice((pair for pair in tensors if pair[1].numel() <= MAX_NUMBERS), MAX_SETTINGS)
    found = {path: _text(node) for path, node in plain[:MAX_SETTINGS] if not path.startswith(GENERATORS)}
    return found | {path: tensor_hash(tensor) for path, tensor in small}


def _text(value: Any) -> str:
    # A scheduler has its rate once for each parameter group.
    is_repeated = type(value) is list and value and value.count(value[0]) == len(value)
    text = canonical(value[0] if is_repeated and type(value[0]) in (int, float) else value)
    return text if len(text) <= 40 else xxhash.xxh3_64_hexdigest(text.encode())


def write_settings(attempt: AttemptFolder, settings: Settings) -> None:
    with contextlib.suppress(OSError):
        files.write_json(attempt / layout.SET_UP, settings, durable=False)


def read_settings(attempt: AttemptFolder) -> Settings:
    """Empty for an attempt of format 1."""
    return files.read_table(attempt / layout.SET_UP) or {}


class ReplacedSettings:
    def __init__(self, fields: Mapping[str, tuple[Any, Any]], ours: Settings, parents: Settings, restored: Settings):
        """`fields` has each config value that the fork changes, from and to. The rest are the two setups' states."""
        self._ours = ours
        self._restored = restored
        replaced = [path for path, value in ours.items() if restored.get(path, value) != value]
        self._paths = {
            field: [
                path
                for path in replaced
                if ours[path] == _text(new) and parents.get(path, restored[path]) == _text(old)
            ]
            for field, (old, new) in fields.items()
        }
        # A value may also go into the state in another form, as a flag that freezes a layer does.
        known = {path for paths in self._paths.values() for path in paths}
        others = [path for path in replaced if path not in known and parents.get(path, ours[path]) != ours[path]]
        self._paths = {field: paths or others for field, paths in self._paths.items() if paths or others}

    def __bool__(self) -> bool:
        return bool(self._paths)

    def still_replaced(
        self, now: Settings, given: Mapping[str, Any], *, reads_config: bool
    ) -> Iterator[tuple[str, str]]:
        """After the fork's first step: each field that the loop has not applied itself, with the state's name."""
        for field, paths in self._paths.items():
            if reads_config and any(now.get(path) == self._ours[path] for path in paths):
                continue
            for path in paths:
                name = path.partition("/")[0]
                is_set_anew = isinstance(given.get(name), Optimizer) and now.get(path) != self._restored[path]
                if now.get(path) != self._ours[path] and not (reads_config and is_set_anew):
                    yield field, name
                    break
