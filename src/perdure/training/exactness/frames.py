"""The frames that a loop runs in, and which of them are the user's."""

import inspect
import sys
from dataclasses import dataclass
from types import CodeType, FrameType, GeneratorType
from typing import Any, Self

from perdure.modules import STANDARD_LIBRARY


class UserModules:
    """Tells the user's code from libraries'. The package of the training function is the user's wherever it lies."""

    def __init__(self, entry: str) -> None:
        parts = entry.split(".")
        self.package = ".".join(parts[:2] if parts[0] == "perdure" else parts[:1])

    def __contains__(self, module: object) -> bool:
        name = str(module)
        return f"{name}.".startswith(f"{self.package}.") or not _is_library(name)


def _is_library(name: str) -> bool:
    if name.partition(".")[0] in (*sys.stdlib_module_names, "perdure"):
        return True
    file = vars(sys.modules[name]).get("__file__") if name in sys.modules else None
    top = sys.modules.get(name.partition(".")[0])
    file = file or (vars(top).get("__file__") if top else None) or ""
    return "site-packages" in file or "dist-packages" in file or file.startswith(STANDARD_LIBRARY)


def user_frames(frame: FrameType | None, entry: str | None = None) -> tuple[list[FrameType], UserModules]:
    """From this one out to the training function. The package of the module `entry` counts as the user's."""
    frames = []
    while frame is not None and not _module_of(frame).startswith("perdure.worker"):
        frames.append(frame)
        frame = frame.f_back
    # The outermost may be a library's decorator.
    names = [_module_of(each) for each in reversed(frames)]
    entry = entry or next(
        (name for name in names if name.startswith("perdure.recipes") or not _is_library(name)), names[0]
    )
    users = UserModules(entry)
    return [each for each in frames if _module_of(each) in users and not _is_in_perdure(each)], users


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in_perdure(frame: FrameType) -> bool:
    return _module_of(frame).startswith("perdure.training")


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def is_the_steps(value: object) -> bool:
    """A generator that is running while the loop is at its boundary takes its items from the loop."""
    return type(value) is GeneratorType and value.gi_running


@dataclass(frozen=True)
class Call:
    """Stands for a frame without keeping it alive. Its variables may hold the steps, which must close when it ends."""

    number: int
    code: CodeType

    @classmethod
    def of(cls, frame: FrameType) -> Self:
        return cls(id(frame), frame.f_code)

    def frame(self) -> FrameType | None:
        """None unless it is among this thread's callers."""
        frame = inspect.currentframe()
        while frame is not None and not (id(frame) == self.number and frame.f_code is self.code):
            frame = frame.f_back
        return frame


def locals_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps this dict, which would keep each step's tensors alive. A debugger would
    # write an empty one back.
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        snapshot.clear()
    return found
