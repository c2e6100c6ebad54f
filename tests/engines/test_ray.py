"""On a real cluster of two nodes."""

import json
import signal

import psutil
import pytest

from clusters import free_port, kill_tree, require_own_host
from harness import alive, bits, until

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("ray")]

RAY = ("--engine", "ray")


def test_a_killed_node_and_a_killed_driver_change_no_bit(project, ray):
    node = ray.node()
    project.judged(top='seeds = [0, 1, 2]\nray.env = ["FAULTS"]')
    driver = project.start(*RAY, faults={"11@0": "gate", "12@1": "gate", "13@2": "gate", 40: "gate"})
    workers = [project.at(step) for step in (11, 12, 13)]
    assert sum(psutil.Process(node.pid) in worker.parents() for worker in workers) == 1
    kill_tree(node)
    until(lambda: "interrupted" in driver.output)
    for step in (11, 12, 13):
        project.release(step)
    worker = project.at(40)
    driver.kill()
    until(lambda: not alive(worker))
    project.run(*RAY)
    runs, expected = project.runs(), project.inline(dir=project.root / "alone").runs
    assert [(bits(run), run.episodes()) for run in runs] == [(bits(run), run.episodes()) for run in expected]


def test_without_an_address_it_starts_a_cluster_on_loopback_and_leaves_nothing(project, straight):
    require_own_host()
    driver = project.f(every=1000).start(*RAY, faults={17: "gate", "pace": 0.05})
    project.at(17)
    family = driver.family()
    listening = {c.laddr.ip for p in family if alive(p) for c in p.net_connections() if c.status == "LISTEN"}
    driver.signal_group(signal.SIGINT)
    project.release(17)
    assert "saved at step" in driver.wait(130)
    until(lambda: not any(map(alive, family)), 20)
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert bits(project.done_inline()) == straight()


def test_what_no_node_can_do_is_named_before_any_run_starts(project, ray):
    project.write("c.toml", 'command = ["touch", "ran"]\nresources.threads = 3')
    assert "no node of the Ray cluster has" in project.run(*RAY, status=2).stderr
    project.edit("c.toml", "3", "1")
    (hidden := project.root / "hidden").mkdir()
    alone = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden)]
    assert f"cannot see or write to {hidden}" in project.start(*RAY, "--dir", "hidden", prefix=alone).wait(2)
    project.edit("c.toml", "resources", f"ray.address = {json.dumps(f'127.0.0.1:{free_port()}')}\nresources")
    assert "no Ray cluster answers" in project.run(*RAY, status=2).stderr
    assert not (project.root / "ran").exists()
