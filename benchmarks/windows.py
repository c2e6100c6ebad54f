"""How the evaluation queue grows: 12 runs of 50 snapshots each, and of 500, with an evaluator that does nothing."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RUNS, REPEATS = 12, 3

CODE = """
import os
import torch

def train(run):
    model = torch.nn.Linear(64, 64)
    for step in run.steps(run.config.steps, model=model):
        model.bias.data += 1

def evaluate(snapshot):
    return [{"pid": os.getpid(), "score": episode} for episode in range(snapshot.episodes)]
"""


def perdure(folder, *arguments):
    return [sys.executable, "-m", "perdure", arguments[0], str(folder / "c.toml"), *arguments[1:]]


def peak_memory(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def evaluate(folder):
    """Seconds in all and from the first evaluator's start, and the peak megabytes of the driver and of a worker."""
    began, peaks = time.time(), {"driver": 0.0, "worker": 0.0}
    driver = psutil.Popen(perdure(folder, "eval", "--force"), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while driver.poll() is None:
        try:
            peaks["driver"] = max(peaks["driver"], peak_memory(driver))
            workers = [worker for server in driver.children() for worker in server.children()]
            peaks["worker"] = max([peaks["worker"], *map(peak_memory, workers)])
        except (OSError, StopIteration, psutil.Error):
            pass  # It has just ended.
        time.sleep(0.05)
    ended = time.time()
    assert driver.returncode == 0
    starts = [
        json.loads(path.read_text())["time"] for path in folder.glob("runs/c/*/evaluations/*/attempts/*/start.json")
    ]
    return ended - began, ended - min(starts), peaks["driver"], peaks["worker"]


def measure(snapshots):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(CODE)
        (folder / "c.toml").write_text(
            f'train = "train.py:train"\nseeds = {list(range(RUNS))}\nconfig.steps = {snapshots}\n'
            '[evaluate]\nfunction = "train.py:evaluate"\nwindow = 1\nevery = 1\n'
        )
        subprocess.run(perdure(folder, "run"), check=True, capture_output=True)
        figures = [
            statistics.median(column) for column in zip(*(evaluate(folder) for _ in range(REPEATS)), strict=True)
        ]
        rows = subprocess.run(
            perdure(folder, "metrics", "--window"), check=True, capture_output=True
        ).stdout.splitlines()
    assert len(rows) == RUNS * snapshots * 8
    processes = len({json.loads(row)["pid"] for row in rows})
    print(
        "| {} | {} | {:.1f} s | {:.1f} s | {:.0f} MB | {:.0f} MB |".format(snapshots, processes, *figures), flush=True
    )


if __name__ == "__main__":
    print(f"{RUNS} runs on {len(os.sched_getaffinity(0))} cores, the median of {REPEATS}")
    print("| Snapshots a run | Evaluator processes | Command | Of that, the queue | Driver | Largest worker |")
    for snapshots in (50, 500):
        measure(snapshots)
