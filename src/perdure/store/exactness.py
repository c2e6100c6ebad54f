"""What is known about whether a run is bit for bit the same as an uninterrupted one."""

import contextlib
import enum
from dataclasses import dataclass, field
from typing import Any

from perdure.errors import Damaged
from perdure.store import layout
from perdure.store.history import History
from perdure.store.layout import AttemptFolder
from perdure.store.records import Record


class Exactness(enum.StrEnum):
    #: No check has found a problem.
    PROMISED = "promised"
    #: A resume trained some steps again, and logged the same rows.
    CONFIRMED = "confirmed"
    #: Something was found that a resume would get wrong.
    AT_RISK = "at risk"
    DIFFERS = "differs"
    #: It loops over neither `run.steps` nor `perdure.loop`.
    NOT_PROMISED = "not promised"


DOUBTS = (Exactness.DIFFERS, Exactness.AT_RISK, Exactness.NOT_PROMISED)
#: How tables mark a run.
MARKS = {
    Exactness.CONFIRMED.value: "resumed exactly",
    Exactness.AT_RISK.value: "at risk in a resume",
    Exactness.DIFFERS.value: "not exact",
    Exactness.NOT_PROMISED.value: "not promised to be exact",
}


@dataclass(frozen=True)
class Finding:
    text: str
    #: The variable or metric that it is about, by which `ignore=` silences it.
    name: str | None = None
    #: Whether the run is known to differ, and is not only at risk.
    differs: bool = False
    #: Whether the finding is that a resume logged different rows, which is a symptom and not a cause.
    of_rows: bool = False


@dataclass(frozen=True)
class Comparison:
    """How the rows that a resume logged again compare with the first ones."""

    #: How many rows were the same.
    matched: int = 0
    differs_at: int | None = None
    metrics: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Checked(Record):
    """What one attempt has found. It is written at once, so that it outlasts a kill."""

    findings: list[Finding] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    #: The metrics that `perdure.loop` has found to depend on a clock.
    timed: list[str] = field(default_factory=list)
    comparison: Comparison = Comparison()


@dataclass(frozen=True)
class Evidence:
    """From all of a run's attempts."""

    findings: list[Finding] = field(default_factory=list)
    #: The texts of the findings whose names the user has since asked to be ignored.
    silenced: frozenset[str] = frozenset()
    resumes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def exactness(self) -> Exactness:
        if self.findings:
            return Exactness.DIFFERS if any(finding.differs for finding in self.findings) else Exactness.AT_RISK
        return Exactness.CONFIRMED if any(resume["matched"] for resume in self.resumes) else Exactness.PROMISED


def is_ignored(name: str, ignored: list[str]) -> bool:
    """A name also stands for all that is below it: "model" for "model.cache", and "time" for "time/step"."""
    return f"{name.replace('.', '/')}/".startswith(tuple(f"{each.replace('.', '/')}/" for each in ignored))


def read_checked(attempt: AttemptFolder) -> Checked:
    with contextlib.suppress(Damaged):
        report = attempt.outcome() or attempt.heartbeat()  # First, since the file is written before it is counted.
        checked = Checked.read(f"{attempt.path}/{layout.EXACTNESS}")
        if checked is not None or report is None or not report.findings:
            return checked or _NOTHING
    return Checked(findings=[Finding(f"what attempt {attempt.number} found about exactness cannot be read")])


_NOTHING = Checked()


def read_evidence(history: History) -> Evidence:
    records = [read_checked(attempt) for attempt in history.attempts]
    ignored = next((record.ignored for record in reversed(records) if record is not _NOTHING), [])
    found = dict.fromkeys(finding for record in records for finding in record.findings)
    silenced = frozenset(finding.text for finding in found if finding.name and is_ignored(finding.name, ignored))
    resumes = [
        {"attempt": attempt.number, "step": start.resumed, **vars(record.comparison)}
        for attempt, start, record in zip(history.attempts, history.starts, records, strict=True)
        if start.resumed
    ]
    return Evidence([finding for finding in found if finding.text not in silenced], silenced, resumes)
