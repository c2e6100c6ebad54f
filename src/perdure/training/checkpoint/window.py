"""Saving the final window's snapshots as the loop passes them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from perdure.errors import BadInput
from perdure.store import layout
from perdure.store.evaluations import saved_snapshots
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.training.checkpoint.ranks import Followers
from perdure.training.checkpoint.snapshots import take_snapshot
from perdure.training.checkpoint.writer import CheckpointWriter
from perdure.training.state.weights import MODEL

#: From the loop's length, the steps to save.
WindowPlan = Callable[[int], Collection[int]]

#: Copies that may wait for the disk before the loop does.
MAX_WAITING = 3


class WindowSaver:
    """It shares the checkpoints' thread, so a snapshot is durable before any checkpoint that covers it."""

    def __init__(
        self,
        attempt: AttemptFolder,
        writer: CheckpointWriter,
        followers: Followers,
        objects: Mapping[str, Any],
        steps: Collection[int],
    ) -> None:
        if steps and not objects:
            raise BadInput(
                f'[evaluate] needs snapshots, so the loop must have a state named "{MODEL}", or list other state in '
                "snapshot=(...)."
            )
        self.steps = steps
        self._attempt = attempt
        self._writer = writer
        self._followers = followers
        self._objects = objects

    def save(self, step: int) -> None:
        self._writer.wait(leaving=MAX_WAITING - 1)
        unnamed = self._attempt.window_file(step, "0" * 32)
        self._writer.write_window(step, take_snapshot(self._objects, self._followers, unnamed, described=True))


def prune_window(run: RunFolder) -> None:
    """Delete the snapshots of steps that a later attempt did again."""
    history = History(run)
    kept = {file.path for file in saved_snapshots(history).values()}
    for saved in (paths for each in history.attempts for paths in layout.saved_in(each / layout.WINDOW).values()):
        for path in saved if kept.isdisjoint(saved) else ():
            path.unlink(missing_ok=True)
