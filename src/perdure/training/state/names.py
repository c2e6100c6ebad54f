"""Classes and functions by name. Only what is already imported is ever found: a checkpoint can import nothing."""

import sys
from collections.abc import Iterator
from typing import Any


def name_of(code: Any) -> list[str] | None:
    """None if no name leads to it. Functions that are written in C, as `torch.tanh` is, go by their short name."""
    names = (
        [str(getattr(code, "__module__", None)), str(getattr(code, key, None))] for key in ("__qualname__", "__name__")
    )
    return next((name for name in names if find(name) is code), None)


def find(name: list[str]) -> Any:
    """None if there is no such class or function."""
    module, qualified = name
    if "<locals>" in qualified:
        classes = {id(cls): cls for cls in _subclasses(object) if cls.__qualname__ == qualified}
        found = [cls for cls in classes.values() if cls.__module__ == module]
        # In the driver's own process, an earlier attempt's class may not have been collected yet.
        return found[-1] if found else None
    code: Any = sys.modules.get(module)
    for part in qualified.split("."):
        code = getattr(code, part, None)
    return code


def _subclasses(root: type) -> Iterator[type]:
    seen, waiting = set(), [root]
    while waiting:
        below: list[type] = type.__subclasses__(waiting.pop())
        for cls in below:
            if id(cls) not in seen:
                seen.add(id(cls))
                waiting.append(cls)
                yield cls
