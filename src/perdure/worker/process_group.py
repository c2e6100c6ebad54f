"""Joining and leaving torch's process group, which every rank of a run does."""

import contextlib
import faulthandler
import re
import threading

import torch
import torch.distributed as dist

from perdure.training.distributed import RankLost
from perdure.worker.output import note

#: How long the group may take to be destroyed. The outcome is on the disk by then.
DESTROY_SECONDS = 10.0


def join_group(store: str, rank: int, size: int, device: torch.device) -> None:
    meeting = dist.FileStore(store, size)  # type: ignore[attr-defined]
    if not dist.is_initialized():
        # Ranks meet under this count, which torch leaves raised in a process where a group has failed to form.
        dist.distributed_c10d._world.group_count = 0  # noqa: SLF001
    gpu = device if device.type == "cuda" else None
    dist.init_process_group("nccl" if gpu else "gloo", store=meeting, rank=rank, world_size=size, device_id=gpu)
    dist.all_reduce(torch.zeros(1, device=device))


def destroy_group(device: torch.device, *, may_exit: bool) -> None:
    """NCCL waits for all ranks here, and for work that a lost one will never do, so this gives up after a time.

    A call that hangs and holds the GIL can only be left by ending the process, which `may_exit` allows.
    """

    def destroy() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # Each thread has a current device of its own.
            dist.destroy_process_group()
        except Exception as error:
            note(f"perdure: the process group could not be destroyed: {error}")

    if not dist.is_initialized():
        return
    with contextlib.ExitStack() as stack:
        if may_exit:
            faulthandler.dump_traceback_later(2 * DESTROY_SECONDS, exit=True)
            stack.callback(faulthandler.cancel_dump_traceback_later)
        destroying = threading.Thread(target=destroy, name="perdure-destroy", daemon=True)
        destroying.start()
        destroying.join(DESTROY_SECONDS)
    if destroying.is_alive():
        note(f"perdure: the process group was not destroyed within {DESTROY_SECONDS:g}s, so it is left as it is")


def is_echo(error: BaseException) -> bool:
    """Whether the error only reports that another rank has exited. Gloo's errors have no class of their own."""
    lost = isinstance(error, RuntimeError) and re.search(r"gloo|NCCL|Connection (closed|reset)", str(error))
    return isinstance(error, RankLost) or bool(lost)
