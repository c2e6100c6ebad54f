"""A recipe's imports: the answer to a missing extra, and names that cost nothing until they are used."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import perdure


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise perdure.BadInput(
                f"This recipe needs {module}, from Perdure's {extra} extra. "
                f"Install it with: pip install 'perdure[{extra}]'"
            )


def lazily(package: str, **homes: str) -> Callable[[str], object]:
    """A package's `__getattr__`, so that its tools that need no torch start without it."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find
