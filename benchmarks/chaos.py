"""Random SIGKILLs of every kind of run, against the same runs left uninterrupted.

The seed fixes the victims and the delays. Where exactly a kill lands still depends on the machine's timing.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

import perdure
from perdure.formatting import table

FILES = Path(__file__).parent / "chaos_campaign"
MARK = "PERDURE_CHAOS"
IN_A_CAMPAIGN = {"worker": 90, "driver": 4, "driver's process group": 3, "fork server": 3}
FAULTS = ("runs that differ", "runs with warnings", "duplicate rows", "missing rows", "orphans")


@dataclass(frozen=True)
class Kind:
    file: str
    #: Its percentage of the kills. Those that take seconds to start again get fewer.
    share: int
    #: About how many seconds a resume takes, so that some kills can land in it.
    resume_seconds: float
    #: A trainer's checkpoint also has paths and times, so only its digest and weights can be compared.
    same_bytes: bool = True

    @property
    def is_script(self) -> bool:
        return self.file.endswith(".py")


KINDS = {
    "grid": Kind("grid.toml", 40, 0.2),
    "search": Kind("search.toml", 25, 0.2),
    "lightning": Kind("lightning.toml", 13, 0.6, same_bytes=False),
    "transformers": Kind("transformers.toml", 12, 0.6, same_bytes=False),
    "script": Kind("script.py", 5, 0.1),
    "sharded": Kind("sharded.toml", 5, 1.0),
}


def start(kind: Kind, folder: Path) -> subprocess.Popen:
    command, variables = ["-m", "perdure", "run", FILES / kind.file, "--dir", folder], {MARK: str(folder)}
    if kind.is_script:
        command = [FILES / kind.file]
        variables |= {"PERDURE_DIR": str(folder), "PERDURE_EVERY": "7", "OMP_NUM_THREADS": "1"}
    with open(f"{folder}.log", "a") as log:
        return subprocess.Popen(
            [sys.executable, *command], stdout=log, stderr=log, env=os.environ | variables, start_new_session=True
        )


def finish(process: subprocess.Popen, folder: Path) -> None:
    if process.wait():
        sys.exit(Path(f"{folder}.log").read_text()[-3000:])


def orphans(folder: Path) -> int:
    """Processes of this campaign that are still there 10 s after its driver ended."""
    deadline = time.monotonic() + 10
    while True:
        left = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARK) == str(folder)]
        if not left or time.monotonic() > deadline:
            return len(left)
        time.sleep(0.05)


def training(folder: Path) -> list[perdure.RunRecord]:
    return [run for run in perdure.load(folder) if run.pid] if (folder / "plan.json").exists() else []


def wait_for_a_moment(kind: Kind, run: perdure.RunRecord, chance: random.Random) -> psutil.Process:
    """Returns the worker. Most kills come after it has saved, so that it makes progress. Others hit its resume."""
    worker, attempt = psutil.Process(run.pid), max(run.folder.parent.glob("attempts/0*"))
    if chance.random() < 0.25:
        time.sleep(chance.uniform(0, kind.resume_seconds))
    else:
        while worker.status() != psutil.STATUS_ZOMBIE and not any(attempt.glob("checkpoints/0*")):
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.1))
    return worker


def torment(kind: Kind, folder: Path, kills: int, chance: random.Random, tally: Counter) -> None:
    """Until the campaign is done, or the tally has that many `kills`."""
    victims = {"script": 1} if kind.is_script else IN_A_CAMPAIGN
    process = start(kind, folder)
    while process.poll() is None and tally["kills"] < kills:
        if not (running := training(folder)):
            time.sleep(0.1)
            continue
        (victim,) = chance.choices(list(victims), list(victims.values()))
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = wait_for_a_moment(kind, chance.choice(running), chance)
            if worker.status() == psutil.STATUS_ZOMBIE:
                continue
            if victim == "worker":
                ranks = [child for child in worker.children() if "perdure.worker.rank" in child.cmdline()]
                chance.choice([worker, *ranks]).kill()
            elif victim == "fork server":
                assert worker.ppid() != process.pid, "the campaign has no fork server"
                worker.parent().kill()
            else:
                os.killpg(process.pid, signal.SIGKILL) if victim == "driver's process group" else process.kill()
                process.wait()
                tally["orphans"] += orphans(folder)
                process = start(kind, folder)
            tally.update([victim, "kills"])
            while worker.status() != psutil.STATUS_ZOMBIE:  # So that no worker is killed and counted twice.
                time.sleep(0.005)
    finish(process, folder)
    tally["orphans"] += orphans(folder)


def outcome(kind: Kind, run: perdure.RunRecord) -> tuple:
    if kind.same_bytes:
        saved = run.checkpoints[-1].read_bytes()
    else:
        saved = {name: tensor.numpy().tobytes() for name, tensor in run.weights().items()}
    return run.id, run.state, run.step, run.digest, run.results, run.metrics(), saved


def compare(kind: Kind, reference: perdure.Campaign, campaign: perdure.Campaign, tally: Counter) -> None:
    for expected, run in zip(reference, campaign, strict=True):
        steps = [row["step"] for row in run.rows()]
        tally["runs"] += 1
        tally["attempts"] += run.attempts
        tally["runs that differ"] += outcome(kind, expected) != outcome(kind, run)
        tally["runs with warnings"] += bool(run.warnings)
        tally["duplicate rows"] += len(steps) - len(set(steps))
        tally["missing rows"] += len({row["step"] for row in expected.rows()} - set(steps))
        for warning in run.warnings:
            print(f"{run.name}: {warning}", file=sys.stderr)


def measure(kind: Kind, kills: int, chance: random.Random) -> Counter:
    """The campaign is repeated until it has had that many kills."""
    tally = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        reference = Path(scratch, "uninterrupted")
        finish(start(kind, reference), reference)
        while tally["kills"] < kills:
            tally["campaigns"] += 1
            torment(kind, folder := Path(scratch, f"round-{tally['campaigns']}"), kills, chance, tally)
            compare(kind, perdure.load(reference), perdure.load(folder), tally)
            print(kind.file, dict(tally), file=sys.stderr, flush=True)
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=2000, help="for all kinds together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS, help="these kinds, with their usual shares")
    options = parser.parse_args()
    chance, began = random.Random(options.seed), time.monotonic()
    found = {name: measure(KINDS[name], -(-options.kills * KINDS[name].share // 100), chance) for name in options.only}
    found["all"] = sum(found.values(), Counter())
    counts = ("kills", *IN_A_CAMPAIGN, "script", "runs", "attempts", *FAULTS)
    print(table(["", *found], [[count, *(str(tally[count]) for tally in found.values())] for count in counts]))
    print(f"{time.monotonic() - began:.0f} s")
    return int(any(found["all"][fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
