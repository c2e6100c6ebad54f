"""Attempts in the driver's own process, for a debugger."""

import signal
import time

from perdure.engines.engine import Ended, Stop
from perdure.worker.jobs import Job
from perdure.worker.main import do_job


class InlineEngine:
    def __init__(self) -> None:
        self._ended: list[Ended] = []

    def start(self, key: str, job: Job) -> None:
        reply = do_job(job, inline=True)
        self._ended.append(Ended(key, 0, reply))
        if reply.signal is not None:
            signal.raise_signal(reply.signal)  # It was meant for the driver too, whose handler is now back.

    def stop(self, key: str, how: Stop) -> None:
        """Each attempt has ended by the time `start` returns."""

    def wait(self, seconds: float) -> list[Ended]:
        ended, self._ended = self._ended, []
        time.sleep(0 if ended else seconds)
        return ended

    def close(self) -> None:
        """Nothing is left running."""
