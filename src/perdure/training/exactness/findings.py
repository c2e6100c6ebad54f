"""What an attempt has found, kept in its folder."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence

from perdure.store import files, layout
from perdure.store.exactness import Checked, Comparison, Finding, is_ignored
from perdure.store.layout import AttemptFolder
from perdure.training.background_io import BackgroundIO

#: How many risks one attempt reports. A known difference is always reported.
MAX_RISKS = 30


class Findings:
    def __init__(self, attempt: AttemptFolder, say: Callable[[str], None]) -> None:
        """`say` writes a line to the attempt's log."""
        self._file = attempt / layout.EXACTNESS
        self._say = say
        self._io = BackgroundIO("findings")
        #: It is replaced and never changed, since the heartbeat's thread reads it.
        self._checked = Checked()
        self._written = self._checked

    @property
    def texts(self) -> list[str]:
        return [finding.text for finding in self._checked.findings]

    @property
    def written(self) -> int:
        """How many of them the attempt's file has."""
        return len(self._written.findings)

    @property
    def ignored(self) -> list[str]:
        return self._checked.ignored

    def ignore(self, names: Sequence[str]) -> None:
        self._checked = dataclasses.replace(self._checked, ignored=list(names))

    @property
    def uncompared(self) -> list[str]:
        """The metrics that need not be the same after a resume."""
        return self._checked.ignored + self._checked.timed

    def set_timed(self, names: Collection[str]) -> None:
        self._checked = dataclasses.replace(self._checked, timed=sorted(names))

    def add(self, text: str, name: str | None = None, *, differs: bool = False, of_rows: bool = False) -> None:
        has_room = differs or len(self._checked.findings) < MAX_RISKS
        if has_room and text not in self.texts and not (name and is_ignored(name, self.ignored)):
            self.keep(Finding(text, name, differs, of_rows))
            self.say(f"warning: {text}")

    def keep(self, finding: Finding) -> None:
        """Store a finding that has already been written to the log."""
        self._checked = dataclasses.replace(self._checked, findings=[*self._checked.findings, finding])
        self.write()

    def set_comparison(self, comparison: Comparison) -> None:
        self._checked = dataclasses.replace(self._checked, comparison=comparison)

    def say(self, text: str) -> None:
        self._io.run(lambda: self._say(text))

    def write(self) -> None:
        if self._checked != self._written:
            self._io.run(self._write)

    def _write(self) -> None:
        if (checked := self._checked) != self._written:
            with contextlib.suppress(OSError):  # A check never fails a run. The next write tries again.
                files.write_json(self._file, checked)
                self._written = checked

    def finish_writing(self) -> None:
        self.write()
        self._io.wait()
