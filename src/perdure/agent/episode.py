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
    "optimizer": {"type": "string", "enum": ["adam", "adamw", "sgd", "muon"]},
    "learning_rate": {"type": "number", "minimum": 0, "maximum": 100},
    "batch_size": {"type": "integer", "minimum": 1, "maximum": 65_536},
    "weight_decay": {"type": "number", "minimum": 0, "maximum": 10},
    "dropout": {"type": "number", "minimum": 0, "maximum": 0.95},
    "lr_schedule": {"type": "string", "enum": ["constant", "step", "cosine", "warmup_cosine"]},
    "warmup_epochs": {"type": "integer", "minimum": 0},
    "augmentation": {"type": "boolean"},
    "augmentation_strength": {"type": "number", "minimum": 0, "maximum": 1},
}
DEFAULTS: dict[str, Any] = {
    "optimizer": "adam",
    "learning_rate": 0.001,
    "batch_size": 64,
    "weight_decay": 0.0,
    "dropout": 0.0,
    "lr_schedule": "constant",
    "warmup_epochs": 5,
    "augmentation": False,
    "augmentation_strength": 0.5,
}
USUAL_EPOCHS = 10
STATUS, SUBMIT = "get_training_status", "submit_model"
TOOLS = (
    Tool(
        "configure_training",
        "Change any settings, from the next epoch on. The model's weights are kept. The defaults are adam with a "
        "learning rate of 0.001, batches of 64, a constant schedule, and no weight decay, dropout or augmentation. "
        "A schedule spans the whole epoch budget, and scales the learning rate.",
        SETTINGS,
    ),
    Tool(
        "run_epochs",
        f"Train for some epochs, within the remaining budget. By default {USUAL_EPOCHS}, or as many as are left.",
        {"num_epochs": {"type": "integer", "minimum": 1, "maximum": MAX_EPOCHS_PER_CALL}},
    ),
    Tool("adjust_learning_rate", "Set the learning rate.", {"new_lr": SETTINGS["learning_rate"]}, ("new_lr",)),
    Tool(
        "toggle_augmentation",
        "Turn augmentation on or off, and optionally set its strength. With no arguments, turns it on at strength 0.5.",
        {"enabled": SETTINGS["augmentation"], "strength": SETTINGS["augmentation_strength"]},
    ),
    Tool(
        STATUS,
        (
            "Get the metrics so far, which every other tool also returns. This costs an action, except after a "
            '"pending" answer: then it waits for the pending action.'
        ),
    ),
    Tool(SUBMIT, "End the episode, and score the best weights on test data."),
)
_PENDING = (
    "An action is still running, and these metrics are from before it. "
    f"Call {STATUS} until the answer is no longer pending. Those calls cost no action."
)


class Episode:
    """Actions are done in order on one thread. A call waits `patience` seconds for its action, and then says so."""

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
        self._config = dict(DEFAULTS)
        self._rate: float = DEFAULTS["learning_rate"]
        self._epoch_seconds: float | None = None
        self._diverged = False
        self._before = self.status()

    @property
    def instructions(self) -> str:
        return self.task.describe()

    def call(self, name: str, arguments: object, waited: float = 0) -> Answer:
        given = tool_named(TOOLS, name).checked(arguments)
        deadline = time.monotonic() + self._patience - waited
        # OpenEnv's HTTP route can bring a session a second call during the first.
        if not self._turn.acquire(blocking=False):
            raise BadInput("Another call is still running. Send one at a time.")
        try:
            carried = 0.0
            # A client that acts again without waiting does not understand "pending", so block until it has its answer.
            unaware = self._owed is not None and name != STATUS
            if self._owed is not None and unaware:
                if self._owed.exception() is not None or (self.done and name == SUBMIT):
                    return self._collect(self._owed)
                carried = self._owed.result()["reward"]
            if self._owed is None or unaware:
                work = self._accept(name, given)  # If it is refused, the earlier answer is still owed.
                self.actions.append({"tool": name, "arguments": given})
                self._before = self.status()
                self._owed = self._thread.submit(self._act, name, work, carried)
            # No call follows a submission, so nothing else could bring its score.
            if unaware or name == SUBMIT or futures.wait([self._owed], max(0, deadline - time.monotonic())).done:
                return self._collect(self._owed)
            waiting = {"pending": True, "message": _PENDING, "status": "pending"}
            return self._before | waiting | {"reward": 0.0, "done": False}
        finally:
            self._turn.release()

    def _collect(self, owed: futures.Future[Answer]) -> Answer:
        self._owed = None
        return owed.result()

    def _accept(self, name: str, given: dict[str, Any]) -> Callable[[], Answer]:
        """The work of an action, which gives what its answer has besides the status. A refusal costs no action."""
        if self.done:
            raise BadInput("The episode is over: the model has been submitted.")
        if name in (STATUS, SUBMIT):
            return dict
        if name == "configure_training" and not given:
            return lambda: {"status": "configured", "metrics": self._metrics()}
        remaining = self.task.epochs - len(self._epochs)
        if self._diverged or not remaining:
            raise BadInput(f"Training has {'diverged' if self._diverged else 'used its budget'}. Call submit_model.")
        if name == "run_epochs":
            if (count := given.get("num_epochs", min(USUAL_EPOCHS, remaining))) > remaining:
                raise BadInput(f'"num_epochs" of run_epochs takes 1 to {remaining}, which is the remaining budget.')
            return lambda: self._train(count)
        if name == "toggle_augmentation" and "enabled" not in given:
            given = {"enabled": True, "strength": DEFAULTS["augmentation_strength"]} | given
        names = {"new_lr": "learning_rate", "enabled": "augmentation", "strength": "augmentation_strength"}
        return lambda: self._steer({names.get(key, key): value for key, value in given.items()})

    def _act(self, name: str, work: Callable[[], Answer], carried: float) -> Answer:
        """`carried` is the reward of an earlier action whose answer nobody asked for."""
        try:
            own = work()
            if name == SUBMIT or len(self.actions) == MAX_ACTIONS:
                own |= self._submit() | {"auto_submitted": name != SUBMIT}
        except BaseException as error:
            self.done = True
            self._training.close()
            raise BadInput(f"The episode has ended without a score. {error}") from error
        reward = carried + own.get("reward", 0.0) + own.get("score", 0.0)
        return self.status() | {"status": "ok"} | own | {"reward": reward, "done": self.done}

    def _steer(self, values: dict[str, Any]) -> Answer:
        self._training.steer(values)
        self._config = self._config | values
        self._rate = values.get("learning_rate", self._rate)
        return {"status": "configured", "metrics": self._metrics()}

    def _train(self, count: int) -> Answer:
        before, run = self._epochs, self._training.train_to(len(self._epochs) + count)
        names, rows = ("train/loss", "val/loss", "train/accuracy", "val/accuracy"), run.metrics()
        self._epochs = [Epoch(*(row[name] for name in names)) for row in rows]
        self._diverged = run.state == State.DIVERGED
        if len(rows) > len(before):
            self._rate = rows[-1]["learning_rate"]
            times = [row["epoch_seconds"] for row in run.rows(system=True) if "epoch_seconds" in row]
            self._epoch_seconds = times[-1] if times else None
        reward = scoring.step_reward(self.task, before, self._epochs, self._diverged)
        return {"reward": reward, "epochs_just_trained": len(rows) - len(before)}

    def _submit(self) -> Answer:
        accuracy = (self._training.finish().results or {})["test/accuracy"] if self._epochs else None
        ending = {"score": scoring.score(self.task, self._epochs, accuracy or 0), "test_accuracy": accuracy}
        self.done = True
        self._training.close()
        if self._training.file.exists():
            record = {"task": self.task.name, **ending, "actions": self.actions}
            files.write_json(self._training.file.with_name("episode.json"), record)
        details = {"val_accuracy": scoring.best_accuracy(self._epochs), "test_accuracy": accuracy}
        grade = {"score": ending["score"], "details": details}
        return ending | {"status": "submitted", "grade": grade, "final_metrics": self._metrics()}

    @property
    def campaign_file(self) -> str | None:
        """Where its run can be inspected, once there is one."""
        return str(self._training.file) if self._training.file.exists() else None

    def status(self) -> Answer:
        settings = {"current_lr": self._rate, "current_config": dict(self._config)}
        return self._metrics() | settings | {"epoch_time_seconds": self._epoch_seconds}

    def _metrics(self) -> Answer:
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
