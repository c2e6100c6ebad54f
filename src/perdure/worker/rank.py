"""A process of a run other than rank 0. `local_ranks.py` starts it, and hands it its connection to rank 0."""

import contextlib
import json
import os
import queue
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from perdure.config.schema import ConfigType
from perdure.errors import Diverged, Interrupted
from perdure.store import layout
from perdure.store.layout import RunFolder
from perdure.store.records import Cause
from perdure.training.current import training
from perdure.training.distributed import Link
from perdure.training.follower import FollowerRun
from perdure.training.rng import imports_draw_nothing, seed_globals
from perdure.worker.jobs import TrainJob
from perdure.worker.local_ranks import send_line
from perdure.worker.main import shut_down
from perdure.worker.output import flush_open_files, note, output_to, write_as_log
from perdure.worker.parents import find_parent
from perdure.worker.process_group import destroy_group, is_echo, join_group
from perdure.worker.signals import ShutdownSignals
from perdure.worker.torch_setup import TorchSetup, load_function
from perdure.worker.usercode import UserCode, config_class, user_traceback
from perdure.worker.work import describe_error


def follow(job: TrainJob, torch_setup: TorchSetup, link: Link) -> None:
    if link.receive()["what"] != "claimed":
        return
    run = RunFolder(Path(job.run))
    name = run.spec().identity.function
    assert name is not None
    with (
        contextlib.nullcontext() if job.node else output_to(run.attempt(job.number) / layout.LOG, inline=False),
        UserCode.of(Path(job.root), name, job.pythonpath) as code,
        torch_setup.settings(),
    ):
        function = load_function(code, job.preload, name)
        kind, parent = ConfigType(config_class(function)), find_parent(job, run.spec())
        follower = FollowerRun(run, torch_setup.device, kind, link, parent)
        seed_globals(follower.seed)
        seeds_imports = run.spec().seeds_late_imports
        with imports_draw_nothing(lambda: seeds_imports and follower.is_in_loop), training(follower):
            function(follower)
        flush_open_files()
        follower.finish()


class Parent:
    """The process that has started this one, at the other end of standard input. When it ends, so does this."""

    def __init__(self) -> None:
        self._channel = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            for line in self._channel.makefile("rb"):
                self.orders.put(json.loads(line))
        finally:
            os._exit(1)

    def tell(self, **status: Any) -> None:
        """Fields of a `RankStatus`."""
        send_line(self._channel, status)


def main(parent: Parent, link: Link) -> int:
    request = parent.orders.get()
    job, rank = TrainJob.parse(request["job"]), request["rank"]
    write_as_log()
    try:
        torch_setup = TorchSetup(job, rank % job.processes_per_node)
        parent.tell(environment=torch_setup.environment())
        join_group(request["store"], rank, job.processes, torch_setup.device)
        with contextlib.suppress(Interrupted):
            follow(job, torch_setup, link)
    except (Exception, SystemExit) as error:  # Rank 0 makes it the attempt's outcome.
        cause, message = describe_error(error)
        kind = "echo" if is_echo(error) else "diverged" if isinstance(error, Diverged) else cause
        if kind in (Cause.ERROR, Cause.MEMORY):
            note(f"perdure: rank {rank} raised an exception:\n{user_traceback(error)}")
        message = str(error) if isinstance(error, Diverged) else message
        parent.tell(error=[kind, message[:4000]])
        return 1
    parent.tell(has_stopped=True)
    if parent.orders.get()["together"]:
        destroy_group(torch_setup.device, may_exit=True)
    shut_down()
    return 0


if __name__ == "__main__":
    with ShutdownSignals():  # They are noted and no more: rank 0 says when to stop.
        os._exit(main(Parent(), Link(int(sys.argv[1]))))
