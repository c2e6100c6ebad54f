"""One step under `run.steps`, under `perdure.loop` and under the peers, against a bare loop that indexes tensors."""

import contextlib
import io
import itertools
import sys
import tempfile
import time
from pathlib import Path

from commands import JOB, verdict
from turns import ratios

import perdure

#: Four epochs. Short turns suffer least from changes in the machine's speed.
STEPS = 316


def loop(data):
    import mnist
    import torch

    model = mnist.network()
    optimizer, began = torch.optim.Adam(model.parameters()), time.perf_counter()
    for x, y in itertools.islice(data, STEPS):
        mnist.learn(model, optimizer, x, y)
    return time.perf_counter() - began


def ours(name):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as quiet:
        config = f"config = {{ steps = {STEPS}, timed = true }}"
        (file := Path(folder, "c.toml")).write_text(f'train = "{JOB}/{name}.py:train"\n{config}')
        with contextlib.redirect_stderr(quiet):
            return perdure.run_campaign(file, inline=True).runs[0].results["seconds"]


def main():
    import mnist
    import trainers

    mnist.prepare()
    sides = {
        "a bare loop": lambda: loop(mnist.batches(*mnist.digits())),
        "run.steps": lambda: ours("ours"),
        "perdure.loop": lambda: ours("found"),
        "DataLoader": lambda: loop(itertools.chain.from_iterable(itertools.repeat(trainers.loader()))),
        "Accelerate": lambda: trainers.accelerate(STEPS)[1],
        "Lightning": lambda: trainers.lightning(STEPS)[1],
    }
    ratios(sides, 1)
    # A few percent take many rounds to tell from the machine's noise.
    close = ratios(dict(itertools.islice(sides.items(), 3)), 75)
    found = ({} if "--alone" in sys.argv else ratios(sides, 25)) | close
    for name, (seconds, ratio) in found.items():
        print(f"{name:12} {1e3 * seconds / STEPS:.2f} ms  {ratio:.2f}x")
    met = [verdict(f"The ratio of {name}", found[name][1], 1.05) for name in ("run.steps", "perdure.loop")]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
