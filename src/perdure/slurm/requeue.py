"""Putting a job back in the queue before its time limit kills it."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Self

from perdure.scheduler.policy import RetryPolicy
from perdure.scheduler.signals import DriverSignals
from perdure.slurm import client
from perdure.slurm.client import SlurmError

#: The share of the warning that the runs get for saving.
PATIENCE = 0.9
TRIES = 4


class Requeuer:
    """Requeues the job once its runs have saved, or else just before the limit, while the driver still waits for them.

    It does not act at the warning itself, since Slurm kills a requeued job within KillWait, which is 30 s by default.
    """

    def __init__(
        self, name: str, signals: DriverSignals, has_progressed: Callable[[], bool], say: Callable[[str], None]
    ) -> None:
        #: Seconds from the warning to the limit, once the campaign file has been read.
        self.warning = math.inf
        self._name = name
        self._signals = signals
        self._has_progressed = has_progressed
        self._say = say
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        seen = self._signals.seen
        while signal.SIGUSR2 not in seen and signal.SIGTERM not in seen:
            if self._stopped.wait(0.1) and not {signal.SIGUSR2, signal.SIGTERM} & set(seen):
                return
        deadline = time.monotonic() + PATIENCE * self.warning
        while signal.SIGTERM not in seen and time.monotonic() < deadline and not self._stopped.wait(0.1):
            pass
        for tries in range(TRIES):
            time.sleep(tries)
            try:
                self._requeue()
                return
            except SlurmError as error:
                self._say(f"This job could not requeue itself: {error}.")

    def _requeue(self) -> None:
        index, restarts = os.environ["SLURM_ARRAY_TASK_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
        # A SIGTERM may be the time limit, or scancel, or a preemption, after which Slurm requeues by its own rules.
        if signal.SIGTERM in self._signals.seen:
            job = client.own_job(self._name, index)
            if job is None or (job.state != "TIMEOUT" and job.reason != "TimeLimit"):
                return
        if not RetryPolicy.may_resume(restarts) and not self._has_progressed():
            self._say(
                f"This job has restarted {restarts} times and saved nothing new this time, so it is not requeued."
            )
            return
        self._say("This job is near its time limit, so it requeues itself.")
        if not self._stopped.is_set():
            self._say(
                "A run has not saved yet, and may lose the steps since its last checkpoint. To leave time for a step "
                'and a checkpoint, raise "warning" in [slurm].'
            )
        client.requeue(f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}")
