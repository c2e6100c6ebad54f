"""The variables that a loop can leave something in, and the modules that they lead to."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from perdure.errors import BadInput
from perdure.training.exactness.frames import UserModules, is_generator, is_the_steps, user_frames
from perdure.training.exactness.scope import Scope
from perdure.training.exactness.statements import current_instruction
from perdure.training.exactness.variables import UNBOUND, Variable
from perdure.training.exactness.watch import Watch
from perdure.training.state import objects
from perdure.training.state.graph import Ignored, Origin, leaves
from perdure.training.state.objects import Kind
from perdure.training.state.origins import Origins

#: Of a longer container, this many items show which classes and functions it leads to.
SEARCHED_ITEMS = 2000


def loop_frames(module: str) -> tuple[list[FrameType], UserModules]:
    """The frames from any wrapping generators out to the `for` statement, and which modules are the user's."""
    frames, users = user_frames(sys._getframe(), module)  # noqa: SLF001
    for count, frame in enumerate(frames, 1):
        if not is_generator(frame):
            if current_instruction(frame).operation == "FOR_ITER":
                return frames[:count], users
            break
    raise BadInput(
        "perdure.loop must be used directly in a for statement, because it reads that statement's code to find the "
        "state to save. Write: for item in perdure.loop(items)."
    )


class _Walk(Watch):
    """It looks for code and for modules, and so has no need to hash any data."""

    def fingerprint(self, origin: Origin) -> object:
        return None

    def content(self, container: Any, kind: Kind) -> Any:
        content = objects.content_of(container, kind)
        if kind is Kind.SET or len(content) <= SEARCHED_ITEMS:
            return content
        return list(content.values() if kind is Kind.MAPPING else content)[:: len(content) // SEARCHED_ITEMS]


class Search:
    def __init__(self, scope: Scope, ignored: Ignored) -> None:
        self._scope = scope
        self._ignored = ignored
        self._code: list[Any] = []
        self._walk = _Walk(Origins({}, ignored), ignored, scope.users, self._code.append)
        #: Those whose value at a boundary can be read later, each by a name of its own.
        self.variables: dict[str, Variable] = {}
        #: The others, which each step assigns before it reads them.
        self._passed_over: list[Variable] = []
        while self._take_in_more():
            pass

    def _take_in_more(self) -> bool:
        """Variables lead to objects, those to functions and classes, and those to more variables."""
        scope, walk = self._scope, self._walk
        # One that was passed over may have turned out to be read by a function.
        waiting = self._passed_over + scope.take_new()
        wanted = [each for each in waiting if self._is_wanted(each)]
        self._passed_over = [each for each in waiting if each not in wanted]
        if not wanted and self._code:
            code, self._code[:] = self._code[:], []
            walk.behind += [(value, type(value).__name__) for each in code for value in scope.follow(each)]
            return True
        if not wanted and walk.behind:
            self._take_in(list(self._unnamed()))
            return True
        self._take_in(wanted)
        return bool(wanted)

    def _is_wanted(self, variable: Variable) -> bool:
        return variable.outlasts_a_step() and variable.name not in self._ignored and not is_the_steps(variable.get())

    def _unnamed(self) -> Iterator[Variable]:
        """What no variable leads to by attributes alone, such as the object of a bound method."""
        behind, self._walk.behind = self._walk.behind, []
        for value, path in behind:
            kind = objects.kind_of(value)
            if kind is Kind.INERT:
                self._code.append(value)
            elif id(value) not in self._walk.by_id:
                yield Variable.holding(self._scope.names.get(id(value), path), value)

    def _take_in(self, variables: list[Variable]) -> None:
        walk, roots = self._walk, []
        for variable in variables:
            name = variable.name
            while name in self.variables:
                name += "'"
            self.variables[name] = variable
            if (value := variable.get()) is not UNBOUND:
                roots += [root for path, part in leaves(value, name) if (root := walk.add_root(part, path))]
        # A layer is to belong to its model, and not to an optimizer or a helper that points to it.
        for root in sorted(roots, key=lambda root: not isinstance(root.value, torch.nn.Module)):
            for origin in walk.explore(root):
                if isinstance(origin.value, torch.optim.Optimizer):
                    self._add_parameters(origin)

    def _add_parameters(self, optimizer: Origin) -> None:
        """An optimizer does not save them, and their model may be out of sight."""
        parameters = [each for group in vars(optimizer.value).get("param_groups", ()) for each in group["params"]]
        self._walk.behind.append((parameters, f"{optimizer.path}/parameters"))

    def with_state_dicts(self) -> dict[str, Any]:
        """By path, without the layers of a module that is among them."""
        found = [each for each in self._walk.by_id.values() if objects.has_state_dict(each.value)]
        modules = [each.value for each in found if isinstance(each.value, torch.nn.Module)]
        layers = {id(layer) for module in modules for layer in module.children()}
        return {each.path: each.value for each in found if id(each.value) not in layers or each.path == "model"}
