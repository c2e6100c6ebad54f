"""What `nodes` and `cores` under [resources] ask for, and what is refused, without a cluster."""

import dataclasses

import pytest

import perdure
from perdure.config.file import read_campaign
from perdure.config.settings import Resources
from perdure.engines.devices import slots_for
from perdure.engines.ray.engine import runs_that_fit
from perdure.scheduler.tasks import train_job
from perdure.store.layout import RunFolder
from perdure.worker.distributed import by_rank
from perdure.worker.local_ranks import variables

TWO = "processes = 2\nnodes = 2"


@pytest.mark.parametrize(
    ("lines", "flags", "complaint"),
    [
        ("processes = 3\nnodes = 2", {"engine": "slurm"}, "cannot be spread evenly over 2 nodes.*such as 4"),
        ("nodes = 2", {"engine": "ray"}, '"processes" is 1, which cannot be spread evenly'),
        ("nodes = 0", {}, '"nodes"'),
        ("processes = 2\nthreads = 2\ncores = 3", {}, '"cores" is for the whole run, so it must be at least 4'),
        (TWO, {}, '"nodes" = 2, but this command would train on this machine only.*--engine slurm or --engine ray'),
        (TWO, {"inline": True}, "would train on this machine only"),
        (TWO, {"engine": "ray"}, 'needs a cluster. Set "address" under .ray.'),
        (f"{TWO}\n[thermal]", {"engine": "slurm"}, "can watch the GPUs of one node only"),
    ],
)
def test_what_cannot_be_done_is_refused_and_nothing_is_written(project, lines, flags, complaint):
    project.write("c.toml", f'train = "absent.py:train"\n[resources]\n{lines}')
    with pytest.raises(perdure.BadInput, match=complaint):
        perdure.run_campaign(project.file, **flags)
    assert [path.name for path in project.root.iterdir()] == ["c.toml"]


def test_a_campaign_that_spans_nodes_is_evaluated_here_but_not_trained(project):
    project.judged().done_inline()
    project.file.write_text(f"{project.file.read_text()}[resources]\n{TWO}")
    project.evaluated()
    project.cli("eval", "c.toml", "--inline", "--eval-episodes", "2")
    assert project.evaluated()
    assert "Use perdure run --fill-missing" in project.cli("eval", "c.toml", "--fill-missing", status=2).stderr
    assert "Pass --no-train" in project.cli("fork", "c.toml", "default", "lr=0.5", status=2).stderr
    assert "this machine only" in project.cli("verify", "c.toml", status=2).stderr


@pytest.mark.parametrize(
    ("given", "cores", "gpus"),
    [
        ({"processes": 8, "nodes": 2, "threads": 3, "gpus": 8}, 12, 4),
        ({"processes": 3, "nodes": 3, "cores": 10}, 4, 0),
        ({"cores": 9, "gpus": 0.5}, 9, 0.5),
    ],
)
def test_each_node_gets_its_share(given, cores, gpus):
    resources = Resources(**given)
    assert (resources.cores_per_node, resources.gpus_per_node) == (cores, gpus)


def test_cores_set_how_many_runs_go_at_once(project, monkeypatch):
    monkeypatch.setattr("perdure.processes.usable_cores", lambda: 16)
    assert len(slots_for(read_campaign(project.f("resources.cores = 5").file), None)) == 3


@pytest.mark.parametrize(
    ("room", "nodes", "runs"),
    [([], 2, 0), ([9], 2, 0), ([9, 1], 2, 1), ([9, 1, 1], 2, 2), ([2, 2, 2], 2, 3), ([5, 5, 1], 3, 1), ([4, 3], 1, 7)],
)
def test_a_run_needs_as_many_different_nodes_as_it_spans(room, nodes, runs):
    assert runs_that_fit(room, nodes) == runs


def test_ranks_are_numbered_node_by_node_and_keep_the_users_choice_of_network(project, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    job = train_job(read_campaign(project.f().file), RunFolder(project.root), 1, "token", [])
    assert variables(dataclasses.replace(job, processes=6, nodes=2), 4, "eth1") == {
        "RANK": "4",
        "LOCAL_RANK": "1",
        "GROUP_RANK": "1",
        "WORLD_SIZE": "6",
        "LOCAL_WORLD_SIZE": "3",
        "GLOO_SOCKET_IFNAME": "eth1",
        "NCCL_SOCKET_IFNAME": "ib0",
    }


def test_hardware_that_differs_between_ranks_is_recorded_with_their_numbers():
    assert by_rank(["A100"] * 4) == "A100"
    assert by_rank(["A100", "A100", "A100", "H100"]) == "A100 on ranks 0-2 and H100 on rank 3"
