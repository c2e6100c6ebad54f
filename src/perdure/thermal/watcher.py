"""One thread for each GPU, so that a slow sensor holds nothing else up."""

import shutil
import threading
import time
from typing import Any, Self

from perdure.config.settings import Thermal
from perdure.errors import BadInput
from perdure.thermal.rule import Heat
from perdure.thermal.sensors import READ_SECONDS, Sensor


def check_sensor(limits: Thermal) -> None:
    if limits.sensor and shutil.which(limits.sensor[0]) is None:
        raise BadInput(f'The sensor, "{limits.sensor[0]}", is not a program that can be run.')


class Watcher:
    def __init__(self, gpu: str, limits: Thermal) -> None:
        self.gpu = gpu
        self.heat = Heat()
        self.pauses = 0
        self.paused_seconds = 0.0
        self._limits = limits
        self._sensor = Sensor(gpu, limits.sensor)
        self._has_read, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="perdure-thermal", daemon=True)

    def __enter__(self) -> Self:
        """After the first reading, so that nothing is started on a GPU that is already hot."""
        self._thread.start()
        self._has_read.wait(READ_SECONDS + 1)
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()

    def _watch(self) -> None:
        read_at = time.monotonic()
        while True:
            heat, now = self.heat.after(self._sensor.read(), self._limits), time.monotonic()
            self.pauses += heat.paused and not self.heat.paused
            self.paused_seconds += (now - read_at) * self.heat.paused
            self.heat, read_at = heat, now
            self._has_read.set()
            if self._ended.wait(self._limits.poll_seconds):
                return

    def status(self) -> dict[str, Any]:
        return {
            "gpu": self.gpu,
            "paused": self.heat.paused,
            "temperature": self.heat.temperature,
            "error": self.heat.trouble or None,
            "failed_readings": self.heat.failures,
            "safe_readings": self.heat.safe,
            "pauses": self.pauses,
            "paused_seconds": round(self.paused_seconds, 3),
        }
