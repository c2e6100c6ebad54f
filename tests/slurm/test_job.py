"""A job's script can wait in the queue across an upgrade. Never regenerate the fixture."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1-queued"


def test_the_scripts_that_format_1_queued_still_run(project):
    shutil.copytree(FIXTURE, project.root, dirs_exist_ok=True)
    slurm = project.root / "runs/c/slurm"
    for path in filter(Path.is_file, slurm.rglob("*")):
        text = path.read_text().replace("/project", str(project.root))
        path.write_text(text.replace("/venv/bin/python", sys.executable))

    subprocess.run(["bash", *slurm.glob("check-*.sh")], check=True)
    assert len(list(slurm.glob("checked-*"))) == 1
    subprocess.run(["bash", slurm / "0001/job.sh"], env=os.environ | {"SLURM_ARRAY_TASK_ID": "0"}, check=True)
    assert [(run.state, run.results) for run in project.runs()] == [("done", {"sum": 15}), ("done", {"sum": 30})]
    assert (slurm / "0001/0.ended").exists()
