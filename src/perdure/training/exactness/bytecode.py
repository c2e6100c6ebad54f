"""A function's instructions as a graph, in the same terms on every version of Python.

Bytecode is read instead of source, since a notebook's cell or an `exec` has no file, and a file may have been edited.
"""

import dis
import functools
import math
import os
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_ENDS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_JUMPS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_FILLERS = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "KW_NAMES", "PUSH_NULL", "TO_BOOL", "RESUME"})
_VARIABLES = ("FAST", "DEREF", "GLOBAL", "NAME", "CLOSURE")
#: Operations whose result depends on their operands alone.
_PURE = ("LOAD_CONST", "LOAD_SMALL_INT", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "BINARY_", "UNARY_", "BUILD_TUPLE")

#: A line and a column.
Position = tuple[float, float]


@dataclass(slots=True, eq=False, repr=False)
class Instruction:
    #: "load", "store", "attribute", "method", or else Python's own name for the operation.
    operation: str
    argument: Any
    offset: int
    #: As in "train.py:12".
    place: str
    begins: Position
    ends: Position
    #: Its neighbours in the code, whether or not they run next to it.
    after: "Instruction | None" = None
    before: "Instruction | None" = None
    #: Those that can run next. A `for` statement's are its body and then its exit.
    targets: "list[Instruction]" = field(default_factory=list)
    #: Where an exception goes.
    handler: "Instruction | None" = None

    @property
    def is_branch(self) -> bool:
        return "JUMP" in self.operation and "_IF_" in self.operation

    @property
    def is_pure(self) -> bool:
        return self.operation.startswith(_PURE)

    @property
    def is_lookup(self) -> bool:
        return self.operation in ("attribute", "method")

    def expression(self) -> "list[Instruction]":
        """The instructions that compute its result, in order and ending with itself."""
        found, other = [self], self.before
        while other is not None and self.begins <= other.begins and other.ends <= self.ends:
            found.append(other)
            other = other.before
        return found[::-1]


class Program:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        bytecode, file = dis.Bytecode(code), os.path.basename(code.co_filename)
        self.instructions: list[Instruction] = []
        #: Where each offset's work begins. A filler has that of the next instruction.
        starts: dict[int, int] = {}
        jumps: dict[Instruction, int] = {}
        for raw in bytecode:
            starts[raw.offset] = len(self.instructions)
            self.instructions += _translated(raw, file)
            if raw.opcode in dis.hasjrel:
                jumps[self.instructions[-1]] = raw.argval
        for earlier, later in zip(self.instructions, self.instructions[1:], strict=False):
            earlier.after, later.before = later, earlier
        for each in self.instructions:
            if each.after and each.operation not in _ENDS and each.operation not in _JUMPS:
                each.targets.append(each.after)
            # A `with` statement is taken not to swallow exceptions.
            if each in jumps and not (each.before and each.before.operation == "WITH_EXCEPT_START"):
                each.targets.append(self.instructions[starts[jumps[each]]])
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            for each in self.instructions[starts[entry.start] : starts.get(entry.end)]:
                each.handler = self.instructions[starts[entry.target]]
        self._hide_comprehension_variables()

    def _hide_comprehension_variables(self) -> None:
        """From Python 3.12 a comprehension runs in its function's frame, and borrows the slots of its variables."""
        for start in (each for each in self.instructions if each.operation == "LOAD_FAST_AND_CLEAR"):
            for other in self.instructions:
                is_inside = other.offset > start.offset and start.begins <= other.begins and other.ends <= start.ends
                if is_inside and other.operation in ("load", "store") and other.argument == start.argument:
                    other.operation = "hidden"

    def at(self, offset: int) -> Instruction:
        """The instruction that a frame with this `f_lasti` is executing."""
        found = [each for each in self.instructions if each.offset <= offset][-1]
        # Python 3.11 makes some calls from the filler that stands before the call.
        is_early = dis.opname[self.code.co_code[offset]] == "PRECALL"
        return found.after if is_early and found.after else found


@functools.lru_cache(256)
def _program_of(code: CodeType, file: str) -> Program:
    return Program(code)


def program_of(code: CodeType) -> Program:
    return _program_of(code, code.co_filename)  # Code objects from different files can be equal.


def _translated(raw: dis.Instruction, file: str) -> list[Instruction]:
    name, at = raw.opname, raw.positions or dis.Positions()
    if name in _FILLERS:
        return []
    line = at.lineno or 0
    begins = (line, at.col_offset or 0)
    ends = (at.end_lineno or line, math.inf if at.end_col_offset is None else at.end_col_offset)
    operations = [(name, raw.argval)]
    words = [*name.split("_"), ""]
    if name in ("LOAD_METHOD", "LOAD_ATTR"):
        is_called = name == "LOAD_METHOD" or "NULL|self" in raw.argrepr
        operations = [("method" if is_called else "attribute", raw.argval)]
    elif words[0] in ("LOAD", "STORE", "DELETE") and words[1] in _VARIABLES and name != "LOAD_FAST_AND_CLEAR":
        # Python 3.13 joins two of them in one instruction.
        kinds = ["load" if word == "LOAD" else "store" for word in words if word in ("LOAD", "STORE", "DELETE")]
        operations = list(zip(kinds, raw.argval if len(kinds) > 1 else [raw.argval], strict=True))
    return [Instruction(*operation, raw.offset, f"{file}:{line}", begins, ends) for operation in operations]
