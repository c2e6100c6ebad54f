"""Whether a run with dropout that is killed, and resumed as documented, ends with the weights of one that was not."""

import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from commands import JOB, PERDURE, run

import perdure

STEPS = 400
KILLS = random.Random(0).sample(range(60, STEPS), 5)

KILLER = """
import os, ours

def train(run):
    log = run.log
    def log_or_die(**values):
        log(**values)
        if len(steps := run.__dict__.setdefault("logged", [])) + 1 == {fatal} and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        steps.append(values)
    run.log = log_or_die
    return ours.train(run)
"""


def peer(name, fatal):
    with tempfile.TemporaryDirectory() as folder:
        for step in [fatal, None] if fatal else [None]:
            run(sys.executable, JOB / "trainers.py", json.dumps([name, STEPS, folder, step]), status=-9 if step else 0)
        return torch.load(f"{folder}/weights")


def ours(name, fatal):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(KILLER.format(fatal=fatal))
        config = f"config = {{ steps = {STEPS}, dropout = 0.1 }}\ncheckpoints.every = 50"
        (file := Path(folder, "c.toml")).write_text(f'train = "train.py:train"\n{config}')
        run(*PERDURE, "run", file)
        (record,) = perdure.load(file)
        assert (record.attempts, [row["step"] for row in record.rows()]) == (1 + bool(fatal), [*range(1, STEPS + 1)])
        return record.weights()


def main():
    import mnist

    mnist.prepare()
    same = {}
    for name, side in {"perdure": ours, "lightning": peer, "accelerate": peer}.items():
        with ThreadPoolExecutor(2) as two:
            straight, *others = two.map(side, [name] * 7, [None, None, *KILLS])
        repeats, *killed = [all(torch.equal(straight[key], other[key]) for key in straight) for other in others]
        same[name] = sum(killed)
        print(f"{name:11} the same after {sum(killed)} of {len(killed)} kills; without a kill: {repeats}")
    return 0 if same["perdure"] == len(KILLS) else 1


if __name__ == "__main__":
    sys.exit(main())
