"""Real two-node clusters on loopback."""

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
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.2"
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

    def daemon(self, *command, **variables):
        with (self.home / "daemons.log").open("ab") as log:
            environment = os.environ | self.environment | variables
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        self.callback(kill_tree, process)
        return process


class Slurm(Cluster):
    """Arrays hold 3 jobs at most. Its second partition never starts a job."""

    def __init__(self):
        super().__init__()
        home = self.home
        (home / "key").write_bytes(os.urandom(1024))
        (home / "key").chmod(0o400)
        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        self.daemon("munged", "--foreground", "--force", *(f"--{flag}={home / name}" for flag, name in files.items()))
        until((home / "munge").exists)
        nodes = "\n".join(
            f"NodeName={n} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs=2" for n in "ab"
        )
        (home / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=localhost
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
PartitionName=main Nodes=a,b Default=YES MaxTime=600 MaxCPUsPerNode=2
PartitionName=closed Nodes=a,b
""")
        self.environment = {"SLURM_CONF": str(home / "slurm.conf")}
        self.daemon("slurmctld", "-D")
        for node in "ab":
            self.daemon("slurmd", "-D", "-N", node)
        until(lambda: self("sinfo", "--noheader", "--states=idle", "--partition=main", "--format=%D") == ["2"])

    def __call__(self, *command):
        done = subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    def live(self):
        return self("squeue", "--noheader", "--array", "--format=%i")

    def clear(self):
        self("scancel", "--user=root")
        until(lambda: not self.live())


class Ray(Cluster):
    """Its head has 2 CPUs. `node` adds one with a single CPU and the resource "spare"."""

    def __init__(self):
        super().__init__()
        # Without this file Ray asks cloud hosts where it runs.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        port, self._nodes = free_port(), 0
        self.environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
        self.environment["RAY_ADDRESS"] = self.address = f"127.0.0.2:{port}"
        self._start("--head", f"--port={port}", "--include-dashboard=false", "--num-cpus=2", f"--temp-dir={self.home}")

    def node(self):
        return self._start(f"--address={self.address}", "--num-cpus=1", '--resources={"spare": 1}')

    def _start(self, *flags):
        self._nodes += 1
        ports = [f"--min-worker-port={10_000 + 500 * self._nodes}", f"--max-worker-port={10_499 + 500 * self._nodes}"]
        usual = ["--block", "--node-ip-address=127.0.0.2", "--disable-usage-stats", "--object-store-memory=80000000"]
        quiet = {"HOME": str(self.home), "RAY_USAGE_STATS_REPORT_URL": "disabled://none", "PYTHONUNBUFFERED": "1"}
        process = self.daemon(sys.executable, "-c", RAY, "start", *flags, *ports, *usual, **quiet)
        log = self.home / "daemons.log"
        until(lambda: process.poll() is not None or log.read_text().count("Ray runtime started") == self._nodes)
        assert process.poll() is None, log.read_text()
        return process
