"""A step's time with no mirror, with a Hub that works and with one that hangs; and the checkpoints on the disk."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import perdure

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from hub import REPO, WRITER, Hub

ROUNDS = 9

CODE = """
import time, torch, perdure

def train(run):
    model = torch.nn.Sequential(torch.nn.Linear(784, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batches = perdure.Batches((torch.randn(5000, 784), torch.randint(10, (5000,))), 64, run.seed)
    times = []
    for step in run.steps(1500, model=model, optimizer=optimizer, batches=batches):
        times.append(time.perf_counter())
        x, y = next(batches)
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"ms": 1000 * torch.tensor(times, dtype=torch.float64).diff().median()}
"""


def checkpoints(folder):
    """Hard links to one file count once."""
    found = set()
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                status = os.stat(os.path.join(parent, name))
            except FileNotFoundError:
                continue
            found |= {status.st_ino} if status.st_size > 1_000_000 else set()
    return len(found)


def train(side):
    hub, most = Hub(), 0
    if side == "hangs":
        hub.before = lambda kind: kind == "lfs" and hub.closing.wait()
    variables = {"HF_ENDPOINT": hub.address, "HF_TOKEN": WRITER, "HF_HUB_DISABLE_XET": "1"}
    with tempfile.TemporaryDirectory() as folder:
        mirror = "" if side == "none" else f'[mirror]\nhub = "{REPO}"\nwait = "0s"'
        Path(folder, "train.py").write_text(CODE)
        (file := Path(folder, "c.toml")).write_text(f'train = "train.py:train"\ncheckpoints.every = 100\n{mirror}')
        command = [sys.executable, "-m", "perdure", "run", str(file)]
        driver = subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while driver.poll() is None:
            most = max(most, checkpoints(folder))
            time.sleep(0.2)
        hub.close()
        assert ("lfs" in hub.requests) == (side != "none")
        return perdure.load(file).runs[0].results["ms"], most


if __name__ == "__main__":
    sides = ("none", "works", "hangs")
    rounds = [{side: train(side) for side in sides[n % 3 :] + sides[: n % 3]} for n in range(ROUNDS)]
    for side in sides:
        times, counts = zip(*(measured[side] for measured in rounds), strict=True)
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{side:6} {statistics.median(times):.2f} ms a step ({spread}), at most {max(counts)} checkpoints")
