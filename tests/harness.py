"""A user's project folder, driven through the real command line."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import perdure

PROGRAMS = Path(__file__).parent / "programs"
PERDURE = [sys.executable, "-m", "perdure"]
#: The ways in which a file is lost.
DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "NUL": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.01)
    return found


def require_namespace(is_there, reason):
    """CI must not pass for having skipped."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def bits(run):
    """All that must be the same. The final checkpoint's bytes hold the weights, the optimizer and the generators."""
    assert run.state == "done", run.error
    return run.digest, run.results, run.metrics(), run.checkpoints[-1].read_bytes()


def shown(run):
    """Its media, with each image's content in place of its path."""
    return [each | ({"path": each["path"].read_bytes()} if "path" in each else {}) for each in run.media()]


class Driver:
    """A command in the background, in a process group of its own."""

    def __init__(self, command, cwd, env, log):
        self.log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(command, cwd=cwd, env=env, stdout=file, stderr=file, start_new_session=True)

    @property
    def output(self):
        return self.log.read_text()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_group(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        """SIGKILL to the driver alone. Its descendants must end by themselves."""
        family = self.family()
        self.process.kill()
        self.process.wait()
        until(lambda: not any(map(alive, family)), 10)

    def wait(self, status=0):
        assert self.process.wait(200) == status, self.output
        return self.output


class Project:
    def __init__(self, root):
        self.root = root
        self.root.mkdir(parents=True, exist_ok=True)
        self.drivers = []
        self.environment = {}

    @property
    def file(self):
        return self.root / "c.toml"

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def f(self, top="", *, every=4, tables=""):
        """A campaign of F."""
        for name in ("f.py", "faults.py"):
            shutil.copy(PROGRAMS / name, self.root)
        top = textwrap.dedent(top)
        self.write(
            "c.toml", f'train = "f.py:train"\ngoal = "min loss"\n{top}\n[checkpoints]\nevery = {every}\n{tables}'
        )
        return self

    def judged(self, keys="window = 0.1", top="", **options):
        """A campaign of F whose final window is evaluated."""
        shutil.copy(PROGRAMS / "judge.py", self.root)
        return self.f(top, tables=f'[evaluate]\nfunction = "judge.py:evaluate"\n{keys}\n', **options)

    def with_media(self, top=""):
        """A campaign of 12 steps that logs images, text and histograms."""
        shutil.copy(PROGRAMS / "media.py", self.root)
        self.f(top)
        self.edit("c.toml", "f.py", "media.py")
        return self

    def tuned(self, top="", tables=""):
        """A campaign that trains a head on a frozen base, and evaluates its window."""
        shutil.copy(PROGRAMS / "tuned.py", self.root)
        self.f(top, tables=f'[evaluate]\nfunction = "tuned.py:evaluate"\nwindow = 0.25\n{tables}')
        self.edit("c.toml", "f.py", "tuned.py")
        return self

    def evaluated(self):
        """Each (pid, seed, step) that was evaluated since the last call."""
        path = self.root / "evaluated.txt"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [tuple(map(int, line.split())) for line in lines]

    def function(self, source, toml=""):
        """A campaign of the given function, which has torch, perdure and `happen` at hand."""
        shutil.copy(PROGRAMS / "faults.py", self.root)
        header = "from dataclasses import dataclass\nimport torch, perdure\nfrom faults import happen\n"
        self.write("train.py", header + textwrap.dedent(source))
        self.write("c.toml", 'train = "train.py:train"\n' + textwrap.dedent(toml))
        return self

    def configured(self, top, config):
        """A campaign file with these lines, and then a table of these values."""
        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items())
        self.write("c.toml", f"{top}\n[config]\n{lines}")
        return self

    def _env(self, faults):
        return os.environ | self.environment | {"FAULTS": json.dumps(faults or {})}

    def cli(self, *arguments, status=0, faults=None, cwd=None):
        command = [*PERDURE, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd or self.root, env=self._env(faults), capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def run(self, *flags, status=0, faults=None):
        return self.cli("run", "c.toml", *flags, status=status, faults=faults)

    def background(self, *arguments, faults=None, prefix=()):
        log = self.root.parent / f"{self.root.name}-driver-{len(self.drivers)}.log"
        self.drivers.append(Driver([*prefix, *PERDURE, *arguments], self.root, self._env(faults), log))
        return self.drivers[-1]

    def start(self, *flags, **options):
        return self.background("run", "c.toml", *flags, **options)

    def dashboard(self):
        """Its process, and the address that it has printed."""
        server = self.background("ui", "c.toml", "--port", "0")
        return server, until(lambda: re.search(r"http://\S+(?=\n)", server.output))[0]

    def kill_worker(self, pid):
        """And wait for the driver to start the next."""
        psutil.Process(pid).kill()
        until(lambda: self.only().pid not in (None, pid))

    def inline(self, **options):
        """In the test's own process, which saves importing torch again."""
        return perdure.run_campaign(self.file, inline=True, **options)

    def done_inline(self):
        (run,) = self.inline()
        assert run.state == "done", run.error
        return run

    def runs(self, **options):
        return perdure.load(self.file, **options).runs

    def only(self):
        (run,) = self.runs()
        return run

    def at(self, moment):
        """Wait for a worker to reach a gate, and give its process."""
        until((self.root / f"at-{moment}").exists)
        return psutil.Process(int((self.root / f"at-{moment}").read_text()))

    def gate_start(self, *words):
        """Hold a Python with these arguments at the gate "start", before it has run a line of its program."""
        source = f"""
            import os, sys, time
            from pathlib import Path
            if {set(words)} <= set(sys.orig_argv):
                root, parent = Path({str(self.root)!r}), os.getppid()
                (root / "pid-start").write_text(str(os.getpid()))
                (root / "pid-start").rename(root / "at-start")
                while os.getppid() == parent and not (root / "pass-start").exists():
                    time.sleep(0.01)
            """
        self.before_each_python(source)

    def before_each_python(self, source):
        """Have every Python that this project starts run `source` before its own program."""
        folders = [self.write("site/sitecustomize.py", source).parent, self._env(None).get("PYTHONPATH")]
        self.environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))

    def release(self, moment):
        (self.root / f"pass-{moment}").touch()

    def saved(self, step):
        until(lambda: any(path.name.startswith(f"{step:09d}") for run in self.runs() for path in run.checkpoints))

    def trained(self):
        """Each (run id, step) that was trained since the last call."""
        path = self.root / "trained.txt"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [(line.split()[0], int(line.split()[1])) for line in lines]

    def killed_at(self, step, saved):
        """Start the campaign, and kill its driver in the middle of a step."""
        driver = self.start(faults={step: "gate"})
        self.at(step)
        self.saved(saved)
        driver.kill()
        return self

    def close(self):
        for driver in self.drivers:
            if driver.process.poll() is None:
                driver.kill()
