"""Which of a function's variables can hold a value from before the step that reads them.

This is a liveness analysis over one pass of the loop's body and the code after the loop. Sets of variables are bit
masks. Inner `for` loops are taken to run once, so that what they assign counts as assigned.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType

from perdure.training.exactness.bytecode import Instruction, Program

#: Methods that replace an object's whole content, so that its earlier content does not matter.
_OVERWRITING = frozenset(
    {"clear", "copy_", "fill_", "load_state_dict", "manual_seed", "normal_", "reset", "seed", "uniform_", "zero_"}
)

Edges = Mapping[Instruction, list[Instruction]]
Masks = dict[Instruction, int]


@dataclass(frozen=True)
class Use:
    """How the loop and the code after it use one variable."""

    #: Where the loop assigns it, if it does.
    assigned_at: Instruction | None
    read_at: Instruction | None
    #: Whether it can be read before the step has assigned it.
    is_live: bool
    #: The same for its content, which a call such as `meter.reset()` replaces.
    content_is_live: bool
    #: The same, if inner loops may also run no times.
    is_live_past_inner_loops: bool
    is_live_after_loop: bool
    #: Whether the loop's body can read it before assigning it, and whether the code after the loop can.
    is_read_in_step: bool
    is_read_after_loop: bool
    #: Whether a later step can read what an earlier one assigned.
    is_carried: bool
    #: Whether it is read and then assigned, as a counter is, whatever the config.
    is_updated: bool
    #: For one that setup leaves unassigned: whether a step can only be reading what an earlier one assigned.
    needs_earlier_step: bool


class Flow:
    def __init__(
        self,
        program: Program,
        boundary: Instruction | None,
        constants: Collection[str] = (),
        called: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """`boundary` is the instruction that takes the next step. Without one, this is a call of the whole function.

        `constants` are the variables whose attributes never change, such as the config. `called` gives, for a variable
        that holds a function, those of the variables here that the function reads.
        """
        self._boundary = boundary
        self._constants = constants
        self._start = boundary.targets[0] if boundary else program.instructions[0]
        self._returning = _leading_to(boundary, program) if boundary else set()
        self._edges = self._graph(may_skip_inner_loops=False)
        #: Those of the loop and after it, in the order in which they stand.
        self.instructions = [each for each in program.instructions if each in self._edges]
        self._body = {each for each in self.instructions if each in self._returning or boundary is None}
        self._bits: dict[str, int] = {}
        self._stores = {each: self._mask(_stored_by(each)) for each in self.instructions}
        self._loop_stores = {each: mask if each in self._body else 0 for each, mask in self._stores.items()}
        self._assigned = {name for each in self._body for name in _stored_by(each)}
        attributes = [name for name in self._bits if "." in name]
        self._reads = {each: self._mask(_read_by(each, attributes, called or {})) for each in self.instructions}
        forks = {each for each in self._body if len(self._edges[each]) > 1}
        self._fixed = set(filter(self._goes_one_way_in_all_steps, forks))
        self._varying = forks - self._fixed

    def _mask(self, names: Iterable[str]) -> int:
        return _union(self._bits.setdefault(name, 1 << len(self._bits)) for name in names)

    def _graph(self, *, may_skip_inner_loops: bool) -> Edges:
        edges: dict[Instruction, list[Instruction]] = {}
        waiting = [self._start]
        while waiting:
            if (each := waiting.pop()) not in edges:
                edges[each] = self._targets(each, may_skip_inner_loops)
                waiting += edges[each]
        return edges

    def _targets(self, each: Instruction, may_skip_inner_loops: bool) -> list[Instruction]:
        is_for = each.operation == "FOR_ITER"
        if each is self._boundary:  # The step is over. Only the path out of the loop is followed from here.
            return each.targets[1:] if is_for else [each.handler] if each.handler else []
        if is_for and not may_skip_inner_loops:
            return each.targets[:1]
        targets = []
        for target in each.targets:
            repeats = target.operation == "FOR_ITER" and target.offset < each.offset and target is not self._boundary
            targets.append(target.targets[1] if repeats else target)
        can_raise = each.operation.startswith(("CALL", "RAISE", "RERAISE", "BINARY_SUBSCR"))
        return [*targets, each.handler] if can_raise and each.handler and each.handler in self._returning else targets

    def _goes_one_way_in_all_steps(self, branch: Instruction) -> bool:
        """As `if config.use_teacher` does."""
        if not branch.is_branch or branch.before is None:
            return False
        condition = branch.before.expression()
        if branch.operation.endswith("_NONE") and [each.operation for each in condition] == ["load"]:
            return condition[0].argument not in self._assigned
        return all(
            each.argument in self._constants and each.argument not in self._assigned
            if each.operation == "load"
            else each.is_pure or each.operation == "attribute"
            for each in condition
        )

    def uses(self) -> dict[str, Use]:
        """By name. An attribute that the function itself assigns is there too, as "self.loss"."""
        edges, reads, stores = self._edges, self._reads, self._stores
        overwrites = {each: reads[each] if _is_overwriting(each) else 0 for each in edges}
        unassigned = self._not_yet(edges, stores)
        not_overwritten = self._not_yet(edges, {each: stores[each] | overwrites[each] for each in edges})
        all_ways = self._graph(may_skip_inner_loops=True)
        skipping = self._not_yet(all_ways, stores)
        after_loop = self._not_yet(all_ways, {each: stores[each] for each in edges if each not in self._body})
        #: What each instruction can read from before the step.
        exposed = {each: reads[each] & unassigned[each] for each in edges}
        masks = (
            _union(exposed.values()),
            _union(reads[each] & not_overwritten[each] & ~overwrites[each] for each in edges),
            _union(reads[each] & skipping[each] for each in edges),
            _union(exposed[each] for each in edges if each not in self._body),
            _union(reads[each] & skipping[each] for each in self._body),
            _union(reads[each] & after_loop[each] for each in edges if each not in self._body),
            *self._carried(unassigned, exposed),
        )
        assigned_at, read_at = self._first_with(self._loop_stores), self._first_with(reads)
        return {
            name: Use(assigned_at.get(bit), read_at.get(bit), *(bool(mask & bit) for mask in masks))
            for name, bit in self._bits.items()
        }

    def _carried(self, unassigned: Masks, exposed: Masks) -> tuple[int, int, int]:
        """The last three fields of `Use`.

        A variable is carried if it is read and then assigned, or if a branch that varies between steps decides
        whether it is assigned before it is read.
        """
        edges, body, reads, stores = self._edges, self._body, self._reads, self._loop_stores
        touched = _forward(edges, self._start, 0, lambda each, known: known | stores[each])
        may_read = _backward(edges, lambda each, later: reads[each] | _union(later) & ~self._stores[each])
        must_read = _backward(
            edges, lambda each, later: (reads[each] * (each in body)) | _common(later) & ~stores[each]
        )
        may_store = _backward(edges, lambda each, later: stores[each] | _union(later))
        with_any_config = _backward(
            edges, lambda each, later: stores[each] | (_common(later) if each in self._fixed else _union(later))
        )
        carried = _union(exposed[each] & may_store[each] for each in body)
        updated = _union(exposed[each] & with_any_config[each] for each in body) & with_any_config[self._start]
        needed = _union(exposed[each] & may_store[each] & ~touched[each] for each in body if not _is_enclosed(each))
        for branch in self._varying:
            for one, other in itertools.permutations(edges[branch], 2):
                matters = may_store[one] ^ may_store[other] | may_read[one] ^ may_read[other]
                decides = unassigned[branch] & may_store[one] & may_read[other] & matters
                carried |= decides
                needed |= decides & must_read[other] & ~touched[branch]
        return carried, updated, needed

    def _not_yet(self, edges: Edges, events: Masks) -> Masks:
        """For each instruction, the variables that may have had none of the `events` yet in this step."""
        return _forward(edges, self._start, -1, lambda each, known: known & ~events.get(each, 0))

    def _first_with(self, masks: Masks) -> dict[int, Instruction]:
        found: dict[int, Instruction] = {}
        for each in self.instructions:
            mask = masks[each]
            while mask:
                found.setdefault(bit := mask & -mask, each)
                mask ^= bit
        return found


def _stored_by(each: Instruction) -> list[str]:
    if each.operation == "STORE_ATTR" and each.before and each.before.operation == "load":
        return [f"{each.before.argument}.{each.argument}"]
    return [each.argument] if each.operation == "store" else []


def _read_by(each: Instruction, attributes: list[str], called: Mapping[str, Collection[str]]) -> list[str]:
    if each.operation != "load" or each.after is None:
        return []
    names = [each.argument, *called.get(each.argument, ())]
    own = [name for name in attributes if name.partition(".")[0] in names]
    if each.after.operation == "STORE_ATTR":
        return names
    if each.after.operation == "attribute":
        return names + [name for name in own if name == f"{each.argument}.{each.after.argument}"]
    return names + own


def _is_overwriting(each: Instruction) -> bool:
    after = each.after
    return each.operation == "load" and after is not None and after.is_lookup and after.argument in _OVERWRITING


def _is_enclosed(each: Instruction) -> bool:
    """Whether it only hands the variable to a function that is being defined, which reads it later."""
    while each.operation == "load" and each.after:
        each = each.after
    return each.operation == "BUILD_TUPLE" and each.after is not None and isinstance(each.after.argument, CodeType)


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _common(masks: list[int]) -> int:
    return functools.reduce(operator.and_, masks) if masks else 0


def _leading_to(goal: Instruction, program: Program) -> set[Instruction]:
    sources: dict[Instruction, list[Instruction]] = {each: [] for each in program.instructions}
    for each in program.instructions:
        for target in filter(None, [*each.targets, each.handler]):
            sources[target].append(each)
    return set(_forward(sources, goal, 0, lambda each, known: 0))


def _forward(edges: Edges, start: Instruction, first: int, step: Callable[[Instruction, int], int]) -> Masks:
    """For each instruction, the union of what arrives by all the ways to it."""
    known, waiting = {start: first}, [start]
    while waiting:
        each = waiting.pop()
        leaving = step(each, known[each])
        for target in edges[each]:
            if target not in known or leaving & ~known[target]:
                known[target] = known.get(target, 0) | leaving
                waiting.append(target)
    return known


def _backward(edges: Edges, step: Callable[[Instruction, list[int]], int]) -> Masks:
    """For each instruction, what `step` makes of the masks of those that can follow it."""
    known, order, changed = dict.fromkeys(edges, 0), sorted(edges, key=lambda each: each.offset)[::-1], True
    while changed:
        changed = False
        for each in order:
            if (new := step(each, [known[target] for target in edges[each]])) != known[each]:
                known[each], changed = new, True
    return known
