"""The Hugging Face Trainer and its subclasses. All use of its private API is here.

A resume lets the first epoch begin, and then has `_run_epoch` run another, from the middle.
"""

import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from perdure.config.fingerprints import sampled_fingerprint
from perdure.trainers.driver import Driver, Stop, refuse
from perdure.trainers.loaders import check_loader, has_persistent_workers
from perdure.trainers.origins import LeftAlone
from perdure.trainers.state import Parts
from perdure.training.state.weights import MODEL

_LEFT_ALONE = LeftAlone(
    packages=(
        "accelerate.accelerator",
        "accelerate.optimizer",
        "accelerate.state",
        "transformers.integrations.integration_utils",
    ),
    classes=("NotebookProgressCallback", "ProgressCallback", "TrainerMemoryTracker"),
    attributes={
        "CallbackHandler": ("eval_dataloader",),
        # These depend on how the process hashes text.
        "GenerationConfig": ("_original_object_hash",),
        "RemoveColumnsCollator": ("signature_columns",),
        "Trainer": ("_signature_columns",),
        "TrainerState": ("log_history",),  # It is in the notes, since it has times even before the first step.
        "TrainingArguments": (
            *("disable_tqdm", "distributed_state", "hub_token", "ignore_data_skip", "logging_dir", "output_dir"),
            *("report_to", "run_name"),
        ),
    },
)

Original = Callable[..., Any]


class Fit(Driver):
    #: The gradient's norm and the learning rate of this epoch's last step.
    _last_step: tuple[Any, Any]

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        trainer = self.trainer
        given = inspect.signature(trainer.train).bind(*arguments, **keywords).arguments
        self._check({"resume_from_checkpoint": next(iter(arguments), None), **given, **keywords})
        #: The epoch's number, and how many batches the last fetch asked for.
        self._number, self._asked = -1, 0
        self._iterator: Iterator[Any] = iter(())
        self._skips = trainer.args.ignore_data_skip
        #: The Trainer's best checkpoint, and the fingerprints of its weights when it was first seen.
        self._best: list[Any] = [None, []]
        self.patch(trainer, "_load_best_model", self._load_best)
        self.patch(trainer, "_run_epoch", self._run_epoch)
        self.patch(trainer, "get_batch_samples", self._next_batches)
        self.patch(trainer, "_maybe_log_save_evaluate", self._after_step)
        self.patch(trainer.callback_handler, "on_log", self._log)
        self.patch(trainer.callback_handler, "on_step_begin", self._check_step)
        # The Trainer's own way to resume an epoch is used only for its count of batches.
        self.patch(trainer, "_load_rng_state", lambda original, checkpoint: None)
        skipper = (trainer, "get_resumed_dataloader")
        if not hasattr(*skipper):
            skipper = (sys.modules["transformers.trainer"], "skip_first_batches")
        self.patch(*skipper, lambda original, loader, batches: loader)
        return self.drive(lambda: trainer.train(*arguments, **keywords))

    def _check(self, given: Mapping[str, Any]) -> None:
        trainer, settings = self.trainer, self.trainer.args
        if settings.world_size > 1 or settings.n_gpu > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            fix = (
                'Choose one GPU with CUDA_VISIBLE_DEVICES, or write the loop with run.steps and set "processes" under '
                "[resources]"
            )
            refuse("several GPUs or ranks, DeepSpeed or FSDP", fix)
        if given["resume_from_checkpoint"]:
            fix = "Remove it: Perdure resumes from its own checkpoints. To start from weights, use from_pretrained"
            refuse("resume_from_checkpoint", fix)
        if given.get("trial") is not None:
            refuse("a trial of hyperparameter_search", "Use a campaign's [search]")
        for name in ("auto_find_batch_size", "dataloader_persistent_workers", "enable_jit_checkpoint"):
            if getattr(settings, name, False):
                refuse(name, "Set it to False")

    def _log(self, original: Original, settings: Any, state: Any, control: Any, logs: Any, **more: Any) -> Any:
        self.log(logs)
        return original(settings, state, control, logs, **more)

    def _after_step(self, original: Original, loss: Any, norm: Any, *arguments: Any, learning_rate: Any = None) -> Any:
        """An epoch's end logs its last step's values. In older versions a resumed epoch may have no further step."""
        if learning_rate is not None:
            self._last_step = norm, learning_rate
        return original(loss, self._last_step[0], *arguments, learning_rate=self._last_step[1])

    def _check_step(self, original: Original, *arguments: Any, **keywords: Any) -> Any:
        if self.step != self.trainer.state.global_step + 1:
            what = f"a {type(self.trainer).__name__}, which has its own training loop"
            refuse(what, "Use perdure.loop in that loop")
        return original(*arguments, **keywords)

    def _run_epoch(self, original: Original, *, train_dataloader: Any, **given: Any) -> None:
        trainer, self._loader = self.trainer, train_dataloader
        self._number += 1
        self._last_step = None, None
        try:
            if self.state is None:
                self._begin()
            if self.batch is None:
                loader = _Loader(train_dataloader, self._open)
            else:
                loader = _Loader(None, lambda: self._iterator)
                done = (self.epoch.fetches - 1) * trainer.args.gradient_accumulation_steps
                given |= {"resume_from_checkpoint": "", "epochs_trained": self._number}
                given["steps_trained_in_current_epoch"], trainer.args.ignore_data_skip = done, False
            original(train_dataloader=loader, **given | {"epoch": self._number})
        except Stop:
            if self.has_returned:
                self._close_bars()
                raise
            trainer.control.should_training_stop = True
        if self._number + 1 >= trainer.state.num_train_epochs:
            trainer.control.should_training_stop = True  # After a resume, the Trainer's own count is behind.

    def _best_now(self) -> list[Any]:
        folder = self.trainer.state.best_model_checkpoint
        files = sorted(Path(folder).glob("*model*")) if folder else []
        return [folder, [sampled_fingerprint(file) for file in files if file.is_file()]]

    def _load_best(self, original: Original) -> Any:
        now = self._best_now()
        if now[0] == self._best[0] and now != self._best and self._loop is not None:
            text = (
                f"the Trainer's best checkpoint, {now[0]}, has been replaced or deleted, so different weights were "
                "loaded at the end"
            )
            self._loop.exactness.findings.add(f"{text}. Give each run its own output_dir", differs=True)
        return original()

    def _close_bars(self) -> None:
        trainer = self.trainer
        for callback in trainer.callback_handler.callbacks:
            if type(callback).__name__ == "ProgressCallback":
                callback.on_train_end(trainer.args, trainer.state, trainer.control)

    def _begin(self) -> None:
        trainer = self.trainer
        if has_persistent_workers(self._loader):
            refuse("persistent loader workers in the Hugging Face Trainer", "Set persistent_workers=False")
        check_loader(self._loader)
        self._optimizer = trainer.optimizer
        trained = {MODEL: trainer.model, "optimizer": trainer.optimizer.optimizer, "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler is not None:
            trained["scaler"] = trainer.accelerator.scaler
        data = {name: getattr(trainer, name) for name in ("train_dataset", "eval_dataset", "data_collator")}
        parts = Parts(trainer, trained, data | {"train_loader": self._loader}, _LEFT_ALONE, seeds=not _script_seeds())
        self.begin(parts, trainer.state.max_steps)

    def _open(self) -> Iterator[Any]:
        self.open_epoch()
        self.make_iterator(is_first=False)
        return self._iterator

    def _next_batches(self, original: Original, iterator: Iterator[Any], count: int, device: Any) -> Any:
        if self.batch is not None:
            batches, self.batch, self.trainer.args.ignore_data_skip = self.batch, None, self._skips
            return batches
        self._asked = count
        batches = self.fetch(lambda: original(iterator, count, device))
        if batches[0] and self.trainer.state.global_step == self.step:
            self.boundary(batches)
        return batches

    def notes(self) -> dict[str, Any]:
        if self.trainer.optimizer is not self._optimizer:
            refuse("an optimizer that is replaced during training", "Create it before training starts")
        if self.trainer.args.load_best_model_at_end and self.trainer.state.best_model_checkpoint != self._best[0]:
            self._best = self._best_now()
        return {
            "best": self._best,
            "epoch": self._number,
            "asked": self._asked,
            "last": self._last_step,
            "history": self.trainer.state.log_history,
        }

    def read_notes(self, notes: dict[str, Any]) -> None:
        self._number, self._asked, self._last_step = notes["epoch"], notes["asked"], notes["last"]
        self._best = notes["best"]
        self.trainer.state.log_history[:] = notes["history"]

    def make_iterator(self, *, is_first: bool) -> None:
        self._iterator = iter(self._loader)

    def fetch_again(self, is_last: bool) -> Any:
        trainer = self.trainer
        if is_last:
            return type(trainer).get_batch_samples(trainer, self._iterator, self._asked, trainer.args.device)
        return list(itertools.islice(self._iterator, trainer.args.gradient_accumulation_steps))


def _script_seeds() -> bool:
    """The Trainer seeds torch too, but only once the model has been made."""
    source = "".join(linecache.getlines(getattr(sys.modules["__main__"], "__file__", "")))
    return bool(re.search(r"^[^#\n]*(\bset_seed|torch\.manual_seed|seed_everything|full_determinism)\(", source, re.M))


class _Loader:
    """The loader that `_run_epoch` is given. That of a resumed epoch has no `set_epoch` to be called again."""

    def __init__(self, loader: Any, make_iterator: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._make_iterator = make_iterator

    def __iter__(self) -> Iterator[Any]:
        return self._make_iterator()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
