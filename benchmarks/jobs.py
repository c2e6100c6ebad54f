"""Forty short jobs, two at a time, as whole commands; against the same jobs in two long-lived processes."""

import functools
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import JOB, PERDURE, run, verdict
from turns import ratios

SEEDS = range(40)
SWEEP = [sys.executable, JOB / "sweeps.py"]
SIDES = {
    "two long-lived processes": [[*SWEEP, "plain", *SEEDS[half::2]] for half in range(2)],
    "a fresh process each": [[*SWEEP, "plain", seed] for seed in SEEDS],
    "Optuna": [[*SWEEP, "optuna"]],
    "Hydra with joblib": [[*SWEEP, "hydra"]],
    "Ray Tune, reusing actors": [[*SWEEP, "tune"]],
}
losses = {}


def peer(name):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as two:
        os.environ["LOSSES"], began = folder, time.perf_counter()
        list(two.map(lambda command: run(*command), SIDES[name]))
        seconds = time.perf_counter() - began
        losses[name] = [Path(folder, str(seed)).read_text() for seed in SEEDS]
    return seconds


def ours():
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "c.toml")).write_text(
            f'train = "{JOB}/ours.py:train"\nseeds = {[*SEEDS]}\nconfig.steps = 100'
        )
        return run(*PERDURE, "run", file, "--slots", 2)[0]


def main():
    import mnist

    mnist.prepare()
    (first, base), *peers = [(name, functools.partial(peer, name)) for name in SIDES]
    ours()
    close = ratios({first: base, "Perdure": ours}, 9)
    others = {} if "--alone" in sys.argv else ratios({first: base, **dict(peers)}, 3)
    for name, (seconds, ratio) in (others | close).items():
        same = sum(a == b for a, b in zip(losses.get(name, ()), losses[first], strict=False))
        print(
            f"{name:26} {seconds:5.1f} s  {ratio:5.2f}x" + (f"  {same} of 40 results right" if name in losses else "")
        )
    return 0 if verdict("Perdure's ratio", close["Perdure"][1], 1.2) else 1


if __name__ == "__main__":
    sys.exit(main())
