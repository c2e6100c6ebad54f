"""One run in several processes, over gloo."""

import shutil

import pytest
import torch
from safetensors import safe_open

import perdure
from harness import PROGRAMS, Project, alive, bits, until

pytestmark = pytest.mark.services


def ranked(project, processes=2, resources=""):
    project.f("retries = 0", tables=f"[resources]\nprocesses = {processes}\n{resources}\n")
    shutil.copy(PROGRAMS / "ranked.py", project.root)
    project.edit("c.toml", "f.py", "ranked.py")
    return project


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return ranked(Project(tmp_path_factory.mktemp("two"))).done_inline()


def test_ranks_share_weights_and_snapshots_and_draw_their_own_numbers(two):
    first, second = two.results["ranks"]
    assert [(first[name] == second[name]) for name in ("weight", "best", "pinned", "draws")] == [True] * 3 + [False]
    assert (first["rank"], second["rank"]) == ("0", "1")
    with safe_open(two.checkpoints[-1].with_suffix(".rank1.safetensors"), "pt") as file:
        extra = {name for name in file.keys() if name.startswith("model")}  # noqa: SIM118
    assert extra == {"model/1.running_mean", "model/1.running_var"}
    assert two.weights()["0.weight"].sum().item() == first["weight"]


def test_killed_ranks_and_a_signal_to_all_change_no_bit(project, two):
    driver = ranked(project).start(faults={"10 on 1": "gate", 17: "gate", "22 on 1": "SIGTERM"})
    project.at("10 on 1").kill()
    leader = project.at(17)
    family = leader.children()
    leader.kill()
    assert "interrupted" in driver.wait()
    run = project.only()
    assert (run.attempts, len(family), any(map(alive, family))) == (4, 1, False)
    assert bits(run) == bits(two)
    assert "rank 1 was ended by SIGKILL" in project.cli("logs", "c.toml", run.id).stdout


def test_three_ranks_learn_what_one_does_and_are_exact(project):
    alone = ranked(project, 1).inline(set={"noisy": False}).runs[0]
    ranked(project, 3)
    project.inline(set={"noisy": False}, dir=project.root / "a", pause_after=13).resume("noisy")
    resumed, straight = (project.inline(set={"noisy": False}, dir=project.root / name).runs[0] for name in "ab")
    assert (resumed.attempts, bits(resumed)) == (2, bits(straight))
    torch.testing.assert_close(straight.weights(), alone.weights())
    torch.testing.assert_close(straight.metrics(), alone.metrics(), rtol=1e-5, atol=0)


def test_all_ranks_take_a_change_and_a_stop_at_the_same_step(project):
    driver = ranked(project).start(faults={6: "gate", "pace": 0.1})
    project.at(6)
    campaign = perdure.load(project.file)
    project.release(6)
    changed, last = campaign.steer("default", {"lr": 0.5}), campaign.stop("default")
    driver.wait()
    run = project.only()
    rates = pytest.approx(0.01 * (changed - 1) + 0.5 * (last - changed + 1))
    assert [(rank["rates"], len(rank["draws"])) for rank in run.results["ranks"]] == [(rates, last)] * 2


def test_a_rank_that_dies_while_rank_0_is_stuck_ends_the_attempt(project, two):
    driver = ranked(project).start(faults={10: "gate"})
    stuck = project.at(10)
    stuck.children()[0].kill()
    until(lambda: not alive(stuck))
    driver.wait()
    assert bits(project.only()) == bits(two)


@pytest.mark.parametrize(
    ("line", "state", "error"),
    [
        ("raise ValueError('boom')", "failed", "rank 1: ValueError: boom"),
        ("raise perdure.Diverged('NaN')", "diverged", "rank 1: NaN"),
        ("raise RuntimeError('NCCL has failed')", "failed", "rank 1: RuntimeError: NCCL has failed"),
        ("break", "failed", "All ranks must exit the loop at the same step"),
    ],
)
def test_what_one_rank_alone_does_is_the_runs_outcome(project, line, state, error):
    source = f"""
        def train(run):
            for step in run.steps(9, model=torch.nn.Linear(1, 1)):
                torch.distributed.barrier()
                if (step, run.rank) == (3, 1):
                    {line}
    """
    (run,) = project.function(source, "retries = 0\nresources.processes = 2").inline()
    assert run.state == state
    assert error in run.error
    assert not torch.distributed.is_initialized()


def test_all_ranks_destroy_the_group_and_the_run_is_done_whatever_that_does(project):
    source = """
        import atexit, ctypes, os, threading
        from perdure.worker import process_group
        def train(run):
            def destroy():
                (run.folder / f"destroy-{run.rank}").write_text(str(len(list(run.folder.glob("../*/*/outcome.json")))))
                torch.distributed.barrier()
                [threading.Event().wait, lambda: ctypes.PyDLL(None).sleep(600), os.abort][run.seed]()
            torch.distributed.destroy_process_group, process_group.DESTROY_SECONDS = destroy, 2
            atexit.register((run.folder / f"exit-{run.rank}").touch)
            for step in run.steps(2, model=torch.nn.Linear(1, 1)):
                pass
    """
    project.function(source, "seeds = [0, 1, 2]\nresources.processes = 2").run("--slots", "3")
    hangs, holds_the_gil, crashes = project.runs()
    for run in (hangs, holds_the_gil, crashes):
        outcomes_seen = [(run.folder / f"destroy-{rank}").read_text() for rank in (0, 1)]
        assert (run.state, run.attempts, outcomes_seen) == ("done", 1, ["1", "1"])
    assert len(list(hangs.folder.glob("exit-*"))) == 2


def test_what_another_rank_did_not_get_back_is_told(project):
    source = """
        class Forgetful(dict):
            def state_dict(self): return {"count": self.pop("count", 0)}
            def load_state_dict(self, state): pass
        def train(run):
            counter = Forgetful()
            for step in run.steps(6, counter=counter):
                counter["count"] = step * run.rank
    """
    project.function(source, "resources.processes = 2").inline(pause_after=3).resume("default")
    run = project.done_inline()
    assert run.warnings == ["the resume from step 3 did not restore counter.count on rank 1 as it was saved"]
    assert run.exactness == "differs"


def test_another_number_of_processes_is_refused_and_nothing_is_lost(project, two):
    ranked(project).inline(pause_after=10).resume("default")
    (run,) = ranked(project, 3).inline()
    assert (run.state, run.cause) == ("failed", "config")
    assert '"processes" = 2, and [resources] now has 3' in run.error
    run = ranked(project).done_inline()
    assert (bits(run), run.warnings) == (bits(two), [])


def test_a_group_that_cannot_form_fails_or_falls_back_if_allowed(project, monkeypatch, two):
    ranked(project).inline(pause_after=10).resume("default")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    (run,) = project.inline()
    assert "could not form a process group" in run.error
    assert "absent0" in run.error
    ranked(project, resources="fallback = true").inline(pause_after=20).resume("default")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    run = project.done_inline()
    assert len(run.results["ranks"]) == 1
    assert ["fell back to one process" in run.warnings[0], "processes 2 -> 1" in run.warnings[1]] == [True, True]
    assert bits(project.inline(force=True).runs[0]) == bits(two), "a later group forms in the same process"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('train = "t.py:f"\n[resources]\nprocesses = 2\ngpus = 1', "needs a GPU of its own"),
        ('command = ["true"]\nresources.processes = 2', "torchrun"),
        ('train = "t.py:f"\nresources.processes = 0', '"processes"'),
    ],
)
def test_impossible_resources_are_refused(project, text, complaint):
    project.write("c.toml", text)
    with pytest.raises(perdure.BadInput, match=complaint):
        project.inline()
