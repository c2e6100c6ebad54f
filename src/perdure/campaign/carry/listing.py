"""The statements of a module while it is being written, and what they have made so far."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import xxhash

from perdure.campaign.carry.definitions import Uncarried
from perdure.config.identity import text_digest

MAX_STATEMENTS = 50_000


class Circular(Exception):
    """An object cannot be rebuilt, because it is needed to build itself."""


@dataclass
class Listing:
    #: Each with the variable or the definition that it was written for. Like the tables below, it only grows.
    statements: list[tuple[str, str]] = field(default_factory=list)
    #: By id: the expression for an object, and the object itself, so that no other can get that id.
    made: dict[int, tuple[str, Any]] = field(default_factory=dict)
    #: What each of the user's global names stands for.
    bound: dict[str, Any] = field(default_factory=dict)
    #: The large values, by digest.
    pieces: dict[str, memoryview] = field(default_factory=dict)
    #: How many temporary names there are.
    count: int = 0
    owner: str = ""

    def add(self, statement: str) -> None:
        if len(self.statements) >= MAX_STATEMENTS:
            raise Uncarried(f"made of over {MAX_STATEMENTS:,} objects", "Load it inside the function, or use a tensor")
        self.statements.append((self.owner, statement))

    def new_name(self) -> str:
        self.count += 1
        return f"_v{self.count}"

    def assign(self, value: Any, expression: str) -> str:
        """Gives the name by which later statements refer to the same object."""
        self.add(f"{(name := self.new_name())} = {expression}")
        self.made[id(value)] = name, value
        return name

    def piece(self, data: bytes | memoryview) -> str:
        digest = xxhash.xxh3_128_hexdigest(data)
        self.pieces[digest] = memoryview(data)
        return repr(digest)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        outer, self.owner = self.owner, name
        try:
            yield
        except Uncarried as error:
            if error.trail[:1] != [name]:
                error.trail.insert(0, name)
            raise
        finally:
            self.owner = outer

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        tables: list[dict[Any, Any]] = [self.made, self.bound, self.pieces]
        sizes, length = [len(table) for table in tables], len(self.statements)
        try:
            yield
        except (Circular, Uncarried):
            del self.statements[length:]
            for table, size in zip(tables, sizes, strict=True):
                for key in list(itertools.islice(table, size, None)):
                    del table[key]
            raise

    def digests(self) -> dict[str, str]:
        """Of each variable and definition, so that a change can be reported by name."""
        parts: dict[str, list[str]] = {}
        for owner, statement in self.statements:
            parts.setdefault(owner, []).append(re.sub(r"\b_v\d+\b", "_", statement))
        return {owner: text_digest(ascii(part).encode()) for owner, part in parts.items() if owner}
