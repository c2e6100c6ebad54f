"""What a training function is given."""

import numbers
import typing
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

import perdure
from perdure.config.identity import Identity
from perdure.errors import BadInput
from perdure.store.layout import RunFolder
from perdure.store.media import MAX_STEP
from perdure.training.checkpoint.snapshots import Snapshot, pinned_key
from perdure.training.checks import LISTED
from perdure.training.distributed import place
from perdure.training.found.state import FoundState
from perdure.training.loop import Loop, Phase
from perdure.training.steps import Steps

ConfigT = TypeVar("ConfigT")


class Run(Generic[ConfigT]):
    """The object that Perdure passes to your training function. It has the run's settings, its loop and its logging.

    Annotate the argument as `perdure.Run[Config]`, where `Config` is your dataclass or pydantic model, and Perdure
    validates every run's values against that class before it trains anything. You never create a `Run` yourself.
    """

    def __init__(
        self, identity: Identity, device: torch.device, folder: Path, loop: Loop, parent: RunFolder | None = None
    ) -> None:
        self._describe(identity, device, folder, parent, loop.step)
        self._loop = loop
        self._saver = loop.saver

    def _describe(
        self, identity: Identity, device: torch.device, folder: Path, parent: RunFolder | None = None, step: int = 0
    ) -> None:
        """Set the public attributes. `step` is the step from which this attempt resumes."""
        self._parent = parent
        #: In a fork, the last step that the run shares with its parent. Otherwise `None`.
        self.forked_at = identity.last_fork(step)
        #: The run's seed. Python's, NumPy's and torch's global generators have already been seeded with it.
        self.seed = identity.seed
        #: The number of the run's fold, from 0. `None` in a campaign without folds.
        self.fold = identity.fold
        #: How many folds there are. `None` in a campaign without folds.
        self.folds = identity.folds
        #: The device to train on: the run's GPU, such as `cuda`, if `gpus` is set under `[resources]`, or else `cpu`.
        self.device = device
        #: The output folder, for your own files. All attempts of the run share it.
        self.folder = folder
        rank, world_size = place()
        #: This process's rank. It is always 0 unless `processes` is set under `[resources]`.
        self.rank = rank
        #: How many processes train this run.
        self.world_size = world_size

    @property
    def parent(self) -> "perdure.RunRecord | None":
        """The record of the parent run, in an experiment that has `after`. Otherwise `None`."""
        if self._parent is None:
            return None
        return perdure.load(self._parent.campaign, all=True)[self._parent.spec().id]

    @property
    def config(self) -> ConfigT:
        """The run's hyperparameters.

        This is an instance of the class in your `Run[Config]` annotation. Without an annotation it is a dict whose keys
        can also be read as attributes. Steering replaces the object between two steps, so read steerable values from
        `run.config` in every step.
        """
        loop = self._loop
        if loop.phase is Phase.LOOP:
            loop.checks.reads_config = True
        return typing.cast(ConfigT, loop.steering.config)

    if not typing.TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """For a function that still takes its argument to be the parsed command line."""
            is_setting = not name.startswith("_") and name != "config" and hasattr(self.config, name)
            hint = f" Did you mean run.config.{name}?" if is_setting else " Its settings are in run.config."
            raise AttributeError(f'A run has no "{name}".{hint}')

    def steps(self, n: int, /, *, snapshot: Sequence[str] = (), ignore: Any = (), **state: Any) -> Steps:
        """Loop over the steps from 1 to `n`, saving checkpoints so that the loop resumes exactly.

        When the loop starts, Perdure restores `state` and the global random generators from the last checkpoint, if
        there is one. Call this method only once in a run.

        - `n`: the total number of steps.
        - `state`: every object that changes during training, as keyword arguments. Name the network `model`. Each value
          is an object with `state_dict` and `load_state_dict`, a random generator, a tensor, an array, a dict, list,
          deque or set, or a plain Python object. Perdure warns about changing objects that you leave out.
        - `snapshot`: the names of other state to include in snapshots along with `model`, as in `snapshot=("ema",)`.
        - `ignore`: a name, or a tuple of names, as in `ignore=("cache", "model.last_output")`. Perdure does not warn
          about these variables, save these attributes, or compare these metrics after a resume.

        Returns an iterable of the step numbers that are still to do. Raises `BadInput` if some of `state` cannot be
        saved or does not fit the checkpoint.
        """
        names = [snapshot] if isinstance(snapshot, str) else list(snapshot)
        ignored, state = split_ignore(ignore, state)
        return self._loop.prepare(_whole(n, "run.steps takes a whole number of steps"), state, names, ignored)

    def _steps_with(self, total: int, state: FoundState) -> Generator[int, None, None]:
        """For `perdure.loop`."""
        return self._loop.prepare_found(total, state)

    def _steps_done(self) -> int:
        return self._loop.completed

    def log(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Log metrics for the current step, as in `run.log(loss=loss)`.

        - `mapping`: a dict of metrics, for names that are not Python identifiers, such as `"val/accuracy"`.
        - `values`: metrics as keyword arguments. Each value is a number or a one-element tensor.

        A function that does not use `run.steps` can number its rows by passing `step=`. Raises `BadInput` for a value
        that is not a single number, and for a metric named `run`.
        """
        loop, log = self._loop, self._saver.log
        log.calls += 1
        if mapping is not None:
            values = _joined(mapping, values)
        step = _whole(values.pop("step"), '"step" must be a whole number') if "step" in values else None
        if loop.phase is Phase.SETUP:
            log.add_before_loop(values, step)
        elif loop.checks.listed:
            raise BadInput(f"{LISTED}.")
        elif step is None or step == loop.step:
            log.exact.add(values)
        else:
            raise BadInput(f"log was given step={step} in step {loop.step}. Remove step=: the loop numbers its rows.")

    def log_system(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Log measurements that differ from one attempt to the next, such as times, throughput and memory use.

        It takes the same `mapping` and `values` as `log`. The values are stored in separate system rows, which are not
        compared after a resume.
        """
        loop, log = self._loop, self._saver.log
        log.calls += 1
        log.system.add(values if mapping is None else _joined(mapping, values))
        if loop.phase is Phase.SETUP:
            log.system.close_row(loop.step or log.numbering.step)
            log.system.flush()

    def log_media(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Log images, text and histograms for the current step.

        - `mapping`: a dict of media, for names that are not Python identifiers, such as `"val/samples"`.
        - `values`: media as keyword arguments. `step=` works as it does for `log`.

        A `str` becomes text. A Pillow image, a Matplotlib figure, or an array or tensor of shape HW, CHW, HWC, NCHW or
        NHWC becomes an image. A one-dimensional array or tensor, or a list of numbers, becomes a histogram. Raises
        `BadInput` for any other value, and for media over the size limits.
        """
        loop, log = self._loop, self._saver.log
        log.calls += 1
        if mapping is not None:
            values = _joined(mapping, values)
        step = _whole(values.pop("step"), '"step" must be a whole number') if "step" in values else None
        if step is not None and step >= MAX_STEP:
            raise BadInput(f'"step" must be below {MAX_STEP:,}, not {step!r:.80}.')
        if loop.phase is Phase.SETUP:
            log.add_media_before_loop(values, step)
        elif loop.checks.listed:
            raise BadInput(f"{LISTED}.")
        elif step is None or step == loop.step:
            log.media.add(values)
        else:
            raise BadInput(
                f"log_media was given step={step} in step {loop.step}. Remove step=: the loop numbers its media."
            )

    def best(self) -> Snapshot | None:
        """Return the snapshot with the best value of the campaign's goal so far, or `None` if there is none.

        The snapshot has the weights from the end of the step that logged that value.
        """
        best = self._saver.snapshots.best
        key = best["snapshot"] if best else None
        self._share("best", key)
        return None if key is None else self._saver.snapshots.read(key)

    def pin(self, name: str) -> None:
        """Take a snapshot of the weights now, and keep it under `name`. It replaces any earlier pin of that name.

        Raises `BadInput` if it is called outside the loop.
        """
        self._require_loop("pin")
        if not isinstance(name, str):
            raise BadInput(f"run.pin takes a name as text, not {name!r:.80}.")
        self._saver.snapshots.pin(name, self._loop.step)
        self._share("pin", self._saver.snapshots.pins[name], name=name)

    def _share(self, what: str, key: str | None, **details: str) -> None:
        """The other ranks read rank 0's snapshots from the disk."""
        if self._loop.followers.links:
            self._saver.snapshots.write_now(key)
            self._loop.followers.tell(what, key=key, **details)

    def pinned(self, name: str) -> Snapshot:
        """Return the snapshot that is pinned as `name`. Raises `KeyError` if there is none."""
        return self._saver.snapshots.read(pinned_key(self._saver.snapshots.pins, name))

    def release(self, name: str) -> None:
        """Remove the pin `name`, so that its snapshot can be deleted. Raises `KeyError` if there is no such pin."""
        pinned_key(self._saver.snapshots.pins, name)
        del self._saver.snapshots.pins[name]

    @property
    def pins(self) -> list[str]:
        """The names of the pinned snapshots, oldest first."""
        return list(self._saver.snapshots.pins)

    def _require_loop(self, method: str) -> None:
        if self._loop.phase is not Phase.LOOP:
            raise BadInput(f"run.{method} can only be called inside the loop over run.steps.")


def split_ignore(ignore: Any, state: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The names to ignore, and the state. State may itself be called "ignore", so a list or a set is both."""
    if isinstance(ignore, str):
        return [ignore], state
    has_names = isinstance(ignore, tuple | list | set | frozenset) and all(isinstance(name, str) for name in ignore)
    is_state = not (has_names and isinstance(ignore, tuple | frozenset))
    return sorted(ignore) if has_names else [], state | {"ignore": ignore} if is_state else state


def _whole(value: Any, rule: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise BadInput(f"{rule} (0 or more), not {value!r:.80}.")
    return int(value)


def _joined(mapping: Mapping[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise BadInput(
            f"Log values by name, as in run.log(loss=loss), or in a dict, not as a {type(mapping).__name__}."
        )
    return {**mapping, **values}
