"""Writing checkpoints on a background thread, and pruning old ones."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from perdure.errors import Damaged
from perdure.store import files, layout
from perdure.store.checkpoint_header import read_about
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, CheckpointFile, RunFolder
from perdure.training.checkpoint.file import Checkpoint, write_state
from perdure.training.state.codec import Packed


class CheckpointWriter:
    """One background thread does the writes in the order given. Its errors come back at `check` and `wait`."""

    def __init__(self, run: RunFolder, attempt: AttemptFolder, keep: int, before_commit: Callable[[], None]) -> None:
        self._run = run
        self._attempt = attempt
        self._keep = keep
        self._before_commit = before_commit
        self._thread = ThreadPoolExecutor(1, "perdure-checkpoints")
        self._pending: list[Future[None]] = []
        self._failure: BaseException | None = None
        self._needs: dict[Path, list[str]] = {}
        #: The step of the newest durable checkpoint that this attempt can be resumed from.
        self.saved = 0

    def write_snapshot(self, key: str, snapshot: Packed) -> None:
        self.submit(lambda: write_state(self._attempt.snapshot(key), snapshot, {}))

    def write(self, checkpoint: Checkpoint, *, final: bool = False) -> None:
        self.submit(lambda: self._commit(self._attempt.checkpoint(checkpoint.step, final=final), checkpoint))

    def submit(self, task: Callable[[], None]) -> None:
        def guarded() -> None:
            # After a snapshot has failed, the checkpoint that names it must not be written.
            if self._failure is None:
                try:
                    task()
                except BaseException as error:
                    self._failure = error

        self._pending = [future for future in self._pending if not future.done()] + [self._thread.submit(guarded)]

    def _commit(self, file: CheckpointFile, checkpoint: Checkpoint) -> None:
        # Metrics go first: a checkpoint must never cover rows that a power cut could still lose.
        self._before_commit()
        write_state(file.path, checkpoint.state, checkpoint.about)
        self._needs[file.path] = checkpoint.about["snapshots"]
        if not file.final:
            self.saved = file.step
        # Until the outcome is durable, the final checkpoint does not replace the last one that can be resumed.
        self.prune(max(self._keep, 2) if file.final else self._keep)

    def prune(self, keep: int) -> None:
        history = History(self._run)
        if history.attempts[-1].number != self._attempt.number:
            return  # The files are another attempt's to prune now.
        kept = [file.path for file in history.checkpoints()[-keep:]]
        self._needs = {path: self._snapshots_of(path) for path in kept}
        needed = {*kept, *(history.snapshot(key) for keys in self._needs.values() for key in keys)}
        for name in (layout.CHECKPOINTS, layout.SNAPSHOTS):
            for folder in (attempt / name for attempt in history.attempts):
                for path in (folder / file for file in files.names_in(folder) if file.endswith(".safetensors")):
                    if path not in needed:
                        path.unlink(missing_ok=True)

    def _snapshots_of(self, path: Path) -> list[str]:
        if path in self._needs:
            return self._needs[path]
        with contextlib.suppress(Damaged):
            return list(read_about(path).get("snapshots", []))
        return []

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def wait(self, *, leaving: int = 0) -> None:
        """Until at most `leaving` writes are still to do."""
        for future in self._pending[: -leaving or None]:
            future.result()
        self.check()

    def close(self) -> None:
        self._thread.shutdown()
