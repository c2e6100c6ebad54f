"""This machine's GPUs and cores, divided into slots. This process never initializes a GPU."""

import contextlib
import importlib.metadata
import math
import os
import warnings
from dataclasses import dataclass

from perdure import processes
from perdure.config.file import CampaignFile
from perdure.engines.torch_gpus import ask_torch
from perdure.errors import BadInput
from perdure.formatting import counted, listing
from perdure.worker.devices import InstalledGpu, ask_nvml


@dataclass(frozen=True)
class FoundGpus:
    ids: list[str]
    #: If no GPU was found: what NVML and torch answered.
    why_none: str = ""


def installed_gpus() -> list[InstalledGpu]:
    """In NVML's order, which is by bus. None are found where there is no NVIDIA driver."""
    nvml = ask_nvml()
    if nvml.error and nvml.has_started:
        raise BadInput(f"the GPUs cannot be listed ({nvml.error}). Set CUDA_VISIBLE_DEVICES to their UUIDs.")
    return nvml.gpus


def _named_in_full() -> list[str]:
    entries = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if entry.strip()]
    are_whole = all(entry.startswith("MIG-") or (entry.startswith("GPU-") and len(entry) == 40) for entry in entries)
    return list(dict.fromkeys(entries)) if are_whole else []


def _within_the_variable(gpus: list[InstalledGpu]) -> list[str]:
    visible, order = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
    return choose(gpus, visible, by_bus=order == "PCI_BUS_ID")


def nvidia_gpus() -> list[str]:
    """UUIDs or MIG ids, within the inherited CUDA_VISIBLE_DEVICES. It asks NVML alone, which is quick."""
    return _named_in_full() or _within_the_variable(installed_gpus())


def find_gpus() -> FoundGpus:
    """Where NVML lists none, torch is asked, which takes seconds."""
    if named := _named_in_full():
        return FoundGpus(named)
    if (nvml := ask_nvml()).gpus:
        return FoundGpus(_within_the_variable(nvml.gpus))
    from_nvml, found = f'NVML says "{nvml.error}"' if nvml.error else "NVML lists none", ask_torch()
    if any(gpu.startswith("cuda:") for gpu in found.gpus):
        warnings.warn(f"{from_nvml}, so Perdure uses the GPUs that torch finds. Check nvidia-smi.", stacklevel=1)
    return FoundGpus(found.gpus, "" if found.gpus else f"{from_nvml}, and {found.why_none}")


def visible_gpus() -> list[str]:
    return find_gpus().ids


def has_a_gpu() -> bool:
    """For choosing a device where the user has not. A torch that is built for the CPU alone is not asked."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("torch").endswith("+cpu"):
            return bool(nvidia_gpus())
    return bool(visible_gpus())


def choose(gpus: list[InstalledGpu], visible: str | None, *, by_bus: bool) -> list[str]:
    if visible is None:
        return [id for gpu in gpus for id in ([gpu.uuid] if gpu.instances is None else gpu.instances)]
    chosen = []
    for entry in (entry.strip() for entry in visible.split(",")):
        if entry.startswith("MIG-"):
            chosen.append(entry)
        elif entry.isdecimal() and int(entry) < len(gpus):
            # CUDA numbers GPUs fastest first, and by bus only among equals.
            if not by_bus and len({gpu.model for gpu in gpus}) > 1:
                raise BadInput(
                    f"CUDA_VISIBLE_DEVICES={visible} is ambiguous, since the GPUs are of different models. Set "
                    f"CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs: {listing(f'{c.uuid} ({c.model})' for c in gpus)}."
                )
            chosen.append(gpus[int(entry)].uuid)
        elif entry.startswith("GPU-") and len(matches := [c.uuid for c in gpus if c.uuid.startswith(entry)]) == 1:
            chosen += matches
        else:
            break  # As CUDA does: an entry that names no GPU, such as -1, ends the list.
    return list(dict.fromkeys(chosen))


def slots_for(file: CampaignFile, asked: int | None) -> list[list[str]]:
    try:
        return local_slots(file.settings.resources.cores_per_node, file.settings.resources.gpus, asked)
    except BadInput as error:
        raise file.error(str(error)) from None


def local_slots(cores: int, gpus: float, asked: int | None) -> list[list[str]]:
    """The GPUs of each slot. `asked` may oversubscribe the cores, but never a GPU."""
    if not gpus:
        return [[] for _ in range(asked or max(1, processes.usable_cores() // cores))]
    found = find_gpus()
    slots = gpu_slots(found.ids, gpus)
    if not slots:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        within = "" if visible is None else f' within CUDA_VISIBLE_DEVICES="{visible}"'
        raise BadInput(
            f'[resources] has "gpus" = {gpus:g}, but this machine has {counted(len(found.ids), "GPU")}{within}. '
            + (f"{found.why_none}. " if found.why_none else "")
            + 'Lower "gpus", or set it to 0 to train on the CPU.'
        )
    return slots[:asked]


def gpu_slots(gpu_ids: list[str], gpus: float) -> list[list[str]]:
    if gpus >= 1:
        each = int(gpus)
        return [gpu_ids[first : first + each] for first in range(0, len(gpu_ids) - each + 1, each)]
    # Every GPU gets one run before any gets a second.
    return [[gpu] for _ in range(math.floor(1 / gpus + 1e-9)) for gpu in gpu_ids]
