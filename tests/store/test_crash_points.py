"""A crash at any operation on the store leaves the result unchanged."""

import itertools
import os
import shutil
import subprocess
import sys

from harness import PROGRAMS, bits
from warm import SCRIPTS


def test_a_worker_that_crashes_at_every_write_fsync_and_rename_in_turn(project, straight):
    tags = list(range(1, 141))
    project.f('preload = ["crashes"]', tables=f"keep = 1\n[config]\nsteps = 9\n[grid]\ntag = {tags}")
    shutil.copy(PROGRAMS / "crashes.py", project.root)
    project.run()
    runs = project.runs()
    crashes = [[marker.read_text() for marker in run.folder.parent.glob("crashed-*")] for run in runs]
    assert {name for names in crashes for name in names} == {"write", "fsync", "rename", "replace", "unlink"}
    assert crashes[-1] == [], "the tags must reach past a run's last operation"
    assert all(crashes[: crashes.index([])])
    for run in runs:
        assert bits(run) == straight(steps=9), run.name
        assert run.weights("best")
    assert list(project.root.glob("runs/**/.tmp-*")) == []


def test_a_driver_that_crashes_at_each_of_its_own_operations_in_turn(project):
    project.write("c.toml", 'command = ["touch", "{folder}/made"]\nrequire = ["made"]')
    shutil.copy(PROGRAMS / "crashes.py", project.root)
    script = project.write("crashing.py", "import crashes; from perdure.cli.app import main; main()")
    for point in itertools.count(1):
        shutil.rmtree(project.root / "runs", ignore_errors=True)
        environment = os.environ | {"CRASH_AT": str(point), SCRIPTS: "1"}
        if subprocess.run([sys.executable, script, "run", project.file], env=environment).returncode == 0:
            break
        project.inline()
        assert (project.only().state, project.only().attempts) == ("done", 1)
        assert list(project.root.glob("runs/**/.tmp-*")) == []
    assert point > 8
