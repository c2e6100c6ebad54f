"""A state of 20,000 small tensors against `torch.save` and `torch.load`; and saves after 1,000 earlier attempts."""

import contextlib
import io
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch
from commands import verdict
from turns import ratios

import perdure

CODE = """
import time, torch

def many(run):
    began = time.process_time()
    tensors = {f"layer{number}": torch.rand(16) for number in range(20_000)}
    made, times = time.process_time() - began, []
    for step in run.steps(7, tensors=tensors, ignore="times"):
        times.append(time.process_time())
    # With a checkpoint after every step, each save waits until the one before has been written.
    return {"first step": times[0] - made, "save": (times[-1] - times[1]) / (len(times) - 2)}

def twenty_saves(run):
    model, times = torch.nn.Linear(128, 128), []
    for step in run.steps(run.config.steps, model=model, ignore="times"):
        times.append(time.perf_counter())
    return {"seconds": times[-1] - times[0]}
"""


def train(file, **options):
    with contextlib.redirect_stdout(io.StringIO()) as quiet, contextlib.redirect_stderr(quiet):
        return perdure.run_campaign(file, inline=True, **options)


def paused(folder, name, lines):
    """A campaign whose run has a checkpoint at step 1, and a function that finishes a copy of it."""
    (file := folder / f"{name}.toml").write_text(f"checkpoints.every = 1\n{lines}")
    campaign = train(file, pause_after=1)
    campaign.resume("default")

    def finish():
        shutil.copytree(folder / "runs" / name, folder / "copy")
        os.sync()
        began = time.process_time()
        results = train(file, dir=folder / "copy").runs[0].results
        shutil.rmtree(folder / "copy")
        return results | {"began": began}

    return campaign.runs[0].folder.parent / "attempts", finish


def many_tensors(folder):
    """In CPU seconds. A resume is all from the command to the first step, except making the tensors."""
    _, finish = paused(folder, "many", 'train = "train.py:many"')
    tensors, file = {f"layer{number}": torch.rand(16) for number in range(20_000)}, folder / "theirs.pt"
    parts = {"torch": [], "Perdure": []}

    def theirs():
        began = time.process_time()
        torch.save(tensors, file)
        saved = time.process_time()
        for name, tensor in torch.load(file).items():
            tensors[name].copy_(tensor)
        parts["torch"] = [saved - began, time.process_time() - saved]
        return sum(parts["torch"])

    def ours():
        results = finish()
        parts["Perdure"] = [results["save"], results["first step"] - results["began"]]
        return sum(parts["Perdure"])

    ratio = ratios({"torch": theirs, "Perdure": ours}, 5)["Perdure"][1]
    for name, (save, resume) in parts.items():
        print(f"20,000 tensors, {name}: {save:.2f} s to save and {resume:.2f} s to resume")
    return verdict("Perdure's ratio", ratio, 1.5)


def many_attempts(folder):
    sides = {}
    for count in (0, 1000):
        attempts, finish = paused(folder, f"after{count}", 'train = "train.py:twenty_saves"\nconfig.steps = 22')
        # Copies of an attempt that was killed before it saved, and then the one that saved.
        (attempts / "0001").rename(last := attempts / f"{count + 1:04d}")
        for number in range(1, count + 1):
            shutil.copytree(last, attempts / f"{number:04d}", ignore=shutil.ignore_patterns("*.safetensors"))
        sides[count] = lambda finish=finish: finish()["seconds"]
    found = ratios(sides, 9)
    print(f"20 saves: {1e3 * found[0][0]:.0f} ms, and {1e3 * found[1000][0]:.0f} ms after 1,000 attempts")
    return verdict("The ratio", found[1000][1], 1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.py").write_text(CODE)
        sys.exit(0 if all([many_tensors(Path(scratch)), many_attempts(Path(scratch))]) else 1)
