"""Commands at 1,000 and 10,000 runs, and a resume after 100,000 and 1,000,000 logged steps."""

import functools
import shutil
import sys
import tempfile
from pathlib import Path

from commands import PERDURE, run, verdict
from turns import ratios

import perdure

CODE = """
import psutil, torch

def train(run):
    model = torch.nn.Linear(1, 1)
    for step in run.steps(run.config.steps, model=model):
        run.log(loss=run.config.point / step + model.bias.item())
    return {"read": psutil.Process().io_counters().read_chars}
"""


def campaign(folder, name, lines):
    (folder / "train.py").write_text(CODE)
    (file := folder / f"{name}.toml").write_text(f'train = "train.py:train"\ngoal = "min loss"\n{lines}')
    return file


def many(folder, count):
    """The seconds and the peak megabytes of each command."""
    file = campaign(folder, count, f"seeds = {[*range(10)]}\nconfig.steps = 3\ngrid.point = {[*range(count // 10)]}")
    found = {"run --dry-run": run(*PERDURE, "run", file, "--dry-run"), "run": run(*PERDURE, "run", file)}
    found |= {"run, with nothing to do": run(*PERDURE, "run", file)}
    return file, found | {command: run(*PERDURE, command, file) for command in ("status", "report")}


def resume(folder, steps):
    """The seconds of a command that trains the last step, and the bytes that its worker reads."""
    file = campaign(folder, steps, f"config = {{ steps = {steps + 1}, point = 1 }}")
    run(*PERDURE, "run", file, "--pause-after", steps, status=1)
    run(*PERDURE, "resume", file)

    def once():
        shutil.copytree(folder / "runs" / file.stem, copy := folder / f"copy-{steps}")
        seconds = run(*PERDURE, "run", file, "--dir", copy)[0]
        once.read = perdure.load(copy).runs[0].results["read"]
        shutil.rmtree(copy)
        return seconds

    return once


def main(folder):
    (small, at_small), (large, at_large) = many(folder, 1000), many(folder, 10_000)
    for name in at_small:
        print(
            f"{name:24}", *(f"{seconds:6.1f} s {peak:4.0f} MB  " for seconds, peak in (at_small[name], at_large[name]))
        )
    commands = {"torch": [sys.executable, "-c", "import torch"], "small": [*PERDURE, "status", small]}
    commands["large"] = [*PERDURE, "status", large]
    status = ratios({name: functools.partial(lambda line: run(*line)[0], line) for name, line in commands.items()}, 7)
    print("medians:", ", ".join(f"{name} {seconds:.2f} s" for name, (seconds, _) in status.items()))
    sides = {steps: resume(folder, steps) for steps in (100_000, 1_000_000)}
    for steps, (seconds, _) in ratios(sides, 3).items():
        print(
            f"a resume after {steps:,} steps: {seconds:.1f} s, and its worker reads {sides[steps].read / 1e3:,.0f} kB"
        )
    met = [
        verdict("status on 1,000 runs, against importing torch", status["small"][1], 0.5),
        verdict("status on 10,000, against 1,000", status["large"][0] / status["small"][0], 12),
        verdict("the driver's megabytes at 1,000 runs", at_small["run"][1], 120),
        verdict("the largest growth in time", max(at_large[name][0] / at_small[name][0] for name in at_small), 12),
        verdict("the largest growth in memory", max(at_large[name][1] / at_small[name][1] for name in at_small), 10),
        verdict("the growth in what a resume reads", sides[1_000_000].read / sides[100_000].read, 1.1),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
