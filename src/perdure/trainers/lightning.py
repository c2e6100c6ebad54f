"""Lightning's Trainer, under both of its package names. All use of its private API is here.

All of its loops' state is in attributes, so a resume needs none of Lightning's own restarting. It lets the first epoch
begin, and then puts back the counters of another.
"""
# ruff: noqa: SLF001

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from perdure.trainers.driver import UNKNOWN_STEPS, Driver, Stop, refuse
from perdure.trainers.loaders import check_loader, has_persistent_workers
from perdure.trainers.origins import LeftAlone
from perdure.trainers.state import Parts
from perdure.training.state.weights import MODEL
from perdure.training.stream import draws

_LEFT_ALONE = LeftAlone(
    packages=tuple(
        f"{package}.{module}"
        for packages, modules in (
            (("lightning.fabric", "lightning_fabric"), ("loggers", "plugins.environments", "plugins.io")),
            (("lightning.pytorch", "pytorch_lightning"), ("callbacks.progress", "loops.fetchers", "profilers")),
        )
        for package in packages
        for module in modules
    ),
    classes=(
        *("CombinedLoader", "LightningOptimizer", "ThroughputMonitor", "Timer", "WarningCache", "_ResultCollection"),
        *("_CheckpointConnector", "_SignalConnector", "_ModuleMode"),
    ),
    attributes={
        "Trainer": (
            *("_default_root_dir", "_last_val_time", "_loggers", "_train_start_time", "state"),
            *("predict_loop", "test_loop", "validate_loop"),
        ),
        # By default each start has a folder of its own, and a fork must never delete its parent's files.
        "ModelCheckpoint": ("_last_time_checked", "dirpath"),
        # Lightning's own copy of a loader's arguments.
        "DataLoader": ("__dataset", "__pl_attrs_record", "__pl_saved_args", "__pl_saved_kwargs"),
        "_Loop": ("_data_fetcher",),
    },
)
#: What `self.log` keeps of a metric between steps.
_SUMS = ("value", "cumulated_batch_size", "has_reset", "_computed", "_forward_cache", "_update_count")
_NO_CKPT_PATH = (
    "Remove ckpt_path: Perdure resumes from its own checkpoints. To start from weights, use load_from_checkpoint"
)

Original = Callable[..., Any]


class Fit(Driver):
    def train(self, *arguments: Any, **keywords: Any) -> Any:
        trainer = self.trainer
        self._check(inspect.signature(trainer.fit).bind(*arguments, **keywords).arguments)
        self._loops = loops = trainer.fit_loop.epoch_loop
        #: How many of Lightning's steps had been taken at the last boundary.
        self._stepped = 0
        # Lightning would leave in mid-step on SIGTERM, and requeue a Slurm job with a checkpoint of its own.
        self.patch(trainer._signal_connector, "register_signal_handlers", lambda original: None)
        # Callbacks such as LearningRateMonitor go straight to the loggers, if there are any.
        self.patch([*trainer.loggers, trainer._logger_connector][0], "log_metrics", self._log)
        self.patch(trainer.fit_loop, "run", self._run_epochs)
        self.patch(self._module("loops.fit_loop"), "_select_data_fetcher", self._select_fetcher)
        self.patch(loops, "on_run_start", self._maybe_open)
        self.patch(loops, "advance", lambda original, fetcher: original(_Fetcher(fetcher, self._next_batch)))
        return self.drive(lambda: trainer.fit(*arguments, **keywords))

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")

    def _check(self, given: Mapping[str, Any]) -> None:
        trainer = self.trainer
        if not isinstance(trainer.strategy, self._module("strategies").SingleDeviceStrategy):
            what = f"Lightning's {type(trainer.strategy).__name__}"
            refuse(
                what, 'Use Trainer(devices=1), or write the loop with run.steps and set "processes" under [resources]'
            )
        if given.get("ckpt_path") is not None:
            refuse("a Lightning checkpoint", _NO_CKPT_PATH)
        if trainer.reload_dataloaders_every_n_epochs:
            what = "reload_dataloaders_every_n_epochs"
            refuse(what, "Keep one loader, and change its dataset in on_train_epoch_start")
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            refuse("a val_check_interval that is a time", "Set it to a number of batches")
        self._check_callbacks()

    def _check_callbacks(self) -> None:
        kinds = self._module("callbacks")
        for callback in self.trainer.callbacks:
            if isinstance(callback, kinds.Timer) and callback._duration is not None:
                refuse("max_time, since the clock would decide the result", "Use max_steps or max_epochs")
            if isinstance(callback, kinds.BatchSizeFinder | kinds.LearningRateFinder):
                refuse(
                    f"a {type(callback).__name__}, which trains by itself",
                    "Run it separately first, and pass in the value that it finds",
                )

    def _log(self, original: Original, metrics: Mapping[str, Any], *arguments: Any, **keywords: Any) -> Any:
        if metrics and not self.trainer.sanity_checking:
            self.log({"epoch": self.trainer.current_epoch, **metrics})
        return original(metrics, *arguments, **keywords)

    def _run_epochs(self, original: Original) -> None:
        self._check_callbacks()  # The module may have added some.
        try:
            original()
        except Stop:
            if not self.has_returned:
                self.trainer.fit_loop.on_run_end()
            elif bar := self.trainer.progress_bar_callback:
                bar.on_train_end(self.trainer, self.trainer.lightning_module)

    def _select_fetcher(self, original: Original, *arguments: Any) -> Any:
        """Lightning makes the first epoch's iterator right after this."""
        fetcher = original(*arguments)
        if isinstance(fetcher, self._module("loops.fetchers")._DataLoaderIterDataFetcher):
            refuse("a training_step that takes a dataloader_iter", "Make it take a batch instead")
        self.open_epoch()
        return fetcher

    def _maybe_open(self, original: Original, fetcher: Any) -> None:
        if self.trainer.current_epoch > 0:
            self.open_epoch()
        original(fetcher)

    def _next_batch(self, fetcher: Any) -> Any:
        if self.state is None:
            self._begin()
            self._stepped = self._loops._batches_that_stepped
            if self.batch is not None:
                batch, self.batch = self.batch, None
                return batch
        batch = self.fetch(fetcher.__next__)
        if self._stepped != self._loops._batches_that_stepped:
            self._stepped = self._loops._batches_that_stepped
            self.boundary(batch)
        return batch

    def _begin(self) -> None:
        trainer, validation = self.trainer, self._loops.val_loop
        if trainer.ckpt_path is not None:
            refuse(f"the checkpoint {trainer.ckpt_path}, which Lightning has loaded", "Move or delete that file")
        if trainer.enable_validation and validation._combined_loader is None:
            self._set_up_validation()
        for loader in (*trainer.fit_loop._combined_loader.flattened, *self._validation_loaders()):
            check_loader(loader)
        self._fixed = self._not_to_be_replaced()
        trained = {MODEL: trainer.lightning_module} | _numbered("optimizer", trainer.optimizers)
        trained |= _numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs])
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            trained["scaler"] = scaler
        data = _numbered("train_loader", trainer.fit_loop._combined_loader.flattened)
        data |= _numbered("val_loader", self._validation_loaders()) | {"datamodule": trainer.datamodule}
        self.begin(Parts(trainer, trained, data, _LEFT_ALONE), self._total())

    def _set_up_validation(self) -> None:
        """Lightning would leave this until the first validation, and a resume needs the loaders before that."""
        before, self.trainer.validating = draws.places(), True
        self._loops.val_loop.setup_data()
        self.trainer.training = True
        if draws.places() != before:
            refuse("a val_dataloader() that draws random numbers", "Draw them in setup(), or from a separate generator")

    def _validation_loaders(self) -> list[Any]:
        return list(getattr(self._loops.val_loop._combined_loader, "flattened", []))

    def _total(self) -> float:
        trainer = self.trainer
        if trainer.num_training_batches == float("inf") and trainer.max_steps == -1:
            return UNKNOWN_STEPS
        return float(trainer.estimated_stepping_batches)

    def _not_to_be_replaced(self) -> list[Any]:
        return [
            *self.trainer.optimizers,
            *self.trainer.fit_loop._combined_loader.flattened,
            *self._validation_loaders(),
        ]

    def notes(self) -> dict[str, Any]:
        if list(map(id, self._not_to_be_replaced())) != list(map(id, self._fixed)):
            refuse("optimizers or loaders that are replaced during training", "Change the existing ones in place")
        return {
            "sums": [_sums_in(loop._results) for loop in (self._loops, self._loops.val_loop)],
            "started": [
                has_persistent_workers(each) and bool(each._iterator is not None) for each in self._validation_loaders()
            ],
        }

    def read_notes(self, notes: dict[str, Any]) -> None:
        for loop, sums in zip((self._loops, self._loops.val_loop), notes["sums"], strict=True):
            loop._results.clear()
            loop._results.update({key: self._metric(**each) for key, each in sums.items()})
        for loader, has_started in zip(self._validation_loaders(), notes["started"], strict=True):
            if has_started and loader._iterator is None:
                iter(loader)  # Persistent workers draw their seed in their first pass alone.

    def _metric(self, meta: dict[str, Any], sync: dict[str, Any], is_tensor: bool, sums: dict[str, Any]) -> Any:
        result = self._module("trainer.connectors.logger_connector.result")
        about = result._Metadata(**meta)
        about.sync = result._Sync(fn=self.trainer.strategy.reduce, **sync)
        metric = result._ResultMetric(about, is_tensor)
        vars(metric).update(sums)
        return metric

    def make_iterator(self, *, is_first: bool) -> None:
        trainer = self.trainer
        if is_first:
            trainer.fit_loop._combined_loader.reset()
        elif bar := trainer.progress_bar_callback:
            with draws.generators_kept():
                bar.on_train_epoch_start(trainer, trainer.lightning_module)
        iter(trainer.fit_loop._data_fetcher)

    def fetch_again(self, is_last: bool) -> Any:
        return next(self.trainer.fit_loop._data_fetcher)


class _Fetcher:
    """All that `advance` asks of a fetcher."""

    def __init__(self, fetcher: Any, next_batch: Callable[[Any], Any]) -> None:
        self._fetcher = fetcher
        self._next_batch = next_batch

    def __next__(self) -> Any:
        return self._next_batch(self._fetcher)

    @property
    def done(self) -> bool:
        return bool(self._fetcher.done)


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}_{number}" if len(values) > 1 else name: value for number, value in enumerate(values)}


def _sums_in(results: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key, metric in results.items():
        meta = {field.name: getattr(metric.meta, field.name) for field in dataclasses.fields(metric.meta)}
        sync = meta.pop("_sync")
        found[key] = {
            "meta": meta | {"reduce_fx": meta["reduce_fx"].__name__},
            "sync": {name: getattr(sync, name) for name in ("_should", "_op", "_group", "rank_zero_only")},
            "is_tensor": metric.is_tensor,
            "sums": {name: vars(metric)[name] for name in _SUMS if name in vars(metric)},
        }
    return found
