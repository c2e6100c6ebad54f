"""The status.json that queue scripts read. It is a view of the output folder, and is never read back."""

import contextlib
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perdure.config.fingerprints import CurrentCode
from perdure.config.window import Evaluation
from perdure.external.jobs import ExternalWindow
from perdure.results.stale import evaluation_is_stale
from perdure.store import files, layout
from perdure.store.evaluations import Window

STATES = ("pending", "running", "completed", "failed")
#: Writing it may take at most this share of the driver's time, however many tasks there are.
TIME_SHARE = 0.05


class QueueStatus:
    def __init__(
        self,
        path: Path,
        sources: Mapping[str, ExternalWindow],
        evaluation: Evaluation,
        unfinished: dict[str, str],
        code: CurrentCode,
    ) -> None:
        self._path = path
        self._sources = sources
        self._code = code
        self._about = {"unfinished_jobs": unfinished, "evaluation": vars(evaluation)}
        self._tasks = {key: self._task(key, source.read(), "pending") for key, source in sources.items()}
        self._active: set[str] = set()
        self._due = 0.0

    def update(self, active: Mapping[str, int]) -> None:
        """From the episodes so far of each task that is running. Only those, and those that just were, are read."""
        began, self._active = time.monotonic(), self._active | set(active)
        if began >= self._due:
            for key in self._active:
                self._tasks[key] = self._task(key, self._sources[key].read(), "running" if key in active else None)
                self._tasks[key]["completed_units"] = max(self._tasks[key]["completed_units"], active.get(key, 0))
            self._active = set(active)
            with contextlib.suppress(OSError):  # A full disk is the driver's to wait for.
                self._write("running", durable=False)
            self._due = began + max(1.0, (time.monotonic() - began) / TIME_SHARE)

    def finish(self, windows: Mapping[str, Window], errors: Mapping[str, str]) -> None:
        self._tasks = {key: self._task(key, window, None) for key, window in windows.items()}
        for key, error in errors.items():
            self._tasks[key] |= {"state": "failed", "error": error}
        whole = all(task["state"] == "completed" for task in self._tasks.values())
        self._write("completed" if whole else "partial_failure", durable=True)

    def _task(self, key: str, window: Window, state: str | None) -> dict[str, Any]:
        """`state` is what the driver knows of a task that has work left. Without it, the files decide."""
        found, error = (state, None) if state and window.todo else window.state()
        accounts, attempts = window.accounts(), window.folder.attempts()
        return self._sources[key].job.about | {
            "state": "completed" if found in ("done", "partial") else found,
            "error": error,
            "stale": evaluation_is_stale(window, self._code),
            "planned_units": accounts["planned"],
            "submitted_units": accounts["available"],
            "completed_units": accounts["completed"],
            "missing_units": accounts["planned"] - accounts["available"],
            "evaluated_checkpoint_episodes": list(window.means),
            "missing_checkpoint_episodes": window.unsaved,
            "metrics": {f"{name}_{k}": v for name, figures in window.metrics().items() for k, v in figures.items()},
            "sparse": window.sparse(),
            "log": str(attempts[-1] / layout.LOG) if attempts else None,
        }

    def _write(self, state: str, *, durable: bool) -> None:
        tasks, counts = self._tasks, Counter(task["state"] for task in self._tasks.values())
        units = [f"{name}_units" for name in ("planned", "submitted", "completed", "missing")]
        status: dict[str, Any] = {"state": state, "counts": {name: counts[name] for name in STATES}}
        status |= {name: sum(task[name] for task in tasks.values()) for name in units} | self._about
        files.write_json(self._path, status | {"tasks": tasks}, durable=durable)
