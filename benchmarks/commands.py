"""Running and measuring whole commands."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = Path(__file__).parent / "job"
PERDURE = [sys.executable, "-m", "perdure"]

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONPATH=str(JOB))
sys.path.append(str(JOB))


def run(*command, status=0):
    """Its seconds, and its own peak megabytes, without its children's."""
    with tempfile.TemporaryFile() as output:
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        with open(f"/proc/{process.pid}/status") as about:
            while True:
                about.seek(0)
                peak = next((int(line.split()[1]) for line in about if line.startswith("VmHWM")), peak)
                try:
                    process.wait(0.01 if time.perf_counter() - began < 2 else 0.05)
                    break
                except subprocess.TimeoutExpired:
                    pass
        seconds = time.perf_counter() - began
        output.seek(0)
        assert process.returncode == status, output.read().decode()[-3000:]
    return seconds, peak / 1024


def verdict(what, value, most):
    print(f"{what}: {value:.3g}, which must be at most {most:g}" + ("" if value <= most else "  MISSED"))
    return value <= most
