"""Where two trainings of one run first differ: in their state, rows, results or files."""

import fnmatch
import hashlib
import itertools
import math
import pickletools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from perdure import disk
from perdure.config.values import canonical
from perdure.store import layout
from perdure.store.exactness import is_ignored
from perdure.store.forks import rows_up_to
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.store.metrics import Row, read_lines
from perdure.store.records import Outcome

#: Files in `run.folder` that record times, and are never the same twice.
LOGS = ("*tfevents*", "*.log", "wandb", "mlruns", "*__pycache__*")


@dataclass(frozen=True)
class Mismatch:
    step: int
    #: Paths in the state, or names of metrics, results or files.
    names: list[str]
    kind: str


class Comparer:
    def __init__(self, uninterrupted: History, ignore: Sequence[str]) -> None:
        """For `first_difference`, `uninterrupted` must have one attempt. `ignore` has names and glob patterns."""
        self._uninterrupted = uninterrupted
        self._ignore = list(ignore)

    def first_difference(self, other: History) -> Mismatch | None:
        """At one step, state is reported before metrics, and those before results and files."""
        found = [self._in_state(attempt, _outcome(other).step) for attempt in other.attempts]
        found += [self.in_metrics(other), self._at_the_end(other)]
        return min(filter(None, found), key=lambda difference: difference.step, default=None)

    def differing(self, ours: dict[str, object], theirs: dict[str, object], also: Iterable[str] = ()) -> list[str]:
        """The names whose values differ. Values are compared as JSON text, so that NaN equals NaN."""
        patterns = [*self._ignore, *also]
        names = [name for name in ours | theirs if canonical(ours.get(name)) != canonical(theirs.get(name))]
        names = [name for name in names if not is_ignored(name, patterns)]
        return [name for name in names if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]

    def _in_state(self, other: AttemptFolder, last: int) -> Mismatch | None:
        reference = _states(self._uninterrupted.attempts[0])
        for step, hashes in _states(other):
            expected = next((found for at, found in reference if at == step), None)
            if expected is None:
                return None  # It trained for longer, which the comparison of outcomes reports.
            if expected != hashes and (names := self.differing(expected, hashes)):
                return Mismatch(min(step, last), names, "state")
        return None

    def in_metrics(self, other: History, last: float = math.inf) -> Mismatch | None:
        absent: Row = {}
        rows = (rows_up_to(each, last) for each in (self._uninterrupted, other))
        for ours, theirs in itertools.zip_longest(*rows, fillvalue=absent):
            if names := self.differing(ours, theirs):
                step = min(row["step"] for row in (ours, theirs) if row)
                return Mismatch(step, [name for name in names if name != "step"] or names, "metrics")
        return None

    def _at_the_end(self, other: History) -> Mismatch | None:
        ours, theirs = _outcome(self._uninterrupted), _outcome(other)
        step = min(ours.step, theirs.step)
        if (ours.state, ours.step) != (theirs.state, theirs.step):
            return Mismatch(step, [f"{end.state} at step {end.step}" for end in (ours, theirs)], "ending")
        if names := self.differing(ours.results or {}, theirs.results or {}):
            return Mismatch(step, names, "results")
        names = self.differing(_files_in(self._uninterrupted.run.output), _files_in(other.run.output), LOGS)
        return Mismatch(step, names, "files") if names else None


def by_object(paths: list[str]) -> list[str]:
    """An object's name instead of a list of its weights."""
    below: dict[str, list[str]] = {}
    for path in paths:
        below.setdefault(path.partition("/")[0], []).append(path)
    return [path for name, some in below.items() for path in (some if _are_few_and_plain(some) else [name])]


def _are_few_and_plain(paths: list[str]) -> bool:
    return len(paths) == 1 or (len(paths) <= 3 and not any(path.endswith(("weight", "bias")) for path in paths))


def _outcome(history: History) -> Outcome:
    outcome = history.attempts[-1].outcome()
    assert outcome is not None
    return outcome


def _states(attempt: AttemptFolder) -> Iterator[tuple[int, dict[str, object]]]:
    hashes: dict[str, object] = {}
    for row in read_lines(attempt / layout.TRACE):
        hashes.update(row["changed"])
        yield row["step"], hashes


def _files_in(folder: Path) -> dict[str, object]:
    paths = filter(disk.is_file, sorted(folder.rglob("*")))
    return {path.relative_to(folder).as_posix(): _content(path) for path in paths}


def _content(path: Path) -> object:
    """A hash. Of an archive, such as `torch.save` and `numpy.savez` write, it is of the members and not their dates."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.filename.endswith("/serialization_id")]
            return {
                member.filename: _values_in(archive.read(member))
                if member.filename.endswith("/data.pkl")
                else member.CRC
                for member in members
            }
    except (zipfile.BadZipFile, ValueError):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _values_in(pickled: bytes) -> str:
    """A hash of its operations, which are read and not run. Equal text may or may not have been one object."""
    digest, text = hashlib.sha256(), None
    memo: dict[object, object] = {}
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name.endswith("PUT"):
            memo[argument] = text
            continue
        text = memo.get(argument) if operation.name.endswith("GET") else None
        text = argument if "UNICODE" in operation.name else text
        # Any other shared object is identified only by its position in the structure.
        digest.update(repr(text or (operation.name[-3:] == "GET" or (operation.name, argument))).encode())
    return digest.hexdigest()
