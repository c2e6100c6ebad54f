"""The size, memory and time of a report on 200 runs of 100,000 rows, and whether each run's one spike is in it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 100_000

CODE = """
import random

def train(run):
    random.seed(f"{run.seed} {run.config}")
    spike = random.randrange(1, run.config.steps)
    for step in run.steps(run.config.steps):
        loss = 50.0 if step == spike else run.config.a / step**0.2 + random.random() / 10
        run.log(loss=loss, accuracy=random.random(), grad_norm=random.expovariate(1))
    return {"spike": spike}
"""

CAMPAIGN = f"""
train = "train.py:train"
seeds = [0, 1, 2, 3, 4]
goal = "min loss"
config.steps = {STEPS}
grid.a = [1, 2, 3, 4, 5, 6, 7, 8]
grid.b = [1, 2, 3, 4, 5]
"""


def main(folder):
    (folder / "train.py").write_text(CODE)
    (folder / "c.toml").write_text(CAMPAIGN)
    perdure = [sys.executable, "-m", "perdure"]
    subprocess.run([*perdure, "run", "c.toml"], cwd=folder, check=True, capture_output=True)
    began = time.monotonic()
    process = subprocess.Popen([*perdure, "report", "c.toml"], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, page = time.monotonic() - began, (folder / "runs/c/report.html").read_bytes()
    assert status == 0
    runs = json.loads(re.search(rb'id="view">(.*?)</script>', page)[1])["runs"]
    points = [dict(zip(run["curves"]["loss"]["x"], run["curves"]["loss"]["y"], strict=True)) for run in runs]
    kept = sum(curve.get(int(dict(run["results"])["spike"])) == 50 for run, curve in zip(runs, points, strict=True))
    logged = sum(path.stat().st_size for path in folder.glob("runs/c/*/attempts/*/metrics.jsonl"))
    print(f"{len(runs)} runs of {STEPS:,} rows, {logged / 1e9:.1f} GB of metrics")
    print(f"Page {len(page) / 1e6:.1f} MB, peak memory {usage.ru_maxrss / 1024:.0f} MB, {seconds:.0f} s")
    print(f"Spikes at their own step and height: {kept}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
