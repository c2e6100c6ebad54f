"""Which GPUs the evaluators of another trainer's checkpoints get, and which the guard watches."""

import os
from dataclasses import dataclass, field

from perdure.engines.devices import choose, installed_gpus, nvidia_gpus
from perdure.errors import BadInput
from perdure.formatting import counted


@dataclass(frozen=True)
class Placement:
    #: The UUIDs that the workers share in turn. Empty on the CPU, and where NVML lists no such GPU.
    used: list[str] = field(default_factory=list)
    #: The GPU that the guard watches if `used` is empty.
    watched: str = "0"
    #: With --cuda N: the UUIDs that the evaluator sees, among which its own is number N.
    numbered: list[str] = field(default_factory=list)


def place(cuda: bool, index: int | None, gpu: str | None) -> Placement:
    """`index` is from --cuda N, and `gpu` from --gpu."""
    if index is not None:
        return _at_index(index, gpu)
    if not cuda:
        return Placement(watched=gpu or "0")
    return Placement(nvidia_gpus() if gpu is None else choose(installed_gpus(), gpu, by_bus=True), gpu or "0")


def _at_index(index: int, gpu: str | None) -> Placement:
    """It counts as in `cuda:N`, within CUDA_VISIBLE_DEVICES if that is set, and otherwise as nvidia-smi does."""
    visible, numbered = os.environ.get("CUDA_VISIBLE_DEVICES"), nvidia_gpus()
    installed = installed_gpus() if gpu is not None or not numbered else []
    names = numbered
    if not numbered and not installed:  # The evaluator's own library may still find what NVML does not.
        names = [str(n) for n in range(index + 1)] if visible is None else visible.replace(",", " ").split()
    if index >= len(names):
        within = "" if visible is None else f' within CUDA_VISIBLE_DEVICES="{visible}"'
        raise BadInput(
            f"--cuda {index} is not a GPU. This machine has {counted(len(names), 'GPU')}{within}, numbered from 0."
        )
    if gpu not in (None, names[index]) and choose(installed, gpu, by_bus=True) != [names[index]]:
        raise BadInput(
            f"--cuda {index} and --gpu {gpu} are different GPUs. Omit --gpu: the guard watches the evaluator's GPU."
        )
    return Placement(numbered[index : index + 1], names[index], numbered)
