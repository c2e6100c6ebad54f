"""The status.json that queue scripts read. It is a view of the output folder, and no result is read back from it."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perdure import disk
from perdure.config.fingerprints import CurrentCode
from perdure.config.window import Evaluation
from perdure.errors import BadInput
from perdure.external.attempts import process_fields, summary_of, timestamp
from perdure.external.jobs import ExternalWindow
from perdure.external.stages import MAX_STATUS_BYTES
from perdure.results.stale import evaluation_is_stale
from perdure.store import files, layout
from perdure.store.evaluations import Window

STATES = ("pending", "running", "completed", "failed")
#: Writing it may take at most this share of the driver's time, however many tasks there are.
TIME_SHARE = 0.05
#: It comes first, so that a file that was cut short still has it.
SIGNATURE = {"written_by": "perdure"}


def check_replaceable(path: Path) -> None:
    """Another queue's file has many of the same keys, and may be the only record of its results."""
    try:
        if not disk.exists(path) or (disk.is_file(path) and _is_ours(path)):
            return
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}. Use another --output-dir.") from None
    raise BadInput(
        f"{path} was written by another program, and would be overwritten. Move it, or use another --output-dir."
    )


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        content = file.read(MAX_STATUS_BYTES)
    if content.startswith(json.dumps(SIGNATURE).encode()[:-1]) or not content.strip(b"\0"):  # As a power cut leaves it.
        return True
    try:
        status = json.loads(content)
    except (ValueError, RecursionError):
        return False
    # Version 0.1 wrote no signature.
    evaluation = status.get("evaluation") if isinstance(status, dict) and "unfinished_jobs" in status else None
    return isinstance(evaluation, dict) and {"function", "command", "window", "every"} <= evaluation.keys()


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
        self._about = {
            "created_at": timestamp(time.time()),
            "unfinished_jobs": unfinished,
            "evaluation": vars(evaluation),
        }
        self._tasks = {key: self._task(key, source.read(), "pending") for key, source in sources.items()}
        self._active: set[str] = set()
        self._due = 0.0

    def update(self, active: Mapping[str, int]) -> None:
        """`active` has the episodes so far of each running task. Reads only tasks that are or just were running."""
        began, self._active = time.monotonic(), self._active | set(active)
        if began >= self._due:
            for key in self._active:
                self._tasks[key] = self._task(key, self._sources[key].read(), "running" if key in active else None)
                self._tasks[key]["completed_units"] = max(self._tasks[key]["completed_units"], active.get(key, 0))
            self._active = set(active)
            with contextlib.suppress(OSError):  # The driver handles a full disk.
                self._write("running")
            self._due = began + max(1.0, (time.monotonic() - began) / TIME_SHARE)

    def finish(self, windows: Mapping[str, Window], errors: Mapping[str, str]) -> None:
        self._tasks = {key: self._task(key, window, None) for key, window in windows.items()}
        for key, error in errors.items():
            self._tasks[key] |= {"state": "failed", "error": error}
        whole = all(task["state"] == "completed" for task in self._tasks.values())
        self._write("completed" if whole else "partial_failure")

    def _task(self, key: str, window: Window, state: str | None) -> dict[str, Any]:
        """`state` is what the driver knows of the task. Without it, the files decide."""
        # One that has all its scores is still running until its evaluator has exited.
        found, error = (state, None) if state == "running" or (state and window.todo) else window.state()
        job, accounts, attempts = self._sources[key].job, window.accounts(), window.folder.attempts()
        summary = None if found in ("pending", "running") else summary_of(window)
        return {
            "stage": None,
            "job_name": job.about.get("job", job.name),
            **job.about,
            "state": "completed" if found in ("done", "partial") else found,
            "error": error,
            **process_fields(window, found),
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
            "summary_path": summary and str(summary.absolute()),
        }

    def _write(self, state: str) -> None:
        tasks, counts = self._tasks, Counter(task["state"] for task in self._tasks.values())
        units = [f"{name}_units" for name in ("planned", "submitted", "completed", "missing")]
        now, ended = timestamp(time.time()), state != "running"
        status: dict[str, Any] = SIGNATURE | {"state": state}
        status["counts"] = {name: counts[name] for name in STATES}
        status |= {name: sum(task[name] for task in tasks.values()) for name in units}
        status |= {"updated_at": now, "finished_at": now if ended else None} | self._about
        files.write_json(self._path, status | {"tasks": tasks}, durable=ended)
