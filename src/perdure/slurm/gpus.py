"""The GPUs that a job asks for: as many as [resources] says, of the kind that the user's own options name."""

import math
import os
import re
from typing import NamedTuple

from perdure.config.file import CampaignFile
from perdure.formatting import counted

#: The options of sbatch that can ask for GPUs. Each has a variable too, such as SBATCH_GPUS_PER_NODE.
_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task")
#: Such as "gpu", "gpu:2", "gres/gpu:a100=2", or a share of one GPU.
_GPU_RESOURCE = re.compile(r"(?:gres[:/])?(gpu|mps|shard)([:=].*)?")


class GpuRequest(NamedTuple):
    #: The user's options, with all that goes under --gres in one, since sbatch would keep only the last.
    options: list[str]
    #: On each node: what the user's own options ask for, and those options as they were written.
    gpus: int
    written: str


def gpu_request(file: CampaignFile) -> GpuRequest:
    """Refuses options that would leave a run without the GPUs that it seems to have."""
    resources, options, gres, count, written = file.settings.resources, [], [], 0, []
    needed, given = math.ceil(resources.gpus_per_node), _given(file.settings.slurm.options)
    for name, value, source in given:
        if name == "gres":
            gres += [entry for entry in value.split(",") if entry != "none"]
        else:
            options.append(source if source.startswith("--") else f"--{name}={value}")
        if name in _OPTIONS and (asked := _count(name, value)):
            if name == "gpus" and resources.nodes > 1:
                raise file.error(f"{source} lets Slurm spread the GPUs unevenly over the nodes. Use --gpus-per-node.")
            sockets = next((int(v) for n, v, _ in given if n == "sockets-per-node" and v.isdecimal()), 1)
            count = max(count, asked * sockets if name == "gpus-per-socket" else asked)
            written.append(source)
    request = GpuRequest(options, count, " ".join(written))
    asks = f"{request.written} asks Slurm for {counted(count, 'GPU')}" + " on each node" * (resources.nodes > 1)
    if count and "gpus" not in resources.model_fields_set:
        gpus = resources.processes if resources.processes > 1 else count
        raise file.error(
            f'{asks}, but [resources] has no "gpus", so the runs would train on the CPU. Add gpus = {gpus} there, '
            "or gpus = 0 if you do want to train on the CPU."
        )
    if 0 < count < needed:
        raise file.error(f'{asks}, but "gpus" in [resources] needs {needed}. Change one so that they agree.')
    if needed and not count:
        gres.insert(0, f"gpu:{needed}")
    return request._replace(options=([f"--gres={','.join(dict.fromkeys(gres))}"] if gres else []) + options)


def _given(options: list[str]) -> list[tuple[str, str, str]]:
    """The name, value and text of each option, and of each variable about GPUs that no option replaces."""
    given = []
    for option in options:
        name, _, value = option.removeprefix("--").partition("=")
        # sbatch takes any beginning of a name that fits only one.
        longer = [known for known in _OPTIONS if known.startswith(name) and "-per-" in name]
        given.append((longer[0] if len(longer) == 1 else name, value, option))
    for name in _OPTIONS:
        variable = "SBATCH_" + name.upper().replace("-", "_")
        if (value := os.environ.get(variable, "")) and all(name != each[0] for each in given):
            given.append((name, value, f"{variable}={value}"))
    return given


def _count(name: str, value: str) -> int:
    total = 0
    for entry in value.split(","):
        if match := _GPU_RESOURCE.fullmatch(f"gpu:{entry}" if name.startswith("gpus") else entry):
            last = re.split("[:=]", entry)[-1]
            total += int(last) if match[1] == "gpu" and last.isdecimal() else 1
    return total
