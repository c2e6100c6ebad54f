"""Random generators: the global ones, and those that a user passes as state."""

import random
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
