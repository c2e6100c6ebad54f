"""One episode of the tuning environment, whatever protocol carries it."""

import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from perdure.agent import scoring
from perdure.agent.scoring import Epoch
from perdure.agent.tasks import MAX_ACTIONS, MAX_EPOCHS_PER_CALL, TuningTask
from perdure.agent.toolbox import CALL_SECONDS, Tool, tool_named
from perdure.agent.training import EpisodeTraining, Setup
from perdure.errors import BadInput
from perdure.store import files
from perdure.store.records import State

Answer = dict[str, Any]

#: The recipe's steerable fields. They are repeated here because the tools are listed before any recipe is loaded.
SETTINGS: dict[str, dict[str, Any]] = {
    "optimizer": {"type": "string", "enum": ["adam", "adamw", "sgd"]},
    "learning_rate": {"type": "number", "minimum": 0, "maximum": 100},
    "batch_size": {"type": "integer", "minimum": 1, "maximum": 65_536},
    "weight_decay": {"type": "number", "minimum": 0, "maximum": 10},
    "dropout": {"type": "number", "minimum": 0, "maximum": 0.95},
    "lr_schedule": {"type": "string", "enum": ["constant", "step", "cosine", "warmup_cosine"]},
    "warmup_epochs": {"type": "integer", "minimum": 0},
    "augmentation": {"type": "boolean"},
    "augmentation_strength": {"type": "number", "minimum": 0, "maximum": 1},
}
STATUS = "get_training_status"
TOOLS = (
    Tool(
        "configure_training",
        "Change any settings, from the next epoch on. What was learned is kept. The defaults are adam at 0.001, "
        "batches of 64, a constant schedule, and no weight decay, dropout or augmentation. A schedule spans the "
        "whole epoch budget, and scales the learning rate.",
        SETTINGS,
    ),
    Tool(
        "run_epochs",
        "Train for some epochs, within the remaining budget.",
        {"num_epochs": {"type": "integer", "minimum": 1, "maximum": MAX_EPOCHS_PER_CALL}},
        ("num_epochs",),
    ),
    Tool("adjust_learning_rate", "Set the learning rate.", {"new_lr": SETTINGS["learning_rate"]}, ("new_lr",)),
    Tool(
        "toggle_augmentation",
        "Turn augmentation on or off, and optionally set its strength.",
        {"enabled": SETTINGS["augmentation"], "strength": SETTINGS["augmentation_strength"]},
        ("enabled",),
    ),
    Tool(STATUS, 'The metrics so far, which every other tool also gives. After a "pending" answer, it waits for free.'),
    Tool("submit_model", "End the episode, and score the best weights on test data."),
)
_PENDING = f"An action is still under way. Call {STATUS} until it answers without pending; that costs no action."


class Episode:
    """Actions are done in order on one thread. A call waits for its action for a while, and never for too long."""

    tools = TOOLS

    def __init__(
        self, setup: Setup, task: TuningTask, seed: int | None = None, *, patience: float = CALL_SECONDS
    ) -> None:
        if seed is not None and (type(seed) is not int or not 0 <= seed < 2**32):
            raise BadInput("A seed must be a whole number from 0 to 4294967295.")
        self.task = task
        self.id = os.urandom(4).hex()
        self.actions: list[dict[str, Any]] = []
        self.done = False
        self._patience = patience
        self._training = EpisodeTraining(setup, task, task.seed if seed is None else seed, self.id)
        self._thread = futures.ThreadPoolExecutor(1, "perdure-episode")
        self._turn = threading.Lock()
        self._owed: futures.Future[Answer] | None = None
        self._epochs: list[Epoch] = []
        self._diverged = False

    @property
    def instructions(self) -> str:
        return self.task.describe()

    def call(self, name: str, arguments: object, waited: float = 0) -> Answer:
        given = tool_named(TOOLS, name).checked(arguments)
        deadline = time.monotonic() + self._patience - waited
        # OpenEnv's HTTP route can bring a session a second call during the first.
        if not self._turn.acquire(blocking=False):
            raise BadInput("Another call is under way. Send one at a time.")
        try:
            if self._owed is not None and name != STATUS:
                raise BadInput(f"{name} was not done. {_PENDING}")
            if self._owed is None:
                work = self._accept(name, given)
                self.actions.append({"tool": name, "arguments": given})
                self._owed = self._thread.submit(self._act, work, name == "submit_model")
            if not futures.wait([self._owed], max(0, deadline - time.monotonic())).done:
                return {"pending": True, "message": _PENDING, "reward": 0.0, "done": False}
            owed, self._owed = self._owed, None
            return owed.result()
        finally:
            self._turn.release()

    def _accept(self, name: str, given: dict[str, Any]) -> Callable[[], float]:
        """The work of an action, which gives its reward. A refusal costs no action."""
        if self.done:
            raise BadInput("The episode is over: the model has been submitted.")
        if name in (STATUS, "submit_model") or (name == "configure_training" and not given):
            return lambda: 0.0
        remaining = self.task.epochs - len(self._epochs)
        if self._diverged or not remaining:
            raise BadInput(f"Training has {'diverged' if self._diverged else 'used its budget'}. Call submit_model.")
        if name == "run_epochs":
            if given["num_epochs"] > remaining:
                raise BadInput(f'"num_epochs" of run_epochs takes 1 to {remaining}, which is the remaining budget.')
            return lambda: self._train(given["num_epochs"])
        names = {"new_lr": "learning_rate", "enabled": "augmentation", "strength": "augmentation_strength"}
        return lambda: self._steer({names.get(key, key): value for key, value in given.items()})

    def _act(self, work: Callable[[], float], submit: bool) -> Answer:
        try:
            reward, ending = work(), {}
            if submit or len(self.actions) == MAX_ACTIONS:
                ending = self._submit()
        except BaseException as error:
            self.done = True
            self._training.close()
            raise BadInput(f"The episode has ended without a score. {error}") from error
        return self.status() | ending | {"reward": reward + ending.get("score", 0), "done": self.done}

    def _steer(self, values: dict[str, Any]) -> float:
        self._training.steer(values)
        return 0.0

    def _train(self, count: int) -> float:
        before, run = self._epochs, self._training.train_to(len(self._epochs) + count)
        names = ("train/loss", "val/loss", "train/accuracy", "val/accuracy")
        self._epochs = [Epoch(*(row[name] for name in names)) for row in run.rows()]
        self._diverged = run.state == State.DIVERGED
        return scoring.step_reward(self.task, before, self._epochs, self._diverged)

    def _submit(self) -> Answer:
        accuracy = (self._training.finish().results or {})["test/accuracy"] if self._epochs else None
        ending = {"score": scoring.score(self.task, self._epochs, accuracy or 0), "test_accuracy": accuracy}
        self.done = True
        self._training.close()
        if self._training.file.exists():
            record = {"task": self.task.name, **ending, "actions": self.actions}
            files.write_json(self._training.file.with_name("episode.json"), record)
        return ending

    @property
    def campaign_file(self) -> str | None:
        """Where its run can be inspected, once there is one."""
        return str(self._training.file) if self._training.file.exists() else None

    def status(self) -> Answer:
        epochs = self._epochs
        latest = vars(epochs[-1]) if epochs else dict.fromkeys(Epoch.__dataclass_fields__)
        return {
            "current_epoch": len(epochs),
            "max_epochs": self.task.epochs,
            "remaining_budget": self.task.epochs - len(epochs),
            "remaining_actions": MAX_ACTIONS - len(self.actions),
            **latest,
            "best_val_accuracy": scoring.best_accuracy(epochs),
            "best_val_epoch": scoring.best_epoch(epochs),
            "loss_history_last_10": [epoch.train_loss for epoch in epochs[-10:]],
            "val_loss_history_last_10": [epoch.val_loss for epoch in epochs[-10:]],
            "is_diverged": self._diverged,
            "convergence_signal": scoring.convergence_signal(epochs, self._diverged),
        }

    def close(self) -> None:
        """End its processes, even in mid-epoch. Its run stays on disk."""
        self._training.interrupt()
        self._thread.shutdown()
        self._training.close()
