"""Signals save at a boundary, and nothing outlives its driver."""

import signal

import psutil
import pytest

from harness import alive, bits, until


def deliver(process, number):
    """Send a signal, and wait until the process has taken it."""
    process.send_signal(number)
    with open(f"/proc/{process.pid}/status") as status:
        until(lambda: (status.seek(0), "ShdPnd:\t0000000000000000" in status.read())[1])


def ask_to_leave(project, driver, moment, number):
    worker = project.at(moment)
    driver.signal_group(number)
    until(lambda: "Saving and stopping" in driver.output)
    return worker


def test_ctrl_c_saves_and_exits_130(project, straight):
    driver = project.f("seeds = [0, 1]", every=1000).start("--slots", "1", faults={17: "gate", "pace": 0.05})
    ask_to_leave(project, driver, 17, signal.SIGINT)
    project.release(17)
    assert "1 interrupted, 1 pending. Run the same command to continue." in driver.wait(130)
    run = project.runs()[0]
    assert (run.state, len(run.checkpoints), project.trained()[-1]) == ("interrupted", 1, (run.id, run.step))
    assert bits(project.inline().runs[0]) == straight()


def test_ctrl_c_twice_leaves_without_waiting_for_the_step(project, straight):
    driver = project.f().start(faults={17: "gate"})
    worker = ask_to_leave(project, driver, 17, signal.SIGINT)
    driver.signal_group(signal.SIGINT)
    driver.wait(130)
    assert not alive(worker)
    assert bits(project.inline().runs[0]) == straight()


def test_ctrl_c_inline_saves_too(project, straight):
    driver = project.f(every=1000).start("--inline", faults={17: "SIGINT"})
    driver.wait(130)
    assert project.only().step == 17
    assert bits(project.inline().runs[0]) == straight()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_to_every_process_during_backward_gives_one_save(project, straight, number):
    driver = project.f(every=1000, tables="[config]\nworkers = 2").start(faults={17: "gate"})
    worker = project.at(17)
    family = driver.family()
    assert len(family) == 4, "the fork server, the worker and two loaders"
    ask_to_leave(project, driver, 17, number)
    for process in family:
        process.send_signal(number)
    deliver(worker, number)
    project.release(17)
    driver.wait(128 + number)
    assert not any(map(alive, family))
    assert [path.name for path in project.only().checkpoints] == ["000000017.safetensors"]
    assert bits(project.inline().runs[0]) == straight()


def test_keep_2_and_ten_preemptions_leave_two_checkpoints_and_the_best(project, straight):
    project.f("retries = 0", every=1000).run(faults=dict.fromkeys(range(5, 55, 5), "SIGTERM"))
    run = project.only()
    assert run.attempts == 11
    assert bits(run) == straight()
    left = sorted(path.name for path in run.folder.parent.rglob("*.safetensors"))
    losses = {row["step"]: row["loss"] for row in run.metrics()[1:]}
    bests = {min(range(1, last + 1), key=losses.get) for last in (50, 65)}
    assert left == sorted(
        ["000000050.safetensors", "000000065.final.safetensors", *(f"{s:09d}.safetensors" for s in bests)]
    )


def test_swallowing_the_interruption_does_not_make_a_run_done(project):
    source = """
        def train(run):
            try:
                for step in run.steps(9):
                    happen(step, run)
            except BaseException:
                pass
            return {"step": step}
    """
    project.function(source).run(faults={4: "SIGTERM"})
    assert (project.only().attempts, project.only().results) == (2, {"step": 9})


def test_a_function_that_handles_the_signal_itself_and_returns_is_not_done(project):
    source = """
        import signal
        def train(run):
            told = []
            signal.signal(signal.SIGTERM, lambda *_: told.append(True))
            happen("fit", run)
            return {"cut short": bool(told)}
    """
    project.function(source).run(faults={"fit": "SIGTERM"})
    assert (project.only().attempts, project.only().results) == (2, {"cut short": False})


def test_a_function_without_steps_is_interrupted_where_it_is(project):
    source = """
        def train(run):
            try:
                happen("fit", run)
            except KeyboardInterrupt:
                (run.folder / "own checkpoint").touch()
    """
    driver = project.function(source).start(faults={"fit": "gate"})
    ask_to_leave(project, driver, "fit", signal.SIGTERM)
    driver.wait(143)
    assert project.only().state == "interrupted"
    assert (project.only().folder / "own checkpoint").exists()


def test_a_pool_of_the_users_own_ends_its_processes_as_usual(project):
    source = """
        import atexit, multiprocessing, time
        def train(run):
            global unclosed
            unclosed = open(run.folder / "notes", "w")
            unclosed.write("kept")
            atexit.register((run.folder / "exited").touch)
            for step in run.steps(2):
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    pool.apply(abs, [1])
                    pool.apply_async(time.sleep, [600])
    """
    project.function(source).run()
    run = project.only()
    assert (run.attempts, (run.folder / "notes").read_text(), (run.folder / "exited").exists()) == (1, "kept", True)


def test_a_child_that_is_terminated_as_soon_as_it_is_forked_ends_and_does_not_interrupt_the_run(project):
    source = """
        import multiprocessing, time
        def train(run):
            for step in run.steps(20):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -15
    """
    assert project.function(source, "retries = 0").done_inline().attempts == 1


@pytest.mark.parametrize("fork", ["1", "0"])
def test_no_descendant_is_left_after_the_worker_and_then_the_driver_are_killed(project, fork):
    project.environment["PERDURE_FORK"] = fork
    driver = project.f(tables="[config]\nworkers = 1").start(faults={"loading": "gate!"})
    worker = project.at("loading").parent()
    family = driver.family()
    worker.kill()
    driver.kill()
    until(lambda: not any(map(alive, family)), 10)


@pytest.mark.parametrize("victims", ["driver", "driver's group", "driver and server"])
def test_subprocesses_end_with_the_driver(project, victims):
    escapes = victims != "driver and server"
    project.write("fit.sh", f"{'setsid' * escapes} sleep 600 &\n(sleep 600 &)\necho $$ > at-fit\nwait")
    project.write("c.toml", 'command = ["sh", "fit.sh"]')
    driver = project.start()
    until(
        lambda: (
            [process.name() for process in driver.family()].count("sleep") == 2 and (project.root / "at-fit").exists()
        )
    )
    family = driver.family()
    if victims == "driver and server":
        psutil.Process(driver.process.pid).suspend()
        family[0].kill()
    driver.signal_group(signal.SIGKILL) if victims == "driver's group" else driver.process.kill()
    until(lambda: not any(map(alive, family)), 10)


def test_a_killed_fork_server_is_replaced(project, straight):
    driver = project.f().start(faults={17: "gate"})
    project.at(17).parent().kill()
    driver.wait()
    assert bits(project.only()) == straight()


def test_a_worker_leaves_a_preloaded_modules_temporary_files_to_the_next(project):
    project.write("shared.py", "import tempfile\nfolder = tempfile.TemporaryDirectory(dir='.')")
    source = "import os, shared\ndef train(run): return {'there': os.path.isdir(shared.folder.name)}"
    project.function(source, 'seeds = [0, 1]\npreload = ["shared"]').run("--slots", "1")
    assert [run.results for run in project.runs()] == [{"there": True}] * 2


def test_a_preload_that_starts_threads_falls_back_to_fresh_interpreters(project, straight):
    project.write("busy.py", "import torch\ntorch.set_num_threads(2)\ntorch.ones(2**20).exp()")
    assert "has started threads, so each run starts a fresh" in project.f('preload = ["busy"]').run().stderr
    assert bits(project.only()) == straight()
