"""The state that `perdure.loop` has found: captured from the loop's variables, and put back into them."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from rich import filesize

from perdure.formatting import listing
from perdure.training.exactness.frames import Call, UserModules
from perdure.training.exactness.messages import dotted
from perdure.training.exactness.scope import Scope
from perdure.training.exactness.statements import current_instruction
from perdure.training.exactness.variables import UNBOUND, Variable
from perdure.training.found.clocks import Clocks
from perdure.training.found.exits import has_other_exits
from perdure.training.found.origins import VARIABLES, FoundOrigins, stride_of
from perdure.training.found.search import Search, loop_frames
from perdure.training.found.set_up import SetUp, differing
from perdure.training.found.uncompared import Uncompared
from perdure.training.found.unsaved import explained, in_late_imports
from perdure.training.rng import GlobalGenerators
from perdure.training.state import objects
from perdure.training.state.capture import Capture, Node
from perdure.training.state.codec import Packed, Unsaveable, without_collections
from perdure.training.state.digest import parts
from perdure.training.state.graph import Ignored, Origin
from perdure.training.state.origins import Group
from perdure.training.state.tracked import GENERATORS, TrackedState
from perdure.training.state.weights import MODEL, PLAIN_WEIGHTS, data_in
from perdure.training.stream.endless import Stream, source_of

#: The sequence that the loop goes over. No variable can have this name.
ITEMS = "(the loop's items)"
#: In the tree of a final state: the loop was left by a way that running out of items would not take.
OTHER_EXIT = "other-exit"


class _Capture(Capture):
    def _changes_of(self, origin: Origin, group: Group) -> list[Node]:
        """Unlike an object's attributes, each variable is worth saving without the others."""
        if origin.path != VARIABLES:
            return super()._changes_of(origin, group)
        changed, deleted = self._origins.changed_attributes(origin)
        nodes = [self.attributes(origin, {}, deleted)] if deleted else []
        for name, value in changed.items():
            try:
                with self._undone_if_unsaveable():
                    nodes.append(self.attributes(origin, {name: value}, []))
            except Unsaveable as problem:
                self.left_out.append(problem)
        return nodes


class _Live:
    """Stands for whatever a function gives at the moment of saving."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.state_dict = get

    def load_state_dict(self, state: object) -> None:
        """The variables themselves are restored."""


class FoundState(TrackedState):
    """Make it while the `for` statement takes its first item."""

    capturer = _Capture
    source = "the loop now has"
    #: The function that the user has called, for messages.
    called = "perdure.loop"
    origins: FoundOrigins
    has_items = True
    #: The frame of the `for` statement, if that has other exits.
    _statement: Call | None = None

    @without_collections()
    def __init__(self, items: Sequence[Any], module: str, ignore: Collection[str], *, cuda: bool) -> None:
        """`module` is the one that called `perdure.loop`."""
        frames, users = loop_frames(module)
        self.has_items = len(items) > 0
        stateful = self._search(frames, users, {ITEMS: items}, ignore).with_state_dicts()
        sources = [source_of(each) for each in stateful.values() if type(each) is Stream]
        in_streams = {id(each) for source in sources for each in source.in_use()}
        stateful = {path: each for path, each in stateful.items() if id(each) not in in_streams}
        self._models = _models_among(stateful, vars(self._values))
        given = _to_give(stateful, self._models) | {VARIABLES: self._values, GENERATORS: GlobalGenerators(cuda=cuda)}
        #: What snapshots hold.
        self.kept = {MODEL: _Live(self._model)} if self._models else {}
        given[PLAIN_WEIGHTS] = _Live(lambda: {MODEL: self._model()} if self._models else {})
        self._track(given, functools.partial(FoundOrigins, in_streams=in_streams))
        self._statement = Call.of(frames[-1]) if has_other_exits(frames[-1]) else None

    def _search(
        self, frames: list[FrameType], users: UserModules, held: dict[str, Any], ignore: Collection[str]
    ) -> Search:
        """Search the variables of these frames, and everything that the `held` objects refer to."""
        self.ignore = list(ignore)
        self.scope = scope = Scope(frames, users)
        for name, value in held.items():
            scope.add(Variable.holding(name, value))
        self._ignored = Ignored(ignore)
        search = Search(scope, self._ignored)
        self._variables = search.variables
        #: Its attributes are the variables, as they were when they were last read.
        self._values = SimpleNamespace()
        self._read_variables()
        self.clocks = Clocks({code.co_filename for code in (*scope.functions, *(each.f_code for each in frames))})
        return search

    def _track(self, given: dict[str, Any], walk: Callable[..., FoundOrigins]) -> None:
        super().__init__(given, self.ignore, walk)
        self.set_up = SetUp(self.origins, {name for name, each in self._variables.items() if each.is_read_in_a_step()})
        self._beginning = self.set_up.beginning(self._models)
        self._uncompared = Uncompared(self.origins, self.clocks.reach)
        #: Whether a resume may continue although the setup has produced different data.
        self.accepts_other_data = False

    def _read_variables(self) -> None:
        """One whose frame has ended keeps the value that it had."""
        self.scope.refresh()
        values = vars(self._values)
        self._add_attributes(name for name in self.scope.new_attributes() if name not in self._ignored)
        for name, variable in self._variables.items():
            if (value := variable.get()) is not UNBOUND:
                values[name] = value
            elif self.scope.is_whole:
                values.pop(name, None)
        self.scope.forget_values()

    def _add_attributes(self, names: Iterable[str]) -> None:
        """Those that the loop has given to a function, a class or a module, as in `warm_up.calls = 1`."""
        for name in names:
            if name not in self._variables and (variable := self.scope.attribute(name)):
                self._variables[name] = variable

    def _put_back(self) -> None:
        self.scope.refresh()
        values = vars(self._values)
        self._add_attributes(values)
        for name, variable in self._variables.items():
            if variable.get() is not (value := values.get(name, UNBOUND)):
                variable.put(value)
        self.scope.forget_values()
        self.origins.is_fresh = False

    def _model(self) -> Any:
        """The loop may have bound its name to another, as in `model = copy.deepcopy(best)`."""
        self._read_variables()
        found = {}
        for path, first in self._models.items():
            value: Any = self._values
            for name in path.split("/"):
                value = objects.attributes_of(value).get(name)
            is_same_kind = isinstance(value, torch.nn.Module) == isinstance(first, torch.nn.Module)
            found[path.replace("/", ".")] = data_in(value if value is not None and is_same_kind else first)
        return found if len(found) > 1 else next(iter(found.values()))

    def capture(self) -> Packed:
        self._read_variables()
        packed = super().capture()
        self.origins.is_fresh = False
        # A time that cannot be saved, such as a datetime, is no loss.
        problems = [each for each in self.left_out if not self.clocks.reach(each.path)]
        self.left_out = [
            *explained(problems, self.origins, self.called),
            *in_late_imports(self._modules, self.scope.users),
        ]
        self._uncompared.mark(packed, {name for name, value in self.objects.items() if objects.has_state_dict(value)})
        if self._statement is not None:
            frame = self._statement.frame()
            if frame is None or current_instruction(frame).operation != "FOR_ITER":
                packed.tree[OTHER_EXIT] = True
        packed.tree["set-up"] = self.set_up.hashes(packed.tree)
        packed.tree["beginning"] = self._beginning
        return packed

    def restore(self, packed: Packed) -> list[str]:
        self._uncompared.resume_from(packed)
        return super().restore(packed)

    def differences(self, saved: Packed) -> list[str]:
        """The names of what setup has made differently than it did for this checkpoint."""
        return self.set_up.differences(saved.tree, self.ignore)

    def renamed(self, saved: Packed) -> list[str]:
        return self.set_up.renamed(saved.tree)

    def other_beginning(self, saved: Packed) -> list[str]:
        """The names of what began with another value in this checkpoint's run."""
        return differing(self._beginning, saved.tree.get("beginning", {}), self.ignore)

    def summary(self) -> str:
        """The "tracking ..." line, which describes the last capture."""
        assert self.captured is not None
        sizes: Counter[str] = Counter()
        for path, node in parts(self.captured):
            tensor = self.captured.tensors.get(node.get("name", "")) if type(node) is dict else None
            if tensor is None and (path.endswith(")") or (type(node) is dict and node.get("pairs") == [])):
                continue  # All that there is to a module without weights, such as a dataset's transform.
            sizes[path.partition("/")[0].rstrip("'")] += sys.getsizeof(node) if tensor is None else tensor.nbytes
        names = [name for name, _ in sizes.most_common() if name and not name.startswith("(")]
        total = sum(tensor.nbytes for tensor in self.captured.tensors.values())
        text = f"tracking {listing(names, 8) + ', and ' if names else ''}the random generators"
        text += f" ({filesize.decimal(total)})"
        for origin in self.origins.samples:
            if (stride := stride_of(origin.value)) > 1:
                text += (
                    f'. "{dotted(origin.path)}" is very long, so only 1 in {stride} of its items is checked for '
                    "changes inside the item"
                )
        return text


def _models_among(stateful: dict[str, Any], variables: dict[str, Any]) -> dict[str, Any]:
    """By path: the module named `model`, or else all that have parameters."""
    modules = {path: each for path, each in stateful.items() if isinstance(each, torch.nn.Module)}
    if isinstance(variables.get(MODEL), torch.nn.Module):
        return {MODEL: variables[MODEL]}
    named = {path: each for path, each in modules.items() if path.endswith(f"/{MODEL}")}
    trained = {path: each for path, each in modules.items() if next(each.parameters(), None) is not None}
    plain = {MODEL: variables[MODEL]} if data_in(variables.get(MODEL)) is not None else {}
    return named if len(named) == 1 else trained or plain


def _to_give(stateful: dict[str, Any], models: dict[str, Any]) -> dict[str, Any]:
    """Those that readers may ask for by name. The rest are saved as parts of the variables, with each tensor once."""
    given, parameters = {}, set[int]()
    for path, value in (models | stateful).items():
        own = set(map(id, value.parameters())) if isinstance(value, torch.nn.Module) else set()
        if objects.has_state_dict(value) and (path in models or "/" not in path) and not own & parameters:
            given[path] = value
            parameters |= own
    return given
