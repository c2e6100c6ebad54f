"""How the processes of one run talk to each other. Rank 0 decides all that happens at a boundary, and the rest follow.

They have sockets of their own, so the user's process group carries nothing but the user's collectives. No tensor
travels over them.
"""

import json
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

Message = dict[str, Any]

#: How often a thread that waits for a message asks whether to keep waiting.
_PATIENCE_SECONDS = 0.5


class RankLost(Exception):
    """The process at the other end has ended."""


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Link:
    """Several threads can use it, each for topics of its own. The loop's orders have no topic."""

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self._sending = threading.Lock()
        self._arrival = threading.Condition()
        self._is_being_read = False
        self._arrived: dict[str | None, deque[Message]] = defaultdict(deque)

    def send(self, what: str, **details: Any) -> None:
        data = json.dumps({"what": what, **details}, default=vars).encode()
        try:
            with self._sending:
                self.connection.send_bytes(data)
        except OSError:
            raise RankLost from None

    def receive(self, topic: str | None = None, check: Callable[[], None] | None = None) -> Message:
        """Whichever thread waits first reads for all. `check` is called now and then, and may raise."""
        timeout = None if check is None else _PATIENCE_SECONDS
        while True:
            with self._arrival:
                if self._is_being_read and topic not in self._arrived:
                    self._arrival.wait(timeout)
                if topic in self._arrived:
                    message = self._arrived[topic].popleft()
                    if not self._arrived[topic]:
                        del self._arrived[topic]
                    return message
                is_our_turn, self._is_being_read = not self._is_being_read, True
            if not (is_our_turn and self._read(timeout)) and check is not None:
                check()

    def _read(self, timeout: float | None) -> bool:
        message = None
        try:
            if timeout is None or self.connection.poll(timeout):
                message = json.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise RankLost from None
        finally:
            with self._arrival:
                if message is not None:
                    self._arrived[message.get("topic")].append(message)
                self._is_being_read = False
                self._arrival.notify_all()
        return message is not None
