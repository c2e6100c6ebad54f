import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("harness", "surface.recorded")

import clusters  # noqa: E402
from harness import Project, bits  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts background commands with Ctrl-C ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests and the processes that they start share what Numba compiles.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "numba"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["PERDURE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.close()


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
