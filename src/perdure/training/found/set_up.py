"""Hashes of what setup made and a checkpoint does not hold. A resume is exact only if setup makes the same again."""

import functools
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import psutil
import torch
import xxhash

from perdure.errors import BadInput
from perdure.formatting import listing
from perdure.store.exactness import is_ignored
from perdure.training.found.origins import VARIABLES, FoundOrigins
from perdure.training.state import objects
from perdure.training.state.fingerprints import bulk_fingerprint, fingerprint
from perdure.training.state.graph import Origin
from perdure.training.state.objects import ATOMS, Kind

#: By the name of a variable, or of one of its attributes: a hash of it, one that leaves times out, and one that
#: also leaves out names with a time in them.
Hashes = dict[str, list[str]]
#: Text that is longer is data, and no name with the time in it.
MAX_NAME = 1000
DAY = 86_400
_TIMED_NAME = "a name with a time"
_SETTINGS = (bool, int, float)


class OtherData(BadInput):
    def __init__(self, names: list[str], called: str) -> None:
        self.names = names
        super().__init__(
            f"{describe(names)}, so a resume would not be exact. If the value is random, such as an unseeded split, "
            f'seed it and train from scratch with --force. If it cannot affect the result, pass ignore="{names[0]}" '
            f"to {called}."
        )


def describe(names: list[str]) -> str:
    quoted = listing((f'"{name}"' for name in names), 4)
    return f"the code before the loop produced a different {quoted} than last time"


def differing(ours: Hashes, theirs: Hashes, ignore: list[str]) -> list[str]:
    names = [name for name in ours if name in theirs and not set(ours[name]) & set(theirs[name])]
    return [name for name in names if not is_ignored(name, ignore)]


def seeded_beginning(models: Mapping[str, Any]) -> Hashes:
    """The seed and the first weights. Unless torch has been seeded, they differ at every start."""
    if torch.initial_seed() >= 2**32:
        return {}
    modules = {path.replace("/", "."): each for path, each in models.items() if isinstance(each, torch.nn.Module)}
    weights = {
        name: [fingerprint(each, Kind.TENSOR) for each in (*module.parameters(), *module.buffers())]
        for name, module in modules.items()
    }
    return {name: [_hash(value)] for name, value in {"torch.manual_seed": torch.initial_seed(), **weights}.items()}


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


class SetUp:
    """It goes by what the origins remember of the loop's beginning, so nothing is hashed again."""

    def __init__(self, origins: FoundOrigins, read: Collection[str]) -> None:
        """`read` are the variables whose first values the loop can read."""
        self._origins = origins
        self._read = read
        self._began, self._now = psutil.Process().create_time() - 60, time.time()
        self._pid = os.getpid()
        self._clocks = time.monotonic(), time.perf_counter()
        self._date = _times_between(self._began, self._now)
        self._last: tuple[object, Hashes] = None, {}

    def differences(self, tree: dict[str, Any], ignore: list[str]) -> list[str]:
        """The names of the values that differ between this setup and the one behind the checkpoint's `tree`."""
        return differing(self.hashes(tree), tree.get("set-up", {}), ignore)

    def beginning(self, models: Mapping[str, Any]) -> Hashes:
        """Hashes of initial values. A resume overwrites these, but a difference reveals changed settings."""
        variables = self._origins.by_path[VARIABLES].attributes
        found = {name: value for name, value in variables.items() if name in self._read and type(value) in _SETTINGS}
        hashes = {name: [_hash(value), _hash(self._without_time(value))] for name, value in found.items()}
        return hashes | seeded_beginning(models)

    def hashes(self, tree: dict[str, Any]) -> Hashes:
        saved = _Saved(tree)
        if vars(saved) != self._last[0]:
            digests: dict[str, list[Any]] = defaultdict(lambda: [xxhash.xxh3_64() for _ in range(3)])
            for path, parts in self._unsaved(saved):
                timeless = list(map(self._without_time, parts))
                named = [part if each is _TIMED_NAME else each for part, each in zip(parts, timeless, strict=True)]
                for digest, values in zip(digests[".".join(_named_part(path))], (parts, named, timeless), strict=True):
                    digest.update(ascii([path, *values]).encode())
            self._last = vars(saved), {name: [each.hexdigest() for each in both] for name, both in digests.items()}
        return self._last[1]

    def _unsaved(self, saved: "_Saved") -> Iterator[tuple[str, list[Any]]]:
        """Each part that is still in use, with its values. Objects that the loop has dropped do not matter."""
        by_path = self._origins.by_path
        waiting = deque([by_path[VARIABLES]])
        waiting += [by_path[path] for path in sorted(saved.pointed_to) if path in by_path]
        seen = set()
        while waiting:
            if (origin := waiting.popleft()) in seen:
                continue
            seen.add(origin)
            if origin.path not in saved.filled and (content := self._content(origin, waiting)):
                yield origin.path, content
            for name, value in origin.attributes.items():
                path = f"{origin.path}/{name}".removeprefix("/")
                is_unread = origin.path == VARIABLES and name not in self._read
                if not is_unread and (origin.path, name) not in saved.rebound and path not in self._origins.ignored:
                    yield path, list(self._values(value, waiting))

    def _content(self, origin: Origin, waiting: deque[Origin]) -> list[Any]:
        if origin in self._origins.samples:
            return [self._origins.samples[origin]]
        if isinstance(origin.content, set):
            return sorted(ascii(each) for item in origin.content for each in self._values(item, deque()))
        if isinstance(origin.content, dict) and "_hooks" in origin.path.rpartition("/")[2]:
            # Their keys count all the hooks that the process has ever had.
            return [each for hook in origin.content.values() for each in self._values(hook, waiting)]
        if isinstance(origin.content, dict):
            ignored = self._origins.ignored
            pairs = [pair for pair in origin.content.items() if f"{origin.path}/{pair[0]!s:.200}" not in ignored]
            return [each for pair in pairs for each in self._values(pair, waiting)]
        if origin.content is not None:
            return [each for item in origin.content for each in self._values(item, waiting)]
        # These hashes are of addresses, or of pickles that may hold some.
        has_addresses = origin.kind is Kind.ARRAY and origin.value.dtype.hasobject
        is_unsteady = origin.kind is Kind.FOREIGN and not objects.comes_from(type(origin.value), ["pandas", "PIL"])
        return [] if has_addresses or is_unsteady or origin.fingerprint is None else [origin.fingerprint]

    def _values(self, value: Any, waiting: deque[Origin]) -> Iterator[Any]:
        """The plain values in it. The objects in it join those that are `waiting`."""
        kind = objects.kind_of(value)
        if type(value) is int and value in self._origins.by_id:
            yield "an address"
        elif type(value) in (str, bytes) and len(value) > MAX_NAME:
            yield xxhash.xxh3_64_digest(value.encode(errors="backslashreplace") if type(value) is str else value)
        elif type(value) is frozenset:
            yield sorted(ascii(each) for item in value for each in self._values(item, deque()))
        elif type(value) in ATOMS or kind is Kind.VALUE:
            yield value
        elif kind is Kind.TUPLE:
            whole = bulk_fingerprint(value)
            yield from [whole] if whole else (each for item in value for each in self._values(item, waiting))
        else:
            yield from self._code(value, waiting) if callable(value) and kind is Kind.INERT else [type(value).__name__]
            if kind is not Kind.INERT and (origin := self._origins.by_id.get(id(value))) is not None:
                waiting.append(origin)

    def _code(self, code: Any, waiting: deque[Origin]) -> Iterator[Any]:
        """Which function or class it is, as when a setting has chosen the loss."""
        if type(code) is functools.partial:
            yield from self._values((code.func, *code.args, *sorted(code.keywords.items())), waiting)
        elif isinstance(code, type | FunctionType | BuiltinFunctionType | MethodType):
            yield getattr(code, "__qualname__", "")
            if type(code) is FunctionType and code.__name__ == "<lambda>":
                constants = [each for each in code.__code__.co_consts if type(each) in ATOMS]
                yield [code.__code__.co_code, code.__code__.co_names, constants]

    def renamed(self, tree: dict[str, Any]) -> list[str]:
        """The user's variables that hold a name with the time in it."""
        ours, theirs = self.hashes(tree), tree.get("set-up", {})
        both = (name for name in ours if name in theirs and "._" not in name)
        return [name for name in both if ours[name][1] != theirs[name][1] and ours[name][2] == theirs[name][2]]

    def _without_time(self, value: Any) -> Any:
        """A time of this process's life, or a name with one in it, as in "runs/2024-05-01_12-30"."""
        if type(value) is int and value == self._pid:
            return "this process"
        if type(value) in (int, float):
            is_time = any(self._began <= value / unit <= self._now for unit in (1, 1e3, 1e9) if abs(value) < 1e20)
            age = self._now - self._began
            is_reading = type(value) is float and any(now - age <= value <= now for now in self._clocks)
            return "a time" if is_time or (is_reading and value != round(value, 4)) else value
        if isinstance(value, str | PurePath):
            text = str(value)
            stamps = (int(number) for number in re.findall(r"(?<!\d)\d{10}", text))
            if self._date.search(text) or any(self._began <= stamp <= self._now for stamp in stamps):
                return _TIMED_NAME
        return value


def _times_between(began: float, now: float) -> re.Pattern[str]:
    """Matches their dates, in any time zone, and their times of day, as people write them into names."""
    dates = r"%y\D?%m\D?%d|%m\D?%d\D?(20)?%y|%b\D?%d"
    days = [time.strftime(dates, time.localtime(moment)) for moment in (began - DAY, began, now + DAY)]
    minutes = range(int(max(began, now - DAY)), int(now) + 60, 60)
    hours = [time.strftime(r"(?<!\d)%H(\D%M|%M\d\d)(?!\d)", time.localtime(moment)) for moment in minutes]
    return re.compile("|".join(days + hours))


class _Saved:
    """Which of the setup's values a checkpoint's tree replaces, and which of the setup's objects it refers to."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.filled: set[str] = set()
        self.rebound: set[tuple[str, str]] = set()
        self.pointed_to: set[str] = set()
        waiting: list[Any] = [[tree.get(section, []) for section in ("pairs", "plain", "hidden", "shared")]]
        while waiting:
            node = waiting.pop()
            if type(node) is dict:
                self._note(node)
            waiting += [each for each in (node.values() if type(node) is dict else node) if type(each) in (dict, list)]

    def _note(self, node: dict[str, Any]) -> None:
        if node.get("t") == "slot":
            self.filled.add(node["origin"])
        elif node.get("t") == "attributes":
            names = [name for name, _ in node["value"]["pairs"]] + (node["extra"] or [])
            self.rebound |= {(node["origin"], name) for name in names if type(name) is str}
        elif node.get("t") == "origin":
            self.pointed_to.add(node["origin"])


def _named_part(path: str) -> Iterator[str]:
    """A variable and its attribute, which is as much as a message needs."""
    variable, *rest = path.split("/")
    yield variable.rstrip("'")
    yield from (part for part in rest[:1] if part.isidentifier())
