"""`perdure doctor`, with real kills. Each fault must be named, with its fix."""

import errno
import fcntl
import mmap
import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from harness import alive, until
from perdure.doctor import disk
from perdure.doctor.report import Check, Diagnosis, Section

#: In every process of the doctor. A resume then forgets torch's generator.
FORGETS = """
import torch
torch.set_rng_state = lambda state: None
"""


def verdicts(report):
    return {name.strip(): verdict for verdict, name in re.findall(r"^  (ok|note|FAIL) +(.{17})", report, re.M)}


def test_all_holds_here_and_nothing_is_left(project):
    project.environment["HF_TOKEN"] = "hf_not_for_a_report"
    done = project.cli("doctor")
    found = verdicts(done.stdout)
    assert [found[name] for name in ("convolution", "attention", "LSTM with dropout", "mixed precision")] == ["ok"] * 4
    assert (found["claims"], done.stderr.count("ended by SIGKILL")) == ("ok", 4)
    assert re.search(r"torch +2\.", done.stdout)
    assert "hf_not" not in done.stdout
    assert list(project.root.iterdir()) == []


def test_it_catches_a_generator_that_is_not_restored(project):
    project.write("c.toml", 'command = ["true"]')
    project.before_each_python(FORGETS)
    report = project.cli("doctor", "c.toml", status=1).stdout
    assert verdicts(report)["LSTM with dropout"] == "FAIL"
    assert "agree until one is resumed from step 6, and differ from step 7" in report
    assert "4 of " in report.splitlines()[-1]


def test_a_gpu_that_is_not_there_is_a_failure_that_points_to_the_cluster(project):
    project.write("c.toml", 'command = ["true"]\nresources.gpus = 64\nslurm.partition = "gpu"')
    project.environment["CUDA_VISIBLE_DEVICES"] = "MIG-1"
    report = project.cli("doctor", "c.toml", status=1).stdout
    assert (verdicts(report)["engine"], verdicts(report)["writes"]) == ("FAIL", "ok")
    assert '"gpus" = 64' in report
    assert "pass --engine" in report


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["d.toml"], "no such file"), (["--engine", "slrum"], 'Did you mean "slurm"?'), (["--dir", "c.toml"], "a file")],
)
def test_bad_input_is_refused(project, arguments, said):
    project.write("c.toml", 'command = ["true"]')
    assert said in project.cli("doctor", *arguments, status=2).stderr


def test_after_a_signal_nothing_is_left_and_after_a_kill_the_next_doctor_cleans_up(project):
    def training():
        return list(project.root.glob(".perdure-doctor-*/runs/*/attempts/0001"))

    first = project.background("doctor")
    (left, *_) = until(training)
    first.kill()
    second = project.background("doctor")
    until(lambda: not left.exists() and training())
    family = second.family()
    second.process.send_signal(signal.SIGTERM)
    assert "same command" not in second.wait(128 + signal.SIGTERM)
    assert list(project.root.iterdir()) == []
    until(lambda: not any(map(alive, family)))


@pytest.mark.parametrize(("options", "found"), [("size=2m", "No space left"), ("ro", "Read-only")])
def test_a_disk_that_cannot_hold_runs_is_named_and_nothing_is_trained(project, options, found):
    (place := project.root / "disk").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", place], capture_output=True, text=True)
    if mounted.returncode:
        pytest.skip(f"tests may not mount a file system here: {mounted.stderr}")
    try:
        report = project.cli("doctor", "--dir", "disk/runs", status=1).stdout
        assert list(place.iterdir()) == []
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)
    assert verdicts(report)["writes"] == "FAIL"
    assert all(text in report for text in (found, "(tmpfs, ", "Nothing was trained"))


def refusing(number):
    def refuse(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return refuse


def merging(source, target):
    """As a mount of an object store renames a folder."""
    shutil.copytree(source, target, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "expected"),
    [
        (os, "link", refusing(errno.EPERM), ("hard links", "note", "copied for each run")),
        (mmap, "mmap", refusing(errno.ENODEV), ("mmap", "note", "into memory")),
        (fcntl, "flock", refusing(errno.ENOLCK), ("locks", "FAIL", "No locks available")),
        (fcntl, "flock", lambda *arguments: None, ("locks", "FAIL", "acquired twice")),
        (os, "rename", merging, ("claims", "FAIL", "two workers could share a run")),
        (time, "time", lambda now=time.time: now() + 10, ("clock", "note", "behind")),
        (time, "time", lambda now=time.time: now() - 600, ("clock", "FAIL", "10m00s ahead")),
    ],
)
def test_each_lack_of_a_file_system_is_told_apart(tmp_path, monkeypatch, owner, name, fault, expected):
    usual = {check.name: check.verdict for check in disk.check_disk(tmp_path)}
    monkeypatch.setattr(owner, name, fault)
    (check,) = (check for check in disk.check_disk(tmp_path) if check.verdict != usual[check.name])
    assert (check.name, check.verdict) == expected[:2]
    assert expected[2] in check.found
    assert list(tmp_path.iterdir()) == []


def test_what_an_error_quotes_has_no_secrets(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setenv("HOME", "/home/ada")
    said = "0123456789abcdef\nexport HF_TOKEN='a b'\nhttps://ada:pw@host/x\n/home/ada/runs /home/adam"
    shown = str(Diagnosis([Section("Title", checks=[Check.failed("engine", said, "")])], 1)).split()
    assert shown[3:9] == ["***", "export", "HF_TOKEN=***", "https://***@host/x", "~/runs", "/home/adam"]
