"""What `perdure.loop` cannot save, each told once and with its fix."""

import sys
from collections.abc import Container, Iterator
from types import FunctionType

from torch.utils.data import DataLoader

from perdure import modules
from perdure.training.exactness.frames import UserModules
from perdure.training.exactness.messages import dotted
from perdure.training.exactness.scope import globals_stored_by
from perdure.training.state import objects
from perdure.training.state.codec import Unsaveable
from perdure.training.state.objects import Kind
from perdure.training.state.origins import Origins


def explained(problems: list[Unsaveable], origins: Origins, called: str) -> list[Unsaveable]:
    """The first problem of each variable, reworded with its fix."""
    found: dict[str, Unsaveable] = {}
    for problem in problems:
        found.setdefault(problem.path.partition("/")[0], _explained(problem, origins, called))
    return list(found.values())


def _explained(problem: Unsaveable, origins: Origins, called: str) -> Unsaveable:
    parts = problem.path.split("/")
    for path in ("/".join(parts[:count]) for count in range(1, len(parts) + 1)):
        value = origins.by_path[path].value if path in origins.by_path else None
        if isinstance(value, DataLoader) and value.persistent_workers:
            what = "a DataLoader whose loader workers keep their random state from epoch to epoch"
            return Unsaveable(path, what, "Set persistent_workers=False.")
        if isinstance(value, Iterator):
            return Unsaveable(
                path, "an iterator", "For data, use perdure.Stream(loader), and call next() on the stream."
            )
    otherwise = f'If it cannot affect the result, pass ignore="{dotted(problem.path)}" to {called}.'
    return Unsaveable(problem.path, problem.what, f"{problem.hint} {otherwise}")


def in_late_imports(before: Container[str], users: UserModules) -> Iterator[Unsaveable]:
    """The user's modules that the loop imports are not there yet when a resume puts the state back."""
    for name in modules.not_inherited():
        if name not in before and getattr(module := sys.modules.get(name), "__file__", None) and name in users:
            table = {key: value for key, value in vars(module).items() if not key.startswith("__")}
            functions = [each for each in table.values() if type(each) is FunctionType and each.__module__ == name]
            stored = {key for each in functions for key in globals_stored_by(each.__code__)}
            for key, value in table.items():
                if key in stored or objects.kind_of(value) not in (Kind.VALUE, Kind.TUPLE, Kind.INERT, Kind.FOREIGN):
                    yield Unsaveable(
                        f"{name}.{key}",
                        "in a module that is first imported inside the loop",
                        "Import the module before the loop.",
                    )
                    break
