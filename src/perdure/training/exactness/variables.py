"""One variable of the user's code: how to read it and bind it, and how the code uses it."""

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Self

from perdure.training.code import nested_code
from perdure.training.exactness.bytecode import Instruction, program_of
from perdure.training.exactness.flow import Flow, Use
from perdure.training.exactness.frames import locals_of

#: The value of a variable that has none.
UNBOUND: Any = object()


def set_local(frame: FrameType, name: str, value: Any) -> None:
    """Python cannot unbind one from outside, so `UNBOUND` leaves it as it is."""
    if value is not UNBOUND:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):  # Until then `f_locals` is a copy, which debuggers write back in this way.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            locals_of(frame)


def _set_entry(table: Any, name: str, value: Any) -> None:
    if value is UNBOUND:
        table.pop(name, None)
    else:
        table[name] = value


def entry(table: Mapping[str, Any], name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """Return a getter and a setter for `table[name]`."""
    return functools.partial(table.get, name, UNBOUND), functools.partial(_set_entry, table, name)


def content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def set_attribute(target: object, name: str, value: Any) -> None:
    if value is UNBOUND:
        delattr(target, name)
    else:
        setattr(target, name, value)


@dataclass(eq=False)
class Variable:
    name: str
    #: Its value now, or `UNBOUND`.
    get: Callable[[], Any]
    #: Binds it to a value, or to `UNBOUND`.
    put: Callable[[Any], None]
    #: How a frame of the loop uses it. None if only called functions do.
    use: Use | None = None
    #: Where setup assigned it, if that is known.
    made_at: Instruction | None = None
    #: The called functions that name it, with the name that they use.
    named_by: list[tuple[CodeType, str]] = field(default_factory=list)
    #: Whether code outside its frame can read it without our seeing that, as with a function's globals.
    is_shared: bool = False

    @classmethod
    def holding(cls, name: str, value: Any) -> Self:
        """For an object that no variable names."""
        return cls(name.replace("/", "."), lambda: value, lambda value: None)

    def outlasts_a_step(self) -> bool:
        """Whether anything can read the value that it has between two steps."""
        use = self.use
        if use is None or self.is_shared or use.is_live_past_inner_loops or use.is_read_after_loop:
            return True
        return self._is_named_by_a_function()

    def is_read_in_a_step(self) -> bool:
        is_attribute = self.use is None and (not self.named_by or "." in self.name)
        return is_attribute or (self.use is not None and self.use.is_read_in_step) or self._is_named_by_a_function()

    def _is_named_by_a_function(self) -> bool:
        codes = ((each, name) for code, name in self.named_by for each in nested_code(code))
        return any(
            each.operation == "load" and each.argument == name
            for code, name in codes
            if name in code.co_names or name in code.co_freevars
            for each in program_of(code).instructions
        )

    def _called_uses(self) -> list[Use]:
        uses = (_uses_in(each).get(name) for code, name in self.named_by for each in nested_code(code))
        return [use for use in uses if use is not None]

    def is_read_before_assigned(self) -> bool:
        """Asked only of one that has changed, since it takes an analysis of each function that names it."""
        uses = self._called_uses()
        return self.use is not None or not uses or any(use.is_live for use in uses)

    def assigned_at(self) -> Instruction | None:
        return next(filter(None, (use.assigned_at for use in filter(None, [self.use, *self._called_uses()]))), None)

    def read_at(self) -> Instruction | None:
        reads = [use.read_at for use in filter(None, [self.use, *self._called_uses()])]
        last = self.name.rpartition(".")[2]
        mentions = (
            each for code, _ in self.named_by for each in program_of(code).instructions if each.argument == last
        )
        return next(filter(None, reads), None) or next(mentions, None)


def _uses_in(code: CodeType) -> dict[str, Use]:
    return Flow(program_of(code), None).uses()
