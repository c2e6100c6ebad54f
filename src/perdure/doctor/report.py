"""What the doctor has found, as text that can be pasted into a bug report."""

import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from perdure.formatting import counted, duration, printable

WIDTH = 110
_SECRET_NAME = r"\w*(?:TOKEN|SECRET|PASSW|CREDENTIAL|KEY)\w*"
#: A shorter value of such a variable is a switch, and hiding it would blank out ordinary words.
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Check:
    #: A note reports a cost in time or space, or a risk, that does not change results.
    verdict: Literal["ok", "note", "FAIL"]
    name: str
    found: str
    fix: str = ""

    @classmethod
    def ok(cls, name: str, found: str) -> Self:
        return cls("ok", name, found)

    @classmethod
    def note(cls, name: str, found: str, fix: str = "") -> Self:
        return cls("note", name, found, fix)

    @classmethod
    def failed(cls, name: str, found: str, fix: str) -> Self:
        return cls("FAIL", name, found, fix)


@dataclass(frozen=True)
class Section:
    title: str
    facts: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)


@dataclass(frozen=True)
class Diagnosis:
    sections: list[Section]
    seconds: float

    @property
    def failures(self) -> list[Check]:
        return [check for section in self.sections for check in section.checks if check.verdict == "FAIL"]

    def __str__(self) -> str:
        lines = []
        for section in self.sections:
            lines.append(without_secrets(section.title))
            for name, value in section.facts.items():
                lines += _wrapped(f"  {name:<24}", value)
            for check in section.checks:
                lines += _wrapped(f"  {check.verdict:<6}{check.name:<18}", check.found)
                lines += _wrapped(" " * 26, f"Fix: {check.fix}") if check.fix else []
            lines.append("")
        total = counted(sum(len(section.checks) for section in self.sections), "check")
        verdict = f"{len(self.failures)} of {total} failed" if self.failures else f"All {total} passed"
        return printable("\n".join([*lines, f"{verdict}, in {duration(self.seconds)}."]))


def _wrapped(label: str, text: str) -> list[str]:
    first, *rest = without_secrets(text).splitlines() or [""]
    lines = [*textwrap.wrap(first, WIDTH - len(label), break_long_words=False, break_on_hyphens=False), *rest]
    return [(" " * len(label) if number else label) + line for number, line in enumerate(lines)]


def without_secrets(text: str) -> str:
    """No variable is ever listed but those that select GPUs. This is for what errors and logs may quote."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and re.fullmatch(_SECRET_NAME, name, re.I):
            text = text.replace(value, "***")
    text = re.sub(rf"""(?i)\b({_SECRET_NAME}=)(?:"[^"]*"|'[^']*'|\S+)""", r"\1***", text)
    text = re.sub(r"://[^/\s@]+@", "://***@", text)
    home = str(Path.home())
    return text if home == os.sep else re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
