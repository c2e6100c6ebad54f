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
from perdure.training.loop import Loop, Phase, Steps

ConfigT = TypeVar("ConfigT")


class Run(Generic[ConfigT]):
    """One run of a campaign. Annotate the function's argument as `Run[Config]` to name its config's dataclass."""

    def __init__(
        self, identity: Identity, device: torch.device, folder: Path, loop: Loop, parent: RunFolder | None = None
    ) -> None:
        self._describe(identity, device, folder, parent, loop.step)
        self._loop = loop
        self._saver = loop.saver

    def _describe(
        self, identity: Identity, device: torch.device, folder: Path, parent: RunFolder | None = None, step: int = 0
    ) -> None:
        """`step` is that from which this attempt goes on."""
        self._parent = parent
        #: In a fork, the last step that it shares with the run that it has branched off from. Otherwise None.
        self.forked_at = identity.last_fork(step)
        self.seed = identity.seed
        #: The fold's number, and how many there are. Both are None in a campaign without folds.
        self.fold = identity.fold
        self.folds = identity.folds
        self.device = device
        #: For the function's own files. All attempts of the run share it.
        self.folder = folder
        #: This process's number, and how many the run has: see `processes` under [resources].
        self.rank, self.world_size = place()

    @property
    def parent(self) -> "perdure.RunRecord | None":
        """In an experiment with `after`: the record of the run that this one comes after."""
        if self._parent is None:
            return None
        return perdure.load(self._parent.campaign, all=True)[self._parent.spec().id]

    @property
    def config(self) -> ConfigT:
        """Steering replaces it between steps, so read steerable values from here at every step."""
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
        """Restore `state` and the global generators, then yield the steps still to do, from 1 to `n`.

        Pass everything that one step leaves for the next: anything with `state_dict` and `load_state_dict`, a
        random generator, a tensor, an array, a dict or list, or a plain Python object. Whatever else the loop carries
        gets a warning, unless `ignore` has its name, as in `ignore=("cache", "model.last_output")`. Snapshots hold
        the state named `model`, and those named in `snapshot`.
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
        """Add numbers and one-element tensors to this step's row.

        A function that does not use `run.steps` may number its rows with `step=`.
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
        """Like `log`, for times, rates and memory. They cannot be exact, so they are kept in rows of their own."""
        loop, log = self._loop, self._saver.log
        log.calls += 1
        log.system.add(values if mapping is None else _joined(mapping, values))
        if loop.phase is Phase.SETUP:
            log.system.close_row(loop.step or log.numbering.step)
            log.system.flush()

    def log_media(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Add images, text and histograms to this step, by name. `step=` is as for `log`.

        A str is text. A Pillow image, a Matplotlib figure, or an array or tensor of shape HW, CHW, HWC or NCHW is an
        image. An array or tensor of one dimension, or a list of numbers, is a histogram.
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
        """The weights at the end of the step that logged the best value of the campaign's goal so far, if any."""
        best = self._saver.snapshots.best
        key = best["snapshot"] if best else None
        self._share("best", key)
        return None if key is None else self._saver.snapshots.read(key)

    def pin(self, name: str) -> None:
        """Keep a snapshot of this moment under a name, in place of any that had the name."""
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
        return self._saver.snapshots.read(pinned_key(self._saver.snapshots.pins, name))

    def release(self, name: str) -> None:
        pinned_key(self._saver.snapshots.pins, name)
        del self._saver.snapshots.pins[name]

    @property
    def pins(self) -> list[str]:
        """The names that are pinned, oldest first."""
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
