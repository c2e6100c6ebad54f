"""Real clusters: of two nodes on loopback, or with a node on each host of a `Network`."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from harness import require_namespace, until

#: Ray would find its own address by looking up the route to a public one.
RAY = """
import ray._private.services as services
services.node_ip_address_from_perspective = lambda address=None: "{address}"
from ray.scripts.scripts import main
main()
"""


def require_own_host():
    reason = "clusters run only where there is nothing but loopback: use make test-services, as root"
    require_namespace(os.environ.get("PERDURE_TEST_OWN_HOST"), reason)


def free_port():
    with socket.create_server(("", 0)) as server:
        return server.getsockname()[1]


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):  # So that none sees another die.
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(member)
    process.wait()


class Cluster(contextlib.ExitStack):
    def __init__(self):
        require_own_host()
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        #: What a client needs.
        self.environment = {}

    def daemon(self, *command, cwd=None, **variables):
        with (self.home / "daemons.log").open("ab") as log:
            environment = os.environ | self.environment | variables
            words = list(map(str, command))
            process = subprocess.Popen(words, stdout=log, stderr=log, env=environment, cwd=cwd or self.home)
        self.callback(kill_tree, process)
        return process


class Slurm(Cluster):
    """Arrays hold 3 jobs at most. Its second partition never starts a job."""

    def __init__(self, network=None):
        super().__init__()
        home = self.home
        hosts = {host.name: host for host in network.nodes} if network else dict.fromkeys("ab")
        self._login, names = network.login.prefix() if network else [], ",".join(hosts)
        (home / "key").write_bytes(os.urandom(1024))
        (home / "key").chmod(0o400)
        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        self.daemon("munged", "--foreground", "--force", *(f"--{flag}={home / name}" for flag, name in files.items()))
        until((home / "munge").exists)
        here = "NodeHostname=localhost NodeAddr=127.0.0.1"
        places = {name: f"NodeAddr={host.address}" if host else here for name, host in hosts.items()}
        nodes = "\n".join(f"NodeName={name} {place} Port={free_port()} CPUs=2" for name, place in places.items())
        (home / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={f"login({network.login.address})" if network else "localhost"}
SlurmctldPort={free_port()}
SlurmUser=root
# A requeued job waits until its credential has expired.
AuthInfo=socket={home}/munge,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
MaxArraySize=3
{nodes}
PartitionName=main Nodes={names} Default=YES MaxTime=600 MaxCPUsPerNode=2
PartitionName=closed Nodes={names}
""")
        self.environment = {"SLURM_CONF": str(home / "slurm.conf")}
        self.daemon(*self._login, "slurmctld", "-D")
        for name, host in hosts.items():
            self.daemon(*(host.prefix() if host else []), "slurmd", "-D", "-N", name)
        idle = ("sinfo", "--noheader", "--states=idle", "--partition=main", "--format=%D")
        until(lambda: self(*idle) == [str(len(hosts))])

    def __call__(self, *command):
        environment = os.environ | self.environment
        done = subprocess.run([*self._login, *command], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    def live(self):
        return self("squeue", "--noheader", "--array", "--format=%i")

    def clear(self):
        self("scancel", "--user=root")
        until(lambda: not self.live())


class Ray(Cluster):
    """Its head has 2 CPUs. `node` adds one with a single CPU and the resource "spare".

    On a network the head is on the login host and has none, and each other host has a node with 2.
    """

    def __init__(self, network=None):
        super().__init__()
        # Without this file Ray asks cloud hosts where it runs.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        port, self._nodes = free_port(), []
        self.environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
        self.environment["RAY_ADDRESS"] = self.address = f"{network.login.address if network else '127.0.0.2'}:{port}"
        (temporary := self.home / "t").mkdir()
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={temporary}"]
        self._start(network and network.login, *head, f"--num-cpus={0 if network else 2}")
        self._await_nodes()
        for host in network.nodes if network else ():
            host.shell(f"mount -t tmpfs none {temporary}")  # Or nodes that start together would take one socket's name.
            self._start(host, f"--address={self.address}", "--num-cpus=2")
        self._await_nodes()

    def node(self):
        """The folder that it is started in is then deleted, as a job's scratch folder may be."""
        with tempfile.TemporaryDirectory() as folder:
            self._start(None, f"--address={self.address}", "--num-cpus=1", '--resources={"spare": 1}', cwd=folder)
            self._await_nodes()
        return self._nodes[-1]

    def _start(self, host, *flags, cwd=None):
        first, address = 10_500 + 500 * len(self._nodes), host.address if host else "127.0.0.2"
        ports = [f"--min-worker-port={first}", f"--max-worker-port={first + 499}"]
        usual = ["--block", f"--node-ip-address={address}", "--disable-usage-stats", "--object-store-memory=80000000"]
        quiet = {"HOME": str(self.home), "RAY_USAGE_STATS_REPORT_URL": "disabled://none", "PYTHONUNBUFFERED": "1"}
        quiet["RAY_raylet_start_wait_time_s"] = "90"
        ray = [*(host.prefix() if host else []), sys.executable, "-c", RAY.format(address=address)]
        self._nodes.append(self.daemon(*ray, "start", *flags, *ports, *usual, cwd=cwd, **quiet))

    def _await_nodes(self):
        log, newest = self.home / "daemons.log", self._nodes[-1]
        until(lambda: newest.poll() is not None or log.read_text().count("Ray runtime started") == len(self._nodes))
        assert newest.poll() is None, log.read_text()
