"""How torch is set up and the user's function is loaded, for training and for evaluation alike."""

import contextlib
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import perdure
from perdure.training.rng import seed_globals
from perdure.worker.devices import device_type
from perdure.worker.jobs import AttemptJob
from perdure.worker.provenance.hardware import processor_model
from perdure.worker.usercode import UserCode


def load_function(code: UserCode, preload: list[str], name: str, *, evaluator: bool = False) -> Callable[..., Any]:
    # Data that a module draws at import must be the same in every attempt, and for every seed.
    if not all(module in sys.modules for module in preload):
        seed_globals(0)
        code.preload(preload)
    seed_globals(0)
    return code.function(name, "function", "snapshot") if evaluator else code.function(name, "train", "run")


def _device_model(kind: str) -> str:
    if kind == "cpu":
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return platform.machine() if kind == "mps" else str(getattr(torch, kind).get_device_name())


def describe_machine(kind: str, threads: int, deterministic: bool) -> dict[str, str]:
    """What exactness depends on, besides the user's code. `kind` is the type of the device."""
    return {
        "python": platform.python_version(),
        "perdure": perdure.__version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "device": f"{kind} ({_device_model(kind)})",
        "processor": processor_model(),
        "threads": str(threads),
        "deterministic": str(deterministic).lower(),
    }


class TorchSetup:
    def __init__(self, job: AttemptJob, rank: int | None = None) -> None:
        """Each rank of a run with several has the GPU of its own number."""
        self._job = job
        kind = device_type(job.gpus)
        self.device = torch.device(kind if rank is None or kind == "cpu" else f"{kind}:{rank}")
        self._usable = kind if getattr(torch, kind).is_available() else "cpu"
        self.cuda = self._usable == "cuda"
        if self._usable in ("cuda", "xpu") and rank is not None:
            getattr(torch, kind).set_device(rank)

    def environment(self) -> dict[str, str]:
        return describe_machine(self._usable, self._job.threads, self._job.deterministic)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        deterministic = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.set_num_threads(self._job.threads)
        if self._job.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.benchmark = False
            # On the CPU, the few operations without a deterministic form are deterministic on one thread anyway.
            torch.use_deterministic_algorithms(True, warn_only=self._usable == "cpu")
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
