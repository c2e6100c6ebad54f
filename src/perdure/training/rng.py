"""Random generators: the global ones, and those that a user passes as state."""

import contextlib
import importlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import xxhash

from perdure.training import device_generators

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


def describe_generator(generator: Any) -> dict[str, Any]:
    """What `make_generator` needs to make one of the same kind, ready for `set_state`."""
    if isinstance(generator, torch.Generator):
        return {"device": generator.device}
    if isinstance(generator, np.random.RandomState):
        return {"bits": get_state(generator)["bit_generator"], "seed": {}}
    if isinstance(generator, random.Random):
        return {}
    bits = getattr(generator, "bit_generator", generator)
    # Generators that it spawns are seeded from these.
    seed = {name: getattr(bits.seed_seq, name, None) for name in ("entropy", "spawn_key", "pool_size")}
    return {"bits": type(bits).__name__, "seed": seed if bits.seed_seq is not None else {}}


def make_generator(kind: type[Any], description: dict[str, Any]) -> Any:
    if "bits" not in description:
        return kind(**description)
    bit_kinds = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
    bits = bit_kinds[description["bits"]](np.random.SeedSequence(**description["seed"]))
    return bits if issubclass(kind, np.random.BitGenerator) else kind(bits)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # For each kind of GPU, torch formats the whole stack in case of a later error. That would take milliseconds.
    with mock.patch.object(sys, "tracebacklimit", 0, create=True):
        torch.manual_seed(seed)


def seed_from_text(text: str) -> None:
    """Seed the global generators of the CPU."""
    # Separate bits for each: all three are Mersenne Twisters, and one seed could give them one stream.
    key = xxhash.xxh3_128_intdigest(text.encode())
    random.seed(key >> 64)
    np.random.seed(key >> 32 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)


@contextlib.contextmanager
def imports_draw_nothing(in_loop: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Keep what an import draws out of the run's random streams.

    An import happens once in each process, and a cache may make it needless, so it would shift the streams at a
    different point in each attempt. Python's generator is always put back, since rich draws from it. While `in_loop`,
    all three are, and the module draws from streams that are seeded by its name, so it gets the same numbers in every
    attempt. Python has no public hook around an import, hence the private one.
    """
    machinery: Any = importlib._bootstrap  # noqa: SLF001
    find_and_load, thread = machinery._find_and_load, threading.get_ident()  # noqa: SLF001
    generators = CpuGenerators()

    def shielded(name: str, *arguments: Any) -> Any:
        if threading.get_ident() != thread:
            return find_and_load(name, *arguments)
        with contextlib.ExitStack() as afterwards:
            if in_loop() and name not in sys.modules:
                afterwards.callback(generators.load_state_dict, generators.state_dict())
                seed_from_text(name)
            else:
                afterwards.callback(random.setstate, random.getstate())
            return find_and_load(name, *arguments)

    machinery._find_and_load = shielded  # noqa: SLF001
    try:
        yield
    finally:
        machinery._find_and_load = find_and_load  # noqa: SLF001


class CpuGenerators:
    """Python's, NumPy's and torch's, as one piece of state."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])


class GlobalGenerators(CpuGenerators):
    """Those of the CPU, and of any GPU that has been drawn from. With `cuda`, CUDA's are there in any case."""

    def __init__(self, *, cuda: bool = False) -> None:
        self._cuda = cuda

    def state_dict(self) -> dict[str, Any]:
        assigned = {"cuda": device_generators.read("cuda")} if self._cuda else {}
        return super().state_dict() | device_generators.drawn_from() | assigned

    def load_state_dict(self, state: dict[str, Any]) -> None:
        seed = torch.initial_seed()
        super().load_state_dict(state)
        device_generators.restore(state, seed_has_changed=torch.initial_seed() != seed)
