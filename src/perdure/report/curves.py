"""A run's curves, kept up to date by reading only what it has logged since."""

import contextlib
import itertools
import operator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from perdure.report.thinning import Array, Curve
from perdure.store import files, layout
from perdure.store.evaluations import Window
from perdure.store.history import History
from perdure.store.metrics import Row
from perdure.store.tail import RowTail

#: The most metrics of one run that get a curve, besides the metric that is ranked by.
MAX_METRICS = 40
MAX_BUCKETS, MIN_BUCKETS = 500, 6
#: Smaller metrics files are read as quickly as a cache would be.
WORTH_CACHING_BYTES = 1 << 18
#: Small blocks are parsed the fastest, and large ones thinned.
BLOCKS_AT_ONCE = 8

#: Each metric's steps and values.
Columns = dict[str, tuple[Array, Array]]


@dataclass
class _Cached:
    tail: RowTail
    curves: dict[str, tuple[int, list[int], bytes]]
    #: The metrics that there was no room for.
    left_out: set[str]


class Curves:
    def __init__(self, wanted: str | None = None) -> None:
        """`wanted` has a curve however many others there are."""
        self.by_name: dict[str, Curve] = {}
        self.left_out: set[str] = set()
        self._wanted = wanted
        self._tail = RowTail()
        self._cached_bytes = 0

    def thinned(self, budget: int) -> dict[str, Curve]:
        """`budget` is the buckets of all its curves together."""
        most = max(MIN_BUCKETS, budget // max(len(self.by_name), 1))
        return {name: curve.thinned(most) for name, curve in self.by_name.items()}

    def follow(self, history: History) -> None:
        cache = history.run.campaign / layout.CACHE / "curves-1" / history.run.path.name
        if self._tail.shape is None:
            self._load(cache)
        if self._tail.begins_again(history):
            self.by_name, self.left_out, self._cached_bytes = {}, set(), 0
        blocks = map(_columns, self._tail.new_rows(history))
        while some := list(itertools.islice(blocks, BLOCKS_AT_ONCE)):
            self.add(some)
        if self._tail.bytes_read - self._cached_bytes >= WORTH_CACHING_BYTES:
            self._save(cache)

    def _load(self, path: Path) -> None:
        """A missing or damaged cache is ignored, and is written again later."""
        with contextlib.suppress(OSError, ValueError):
            content = path.read_bytes()
            if xxhash.xxh3_64_digest(content[8:]) == content[:8]:
                cached = msgspec.msgpack.decode(content[8:], type=_Cached)
                if self._wanted not in cached.left_out:
                    self.by_name = {name: Curve(*packed) for name, packed in cached.curves.items()}
                    self._tail, self.left_out, self._cached_bytes = cached.tail, cached.left_out, cached.tail.bytes_read

    def _save(self, path: Path) -> None:
        self._cached_bytes = self._tail.bytes_read
        # A reader may have no right to write, and a name may be no valid Unicode.
        with contextlib.suppress(OSError, ValueError):
            curves = {name: curve.packed() for name, curve in self.by_name.items()}
            content = msgspec.msgpack.encode(_Cached(self._tail, curves, self.left_out))
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_file(path, [xxhash.xxh3_64_digest(content), content], durable=False)

    def add(self, blocks: list[Columns]) -> None:
        for name in dict.fromkeys(name for block in blocks for name in block):
            if name in self.by_name or len(self.by_name) < MAX_METRICS or name == self._wanted:
                steps, values = map(np.concatenate, zip(*(each[name] for each in blocks if name in each), strict=True))
                self.by_name.setdefault(name, Curve()).add(steps, values, MAX_BUCKETS)
            else:
                self.left_out.add(name)


def _columns_of_like_rows(rows: list[Row]) -> Columns | None:
    """Several times as fast, where every row has the same numbers."""
    if not rows or sum(map(len, rows)) != len(rows) * len(rows[0]) or not all(map(_is_number, rows[0].values())):
        return None
    try:
        columns = {name: np.fromiter(map(operator.itemgetter(name), rows), np.float64, len(rows)) for name in rows[0]}
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    steps = columns.pop("step")
    return {name: (steps, values) for name, values in columns.items()}


def _columns(rows: list[Row]) -> Columns:
    if columns := _columns_of_like_rows(rows):
        return columns
    columns = {}
    for name in dict.fromkeys(name for names in dict.fromkeys(map(tuple, rows)) for name in names if name != "step"):
        if having := [row for row in rows if name in row and (type(row[name]) is float or _is_number(row[name]))]:
            steps, values = (np.fromiter(map(operator.itemgetter(key), having), np.float64) for key in ("step", name))
            columns[name] = steps, values
    return columns


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300)


def window_curves(window: Window, wanted: str | None) -> Curves:
    curves = Curves(wanted)
    curves.add([_columns([means | {"step": step} for step, means in window.means.items()])])
    return curves
