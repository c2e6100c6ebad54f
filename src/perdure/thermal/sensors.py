"""Reading one GPU's temperature."""

import contextlib
import math
import subprocess
import threading
from typing import Any

from perdure import processes
from perdure.formatting import printable
from perdure.worker.devices import entry_of

#: A reading that takes longer has failed. A GPU that has fallen off the bus makes both NVML and nvidia-smi hang.
READ_SECONDS = 10.0
_SILENT = "the NVIDIA driver does not answer"


class Sensor:
    def __init__(self, gpu: str, program: list[str] | None) -> None:
        """`gpu` is a GPU's id, or an index as nvidia-smi shows it."""
        self._gpu = gpu = entry_of(gpu)
        self._program = program and [part.replace("{gpu}", gpu) for part in program]
        self._handle: Any = None
        self._reader: threading.Thread | None = None

    def read(self) -> float | str:
        """Degrees Celsius, or why there is no reading."""
        if self._program:
            return _printed_by(self._program)
        if self._reader is not None and self._reader.is_alive():
            return _SILENT
        found: list[float | str] = []
        self._reader = threading.Thread(target=lambda: found.append(self._from_driver()), daemon=True)
        self._reader.start()
        self._reader.join(READ_SECONDS)
        return found[0] if found else _SILENT

    def _from_driver(self) -> float | str:
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is None:
                pynvml.nvmlInit()
                self._handle = _handle_of(pynvml, self._gpu)
            # The newer call is missing from older drivers, and the older is due to leave newer ones.
            with contextlib.suppress(pynvml.NVMLError, AttributeError):
                return float(pynvml.nvmlDeviceGetTemperatureV(self._handle, pynvml.NVML_TEMPERATURE_GPU))
            return float(pynvml.nvmlDeviceGetTemperature(self._handle, pynvml.NVML_TEMPERATURE_GPU))
        query = ["--query-gpu=temperature.gpu", "--format=csv,noheader,nounits"]
        return _printed_by(["nvidia-smi", "-i", self._gpu, *query])


def _handle_of(nvml: Any, gpu: str) -> Any:
    if gpu.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(gpu))
    handle = nvml.nvmlDeviceGetHandleByUUID(gpu)
    return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if gpu.startswith("MIG-") else handle


def _printed_by(program: list[str]) -> float | str:
    try:
        done = subprocess.run(
            program, stdin=subprocess.DEVNULL, capture_output=True, timeout=READ_SECONDS, start_new_session=True
        )
    except OSError as error:
        return f"{program[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"{program[0]} took over {READ_SECONDS:g}s"
    with contextlib.suppress(ValueError):
        if done.returncode == 0 and math.isfinite(reading := float(done.stdout)):
            return reading
    said = printable(" ".join((done.stderr or done.stdout).decode(errors="replace").split())[:200])
    ending = processes.describe_exit(done.returncode) if done.returncode else "did not print a single number"
    return f'{program[0]} {ending}: "{said}"'
