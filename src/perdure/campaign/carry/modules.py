"""The modules that stand in for a script or a notebook, and the files that hold them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from perdure.campaign.carry import set_up
from perdure.campaign.carry.code import CodeWriter
from perdure.campaign.carry.definitions import Uncarried
from perdure.campaign.carry.imports import home_of
from perdure.campaign.carry.listing import Circular
from perdure.errors import BadInput
from perdure.worker.rebuild import DATA_FILE, pack

#: By the key that has the function. The first is part of each run's id.
MODULES = {"train": "perdure_train", "evaluate": "perdure_evaluate"}

_HEADER = '''"""Written by perdure.run_campaign: a function and all that it reads. The next call replaces this file."""

from perdure.worker import rebuild as _rebuild

_data = _rebuild.Data(__file__)
'''


@dataclass(frozen=True)
class Carried:
    #: Such as "perdure_train:train", by key.
    references: dict[str, str]
    files: dict[str, list[bytes | memoryview]]
    #: Of each variable and definition, by name.
    digests: dict[str, str]
    warnings: list[str]


def carry(functions: Mapping[str, Callable[..., Any]]) -> Carried:
    """The evaluator comes last, and has a module of its own, so that an edit to it leaves the runs as they are."""
    writer, ends = CodeWriter(), {}
    references: dict[str, str] = {}
    listing = writer.listing
    for key, function in functions.items():
        with _explained(key):
            if not references:
                set_up.write(writer)
            home = home_of(function)
            if home and "." not in home[1] and not listing.statements:
                references[key] = ":".join(home)
                continue
            expression = writer.write(function)
            writer.finish()
        name = getattr(function, "__name__", "")
        if expression != name:  # It is no global, so it gets a name that hides none.
            name = f"_{key}_{name if name.isidentifier() else 'function'}"
            listing.add(f"{name} = {expression}")
        module = MODULES["evaluate" if key == "evaluate" else "train"]
        references[key], ends[module] = f"{module}:{name}", len(listing.statements)
    lines = [statement for _, statement in listing.statements]
    texts = {module: lines[:end] for module, end in ends.items()}
    if len(ends) == 2:
        (train, end), (evaluate, _) = ends.items()
        shared = [f"_rebuild.share({train!r}, {evaluate!r})"]
        # Functions that assign to a global must all see the same one.
        texts = (
            {train: lines, evaluate: shared} if writer.assigns_globals else {**texts, evaluate: shared + lines[end:]}
        )
    files: dict[str, list[bytes | memoryview]] = {DATA_FILE: pack(listing.pieces)} if texts else {}
    files |= {f"{module}.py": ["\n".join([_HEADER, *text, ""]).encode()] for module, text in texts.items()}
    return Carried(references, files, listing.digests(), list(set_up.left_behind(writer)))


@contextlib.contextmanager
def _explained(key: str) -> Iterator[None]:
    try:
        yield
    except Uncarried as error:
        *outer, name = error.trail or [key]
        way = f" It is needed by {', which is needed by '.join(reversed(outer))}." if outer else ""
        raise BadInput(
            f'"{name}" cannot be sent to a worker: it is, or contains, {error.what}.{way} {error.fix}.'
        ) from None
    except (Circular, RecursionError):
        raise BadInput(
            f'"{key}" reads a value that is nested too deeply or has a circular reference, so it cannot be sent to a '
            "worker. Create that value inside the function instead."
        ) from None
