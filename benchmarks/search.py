"""A search of 200 short trials on 2 slots, as whole commands: beside Optuna in two processes, and Ray Tune."""

import functools
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import JOB, PERDURE, run, verdict
from turns import ratios

from perdure.campaign.from_dict import toml_lines

SCRIPT = [sys.executable, JOB / "trials.py"]
steps = defaultdict(list)


def optuna(folder):
    return [[*SCRIPT, "optuna", folder / "journal"]] * 2


def tune(folder):
    return [[*SCRIPT, "tune"]]


def ours(folder):
    import trials

    search = {"trials": trials.TRIALS, "seed": len(steps[ours]), "rungs": trials.RUNGS, "space": trials.SPACE}
    keys = {"train": f"{JOB}/trials.py:train", "goal": "min loss", "search": search}
    (folder / "c.toml").write_text("".join(toml_lines(keys)))
    return [[*PERDURE, "run", folder / "c.toml", "--slots", 2]]


def timed(side):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as two:
        os.environ["STEPS"], commands, began = f"{folder}/steps", side(Path(folder)), time.perf_counter()
        list(two.map(lambda command: run(*command), commands))
        steps[side].append(os.path.getsize(os.environ["STEPS"]))
        return time.perf_counter() - began


def main():
    import mnist

    mnist.prepare()
    sides = {"Optuna": optuna, "Perdure": ours} | ({} if "--alone" in sys.argv else {"Ray Tune": tune})
    found = ratios({name: functools.partial(timed, side) for name, side in sides.items()}, 5)
    for name, (seconds, ratio) in found.items():
        print(f"{name:10} {seconds:5.1f} s  {ratio:5.2f}x  {statistics.median(steps[sides[name]]):,} steps")
    most = min(1.3, found.get("Ray Tune", (0, 1.3))[1])
    return 0 if verdict("Perdure's ratio", found["Perdure"][1], most) else 1


if __name__ == "__main__":
    sys.exit(main())
