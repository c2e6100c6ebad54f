"""`perdure.fit` against the plain trainers: the time of a step, and the weights and rows after 20 random SIGKILLs.

python benchmarks/fit.py [steps | kills] [--cpu-time]
"""

import contextlib
import functools
import io
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from commands import JOB, verdict
from turns import ratios

import perdure

KILLS = 20
#: Steps between two checkpoints.
EVERY = 7
TRAINERS = ("lightning", "transformers")


def timed(trainer, how):
    """Seconds for a step. Set-up and the final save are left out.

    Both sides are a campaign's function, so that both have torch's deterministic kernels.
    """
    clock = "process_time" if "--cpu-time" in sys.argv else "perf_counter"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.chdir(folder))
        stack.enter_context(contextlib.redirect_stdout(quiet := io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(quiet))
        config = f'config = {{ trainer = "{trainer}", clock = "{clock}", plain = {json.dumps(how == "plain")} }}'
        Path("c.toml").write_text(f'train = "{JOB}/fitted.py:timed"\n{config}')
        (run,) = perdure.run_campaign("c.toml", inline=True).runs
        assert run.state == "done", run.error
        return run.results["seconds"]


def steps(trainer):
    sides = {how: functools.partial(timed, trainer, how) for how in ("plain", "perdure.fit")}
    ratios(sides, 1)
    found = ratios(sides, 75)
    print(f"{trainer}: " + ", ".join(f"{how} {1e3 * seconds:.2f} ms" for how, (seconds, _) in found.items()))
    return verdict(f"{trainer}: perdure.fit's ratio", found["perdure.fit"][1], 1.05)


def start(folder, *arguments):
    variables = {"PERDURE_DIR": str(folder / "runs"), "PERDURE_EVERY": str(EVERY)}
    variables["PYTHONPATH"] = str(Path(perdure.__file__).parents[1])
    command = [sys.executable, JOB / "fitted.py", *arguments]
    with (folder / "log.txt").open("a") as log:
        return subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        )


def saved(folder):
    return max((int(path.name[:9]) for path in folder.glob("runs/*/attempts/*/checkpoints/0*")), default=0)


def kills(trainer):
    """Each falls at a random time after a random checkpoint, whatever the trainer or Perdure is then doing."""
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as killed:
        plain, killed = Path(plain), Path(killed)
        assert start(plain, trainer, "plain").wait() == 0, (plain / "log.txt").read_text()
        expected = json.loads((plain / "result.json").read_text())
        landed = 0
        for step in sorted(random.sample(range(expected["steps"] // 2), KILLS)):
            process, step = start(killed, trainer), max(step, saved(killed) + 1)
            while process.poll() is None and saved(killed) < step:
                time.sleep(0.005)
            time.sleep(random.uniform(0, EVERY * expected["seconds"]))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            landed += process.wait() == -signal.SIGKILL
        assert start(killed, trainer).wait() == 0, (killed / "log.txt").read_text()[-3000:]
        found, (run,) = json.loads((killed / "result.json").read_text()), perdure.load(killed / "runs").runs
        checks = {
            f"{KILLS} kills": landed == KILLS,
            "the same weights": found["weights"] == expected["weights"],
            f"the same {len(expected['rows'])} rows": run.metrics() == expected["rows"],
            "no warning": not run.warnings,
        }
        resumes = (killed / "log.txt").read_text().count("perdure: resuming")
    print(
        f"{trainer}, {resumes} resumes: " + ", ".join(name + ("" if ok else " MISSED") for name, ok in checks.items())
    )
    return all(checks.values())


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    parts = [part for part in (steps, kills) if part.__name__ in sys.argv] or [steps, kills]
    passed = [part(trainer) for part in parts for trainer in TRAINERS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
