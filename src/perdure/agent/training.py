"""An episode's training: an ordinary campaign of one `classify` run, steered, paused and resumed like any other."""

import contextlib
import json
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.agent.tasks import TASKS, TuningTask, task_named
from perdure.campaign.backends import LocalBackend
from perdure.campaign.control import Control
from perdure.campaign.session import Session
from perdure.config.file import read_campaign
from perdure.config.values import Values
from perdure.errors import BadInput, Damaged
from perdure.formatting import suggest
from perdure.results.record import RunRecord, is_finished
from perdure.scheduler.progress import Progress
from perdure.store import files
from perdure.store.layout import CampaignFolder
from perdure.store.records import State

RECIPE = "perdure.recipes.classify:train"
#: What the operator of a server may set for a task. An agent can set none of these.
OPERATOR_KEYS = {"data_dir": str, "train_size": int, "val_size": int}


@dataclass(frozen=True)
class Setup:
    """Where episodes go, and where their data is."""

    folder: Path
    #: By task.
    overrides: dict[str, Values] = field(default_factory=dict)
    gpus: float = 0

    @classmethod
    def parse(cls, folder: Path, assignments: Mapping[str, Any], task: str | None, gpus: float = 0) -> "Setup":
        """Keys are `TASK.KEY`, or `KEY` alone where there is one task."""
        overrides: dict[str, Values] = {name: {} for name in TASKS}
        for dotted, value in assignments.items():
            prefix, _, key = dotted.rpartition(".")
            if key not in OPERATOR_KEYS:
                raise BadInput(f'--set has "{key}", which cannot be set for a task. {suggest(key, OPERATOR_KEYS)}')
            if not prefix and task is None:
                raise BadInput(f"--set needs the task's name too, as in easy_mnist.{key}={value}.")
            if key == "data_dir":
                value = str(Path(str(value)).expanduser().resolve())
                if not Path(value).is_dir():
                    raise BadInput(f'--set has "data_dir" = {value}, which is not a folder.')
            elif type(value) is not int or value < 1:
                raise BadInput(f'--set has "{key}" = {value}, but it should be a positive integer.')
            overrides[task_named(prefix or task).name][key] = value
        try:
            files.make_folder(folder.resolve())
        except OSError as error:
            raise BadInput(f"Episodes cannot be stored in {folder}: {error.strerror}. Pass another --dir.") from None
        return cls(folder.resolve(), overrides, gpus)


class EpisodeTraining:
    """Nothing is written or started until it is first needed. Only `interrupt` may be called from another thread."""

    def __init__(self, setup: Setup, task: TuningTask, seed: int, name: str) -> None:
        self.file = setup.folder / f"{task.name}-{time.strftime('%Y%m%d-%H%M%S')}-{name}" / "episode.toml"
        config = {"data": task.data, "model": task.model, "epochs": task.epochs, "val_fraction": 0.2}
        config |= {"train_size": task.train_size, "val_size": task.val_size} | setup.overrides.get(task.name, {})
        lines = [f'train = "{RECIPE}"', f"seeds = [{seed}]", 'goal = "max val/accuracy"', "checkpoints.every = 1"]
        lines += [f"resources.gpus = {setup.gpus:g}", "", "[config]"]
        lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in config.items() if value]
        self._text = "\n".join(lines) + "\n"
        self._stack = contextlib.ExitStack()
        self._session: Session | None = None
        self._interrupted = False

    def _started(self) -> Session:
        if self._session is None:
            files.make_folder(self.file.parent)
            files.write_file(self.file, [self._text.encode()])
            file, folder = read_campaign(self.file), CampaignFolder.of_file(self.file)
            self._session = self._stack.enter_context(Session.open(file, folder, Progress(bars=False, quiet=True)))
            self._session.save_plan()
        if self._interrupted:
            raise Damaged("The episode was closed.")
        return self._session

    def record(self) -> RunRecord:
        return self._started().runs().runs[0]

    def _control(self) -> Control:
        index = self._started().runs()
        return Control(index, index.runs[0].id, "agent", None)

    def steer(self, values: Values) -> None:
        self._control().steer(values)

    def train_to(self, epoch: int) -> RunRecord:
        self._control().resume()
        return self._drive(epoch)

    def finish(self) -> RunRecord:
        """End the loop where it is, so that the recipe scores its best weights."""
        if is_finished(run := self.record()):
            return run
        self._control().stop()
        return self._drive(None)

    def _drive(self, pause_after: int | None) -> RunRecord:
        session = self._started()
        session.drive(LocalBackend(session.file, 1), session.runs(), pause_after=pause_after)
        if (run := self.record()).state not in (State.PAUSED, State.DONE, State.DIVERGED):
            raise Damaged(f"The run's state is {run.state}: {run.error}")
        return run

    def interrupt(self) -> None:
        self._interrupted = True
        if self._session is not None:
            self._session.signals.number, self._session.signals.at_once = signal.SIGTERM, True

    def close(self) -> None:
        self._stack.close()
