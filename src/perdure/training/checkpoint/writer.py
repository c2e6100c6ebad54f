"""Writing checkpoints on a background thread, and pruning old ones."""

import contextlib
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from perdure import disk
from perdure.errors import Damaged
from perdure.store import files, layout
from perdure.store.checkpoint_header import read_about
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, CheckpointFile
from perdure.training.checkpoint.file import Draft
from perdure.training.checkpoint.frozen import Frozen
from perdure.training.checkpoint.ranks import Parts, together
from perdure.training.distributed import RankLost
from perdure.training.state.codec import Packed
from perdure.training.state.digest import state_digest


class Taken(NamedTuple):
    """A copy that is still to be written: this rank's, and that which each of the others holds."""

    own: Packed
    others: Parts | None = None


class CheckpointWriter:
    """One background thread does the writes in the order given. Its errors come back at `check` and `wait`."""

    def __init__(
        self,
        before: History,
        attempt: AttemptFolder,
        keep: int,
        before_commit: Callable[[], None],
        branch_steps: Collection[int] = (),
    ) -> None:
        """`before` is the run's history without this attempt. The checkpoints of `branch_steps` are never pruned."""
        self._spared = {attempt.checkpoint(step).path.name for step in branch_steps}
        self._run, self._before = before.run, before
        self._attempt = attempt
        self._keep = keep
        self._before_commit = before_commit
        self._thread = ThreadPoolExecutor(1, "perdure-checkpoints")
        self._pending: list[Future[None]] = []
        self._failure: BaseException | None = None
        self._needs: dict[Path, list[str]] = {}
        self._history: History | None = None
        self._checkpoint: Future[None] | None = None
        self._tolerated: tuple[type[Exception], ...] = ()
        #: The files of all the run's checkpoints and snapshots, and the checkpoints that count, oldest first.
        self._stored: dict[Path, list[Path]] = {}
        self._kept: list[Path] = []
        #: The numbers of the earlier attempts that had none of those files left when this one began.
        self._emptied: set[int] = set()
        #: The step of the newest durable checkpoint that this attempt can be resumed from.
        self.saved = 0
        self.frozen: Frozen | None = None
        #: What checkpoints and snapshots tell `perdure export`.
        self.notes: dict[str, Any] = {}
        #: The bytes of this rank's last checkpoint, and the digest of the final one.
        self.size: int | None = None
        self.digest: str | None = None

    def note_emptied_attempts(self) -> None:
        """Before the first step, so that no save has to look through the folders of thousands of attempts."""
        self._emptied = {attempt.number for attempt in self._before.attempts if not attempt.saved_files()}

    def write_snapshot(self, key: str, snapshot: Taken) -> None:
        self.submit(lambda: self._write(self._attempt.snapshot(key), snapshot, {}))

    def write_window(self, step: int, snapshot: Taken) -> None:
        def write() -> None:
            files.make_folder(self._attempt / layout.WINDOW)
            draft, others = self._start(snapshot)
            path = self._attempt.window_file(step, state_digest(together(snapshot.own, others)))
            _finish(draft, path, {}, snapshot, others)

        self.submit(write)

    def _start(self, taken: Taken) -> tuple[Draft, list[dict[str, Any]]]:
        draft = Draft(taken.own, self.frozen)
        return draft, taken.others.start(draft.held) if taken.others else []

    def _write(self, path: Path, taken: Taken, about: dict[str, Any]) -> tuple[Draft, list[dict[str, Any]]]:
        draft, others = self._start(taken)
        _finish(draft, path, about | self.notes, taken, others)
        self._stored[path] = [layout.rank_file(path, rank) for rank in range(1 + len(others))]
        return draft, others

    def write(self, file: CheckpointFile, state: Taken, about: dict[str, Any]) -> None:
        self.submit(lambda: self._commit(file, state, about))
        self._checkpoint = self._pending[-1] if self._pending else None

    def submit(self, task: Callable[[], object]) -> None:
        def guarded() -> None:
            # After a snapshot has failed, the checkpoint that names it must not be written.
            if self._failure is None:
                try:
                    task()
                except BaseException as error:
                    self._failure = None if isinstance(error, self._tolerated) else error

        if threading.main_thread().is_alive():
            self._pending = [future for future in self._pending if not future.done()] + [self._thread.submit(guarded)]
        else:  # A script's run ends as Python exits, when the thread has done its work and takes no more.
            guarded()

    def continue_alone(self) -> None:
        """From now on, skip writes that need a lost rank, and still do the others."""
        self._tolerated = (RankLost,)
        with contextlib.suppress(RankLost):
            self.wait()
        if isinstance(self._failure, RankLost):
            self._failure = None

    def _commit(self, file: CheckpointFile, state: Taken, about: dict[str, Any]) -> None:
        # Metrics go first: a checkpoint must never cover rows that a power cut could still lose.
        self._before_commit()
        draft, others = self._write(file.path, state, about)
        self._needs[file.path] = about["snapshots"]
        self.size = sum(tensor.nbytes for tensor in draft.tensors.values())
        if not file.final:
            self.saved = file.step
        # Until the outcome is durable, the final checkpoint does not replace the last one that can be resumed.
        if file.final:
            self.digest = state_digest(together(state.own, others))
            self.prune(max(self._keep, 2))
        else:
            self._prune_known(self._keep, file.path)

    def prune(self, keep: int) -> None:
        """It looks through all attempts, and so finds what a superseded one has written late."""
        self._history, self._emptied = None, set()
        self._prune_known(keep, None)

    def _prune_known(self, keep: int, new: Path | None) -> None:
        """A run may have thousands of attempts, so their folders are read once, and not at each save."""
        if disk.exists(self._run.attempt(self._attempt.number + 1).path):
            return  # The files are another attempt's to prune now.
        if self._history is None:
            self._history = History(self._run, self._before)
            found = {
                each.number: each.saved_files() for each in self._history.attempts if each.number not in self._emptied
            }
            self._stored = {
                paths[0]: paths for saved in found.values() for paths in saved if not self._is_begun(paths, new)
            }
            self._kept = [file.path for file in self._history.checkpoints(among={n for n in found if found[n]})]
        elif new is not None and new not in self._kept:
            self._kept.append(new)
        self._kept = [path for path in self._kept[:-keep] if path.name in self._spared] + self._kept[-keep:]
        self._needs = {path: self._snapshots_of(path) for path in self._kept}
        needed = {*self._kept, *(self._history.snapshot(key) for keys in self._needs.values() for key in keys)}
        for first in sorted(self._stored.keys() - needed):
            for path in self._stored.pop(first):
                path.unlink(missing_ok=True)

    def _is_begun(self, paths: list[Path], new: Path | None) -> bool:
        """Whether other ranks have written their files, and rank 0 may yet add its own."""
        return new is not None and layout.rank_of(paths[0]) > 0 and self._attempt.path in paths[0].parents

    def _snapshots_of(self, path: Path) -> list[str]:
        if path in self._needs:
            return self._needs[path]
        with contextlib.suppress(Damaged):
            return list(read_about(path).get("snapshots", []))
        return []

    @property
    def is_busy(self) -> bool:
        """Whether a checkpoint is still being written."""
        return self._checkpoint is not None and not self._checkpoint.done()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def wait(self, *, leaving: int = 0) -> None:
        """Until at most `leaving` writes are still to do."""
        for future in self._pending[: -leaving or None]:
            future.result()
        self.check()

    def wait_for_checkpoint(self) -> None:
        """Until the last capture may be overwritten. Snapshots have memory of their own."""
        if self._checkpoint is not None:
            self._checkpoint.result()
        self.check()

    def close(self) -> None:
        self._thread.shutdown()


def _finish(draft: Draft, path: Path, about: dict[str, Any], taken: Taken, others: list[dict[str, Any]]) -> None:
    draft.write(path, about, [answer["identity"] for answer in others], taken.others.wait if taken.others else None)
