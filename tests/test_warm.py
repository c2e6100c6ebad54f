"""The harness's warm processes are what they stand in for."""

import os
import signal

import psutil
import pytest

import warm
from harness import alive, bits, until


@pytest.mark.parametrize("cold", [False, True])
def test_a_driver_has_the_same_family_signals_and_bits_however_it_was_started(project, straight, cold):
    project.environment |= {warm.COLD: "1"} if cold else {}
    driver = project.f().start(faults={17: "gate"})
    worker = project.at(17)
    server = worker.parent()
    assert [server.ppid(), server.parent().ppid()] == [driver.process.pid, os.getpid()]
    assert [os.getsid(process.pid) for process in (worker, server)] == [worker.pid, server.pid]
    assert ("perdure.engines.server" in server.cmdline(), "perdure" in server.parent().cmdline()) == (cold, cold)
    family = psutil.Process(driver.process.pid).children(recursive=True)
    driver.signal_group(signal.SIGKILL)
    driver.wait(-signal.SIGKILL)
    until(lambda: not any(map(alive, family)), 10)
    project.run()
    assert bits(project.only()) == straight()


@pytest.mark.parametrize("change", [{"PYTHONHASHSEED": "1"}, {"OMP_NUM_THREADS": "2"}])
def test_a_variable_that_is_read_at_the_start_gets_a_new_interpreter(change):
    for module in ("perdure", *warm.WORKERS):
        assert warm.is_warm_enough(module, warm.TEMPLATE_ENVIRONMENT)
        assert not warm.is_warm_enough(module, warm.TEMPLATE_ENVIRONMENT | change)


@pytest.mark.parametrize("name", ["sitecustomize.py", "package/__init__.py"])
def test_a_python_path_with_more_than_plain_modules_gets_a_new_interpreter(project, name):
    project.write(name, "")
    assert not warm.is_warm_enough("perdure", warm.TEMPLATE_ENVIRONMENT | {"PYTHONPATH": str(project.root)})


def test_a_module_on_the_python_path_replaces_one_that_the_template_has(project):
    project.environment["PYTHONPATH"] = str(project.write("site/optuna.py", "ANSWER = 7").parent)
    project.function("def train(run):\n    import optuna\n    return {'answer': optuna.ANSWER}").run()
    assert project.only().results == {"answer": 7}
