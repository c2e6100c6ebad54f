"""The fork server that `perdure run` starts before it has checked the campaign file."""

import psutil
import pytest

import perdure
from harness import alive
from perdure.engines.launch import early_start

SOURCE = """
    import os

    def train(run):
        return {"server": os.getppid(), "threads": os.environ["OMP_NUM_THREADS"]}
    """


def children():
    return set(psutil.Process().children())


@pytest.mark.parametrize(("guess", "is_used"), [("", True), ("resources.threads = 2", False)])
def test_it_is_used_only_if_it_has_the_campaigns_settings(project, guess, is_used):
    project.function(SOURCE)
    before = children()
    with early_start(project.write("guess.toml", f'train = "train.py:train"\n{guess}')):
        (server,) = children() - before
        (run,) = perdure.run_campaign(project.file).runs
    assert (run.results["server"] == server.pid, run.results["threads"], alive(server)) == (is_used, "1", False)


def test_it_ends_if_the_file_is_refused(project):
    before = children()
    with early_start(project.function(SOURCE, "sedes = [1]").file):
        (server,) = children() - before
        with pytest.raises(perdure.BadInput, match="sedes"):
            perdure.run_campaign(project.file)
    assert not alive(server)


@pytest.mark.parametrize(
    "text", ["train = ", 'command = ["true"]', 'train = ""\nresources = 1', 'train = ""\nresources.threads = "two"']
)
def test_none_is_started_for_a_file_that_is_broken_or_needs_no_torch(project, text):
    before = children()
    with early_start(project.write("c.toml", text)):
        assert children() == before
