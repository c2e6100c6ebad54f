"""FSDP2 and tensor parallelism, over gloo."""

import json
import os
import shutil

import pytest
import torch
from programs.uneven import Net, total
from safetensors import safe_open
from safetensors.torch import load_file

import perdure
from harness import DAMAGE, PROGRAMS, bits
from perdure.errors import Damaged

pytestmark = pytest.mark.services
WINDOW = '[evaluate]\nfunction = "sharded.py:evaluate"\nwindow = 0.1\n'


def sharded(project, processes=2, *, resources="", tables="", every=4, **config):
    values = "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items())
    tables = f"[resources]\nprocesses = {processes}\n{resources}\n[config]\n{values}{tables}"
    project.f("retries = 0", every=every, tables=tables)
    for name in ("sharded.py", "uneven.py", "torn_saves.py"):
        shutil.copy(PROGRAMS / name, project.root)
    project.edit("c.toml", "f.py", "sharded.py")
    return project


def straight(project):
    return project.inline(dir=project.root / "straight").runs[0]


def exported(project, *flags):
    """As the unsharded model has it after loading the export."""
    project.cli("export", "c.toml", "--force", "-o", "out", *flags)
    (model := Net()).load_state_dict(load_file(project.root / "out/model.safetensors"))
    return total(model.state_dict().values())


def paused_at(step, project):
    project.inline(pause_after=step).resume(project.only().name)
    return project.only()


@pytest.mark.parametrize("processes", [2, 4])
def test_killed_ranks_change_no_bit_and_readers_get_whole_tensors(project, processes):
    driver = sharded(project, processes, tables=WINDOW).start(faults={f"7 on {processes - 1}": "gate", 14: "gate"})
    project.at(f"7 on {processes - 1}").kill()
    project.at(14).kill()
    driver.wait()
    run = project.only()
    assert (run.attempts, run.warnings, run.exactness) == (3, [], "confirmed")
    assert bits(run) == bits(straight(project))
    assert exported(project) == total(run.weights().values()) == run.results["last"] == run.episodes()[-1]["total"]
    assert total(run.weights("best").values()) == run.results["best"]
    assert total(run.weights(pin="recent").values()) == run.results["pinned"]
    with safe_open(run.checkpoints[-1], "pt") as file:
        assert file.get_slice("model/up.weight").get_shape() == [8 // processes, 7], "nothing is gathered"
    saved = [path.name for path in run.folder.parent.glob("attempts/*/checkpoints/*")]
    assert len(saved) == 2 * processes, "old and half-written files are gone"


@pytest.mark.parametrize("processes", [2, 4] if "TEST_EVERY_WRITE" in os.environ else [2])
def test_a_kill_at_each_operation_of_a_save_on_each_rank(project, processes):
    steps = processes * (150 if "TEST_EVERY_WRITE" in os.environ else 15)
    expected = straight(sharded(project, processes, every=1, steps=steps))
    project.edit("sharded.py", "import os", "import os, torn_saves")
    project.run()
    kills = [line.split() for line in (project.root / "killed.txt").read_text().splitlines()]
    for rank in range(processes):
        operations = {"write", "fsync", "replace", "end"} | ({"unlink"} if rank == 0 else set())
        assert {operation for killed, operation in kills if killed == str(rank)} == operations
    run = project.only()
    assert (run.attempts, run.warnings) == (len(kills) + 1, [])
    assert bits(run) == bits(expected)
    assert exported(project) == run.results["last"]
    assert list(project.root.glob("runs/**/.tmp-*")) == []


@pytest.mark.parametrize(("kind", "precision"), [("hsdp", "fp16"), ("tp", "fp32")])
def test_meshes_of_two_dimensions_resume_exactly(project, kind, precision):
    paused_at(7, sharded(project, 4, kind=kind, precision=precision, steps=10, noisy=kind != "tp"))
    run = project.done_inline()
    assert (run.warnings, bits(run)) == ([], bits(straight(project)))
    assert total(run.weights().values()) == run.results["last"]


def test_updater_learns_what_it_does_unsharded_and_a_run_is_resharded_only_on_request(project):
    alone = straight(sharded(project, 1, noisy=False))
    paused_at(4, sharded(project, 2, noisy=False))
    (refused,) = sharded(project, 3, noisy=False).inline()
    assert (refused.state, refused.cause) == ("failed", "config")
    assert "reshard = true" in refused.error
    for processes, step in ((3, 8), (1, 12)):
        paused_at(step, sharded(project, processes, resources="reshard = true", noisy=False))
    run = sharded(project, 2, resources="reshard = true", noisy=False).done_inline()
    torch.testing.assert_close(run.weights(), alone.weights())
    torch.testing.assert_close(run.metrics(), alone.metrics(), rtol=1e-4, atol=0)
    assert run.results == pytest.approx(alone.results, rel=1e-4)
    told = [warning for warning in run.warnings if "later steps will not match" in warning]
    assert [warning.split(", ")[1][:11] for warning in told] == ["from 2 to 3", "from 3 to 1", "from 1 to 2"]
    assert not any("did not restore" in warning for warning in run.warnings)


def test_a_damaged_shard_falls_back_to_the_checkpoint_before(project):
    newest = paused_at(10, sharded(project)).checkpoints[-1]
    (other,) = project.inline(dir=project.root / "other", set={"lr": 0.02}, pause_after=10)
    shard, foreign = (path.with_suffix(".rank1.safetensors") for path in (newest, other.checkpoints[-1]))
    content = shard.read_bytes()
    flipped = content[:-1] + bytes([content[-1] ^ 1])
    for damage in (*DAMAGE.values(), lambda path: path.write_bytes(flipped), lambda path: shutil.copy(foreign, path)):
        shard.write_bytes(content)
        damage(shard)
        with pytest.raises(Damaged, match=f"the shard of rank 1: .*{shard.name}"):
            project.only().weights()
    run = project.done_inline()
    (warning,) = run.warnings
    assert warning.endswith("belongs to another checkpoint; resuming from step 8")
    assert bits(run) == bits(straight(project))


def test_a_fork_outlives_its_parent_and_a_break_keeps_its_last_snapshots(project, monkeypatch):
    monkeypatch.setenv("BREAK_AT", "19")
    parent = sharded(project, tables=WINDOW).done_inline()
    assert parent.episodes()[-1]["total"] == parent.results["last"]
    fork = perdure.load(project.file).fork("default", {"tag": 1}, at=17)
    expected = parent.digest, parent.results
    shutil.rmtree(parent.folder.parent)
    assert (fork.digest, fork.results) == expected
    assert total(fork.weights(pin="recent").values()) == fork.results["pinned"]


SMALL = """
    from torch.distributed.fsdp import fully_shard
    def train(run):
        model = fully_shard(torch.nn.Linear(3, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in {steps}:
            {line}
            (loss := model(torch.randn(2, 3)).square().mean()).backward()
            optimizer.step()
            run.log(loss=loss)
    """


def small(project, line, steps="run.steps(6, model=model, optimizer=optimizer)"):
    toml = 'goal = "min loss"\nretries = 0\nresources.processes = 2'
    return project.function(SMALL.format(line=line, steps=steps), toml)


def test_perdure_loop_finds_sharded_state_and_gradients_that_add_up(project):
    paused_at(3, small(project, "if step % 2 == 0: optimizer.zero_grad()", "perdure.loop(range(6))"))
    run = project.done_inline()
    assert (run.warnings, run.digest) == ([], straight(project).digest)
    assert run.weights("best")["weight"].shape == (4, 3)


def test_a_diverged_run_keeps_its_best_and_says_that_its_last_is_not_whole(project):
    (run,) = small(project, "if step == 4: raise perdure.Diverged('NaN')").inline()
    assert (run.state, run.weights("best")["weight"].shape) == ("diverged", (4, 3))
    with pytest.raises(perdure.BadInput, match='lacks the shard of "model/weight" from rank 1'):
        run.weights()


def test_gradients_that_fsdp_hides_are_told(project):
    run = small(project, "model.set_requires_gradient_sync(step % 4 == 0)").done_inline()
    assert "gradients that FSDP2 has not reduced" in run.warnings[0]


def test_a_pin_on_rank_0_alone_is_refused(project):
    small(project, "pass").edit("train.py", "run.log(loss=loss)", "run.rank or run.pin('now')")
    (run,) = project.inline()
    assert "all ranks must call run.pin" in run.error


def test_another_ranks_set_up_is_checked_and_its_times_are_left_out_of_the_digest(project):
    source = """
        import os, time
        def train(run):
            model, seconds, shift = torch.nn.Linear(1, 1), 0.0, float(os.environ.get("SHIFT", 0)) * run.rank
            for step in perdure.loop(range(4)):
                began = time.perf_counter()
                model.bias.data += shift
                seconds += time.perf_counter() - began
    """
    paused_at(2, project.function(source, "resources.processes = 2"))
    shutil.copytree(project.root / "runs/c", project.root / "same")
    assert project.inline(dir=project.root / "same").runs[0].digest == straight(project).digest
    project.environment["SHIFT"] = "1"
    project.run()
    (warning,) = project.only().warnings
    assert 'on rank 1, the code before the loop produced a different "shift"' in warning


def test_a_snapshot_that_would_wait_for_fsdp1_for_ever_is_refused(project):
    source = """
        from torch.distributed.fsdp import FullyShardedDataParallel
        def train(run):
            model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=run.device)
            for step in run.steps(2, model=model):
                run.log(loss=1)
    """
    (run,) = project.function(source, 'goal = "min loss"\nretries = 0\nresources.processes = 2').inline()
    assert "fully_shard instead" in run.error


@pytest.mark.parametrize("steps", ["run.steps(6, model=model)", "perdure.loop(range(6))"])
def test_parameters_that_a_forward_pass_leaves_whole_make_no_bit_depend_on_saves(project, steps):
    source = f"""
        from torch.distributed.fsdp import fully_shard
        def train(run):
            model, teacher = (fully_shard(torch.nn.Linear(3, 4)) for _ in range(2))
            weight = model.weight
            for step in {steps}:
                with torch.no_grad():
                    run.log(gap=(model(torch.ones(3)) - teacher(torch.ones(3))).sum())
                    weight.add_(1)
    """
    toml = "resources.processes = 2\ncheckpoints.every = "
    often, seldom = project.function(source, f"{toml}2").done_inline(), straight(project.function(source, f"{toml}99"))
    assert (bits(often), often.warnings) == (bits(seldom), [])


def test_an_optimizer_that_was_made_before_fully_shard_is_refused(project):
    source = """
        from torch.distributed.fsdp import fully_shard
        def train(run):
            update = perdure.Updater(torch.optim.SGD((model := torch.nn.Linear(3, 4)).parameters()))
            update(lambda x: fully_shard(model)(x).sum(), torch.ones(3))
    """
    (run,) = project.function(source, "retries = 0\nresources.processes = 2").inline()
    assert "create the optimizer and the Updater after calling it" in run.error
