"""The phantoms example, killed twice on the way. Run it in the environment of `make test-yolo`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import perdure
from perdure.recipes.nodules.study import pools_of
from perdure.recipes.nodules.tables import read_scans

PERDURE = [sys.executable, "-m", "perdure"]
#: Seconds into each of the first two commands, so that on 2 cores one falls in each experiment.
KILLS = 100, 600


def main(folder: Path) -> int:
    subprocess.run([*PERDURE, "init", "phantoms"], cwd=folder, check=True)
    file, began = folder / "phantoms.toml", time.monotonic()
    for seconds in KILLS:
        with subprocess.Popen([*PERDURE, "run", file]) as driver:
            time.sleep(seconds)
            driver.kill()
    subprocess.run([*PERDURE, "run", file], check=True)
    print(f"{(time.monotonic() - began) / 60:.1f} minutes", flush=True)
    subprocess.run([*PERDURE, "nodules", "score", file], check=True)

    campaign, shared, wrong = perdure.load(file), 0, 0
    for run in campaign:
        parts = [
            read_scans(run.folder / f"{name}.csv") for name in ("seriesuids", "validation_scans", "training_scans")
        ]
        shared += sum(map(len, parts)) - len(set().union(*parts))
        wrong += [row["step"] for row in run.metrics()] != list(range(1, 1 + run.config["epochs"]))
    resumed = sum(run.attempts > 1 for run in campaign)
    print(
        f"{resumed} runs resumed, {wrong} have an epoch twice or not at all, {shared} scans are on two sides of a fold"
    )
    return 0 if pools_of(campaign)["2.5d"].froc.cpm > 0.7 and resumed and not (shared or wrong) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="phantoms-"))))
