"""Several drivers share a folder."""

import subprocess

import pytest

from harness import alive, bits, require_namespace, until

#: A real second host, as far as a process can tell: its own name, and its own pids.
ELSEWHERE = [
    "unshare",
    "--uts",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
    "sh",
    "-c",
    'hostname far && "$@"',
    "sh",
]


@pytest.fixture
def elsewhere():
    tried = subprocess.run([*ELSEWHERE, "true"], capture_output=True, text=True)
    require_namespace(tried.returncode == 0, f"tests may not make namespaces here: {tried.stderr}")
    return ELSEWHERE


def test_an_owner_that_is_stopped_taken_over_and_continued_leaves_one_history(project, straight):
    first = project.f('takeover = "2s"').start(faults={18: "gate"})
    owner = project.at(18)
    project.saved(16)
    owner.suspend()
    second = project.start(faults={40: "gate"})
    project.at(40)
    project.release(18)
    owner.resume()
    until(lambda: not alive(owner))
    project.release(40)
    assert "has been silent for 2s; taking the run over" in second.wait()
    first.wait()
    assert project.only().attempts == 2
    assert bits(project.only()) == straight()


def test_a_driver_waits_for_another_hosts_run_and_takes_it_when_that_host_dies(project, straight, elsewhere):
    far = project.f('takeover = "3s"').start(faults={18: "gate"}, prefix=elsewhere)
    until((project.root / "at-18").exists)
    project.saved(16)
    assert (project.only().state, project.only().pid) == ("running", None)
    near = project.start()
    until(lambda: "on far is running it" in near.output)
    assert project.only().attempts == 1
    far.kill()
    assert "from step 16" in near.wait()
    assert bits(project.only()) == straight()


def test_a_command_on_a_silent_host_is_taken_over_only_when_the_user_says_so(project, elsewhere):
    project.write("c.toml", 'command = ["sh", "-c", "[ -e began ] || { touch began; sleep 600; }"]\ntakeover = "2s"')
    far = project.start(prefix=elsewhere)
    until((project.root / "began").exists)
    far.kill()
    assert "If it is dead, pass --take-over" in project.run(status=1).stderr
    assert project.only().attempts == 1
    project.run("--take-over")


def test_drivers_share_one_count_of_retries(project):
    project.write("c.toml", 'command = ["sh", "-c", "until [ -e go ]; do sleep 0.05; done; exit 3"]')
    drivers = [project.start() for _ in range(3)]
    until(lambda: sum("is running it" in driver.output for driver in drivers) == 2)
    project.write("go", "")
    for driver in drivers:
        driver.wait(1)
    assert (project.only().attempts, project.only().error) == (2, "the command exited with status 3")
