"""One run across nodes that have their own addresses and host names, on real Slurm and real Ray."""

import contextlib
import json
import shutil
import subprocess
import sys

import psutil
import pytest
from hosts import Network

import clusters
from harness import PROGRAMS, alive, bits, until

pytestmark = pytest.mark.services


class Site(contextlib.ExitStack):
    """Three nodes, so that two are left when one is lost, and a project that is run from their login host."""

    def __init__(self, engine, project):
        clusters.require_own_host()
        super().__init__()
        self._engine, self._project = engine, project

    def __enter__(self):
        self.network = self.enter_context(Network("abc"))
        self.cluster = self.enter_context((clusters.Slurm if self._engine == "slurm" else clusters.Ray)(self.network))
        self._project.environment |= self.cluster.environment
        return self

    def perdure(self, *arguments, **options):
        return self._project.background(*arguments, prefix=self.network.login.prefix(self._project.root), **options)

    def run(self, **options):
        return self.perdure("run", "c.toml", "--engine", self._engine, **options)

    def log(self):
        """Of all attempts."""
        return "".join(log.read_text() for log in sorted(self._project.root.glob("runs/c/*/attempts/*/log.txt")))

    def ranks(self):
        """And the workers that start them on further nodes."""
        programs, found = {"perdure.worker", "perdure.worker.rank", "perdure.slurm.nodes"}, []
        for process in (process for node in self.network.nodes for process in node.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if programs & set(process.cmdline()) else []
        return found


def spread(project, program, processes, top=""):
    top = f'retries = 0\nray.env = ["FAULTS"]\n{top}'
    project.f(top, tables=f"[resources]\nprocesses = {processes}\nnodes = 2\n")
    for name in (program, "uneven.py"):
        shutil.copy(PROGRAMS / name, project.root)
    project.edit("c.toml", "f.py", program)
    return project


def on_one_machine(project):
    project.edit("c.toml", "nodes = 2", "nodes = 1")
    (run,) = project.inline(dir=project.root / "alone")
    assert run.attempts == 1
    return bits(run)


STRANGER = """
import json, socket, sys
addresses, port = json.load(open(sys.argv[1]))
with socket.create_connection((min(each for each in addresses if each.startswith("192.0.2.")), port)) as connection:
    connection.recv(32)
    connection.sendall(bytes(32) + (1).to_bytes(4) + bytes(32))
    print(connection.recv(32))
"""


@pytest.mark.xdist_group("slurm nodes")
def test_on_slurm_a_stranger_a_cut_cable_a_killed_node_and_scancel_change_no_bit(project):
    spread(project, "ranked.py", 2, top='takeover = "3s"').gate_start("perdure.slurm.nodes")
    project.edit("ranked.py", "    own = {", "    print('printed by rank', run.rank)\n    own = {")
    with Site("slurm", project) as site:
        driver = site.run(faults={f"{step} on 1": "gate" for step in (6, 14, 23)})
        where = until(lambda: [each for each in project.root.glob("runs/c/*/.tmp-*/addresses") if each.read_text()])
        stranger = [*site.network.login.prefix(), sys.executable, "-c", STRANGER, where[0]]
        assert subprocess.run(stranger, capture_output=True, text=True).stdout == "b''\n"
        project.release("start")

        rank = project.at("6 on 1")
        node, addresses = site.network.host_of(rank), json.loads(where[0].read_text())[0]
        assert (node.address in addresses, rank.environ()["GLOO_SOCKET_IFNAME"]) == (False, "wire")
        assert "ConnectionRefusedError" in subprocess.run(stranger, capture_output=True, text=True).stderr
        project.saved(4)
        node.unplug()
        until(lambda: not alive(rank) and f"the node {node.name} was lost, with rank 1" in site.log())
        node.plug_in()

        assert site.network.host_of(project.at("14 on 1")) is node
        project.saved(12)
        node.kill()
        job_log = project.root / "runs/c/slurm/0001/0.log"
        until(lambda: "One of this job's nodes is unreachable" in job_log.read_text())
        # Slurm would do this by itself after five minutes.
        site.cluster("scontrol", "update", f"NodeName={node.name}", "State=DOWN", "Reason=lost")

        project.at("23 on 1")
        site.cluster("scancel", "--user=root")
        until(lambda: "Saving and stopping" in job_log.read_text().rpartition("resumed")[2])
        project.release("23 on 1")
        driver.wait(1)
        until(lambda: not site.ranks())
    assert ("saved at step 23" in job_log.read_text(), site.log().count("printed by rank 1\n")) == (True, 3)
    assert not list(project.root.glob("runs/c/*/.tmp-*"))
    expected = on_one_machine(project)
    assert bits(project.done_inline()) == expected


@pytest.mark.xdist_group("ray nodes")
def test_on_ray_a_killed_node_changes_no_bit_of_a_sharded_model(project):
    with Site("ray", spread(project, "sharded.py", 4)) as site:
        driver = site.run(faults={"10 on 3": "gate"})
        rank = project.at("10 on 3")
        node = site.network.host_of(rank)
        assert [rank.environ()[name] for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")] == ["1", "2", "4"]
        project.saved(8)
        node.kill()
        driver.wait()
        until(lambda: not site.ranks())
    assert f"the node {node.name} was lost, with rank 2" in site.log()
    assert (project.only().attempts, bits(project.only())) == (2, on_one_machine(project))
