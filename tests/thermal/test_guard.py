"""The temperature guard, with real child processes and a scripted sensor."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest

from harness import PROGRAMS, alive, bits, until
from perdure.config.settings import Thermal
from perdure.engines.devices import installed_gpus
from perdure.thermal.rule import Heat
from surface.recorded import assert_keys

QUICK = ["--poll-seconds", "0.02", "--status-file", "guard.json"]
#: It has a child in a session of its own, as a launcher's ranks are.
WORKER = """
    import os, signal, subprocess, sys, time
    rank = subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=-1, start_new_session=True)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    with open("pids.tmp", "w") as file:
        file.write(f"{os.getpid()} {rank.pid}")
    os.rename("pids.tmp", "pids")
    while not os.path.exists("finish"):
        time.sleep(0.01)
    sys.exit(3)
"""


def heat(project, words):
    project.write("temperatures.tmp", words).rename(project.root / "temperatures")


@pytest.fixture
def gpus(project, tmp_path):
    shutil.copy(PROGRAMS / "pynvml.py", tmp_path)
    project.environment |= {"PYTHONPATH": str(tmp_path), "TEMPERATURES": str(project.root / "temperatures")}
    heat(project, "40 40 40 40")
    return project


def guarded(project, *flags):
    project.write("worker.py", WORKER)
    guard = project.background("guard", *QUICK, *flags, "--", sys.executable, "worker.py")
    until((project.root / "pids").exists)
    return guard, [psutil.Process(int(pid)) for pid in (project.root / "pids").read_text().split()]


def status(project):
    return json.loads((project.root / "guard.json").read_text())


def stopped(*family):
    return [process.status() == psutil.STATUS_STOPPED for process in family]


@pytest.mark.parametrize(
    ("readings", "paused"),
    [
        ([92, 93, 85, 85, 85, 92], ".PPP.."),
        ([95, 85, 85, 86, 85, 85, 85], "PPPPPP."),
        ([None, 50, None, None, 50, 50, 50], "...PPP."),
        ([95, 50, 50, None, 50, 50, 50], "PPPPPP."),
    ],
)
def test_it_pauses_at_93_or_two_failures_and_goes_on_after_three_safe_readings_in_a_row(readings, paused):
    state, seen = Heat(), ""
    for reading in readings:
        state = state.after(reading or "lost", Thermal())
        seen += "P" if state.paused else "."
    assert seen == paused


@pytest.mark.parametrize("trouble", ["93", "lost"])
def test_the_whole_family_stands_still_while_its_gpu_is_hot_or_unreadable(gpus, trouble):
    guard, family = guarded(gpus, "--gpu", "1")
    heat(gpus, "99 60 99 99")
    until(lambda: status(gpus).get("temperature") == 60)
    assert (stopped(*family), status(gpus)["pauses"]) == ([False, False], 0)  # Card 0 is not its concern.
    assert_keys("guard", status(gpus))
    heat(gpus, f"40 {trouble} 40 40")
    until(lambda: all(stopped(*family)))
    heat(gpus, "40 86 40 40")
    until(lambda: status(gpus)["temperature"] == 86)
    assert (status(gpus)["state"], stopped(*family)) == ("paused", [True, True])
    heat(gpus, "40 85 40 40")
    until(lambda: not any(stopped(*family)))
    gpus.write("finish", "")
    guard.wait(3)
    assert [status(gpus)[key] for key in ("state", "exit_status", "pauses")] == ["finished", 3, 1]


@pytest.mark.parametrize(("number", "exit"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 7)])
def test_a_signal_reaches_a_paused_command_and_its_exit_status_comes_back(gpus, number, exit):
    guard, family = guarded(gpus)
    heat(gpus, "99 40 40 40")
    until(lambda: all(stopped(*family)))
    guard.process.send_signal(number)
    guard.wait(exit)
    until(lambda: not any(map(alive, family)))


def test_a_guard_that_is_killed_does_not_leave_its_command_stopped(gpus):
    gpus.gate_start("perdure.thermal.brake")
    guard, family = guarded(gpus)
    gpus.at("start").terminate()  # A signal to a whole job also reaches the guard's watchdog.
    gpus.release("start")
    heat(gpus, "99 40 40 40")
    until(lambda: all(stopped(*family)))
    guard.signal_group(signal.SIGKILL)
    until(lambda: not any(stopped(*family)))
    gpus.write("finish", "")
    until(lambda: not any(map(alive, family)))


def test_without_nvml_it_asks_nvidia_smi_for_that_gpu(project):
    project.write("bin/nvidia-smi", '#!/bin/sh\n[ "$1 $2" = "-i 1" ] && cat temperatures\n').chmod(0o755)
    project.write("bin/pynvml.py", "class NVMLError(Exception): pass\ndef nvmlInit(): raise NVMLError\n")
    folder = project.root / "bin"
    project.environment |= {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(folder)}
    heat(project, "71")
    guard, _ = guarded(project, "--gpu", "1")
    until(lambda: status(project).get("temperature") == 71)
    project.write("finish", "")
    guard.wait(3)


def test_it_says_why_a_sensor_cannot_be_read(project):
    guard, _ = guarded(project, "--sensor", "echo 55 C", "--query-failures", "100")
    until(lambda: 'did not print a single number: "55 C"' in guard.output)
    guard.process.terminate()
    guard.wait(143)


def test_the_commands_own_arguments_reach_it_untouched(project):
    words = ["--seeds", "0", "1", "--gpu", "$HOME; x"]
    done = project.cli("guard", "--sensor", "echo 20", "--", "printf", "%s|", *words)
    assert done.stdout == "".join(f"{word}|" for word in words)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--resume-at", "93", "--", "true"], "for resuming must be below"),
        (["--poll-seconds", "0", "--", "true"], "--poll-seconds = 0"),
        (["--pause-at", "nan", "--", "true"], "--pause-at"),
        (["--gpu", "0,1", "--", "true"], "--gpu takes one"),
        (["--sensor", "echo 20", "--", "nowhere"], '"nowhere" cannot be started'),
    ],
)
def test_bad_input_exits_2(project, flags, named):
    assert named in project.cli("guard", *flags, status=2).stderr


def test_in_a_campaign_only_the_hot_gpus_run_pauses(gpus):
    source = """
        import os
        def train(run):
            happen("GPU-" + os.environ["CUDA_VISIBLE_DEVICES"], run)
    """
    gpus.function(source, "seeds = [0, 1]\n[resources]\ngpus = 1\n[thermal]\npoll_seconds = 0.02")
    gpus.environment["CUDA_VISIBLE_DEVICES"] = "1,2"
    heat(gpus, "99 40 40 99")
    driver = gpus.start(faults={"GPU-1": "gate", "GPU-2": "gate"})
    one, two = gpus.at("GPU-1"), gpus.at("GPU-2")
    heat(gpus, "99 40 95 99")
    until(lambda: stopped(one, two) == [False, True])
    gpus.release("GPU-1"), gpus.release("GPU-2")
    until(lambda: sorted(run.state for run in gpus.runs()) == ["done", "running"])
    heat(gpus, "99 40 40 99")
    assert driver.wait().count("cooling") == 1


def test_a_pause_counts_towards_neither_a_timeout_nor_a_takeover(project, straight):
    thermal = '[thermal]\npoll_seconds = 0.02\nsensor = ["cat", "temperatures"]'
    project.f('timeout = "4s"\ntakeover = "3s"', tables=thermal)
    heat(project, "40")
    driver = project.start(faults={30: "gate"})
    worker = project.at(30)
    heat(project, "99")
    until(lambda: all(stopped(worker)))
    project.release(30)
    project.write("other.toml", project.file.read_text().partition("[thermal]")[0])
    other = project.background("run", "other.toml", "--dir", "runs/c")
    until(lambda: "waiting" in other.output)
    (note,) = project.root.glob("runs/c/*/attempts/0001/cooling")
    began = float(note.read_text())
    until(lambda: float(note.read_text()) > began + 5)
    heat(project, "40")
    driver.wait(), other.wait()
    assert (project.only().attempts, bits(project.only())) == (1, straight())


def test_a_run_that_is_paused_for_heat_still_saves_when_told_to_leave(project):
    project.f(tables='[thermal]\npoll_seconds = 0.02\nsensor = ["cat", "temperatures"]')
    heat(project, "40")
    driver = project.start(faults={30: "gate"})
    worker = project.at(30)
    heat(project, "99")
    until(lambda: all(stopped(worker)))
    driver.signal_group(signal.SIGTERM)
    until(lambda: not any(stopped(worker)))
    project.release(30)
    driver.wait(143)
    assert project.only().step >= 30


def test_an_evaluator_command_is_guarded_too(gpus):
    gpus.write("old/1.pt", "gate")
    evaluator = f"{sys.executable} {PROGRAMS / 'evaluator.py'}"
    driver = gpus.background("eval", "old/{step}.pt", "--command", evaluator, "--cuda", "--gpu", "2", *QUICK)
    command = psutil.Process(int(until(lambda: next((p.read_text() for p in gpus.root.glob("at-gate")), None))))
    assert command.environ()["CUDA_VISIBLE_DEVICES"] == "2"
    heat(gpus, "40 40 99 40")
    until(lambda: all(stopped(command)) and status(gpus)["state"] == "paused")
    gpus.release("gate")
    heat(gpus, "99 99 40 99")
    driver.wait()


EVALUATE = ["eval", "old/{step}.pt", "--command", f"{sys.executable} {PROGRAMS / 'evaluator.py'}"]


@pytest.mark.parametrize(
    ("flags", "visible", "told", "card"),
    [
        (["--cuda", "1"], None, "1", 1),
        (["--cuda=0", "--gpu", "0"], None, "0", 0),
        (["--cuda", "1"], "3,2", "1", 2),
        (["--cuda"], "3", "true", 3),
    ],
)
def test_an_evaluators_index_is_the_gpu_that_the_guard_watches(gpus, monkeypatch, flags, visible, told, card):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus.environment |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    gpus.write("old/1.pt", "gate")
    heat(gpus, " ".join("40" if number == card else "99" for number in range(4)))
    driver = gpus.background("eval", *flags, *EVALUATE[1:], *QUICK)
    command = psutil.Process(int(until(lambda: next((p.read_text() for p in gpus.root.glob("at-gate")), None))))
    cuda = json.loads((gpus.root / "calls.jsonl").read_text())["config"]["cuda"]
    seen = command.environ()["CUDA_VISIBLE_DEVICES"].split(",")
    assert (json.dumps(cuda), seen[0 if cuda is True else cuda]) == (told, str(card))
    heat(gpus, " ".join("99" if number == card else "40" for number in range(4)))
    until(lambda: all(stopped(command)) and status(gpus)["state"] == "paused")
    gpus.release("gate")
    heat(gpus, "40 40 40 40")
    driver.wait()


def test_an_evaluator_function_gets_the_index_as_its_device(gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus.write("old/1.pt", "1")
    gpus.write("judge.py", "def evaluate(snapshot):\n    return {'index': snapshot.device.index}\n")
    gpus.cli("eval", "old/{step}.pt", "--function", "judge.py:evaluate", "--cuda", "2")
    assert json.loads((gpus.root / "runs/eval/status.json").read_text())["tasks"]["old"]["metrics"]["index_mean"] == 2


def test_where_no_gpu_is_listed_the_evaluator_and_the_sensor_still_get_the_index(project, monkeypatch):
    if installed_gpus():
        pytest.skip("this machine has a GPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    project.write("old/1.pt", "1")
    done = project.cli(*EVALUATE, "--cuda", "1", "--sensor", "echo 4{gpu}", *QUICK)
    assert json.dumps(json.loads((project.root / "calls.jsonl").read_text())["config"]["cuda"]) == "1"
    assert (status(project)["temperature"], "no matching GPU was found" in done.stderr) == (41, True)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--cuda", "4"], "has 4 GPUs"),
        (["--cuda", "1", "--gpu", "2"], "are different GPUs"),
        (["--cuda", "0,1"], "takes one GPU index"),
        (["--cuda", "-1"], "takes one GPU index"),
    ],
)
def test_an_index_that_names_no_single_gpu_exits_2(gpus, monkeypatch, flags, named):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus.write("old/1.pt", "1")
    assert named in gpus.cli(*EVALUATE, *flags, status=2).stderr
