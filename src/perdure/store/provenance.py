"""What made each attempt: its commit, packages, hardware, command and source files."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from perdure.errors import Damaged
from perdure.store import layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.store.records import Record

#: The keys of an attempt's environment that are versions of packages.
_PACKAGES = ("perdure", "torch", "numpy")


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How its process was set up, as far as that can change its result."""

    threads: int = 1
    deterministic: bool = False
    processes: int = 1
    gpus: int = 0
    preload: list[str] = field(default_factory=list)
    pythonpath: list[str] = field(default_factory=list)
    #: For a script that was started by itself: Python's arguments before the script's own, and the working directory.
    script: list[str] | None = None
    cwd: str = "."


@dataclass(frozen=True, kw_only=True)
class Provenance(Record):
    """What trained one attempt. All other paths are relative to `root`."""

    commit: str | None = None
    #: Whether git had changes to tracked files, or did not track a source file that the attempt used.
    dirty: bool | None = None
    remote: str | None = None
    #: Why there is no commit.
    no_commit: str | None = None
    python: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    #: What the user typed.
    command: list[str] = field(default_factory=list)
    root: str = ""
    #: When its process began.
    began: float = 0.0
    launch: Launch = Launch()
    campaign_file: str | None = None
    #: The name of each source file's copy in the `SourceStore`.
    files: dict[str, str] = field(default_factory=dict)
    #: The source files that have no copy, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    #: The other files that it read, each with a fingerprint of a sample. That is empty for what may be a secret.
    data: dict[str, str] = field(default_factory=dict)
    #: The folders from which Python imported its source files.
    import_paths: list[str] = field(default_factory=list)
    #: The folders of packages that Python would not have searched by default.
    package_paths: list[str] = field(default_factory=list)
    #: In a fork's copy of its parent: what made earlier steps, each with the last of those steps.
    earlier: "list[tuple[int, Provenance | None]]" = field(default_factory=list)


@dataclass(frozen=True)
class Made:
    """The steps after `first` and up to `last`, and what trained them."""

    attempt: AttemptFolder
    first: int
    last: float
    #: None if it is lost, or is from a version that recorded none.
    provenance: Provenance | None


def read_provenance(attempt: AttemptFolder) -> Provenance | None:
    """For a command, this combines what the worker recorded with what the program did."""
    own, seen = _read(attempt, layout.PROVENANCE), _read(attempt, layout.PROGRAM_PROVENANCE)
    if own is None or seen is None:
        return own
    tables = {
        name: getattr(own, name) | getattr(seen, name) for name in ("packages", "hardware", "files", "left_out", "data")
    }
    return dataclasses.replace(
        own, **tables, python=seen.python, import_paths=seen.import_paths, package_paths=seen.package_paths
    )


def _read(attempt: AttemptFolder, name: str) -> Provenance | None:
    with contextlib.suppress(Damaged):
        return Provenance.read(f"{attempt.path}/{name}")
    return None


def made_by(history: History) -> list[Made]:
    """In order of step. An attempt whose work will be done again is left out."""
    found = []
    for segment in history.lasting_segments():
        first, provenance = segment.first, read_provenance(segment.attempt)
        for last, each in [*(provenance.earlier if provenance else ()), (segment.last, provenance)]:
            if first < segment.last:
                found.append(Made(segment.attempt, first, min(last, segment.last), each))
            first = max(first, int(min(last, 2**62)))
    return found


def inherited(parent: History, step: int) -> Provenance | None:
    """For a copy of the parent's checkpoint at that step."""
    made = [each for each in made_by(parent) if each.first < step]
    if not made or made[-1].provenance is None:
        return None
    earlier = [(int(each.last), each.provenance and _alone(each.provenance)) for each in made[:-1]]
    return dataclasses.replace(made[-1].provenance, earlier=earlier)


def _alone(provenance: Provenance) -> Provenance:
    return dataclasses.replace(provenance, earlier=[])


def summary(history: History) -> dict[str, Any] | None:
    """The provenance of the newest attempt, with that of the `earlier` attempts whose steps count."""
    counted = {segment.attempt.number for segment in history.segments}
    attempts = [
        _of_attempt(attempt, start.environment, start.owner.host)
        for attempt, start in zip(history.attempts, history.starts, strict=True)
        if attempt.number in counted
    ]
    return attempts[-1] | {"earlier": attempts[:-1]} if attempts else None


def _of_attempt(attempt: AttemptFolder, environment: dict[str, str], host: str) -> dict[str, Any]:
    if (found := read_provenance(attempt)) is None:
        program = attempt.program()
        known = environment | (program.environment if program else {})
        found = Provenance(
            python=known.get("python"),
            packages={name: known[name] for name in _PACKAGES if name in known},
            hardware={"host": host} | {name: known[name] for name in ("processor", "device") if name in known},
        )
    names = "commit", "dirty", "remote", "python", "packages", "hardware", "command"
    return {"attempt": attempt.number, **{name: getattr(found, name) for name in names}, "files": sorted(found.files)}
