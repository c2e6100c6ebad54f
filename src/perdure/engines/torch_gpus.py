"""Asking torch for the GPUs that NVML does not list. A subprocess asks, since asking initializes the GPUs."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from perdure import processes
from perdure.formatting import printable
from perdure.worker.devices import VARIABLES

#: A first import of torch from a cluster's disk can take minutes. A GPU that has fallen off the bus takes for ever.
ASK_SECONDS = 300

_QUESTION = """
import json, torch
first = "hip" if torch.version.hip else "cuda"
counts = {first: torch.cuda.device_count() if torch.cuda.is_available() else 0}
counts |= {"xpu": torch.xpu.device_count(), "mps": torch.mps.device_count()}
print("\\n" + json.dumps([torch.__version__, counts]))
"""


@dataclass(frozen=True)
class TorchListing:
    gpus: list[str]
    #: If there are none, a clause that says what torch answered.
    why_none: str = ""


def ask_torch() -> TorchListing:
    command = [sys.executable, "-P", "-c", _QUESTION]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=ASK_SECONDS
        )
    except subprocess.TimeoutExpired:
        return TorchListing([], f"torch has not answered in {ASK_SECONDS}s")
    said = printable(" ".join(done.stderr.split())[-300:])
    try:
        version, counts = json.loads(done.stdout.rstrip().rpartition("\n")[2])
    except (ValueError, TypeError):
        return TorchListing(
            [], f"the process that asked torch for GPUs {processes.describe_exit(done.returncode)}: {said}"
        )
    for backend, count in counts.items():
        if count:
            return TorchListing([f"{backend}:{entry}" for entry in _entries(backend, count)])
    return TorchListing([], f"torch {version} finds none" + (f" ({said})" if said else ""))


def _entries(backend: str, count: int) -> list[str]:
    """The GPUs' entries for CUDA_VISIBLE_DEVICES or its equivalent. A worker's value replaces the inherited one."""
    inherited = next((os.environ[name] for name in VARIABLES[backend] if os.environ.get(name)), None)
    return [str(n) for n in range(count)] if inherited is None else [e.strip() for e in inherited.split(",")][:count]
