import gc
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from perdure.store import layout
from perdure.store.exactness import Checked

pytest.register_assert_rewrite("harness", "surface.recorded")

import clusters  # noqa: E402
import warm  # noqa: E402
from harness import Project, bits, require_namespace  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts background commands with Ctrl-C ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
subprocess.Popen = warm.Popen
# The tests and the processes that they start share what Numba compiles.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "numba"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would otherwise walk again and again through all that the tests import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["PERDURE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _share_the_machine():
    """Tests run side by side, where torch's own threads would only wait for each other."""
    warm.template()  # Now, so that no test takes it for a process that it has left behind.
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def loopback_only():
    only_loopback = [name for _, name in socket.if_nameindex()] == ["lo"]
    require_namespace(only_loopback, "only loopback may exist: run under tests/loopback-only")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.close()


@pytest.fixture
def no_alarm(tmp_path):
    """No run of the test, or of a module's `learnt` campaign, is told that a resume would differ."""
    yield
    folders = [tmp_path, *tmp_path.parent.glob("learnt*")]
    files = [file for folder in folders for file in folder.rglob(layout.EXACTNESS)]
    assert [finding.text for file in files for finding in Checked.read(file).findings] == []


@pytest.fixture(scope="session")
def straight(tmp_path_factory):
    """The bits of an uninterrupted F."""
    known = {}

    def bits_of(**config):
        key = tuple(sorted(config.items()))
        if key not in known:
            with pytest.MonkeyPatch.context() as patch:
                patch.delenv("FAULTS", raising=False)  # Those of whichever test is the first to ask.
                (run,) = Project(tmp_path_factory.mktemp("straight")).f().inline(set=config).runs
            assert run.attempts == 1
            known[key] = bits(run)
        return known[key]

    return bits_of


@pytest.fixture(scope="session")
def slurm_cluster():
    with clusters.Slurm() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def ray_cluster():
    with clusters.Ray() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, project):
    project.environment |= slurm_cluster.environment
    yield slurm_cluster
    slurm_cluster.clear()


@pytest.fixture
def ray(ray_cluster, project):
    project.environment |= ray_cluster.environment
    return ray_cluster
