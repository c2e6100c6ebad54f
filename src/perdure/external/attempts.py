"""What status.json says of a task's evaluator: its process, its times and its summary."""

import contextlib
from datetime import UTC, datetime
from pathlib import Path

from perdure.errors import Damaged
from perdure.store import files, layout
from perdure.store.evaluations import Window
from perdure.store.layout import AttemptFolder, WindowFile
from perdure.store.metrics import read_lines
from perdure.store.records import State
from perdure.worker.evaluate_command import Exchange, model_name

_NO_PROCESS = dict.fromkeys(("started_at", "heartbeat_at", "finished_at", "pid", "return_code"))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def process_fields(window: Window, state: str) -> dict[str, str | int | None]:
    """The process and times of the task's latest attempt. All null while it waits for another attempt."""
    if state == "pending" or not (attempts := window.folder.attempts()):
        return _NO_PROCESS
    attempt = attempts[-1]
    try:
        start, outcome = attempt.start(), attempt.outcome()
    except Damaged:
        return _NO_PROCESS
    if state == "running" and outcome is not None and window.todo:
        return _NO_PROCESS
    heard = max(start.time, _written(attempt / layout.HEARTBEAT), _written(attempt / layout.OUTCOME))
    process: dict[str, str | int | None] = {
        "pid": start.owner.pid,
        "return_code": None if outcome is None else int(outcome.state is not State.DONE),
    }
    command = files.read_table(attempt / layout.PROCESS) or {}
    process |= {key: command[key] for key in process if command.get(key) is not None}
    return process | {
        "started_at": timestamp(start.time),
        "heartbeat_at": timestamp(heard),
        "finished_at": None if outcome is None else timestamp(heard),
    }


def _written(path: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_mtime
    return 0.0


def summary_of(window: Window) -> Path | None:
    """A summary.json with one record for each checkpoint that counts, and for no other."""
    if not window.means:
        return None
    for attempt in window.folder.attempts()[-1:]:
        if len(own := Exchange(attempt, []).summaries()) == 1 and not window.todo and _scored_all(attempt, window):
            return own[0]
    # An attempt that continued after a kill, or had another window, summarised only its own checkpoints.
    models = [_labels(window.saved[step]) | means for step, means in window.means.items()]
    path = window.folder.path / "summary.json"
    with contextlib.suppress(OSError):  # The driver handles a full disk.
        files.write_json(path, {"models": models}, durable=False)
        return path
    return None


def _scored_all(attempt: AttemptFolder, window: Window) -> bool:
    return {row.get("step"): row.get("digest") for row in read_lines(attempt / layout.SCORES)} == window.digests


def _labels(file: WindowFile) -> dict[str, str | float]:
    return {"name": model_name(file), "checkpoint": str(file.path)}
