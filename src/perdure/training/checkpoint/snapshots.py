"""Copies of a run's weights, which stay for as long as something needs them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from perdure.config.goal import Goal
from perdure.errors import BadInput, Damaged
from perdure.formatting import listing, suggest
from perdure.store.checkpoint_header import read_about
from perdure.store.history import History
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.training.checkpoint.file import Saved, read_saved
from perdure.training.checkpoint.ranks import Followers
from perdure.training.checkpoint.whole import WholeDecoder
from perdure.training.checkpoint.writer import CheckpointWriter, Taken
from perdure.training.state.codec import SHARDED
from perdure.training.state.fsdp import is_fsdp1
from perdure.training.state.weights import MODEL, PLAIN_WEIGHTS, pack

#: Most snapshots are replaced before any checkpoint names them, so this many wait in memory for the next one.
MAX_UNWRITTEN = 3


ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class Snapshot:
    """A copy of a run's weights at one step, on the CPU. `Run.best` and `Run.pinned` return one."""

    #: The step at which the snapshot was taken.
    step: int
    #: The state dicts of `model` and of the objects listed in `run.steps(snapshot=...)`, by name.
    state: dict[str, Any]

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The flat state dict of the state named `model`, ready for `load_state_dict`."""
        return weights_of(self, MODEL)


@dataclass(frozen=True, kw_only=True)
class WindowSnapshot(Snapshot, Generic[ConfigT]):
    """The object that Perdure passes to your evaluator: one snapshot of a run's final window, and how to score it.

    Other state that the run listed in `run.steps(snapshot=...)` is also available as attributes, as in `snapshot.ema`.
    """

    #: The run's config at this step, including any steered values.
    config: ConfigT = field(repr=False)
    #: The number of the run's fold, from 0. `None` in a campaign without folds.
    fold: int | None
    #: How many folds there are. `None` in a campaign without folds.
    folds: int | None
    #: The seed that the run was trained with. `None` for a checkpoint that another trainer wrote.
    run_seed: int | None
    #: How many episodes, or repeated measurements, to evaluate. It is the same for every snapshot of every run.
    episodes: int
    #: The seed of the evaluation. It is the same for every snapshot of every run.
    seed: int
    #: The device to evaluate on.
    device: torch.device
    #: The snapshot's file.
    path: Path

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The flat state dict of the state named `model`, ready for `load_state_dict`.

        Raises `BadInput` for a checkpoint that another trainer wrote. Load such a file yourself, from `path`.
        """
        if self.run_seed is None:
            raise BadInput("Perdure does not open another trainer's checkpoint. Load it yourself, from snapshot.path.")
        return super().weights

    def __getattr__(self, name: str) -> Any:
        """The other state that the snapshot holds, by its name."""
        try:
            return vars(self)["state"][name]
        except KeyError:
            raise AttributeError(f'A snapshot has no "{name}".') from None


def weights_of(snapshot: Snapshot, name: str) -> dict[str, torch.Tensor]:
    if name not in snapshot.state:
        held = listing(name for name in snapshot.state if name.isidentifier())
        raise BadInput(
            f'There is no state named "{name}" in these weights, which have: {held}. The best and the pinned '
            f'snapshots contain only "{MODEL}" and the names listed in run.steps(snapshot=...).'
        )
    if snapshot.state[name] is None:
        raise BadInput(f'"{name}" has no state dict. To read its numbers, list it in snapshot=(...) in run.steps.')
    return _flat(snapshot.state[name], name)


def _flat(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | list | tuple):
        return {name: value}
    if hasattr(value, "_metadata"):
        return value  # type: ignore[return-value]  # A module's own state dict, which loads best as it is.
    flat: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        nested = isinstance(item, dict | list | tuple)
        flat |= {f"{key}.{inner}": leaf for inner, leaf in _flat(item, "").items()} if nested else {str(key): item}
    return flat


def step_of(path: Path) -> int:
    return int(path.name.partition(".")[0].partition("-")[0])


def read_snapshot(path: Path) -> Snapshot:
    return unpack(WholeDecoder(read_saved(path)), step_of(path))


def stored_file(history: History, name: str, *, best: bool, pin: str | None) -> Path:
    """The checkpoint or the snapshot with a run's weights, as of its newest checkpoint."""
    checkpoints = history.checkpoints()
    if not checkpoints:
        raise BadInput(f"{name} has no checkpoint, so it has no weights to read.")
    outcome = history.attempts[-1].outcome()
    if outcome is not None and outcome.state.finished and not checkpoints[-1].final:
        raise Damaged(f"The final checkpoint of {name} is missing. Its newest one is at step {checkpoints[-1].step}.")
    if not best and pin is None:
        return checkpoints[-1].path
    about = read_about(checkpoints[-1].path)
    if pin is not None and pin not in about["pins"]:
        raise BadInput(f'{name} has no snapshot pinned as "{pin}". {suggest(pin, about["pins"])}')
    key = about["pins"][pin] if pin is not None else (about["best"] or {}).get("snapshot")
    if key is None:
        raise BadInput(
            f"{name} has no best weights. To keep them, set a goal, log its metric in the loop, and name the network "
            f'"{MODEL}".'
        )
    return history.snapshot(key)


def read_weights(path: Path, name: str) -> dict[str, torch.Tensor]:
    return weights_of(unpack(WholeDecoder(read_saved(path)), step_of(path), only=name), name)


def pinned_key(pins: Mapping[str, str], name: str) -> str:
    if name not in pins:
        raise KeyError(f'No snapshot is pinned as "{name}". {suggest(name, pins)}')
    return pins[name]


def unpack(decoder: WholeDecoder, step: int, only: str | None = None) -> Snapshot:
    """With `only`, the other names have None: a checkpoint's optimizer is larger than its model."""
    pairs = decoder.tree["pairs"]
    state: dict[str, Any] = {
        name: decoder.build(node) if only in (None, name) or name == PLAIN_WEIGHTS else None for name, node in pairs
    }
    state |= state.pop(PLAIN_WEIGHTS, {})
    return Snapshot(step, state)


def take_snapshot(
    objects: Mapping[str, Any], followers: Followers, path: Path, *, described: bool = False, pin: bool = False
) -> Taken:
    """Copy the weights. Only rank 0's are copied, unless they are sharded."""
    if followers.links and any(map(is_fsdp1, objects.values())):
        raise BadInput(
            "Perdure cannot take snapshots (the best weights, pins and the final window) of a "
            "FullyShardedDataParallel, because its state dict needs all ranks. Use torch.distributed.fsdp.fully_shard "
            "instead."
        )
    own = pack(objects)
    return Taken(own, followers.take("weights", path, described=described, pin=pin) if SHARDED in own.tree else None)


class Snapshots:
    """The best weights and the pins of one run. Which they are is part of every checkpoint."""

    def __init__(
        self,
        run: RunFolder,
        attempt: AttemptFolder,
        writer: CheckpointWriter,
        followers: Followers,
        objects: Mapping[str, Any],
    ) -> None:
        self._run = run
        self._attempt = attempt
        self._followers = followers
        self._writer = writer
        self._objects = dict(objects)
        self._unwritten: dict[str, Taken] = {}
        self._taken = 0
        self.best: dict[str, Any] | None = None
        #: How many scores have been logged since the best.
        self.waited = 0
        self.pins: dict[str, str] = {}

    def update_best(self, goal: Goal, score: float, step: int) -> None:
        if goal.improves(score, self.best["score"] if self.best else None):
            self.best, self.waited = None, 0
            self.best = {"score": score, "step": step, "snapshot": self._take(f"{step:09d}") if self._objects else None}
        else:
            self.waited += 1

    def pin(self, name: str, step: int) -> None:
        if not self._objects:
            raise BadInput(
                f'There is nothing to pin. Pass the network to run.steps as "{MODEL}", or list other state in '
                "snapshot=(...)."
            )
        self.pins.pop(name, None)
        # A pin may be taken in mid-step, so it never shares a key with the state at the step's end.
        self._taken += 1
        self.pins[name] = self._take(f"{step:09d}-{self._taken}", pin=True)

    def write_now(self, key: str | None) -> None:
        if key in self._unwritten:
            self._writer.write_snapshot(key, self._unwritten.pop(key))
        self._writer.wait()

    def _take(self, key: str, *, pin: bool = False) -> str:
        self._forget_unneeded()
        if len(self._unwritten) >= MAX_UNWRITTEN:
            self._writer.wait()
            oldest = next(iter(self._unwritten))
            self._writer.write_snapshot(oldest, self._unwritten.pop(oldest))
        self._unwritten[key] = take_snapshot(self._objects, self._followers, self._attempt.snapshot(key), pin=pin)
        return key

    def read(self, key: str) -> Snapshot:
        if key in self._unwritten and self._unwritten[key].others is None:
            path = self._attempt.snapshot(key)
            return unpack(WholeDecoder(Saved(path, self._unwritten[key].own, {}, 1)), step_of(path))
        self.write_now(key)
        return read_snapshot(History(self._run).snapshot(key))

    def _needed(self) -> list[str]:
        return [*self.pins.values(), *([self.best["snapshot"]] if self.best and self.best["snapshot"] else [])]

    def _forget_unneeded(self) -> None:
        for key in self._unwritten.keys() - self._needed():
            if (others := self._unwritten.pop(key).others) is not None:
                self._followers.drop(others)

    def commit(self) -> dict[str, Any]:
        """Queue the writes that the next checkpoint depends on, and return what it must record."""
        self._forget_unneeded()
        for key, taken in self._unwritten.items():
            self._writer.write_snapshot(key, taken)
        self._unwritten = {}
        record = {"best": self.best, "waited": self.waited, "pins": dict(self.pins), "taken": self._taken}
        return record | {"snapshots": self._needed()}

    def restore(self, about: dict[str, Any]) -> None:
        self.best, self.waited, self.pins, self._taken = about["best"], about["waited"], about["pins"], about["taken"]
