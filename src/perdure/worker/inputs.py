"""A run's id stands for the content of its inputs, so an attempt makes nothing durable once they have changed."""

import math
import time
from pathlib import Path

from perdure.config.fingerprints import EDITED, Source, Sources, with_edits
from perdure.config.inputs import hidden_sources, read_input
from perdure.store.records import Cause
from perdure.worker.jobs import AttemptJob
from perdure.worker.work import Failure

#: The share of an attempt's time that the checks between its first and its last may take.
SHARE = 0.02
#: A check that can be this quick is never left out. The first few show that, even if one of them is held up.
QUICK_SECONDS = 0.02
TRIALS = 3


class InputWatch:
    def __init__(self, job: AttemptJob, digests: dict[str, str]) -> None:
        """It checks at once. `digests` are those in the run's id."""
        self._root = Path(job.root)
        self._digests = digests
        self._known = {name: job.inputs[name] for name in digests if name in job.inputs}
        self._due, self._quickest, self._checks = 0.0, math.inf, 0
        #: Whether something has been made durable since the last check.
        self._has_skipped = False
        self.sources: Sources = {}
        self.check()

    def check_if_due(self) -> None:
        if self._checks < TRIALS or self._quickest <= QUICK_SECONDS or time.monotonic() >= self._due:
            self.check()
        else:
            self._has_skipped = True

    def check(self) -> None:
        began = time.monotonic()
        for name, digest in self._digests.items():
            try:
                self._known[name] = read_input(self._root / Path(name).expanduser(), self._known.get(name))
            except FileNotFoundError:
                self._known.pop(name, None)
            if name not in self._known or self._known[name].digest != digest:
                if self._has_skipped:  # Undoing the change would then resume from what the new content has made.
                    self.sources |= {name: Source(path=name, fingerprint=EDITED)}
                raise Failure(
                    f'the input "{name}" has changed since the run was planned, so this attempt\'s results are not '
                    "kept. Run the command again to train on the new content. A run must not write into its own inputs",
                    Cause.CONFIG,
                )
        now = hidden_sources(self._known)
        self.sources = with_edits(self.sources or now, now)
        self._quickest, self._checks = min(self._quickest, time.monotonic() - began), self._checks + 1
        self._due, self._has_skipped = began + self._quickest / SHARE, False
