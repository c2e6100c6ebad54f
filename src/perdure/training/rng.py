"""Random generators: the global ones, and those that a user passes as state."""

import contextlib
import importlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

KINDS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState, torch.Generator)


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    bits = getattr(generator, "bit_generator", generator)
    # `spawn` advances a count that the bit generator's own state leaves out.
    return {"bits": bits.state, "spawned": getattr(bits.seed_seq, "n_children_spawned", 0)}


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState | torch.Generator):
        generator.set_state(state)
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = state["bits"]
        if (behind := state["spawned"] - getattr(bits.seed_seq, "n_children_spawned", 0)) > 0:
            bits.seed_seq.spawn(behind)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def imports_draw_nothing() -> Iterator[None]:
    """Undo what an import draws from Python's global generator, as rich does.

    A late import happens once in each process, and a cache may make it needless, so it would shift the stream at a
    different point in each attempt. Python has no public hook around an import, hence the private one.
    """
    machinery: Any = importlib._bootstrap  # noqa: SLF001
    find_and_load, thread = machinery._find_and_load, threading.get_ident()  # noqa: SLF001

    def shielded(*arguments: Any) -> Any:
        state = random.getstate()
        try:
            return find_and_load(*arguments)
        finally:
            if threading.get_ident() == thread:
                random.setstate(state)

    machinery._find_and_load = shielded  # noqa: SLF001
    try:
        yield
    finally:
        machinery._find_and_load = find_and_load  # noqa: SLF001


class GlobalGenerators:
    """Python's, NumPy's and torch's, as one piece of state."""

    def __init__(self, *, cuda: bool = False) -> None:
        self._cuda = cuda

    def state_dict(self) -> dict[str, Any]:
        state = {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        return state | {"cuda": torch.cuda.get_rng_state_all()} if self._cuda else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if self._cuda:
            torch.cuda.set_rng_state_all(state.get("cuda", [])[: torch.cuda.device_count()])
