"""Tests on a real CUDA device. `make test-gpu` runs them without the folder above, whose warm starts it does without.

With TEST_DEVICE=cpu their bodies run on the CPU, and what only a GPU can show is left out.
"""

import os

import pytest

from harness import Project
from warm import COLD

GPUS = 0 if os.environ.get("TEST_DEVICE") == "cpu" else 1


class GpuProject(Project):
    on_gpu = bool(GPUS)
    device = "cuda" if GPUS else "cpu"
    resources = f"resources.gpus = {GPUS}\n"

    def straight_and_killed(self, source, toml="", resources=resources):
        """Two runs of a function that calls `kill_once`, of which it kills one. They must have the same bits."""
        header = "from faults import kill_once\n@dataclass\nclass Config:\n    kill: bool\n"
        self.function(source, f"retries = 0\ngrid.kill = [false, true]\ncheckpoints.every = 4\n{resources}{toml}")
        self.edit("train.py", "from faults import happen\n", header)
        self.run()
        straight, killed = sorted(self.runs(), key=lambda run: run.config["kill"])
        assert [resume["step"] for resume in killed.resumes] == [4]
        assert (killed.digest, repr(killed.metrics())) == (straight.digest, repr(straight.metrics()))
        assert killed.warnings == []
        return straight, killed

    def run(self, *flags, status=0, **options):
        """A failure shows the runs' logs, since the machine may be gone by the time that anyone looks."""
        try:
            return super().run(*flags, status=status, **options)
        except AssertionError:
            for log in self.root.rglob("log.txt"):
                print(f"{log.relative_to(self.root)}:\n{log.read_text()[-3000:]}")
            raise


@pytest.fixture(scope="session")
def gpu_count():
    import torch

    if GPUS and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.cuda.device_count() * GPUS


@pytest.fixture
def project(tmp_path, gpu_count):
    project = GpuProject(tmp_path / "project")
    project.environment[COLD] = "1"
    yield project
    project.close()
