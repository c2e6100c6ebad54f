"""A trainer's state: its model and optimizers, and whatever has changed in its callbacks, its counters and its data.

Only the first two are part of the digest, with the schedulers and the generators. The rest holds paths and times.
"""

import dataclasses
import functools
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

from perdure.trainers.origins import LeftAlone, TrainerOrigins
from perdure.training import rng
from perdure.training.exactness.frames import UserModules
from perdure.training.found.origins import VARIABLES
from perdure.training.found.state import FoundState
from perdure.training.rng import GlobalGenerators
from perdure.training.state.codec import Packed, without_collections
from perdure.training.state.digest import missing_parts
from perdure.training.state.restore import Restore
from perdure.training.state.tracked import GENERATORS
from perdure.training.state.weights import MODEL

#: Where the notes are kept. No variable can have this name.
NOTES = "(the trainer's place)"

Node = dict[str, Any]


@dataclass(frozen=True)
class Parts:
    """What a trainer has when its first step begins."""

    trainer: Any
    #: The model, optimizers, schedulers and scaler, by the names that they have in a checkpoint.
    trained: Mapping[str, Any]
    #: Loaders and datasets, by the names that messages use.
    data: Mapping[str, Any]
    left_alone: LeftAlone
    #: Whether the trainer seeds torch itself. A seed then does not show that the first weights were made from it.
    seeds: bool = False


class Notebook(Protocol):
    """Keeps notes of what has no object that could be saved, such as the place in an epoch."""

    def write(self) -> dict[str, Any]: ...

    def resume(self, notes: dict[str, Any]) -> None:
        """Called once all but the data has been restored, to read the epoch's batches again."""

    def read(self, notes: dict[str, Any]) -> None:
        """Called once everything has been restored."""


class TrainerState(FoundState):
    called = "perdure.fit"
    origins: TrainerOrigins

    @without_collections()
    def __init__(
        self,
        parts: Parts,
        ignore: Collection[str],
        notebook: Notebook,
        *,
        cuda: bool,
    ) -> None:
        self._notebook = notebook
        self._notes = SimpleNamespace()
        self.kept = {MODEL: parts.trained[MODEL]}
        self._models = {} if parts.seeds else self.kept
        self._search([], UserModules("__main__"), {**parts.data, **self.kept, "trainer": parts.trainer}, ignore)
        given = {**parts.trained, NOTES: self._notes, VARIABLES: self._values, GENERATORS: GlobalGenerators(cuda=cuda)}
        self._track(given, functools.partial(TrainerOrigins, trainer=parts.trainer, left_alone=parts.left_alone))
        self._data_paths = {origin.path for origin in self.origins.groups[0].members}
        self._own_paths = {
            origin.path for group in self.origins.groups if group.root.path in parts.trained for origin in group.members
        }
        self._restored: Packed | None = None
        #: The user's own generators, by path.
        self.generators = {
            each.path: each.value for each in self.origins.groups[0].members if isinstance(each.value, rng.KINDS)
        }

    def capture(self) -> Packed:
        vars(self._notes).update(self._notebook.write())
        packed = super().capture()
        packed.tree.update(hidden=packed.tree["hidden"] + packed.tree["plain"], plain=[])
        return packed

    def restore(self, packed: Packed) -> list[str]:
        self._restored = packed
        data = [node for node in packed.tree["hidden"] if _origin(node, packed) in self._data_paths]
        rest = [node for node in packed.tree["hidden"] if _origin(node, packed) not in self._data_paths]
        Restore(self._with(packed, rest), self.origins).run(on_same_devices=False)
        self._notebook.resume(vars(self._notes))
        # The loader's iterator may hold what the replay has already put right, which must not be replaced by a copy.
        wrong = _prefixes(missing_parts(_only(packed, data), self._capture_data()))
        changes = rest + [node for node in data if _origin(node, packed) in wrong]
        super().restore(self._with(packed, changes))
        assert self.captured is not None
        lost = [path for path in missing_parts(packed, self.captured) if not path.startswith(GENERATORS)]
        return lost or missing_parts(self._capture_data(), _only(packed, data))

    def _put_back(self) -> None:
        super()._put_back()
        self._notebook.read(vars(self._notes))

    def _with(self, packed: Packed, nodes: list[Node]) -> Packed:
        hidden = [node for node in nodes if _origin(node, packed) in self._own_paths]
        plain = [node for node in nodes if _origin(node, packed) not in self._own_paths]
        return dataclasses.replace(packed, tree=packed.tree | {"hidden": hidden, "plain": plain})

    def restore_again(self) -> None:
        assert self._restored is not None
        self.restore(self._restored)

    @without_collections()
    def _capture_data(self) -> Packed:
        self._read_variables()
        self.origins.is_fresh = False
        return self.capturer(self.origins.of_data(), self._modules, None).take({VARIABLES: None})

    def take_data(self) -> dict[str, Any]:
        """The data's objects alone, at the beginning of an epoch."""
        self.origins.keep_saving([])
        return self._keep(self._capture_data())

    def put_data(self, data: dict[str, Any]) -> None:
        packed = Packed(json.loads(data["tree"]), data["tensors"])
        Restore(packed, self.origins).run(on_same_devices=True)
        super()._put_back()
        self._keep(packed)

    def _keep(self, packed: Packed) -> dict[str, Any]:
        self.origins.keep_saving([_node(node, packed) for node in packed.tree["plain"]])
        return {"tree": json.dumps(packed.tree).encode(), "tensors": packed.tensors}


def _node(node: Node, packed: Packed) -> Node:
    return packed.tree["shared"][node["number"]] if node["t"] == "ref" else node


def _origin(node: Node, packed: Packed) -> str:
    return str(_node(node, packed)["origin"])


def _only(packed: Packed, nodes: list[Node]) -> Packed:
    return Packed(packed.tree | {"pairs": [[VARIABLES, None]], "hidden": [], "plain": nodes}, packed.tensors)


def _prefixes(paths: list[str]) -> set[str]:
    return {"/".join(names[:count]) for names in (path.split("/") for path in paths) for count in range(len(names) + 1)}
