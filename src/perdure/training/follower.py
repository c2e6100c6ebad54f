"""The run that a rank other than 0 is given: it does as rank 0 says at each boundary, and saves its own state."""

from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from perdure.config.schema import ConfigType
from perdure.errors import BadInput, Interrupted
from perdure.store.history import History
from perdure.store.layout import RunFolder
from perdure.training import device_generators
from perdure.training.checkpoint.file import read_saved
from perdure.training.checkpoint.frozen import Frozen
from perdure.training.checkpoint.ranks import LEFT, PIN_RULE, PartWriter, description
from perdure.training.checkpoint.resume import state_to_restore
from perdure.training.checkpoint.snapshots import Snapshot, pinned_key, read_snapshot
from perdure.training.distributed import Link, Message
from perdure.training.found.state import FoundState
from perdure.training.loop import CALLED_TWICE
from perdure.training.rng import GlobalGenerators, seed_globals
from perdure.training.run import Run, split_ignore
from perdure.training.state import fsdp
from perdure.training.state.codec import SHARDED, Packed
from perdure.training.state.tracked import GENERATORS, TrackedState
from perdure.training.state.weights import PLAIN_WEIGHTS, PlainWeights, is_plain, kept_of, pack
from perdure.training.steps import Steps

_RULE = (
    "All ranks must exit the loop at the same step, and no rank other than 0 may call run.pin or run.best on its own."
)


class FollowerRun(Run[Any]):
    def __init__(
        self, run: RunFolder, device: torch.device, kind: ConfigType, link: Link, parent: RunFolder | None
    ) -> None:
        self._describe(identity := run.spec().identity, device, run.output, parent)
        self._run = run
        self._kind = kind
        self._link = link
        self._state: TrackedState | None = None
        self._packed: Packed | None = None
        self._pins: dict[str, str] = {}
        self._kept: Mapping[str, Any] = {}
        self._writer: PartWriter | None = None
        self.is_in_loop = False
        start = self._await("start")
        self._step: int = start["step"]
        self.forked_at, self._last_step = identity.last_fork(self._step), identity.last_step
        self._checkpoint: str | None = start["checkpoint"]
        self._saved_by: int = start["saved_by"] or 0

    @property
    def config(self) -> Any:
        return self._config

    def steps(self, n: int, /, *, snapshot: Sequence[str] = (), ignore: Any = (), **state: Any) -> Steps:
        if self._state is not None:
            raise BadInput(CALLED_TWICE)
        names, state = split_ignore(ignore, state)
        kept = kept_of(state, [snapshot] if isinstance(snapshot, str) else snapshot)
        state[GENERATORS] = GlobalGenerators(cuda=self.device.type == "cuda")
        plain = {name: value for name, value in kept.items() if is_plain(value)}
        if plain and SHARDED in pack(plain).tree:
            state[PLAIN_WEIGHTS] = PlainWeights(plain)
        return Steps(self._use(TrackedState(state, names), kept), (self._last_step or n) - self._step, lambda: None)

    def _steps_with(self, total: int, state: FoundState) -> Generator[int, None, None]:
        if self._state is not None:
            raise BadInput(CALLED_TWICE)
        return self._use(state, state.kept)

    def _use(self, state: TrackedState, kept: Mapping[str, Any]) -> Generator[int, None, None]:
        self._state, self._kept = state, kept
        self._writer = PartWriter(self._link, self.rank, Frozen(self._run, self._capture()))
        return self._iterate(state, self._writer)

    def _steps_done(self) -> int:
        return self._step

    def _iterate(self, state: TrackedState, writer: PartWriter) -> Generator[int, None, None]:
        is_new, sharded = self.rank >= self._saved_by, fsdp.sharded_modules()
        fsdp.reshard(sharded)
        if self._checkpoint is not None:
            assert self._packed is not None
            saved = read_saved(Path(self._checkpoint), 0 if is_new else self.rank, may_lack_frozen=True)
            writer.frozen.add(saved.frozen)
            other = []
            if isinstance(state, FoundState) and saved.ranks == self.world_size:
                other = state.differences(saved.state)
            lost = state.restore(state_to_restore(saved, self._packed, self.world_size))
            self._link.send("restored", topic="restored", lost=lost, other=other)
            del saved
        if is_new:
            # Setup drew what rank 0 drew, so the weights begin the same. Dropout and noise must not.
            key = (self.rank, self._step) if self._step else (self.rank,)
            seed_globals(int(np.random.SeedSequence(self.seed, spawn_key=key).generate_state(1)[0]))
        self.is_in_loop = True
        try:
            while self._await("next", "end")["what"] == "next":
                self._step += 1
                device_generators.begin_step()
                yield self._step
                fsdp.reshard(sharded)
        except GeneratorExit:
            # Rank 0 may yet want this step's weights, while this rank is busy with the code after the loop.
            writer.flush()
            if SHARDED in self._capture().tree:
                writer.hold(LEFT, pack(self._kept))
            raise
        else:
            self._capture()
        finally:
            self.is_in_loop = False

    def _capture(self) -> Packed:
        assert self._state is not None
        self._packed = self._state.capture()
        return self._packed

    def finish(self) -> None:
        """Once the function has returned. It returns when the final checkpoint is durable."""
        while (order := self._await("finish", "end", "break"))["what"] != "finish":
            pass
        if order["step"] != (self._step if self._packed else None):
            raise BadInput(f"This rank ended at step {self._step}, and rank 0 at step {order['step'] or 0}. {_RULE}")
        if self._packed is None:
            self._link.send("finished")
        else:
            self._await("done")

    def _take(self, order: Message, *, is_pinning: bool) -> None:
        assert self._writer is not None
        assert self._packed is not None
        if order["pin"] != is_pinning:
            raise BadInput(PIN_RULE)
        if order["of"] == "state":
            self._capture()
        copy = pack(self._kept) if order["of"] == "weights" else self._packed
        self._writer.hold(order["file"], copy, described=order["described"])

    def _await(self, *wanted: str, name: str | None = None) -> Message:
        while True:
            message = self._link.receive()
            what = message["what"]
            if "values" in message:
                self._config = self._kind.build(message["values"])
            self._pins = message.get("pins", self._pins)
            if self._writer is not None:
                self._writer.drop(message.get("dropped", ()))
            if what == "stop":
                raise Interrupted
            if what in wanted and message.get("name") == name:
                return message
            if what == "take" and ("next" in wanted or "done" in wanted or (wanted == ("pin",) and message["pin"])):
                self._take(message, is_pinning=wanted == ("pin",))
            elif what == "describe" and ("next" in wanted or "done" in wanted):
                assert self._packed is not None
                self._link.send("described", **description(self._capture() if "next" in wanted else self._packed))
            elif what not in ("pin", "best") and not (what in ("end", "break") and wanted == ("best",)):
                raise BadInput(f"In step {self._step} this rank is out of sync with rank 0. {_RULE}")

    def log(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """The rows are rank 0's."""

    log_system = log_media = log

    def best(self) -> Snapshot | None:
        key = self._await("best")["key"]
        return None if key is None else read_snapshot(History(self._run).snapshot(key))

    def pin(self, name: str) -> None:
        self._await("pin", name=name)

    def pinned(self, name: str) -> Snapshot:
        return read_snapshot(History(self._run).snapshot(pinned_key(self._pins, name)))

    def release(self, name: str) -> None:
        pinned_key(self._pins, name)
        del self._pins[name]

    @property
    def pins(self) -> list[str]:
        return list(self._pins)
