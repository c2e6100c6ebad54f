"""Reading one card's temperature."""

import contextlib
import math
import subprocess
import threading
from typing import Any

#: A reading that takes longer has failed. A card that has fallen off the bus makes both NVML and nvidia-smi hang.
READ_SECONDS = 10.0


class Sensor:
    def __init__(self, card: str, program: list[str] | None) -> None:
        """`card` is a UUID, or an index as nvidia-smi shows it."""
        self._card = card
        self._program = program and [part.replace("{gpu}", card) for part in program]
        self._handle: Any = None
        self._reader: threading.Thread | None = None

    def read(self) -> float | None:
        """Degrees Celsius, or None."""
        if self._program:
            return _printed_by(self._program)
        if self._reader is not None and self._reader.is_alive():
            return None
        found: list[float | None] = []
        self._reader = threading.Thread(target=lambda: found.append(self._from_driver()), daemon=True)
        self._reader.start()
        self._reader.join(READ_SECONDS)
        return found[0] if found else None

    def _from_driver(self) -> float | None:
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is None:
                pynvml.nvmlInit()
                self._handle = _handle_of(pynvml, self._card)
            # The newer call is missing from older drivers, and the older is due to leave newer ones.
            with contextlib.suppress(pynvml.NVMLError, AttributeError):
                return float(pynvml.nvmlDeviceGetTemperatureV(self._handle, pynvml.NVML_TEMPERATURE_GPU))
            return float(pynvml.nvmlDeviceGetTemperature(self._handle, pynvml.NVML_TEMPERATURE_GPU))
        query = ["--query-gpu=temperature.gpu", "--format=csv,noheader,nounits"]
        return _printed_by(["nvidia-smi", "-i", self._card, *query])


def _handle_of(nvml: Any, card: str) -> Any:
    if card.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(card))
    handle = nvml.nvmlDeviceGetHandleByUUID(card)
    return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if card.startswith("MIG-") else handle


def _printed_by(program: list[str]) -> float | None:
    try:
        printed = subprocess.check_output(
            program, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=READ_SECONDS, start_new_session=True
        )
        reading = float(printed)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return reading if math.isfinite(reading) else None
