"""What a loop carries from one step to the next, or to the code after it, beyond the state that is saved.

Reading the code shows which variables can be carried. Comparing them with how they were when the loop began shows
which are. A resume from a checkpoint is exact if none has changed by then, since setup makes them all again.
"""

import datetime
import enum
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from perdure.training.exactness.frames import UserModules, is_the_steps
from perdure.training.exactness.scope import Scope
from perdure.training.exactness.variables import UNBOUND, Variable
from perdure.training.exactness.watch import Watch
from perdure.training.state import objects
from perdure.training.state.fingerprints import same
from perdure.training.state.graph import Ignored, Origin, Role, leaves
from perdure.training.state.objects import Kind
from perdure.training.state.origins import Origins

_CLOCKS = (time.time, time.monotonic, time.perf_counter)


class How(enum.Enum):
    #: The name is bound to another value.
    REBOUND = enum.auto()
    #: The object is changed in place.
    CHANGED = enum.auto()
    #: It is an iterator or a simulator, whose state cannot be seen.
    OPAQUE = enum.auto()


@dataclass(frozen=True)
class Carried:
    name: str
    how: How
    #: What the name held when the loop began.
    value: Any
    #: The part that has changed, as in "agent.buffer".
    part: str
    #: Where setup assigns it, and where the loop assigns or uses it, as in "train.py:12".
    made_at: str | None = None
    used_at: str | None = None


@dataclass(eq=False)
class _Watched:
    variable: Variable
    first: Any
    roots: list[Origin]
    #: Its value at the last look, if that may be one that a step has left for the next.
    latest: Any = UNBOUND
    is_reported: bool = False


class CarriedState:
    """Make it at the boundary before the first step, and call `look` at later ones."""

    def __init__(
        self,
        frames: list[FrameType],
        users: UserModules,
        saved: Origins,
        *,
        ignore: Collection[str] = (),
        also: Mapping[str, Any] | None = None,
    ) -> None:
        """`also` gives further objects to watch, by name."""
        self.scope = scope = Scope(frames, users)
        self._ignored = Ignored([*ignore, *scope.temporaries])
        self._code: list[Any] = []
        self._watch = Watch(saved, self._ignored, users, self._code.append)
        self._watched: list[_Watched] = []
        self._clocks = [clock() for clock in _CLOCKS]
        for name, value in (also or {}).items():
            self._take_in([Variable.holding(name, value)])
        for origin in saved.by_id.values():
            if origin.role is Role.BORROWED:
                self._watch.behind.append((origin.value, origin.path))
            elif origin.path not in self._ignored:
                self._watch.see(origin.value, origin.path, origin.kind)
        self._grow()
        scope.forget_values()

    def _grow(self) -> None:
        """Variables lead to objects, those to functions and classes, and those to more variables."""
        watch, scope = self._watch, self.scope
        while True:
            variables = scope.take_new()
            if not variables and self._code:
                code, self._code[:] = self._code[:], []
                reached = [value for each in code for value in scope.follow(each)]
                watch.behind += [(value, type(value).__name__) for value in reached]
                continue
            if not variables and not watch.behind:
                return
            if not variables:
                behind, watch.behind = watch.behind, []
                variables = [Variable.holding(scope.names.get(id(value), path), value) for value, path in behind]
            self._take_in(variables)

    def _take_in(self, variables: list[Variable]) -> None:
        new = [_Watched(variable, variable.get(), []) for variable in variables if variable.name not in self._ignored]
        new = [each for each in new if not is_the_steps(each.first)]
        # A layer is to belong to its model, and not to an optimizer or a helper that points to it.
        new.sort(key=lambda each: not isinstance(each.first, torch.nn.Module))
        for each in new:
            use = each.variable.use
            if each.first is not UNBOUND and (use is None or use.is_live):
                parts = leaves(each.first, each.variable.name)
                each.roots = [root for path, value in parts if (root := self._watch.add_root(value, path))]
        for root in (root for each in new for root in each.roots):
            self._watch.explore_root(root)
        self._watched += [each for each in new if each.roots or _can_be_rebound(each)]

    @property
    def wants_next_step(self) -> bool:
        """Whether a look after the very next step would tell whether a step leaves some variable as it is."""
        # For one that setup leaves unassigned, only the last step tells.
        return any(each.first is not UNBOUND and each.latest is not UNBOUND for each in self._watched)

    def look(self, *, follows_a_look: bool = False, is_last: bool = False) -> list[Carried]:
        """What has been found since the last look. After the last step, a change is left for no later step."""
        self.scope.refresh()
        try:
            self._grow()
            found = []
            for each in (each for each in self._watched if not each.is_reported):
                value = each.variable.get()
                carried = self._left_as_it_was(each, value, follows_a_look, is_last)
                if carried is None and not is_last and value is not UNBOUND:
                    carried = self._rebound(each, value) or self._changed(each, value)
                if carried is not None:
                    each.is_reported, each.latest = True, UNBOUND
                    found.append(carried)
            return found
        finally:
            self.scope.forget_values()

    def _left_as_it_was(self, each: _Watched, value: Any, follows_a_look: bool, is_last: bool) -> Carried | None:
        """Detect a variable that a step did not assign, where the bytecode does not show whether every step does."""
        use = each.variable.use
        if use is None or use.assigned_at is None:
            return None
        if each.first is UNBOUND:
            is_doubtful, counts = use.is_live_after_loop, is_last
        else:
            is_doubtful, counts = use.is_live_past_inner_loops and not use.is_live, True
        # Equal small numbers and constant text are one object, so they seem never to be assigned.
        if not is_doubtful or value is each.first or value is None or type(value) in (bool, int, str):
            each.latest = UNBOUND
            return None
        earlier, each.latest = each.latest, value
        return _report(each, How.REBOUND) if counts and follows_a_look and value is earlier else None

    def _rebound(self, each: _Watched, value: Any) -> Carried | None:
        variable, first, use = each.variable, each.first, each.variable.use
        if use is not None and use.assigned_at is not None:
            if first is UNBOUND:
                return _report(each, How.REBOUND) if use.needs_earlier_step and not self._is_time(value) else None
            if not use.is_carried:
                return None
            # A best score may not improve for a long time, so such a variable is reported before it changes.
            is_number = objects.kind_of(first) is Kind.VALUE and first is not None
            if use.is_updated and is_number and not (self._is_time(first, early=True) or self._is_time(value)):
                return _report(each, How.REBOUND)
        elif use is not None and not use.is_live:
            return None
        if same(first, value) or self._is_time(value) or _are_inert(first, value):
            return None
        if [root.value is first for root in each.roots] == [True] and not self._watch.change_in(each.roots[0], value):
            return None
        return _report(each, How.REBOUND) if variable.is_read_before_assigned() else None

    def _changed(self, each: _Watched, value: Any) -> Carried | None:
        use, watch = each.variable.use, self._watch
        for root in each.roots if value is each.first else ():
            if use is None or use.content_is_live:
                if root in watch.opaque:
                    return _report(each, How.OPAQUE, watch.opaque[root].path)
                changed = watch.change_in(root, root.value)
            else:
                changed = watch.drawn_from_in(root)
            if changed is not None and each.variable.is_read_before_assigned():
                attribute = watch.changed_attribute(changed) if changed.kind is Kind.OBJECT else None
                return _report(each, How.CHANGED, f"{changed.path}/{attribute}" if attribute else changed.path)
        return None

    def _is_time(self, value: object, *, early: bool = False) -> bool:
        """Whether it has been read from a clock since the loop began, or with `early` at most an hour before."""
        if isinstance(value, datetime.datetime):
            return True
        if not isinstance(value, float | int):
            return False
        unit = 1 if isinstance(value, float) else 1e9
        # A clock that starts at boot may give small numbers, which a score can equal.
        starts = [began - min(3600, began / 2) * early for began in self._clocks]
        return any(start * unit <= value <= clock() * unit for start, clock in zip(starts, _CLOCKS, strict=True))


def _can_be_rebound(each: _Watched) -> bool:
    variable = each.variable
    return variable.use is not None or bool(variable.named_by) or objects.kind_of(each.first) is Kind.VALUE


def _are_inert(*values: Any) -> bool:
    return all(objects.kind_of(value) is Kind.INERT and not callable(value) for value in values)


def _report(each: _Watched, how: How, path: str = "") -> Carried:
    variable = each.variable
    at = (how is How.REBOUND and variable.assigned_at()) or variable.read_at()
    part = ".".join(_named_part(path.split("/"))) or variable.name
    made_at = variable.made_at.place if variable.made_at else None
    return Carried(variable.name, how, each.first, part, made_at, at.place if at else None)


def _named_part(parts: list[str]) -> Iterator[str]:
    """As far as it is the user's own words."""
    for part in parts[:4]:
        if not part or part[0].isdigit():
            return
        yield part
