"""Training goes on while the file server does not answer, and steering stays exact."""

import errno
import os
import shutil
import threading
import time

import pytest

import perdure
from harness import PROGRAMS, until
from perdure.store.inbox import Inbox
from perdure.training import background_io
from perdure.training.background_io import BackgroundIO

SOURCE = """
    import stalls, time

    @dataclass(frozen=True)
    class Config:
        add: int = perdure.steerable(1)

    def train(run: perdure.Run[Config]):
        state = {"total": 0}
        for step in run.steps(30, state=state):
            happen(step, run)
            state["total"] += run.config.add
            run.log(total=state["total"])
            if step >= 12:
                run.log_system(memory=1)  # Its file is made during the stall.
                torch.backends.cudnn.benchmark = True  # And this is found then.
            if step in (12, 14, 18, 19, 20):
                time.sleep(0.3)  # The loop looks at its inbox after each of these.
    """


@pytest.mark.parametrize("killed", [False, True])
def test_steps_go_on_during_a_stall_and_a_change_that_waited_applies_at_its_journalled_step(project, killed):
    shutil.copy(PROGRAMS / "stalls.py", project.root)
    driver = project.function(SOURCE, "checkpoints.every = 18").start(faults={10: "gate", 19: "gate", 20: "gate"})
    project.at(10)
    stalled = project.write("stalled", "")
    assert perdure.load(project.file).steer("default", {"add": 100}, wait=0) is None
    project.release(10)
    worker = project.at(19)
    run = project.only()
    assert (len(run.metrics()) < 10, run.checkpoints) == (True, []), "the rows and the checkpoint are waiting"
    if killed:
        worker.kill()
        worker.wait()
    stalled.unlink()
    project.release(19)
    project.at(20)
    project.saved(18)
    project.release(20)
    driver.wait()

    run = project.only()
    first = run.changes[0]["step"]
    assert first == 1 if killed else first in (20, 21)
    assert [row["total"] for row in run.metrics()] == [n + 99 * max(0, n + 1 - first) for n in range(1, 31)]
    assert [warning.split()[0] for warning in run.warnings] == ["torch.backends.cudnn.benchmark"]


def test_an_inbox_that_cannot_be_read_for_a_while_ends_no_attempt(project, monkeypatch):
    read = Inbox.commands

    def commands(inbox):
        if threading.current_thread().name.startswith("perdure-inbox"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(inbox)

    monkeypatch.setattr(Inbox, "commands", commands)
    run = project.f(tables="[config]\nsteps = 3").done_inline()
    assert (run.attempts, len(run.warnings)) == (1, 1)
    assert "inbox of commands could not always be read (Input/output error)" in run.warnings[0]


def test_a_slow_disk_gets_only_a_share_of_the_loops_time_and_all_is_done_in_order(monkeypatch):
    monkeypatch.setattr(background_io, "MAX_WAIT_SECONDS", 0.05)
    slow, done, waited_for = BackgroundIO("test"), [], 0
    for number in range(10):
        slow.run(lambda number=number: (time.sleep(0.03), done.append(number)))
        waited_for += number in done
        slow.wait()
    assert (done, waited_for < 5) == ([*range(10)], True)


def test_after_a_call_has_failed_no_later_one_is_done(monkeypatch):
    monkeypatch.setattr(background_io, "MAX_WAIT_SECONDS", 0)
    rows, answers, done = BackgroundIO("test"), threading.Event(), []
    for call in (answers.wait, lambda: 1 / 0, lambda: done.append("a row after the gap")):
        rows.run(call)
    answers.set()
    until(lambda: not rows.busy)
    with pytest.raises(ZeroDivisionError):
        rows.wait()
    assert done == []
