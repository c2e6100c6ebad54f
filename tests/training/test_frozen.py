"""Tensors that never change are stored once for the campaign, and tied ones once in a file."""

import errno
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import perdure
from harness import DAMAGE, Project, bits
from perdure.errors import Damaged

BASE = 4 * (750 * 750 + 2 * 8 * 750 + 3 * 750)


def used(folder):
    """As `du` counts it, for tensors alone."""
    return sum({(found := path.stat()).st_ino: found.st_size for path in folder.rglob("*.safetensors")}.values())


def total(weights):
    return sum(float(each.double().sum()) for each in weights.values())


def is_whole(run):
    return total(run.weights()) == run.results["total"] == run.episodes()[-1]["total"] and bool(run.weights("best"))


def paused(project, step=6):
    project.inline(pause_after=step).resume(project.only().name)
    return project.only().folder.parent


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return bits(Project(tmp_path_factory.mktemp("tuned")).tuned().done_inline())


def test_runs_share_a_frozen_base_and_none_needs_another(project, expected):
    project.tuned("seeds = [0, 1, 2, 3]").run("--slots", "2", faults={"7@0": "SIGKILL"})
    campaign, runs = project.root / "runs/c", project.runs()
    assert (runs[0].attempts, bits(runs[0])) == (2, expected)
    assert BASE < used(campaign) < 1.5 * BASE
    fork = perdure.load(project.file).fork(runs[1].name, {"tag": 1}, at=8)
    assert used(campaign) < 1.6 * BASE

    shutil.copytree(runs[2].folder.parent, project.root / "away" / runs[2].folder.parent.name)
    for folder in (campaign / "frozen", *(run.folder.parent for run in runs[:3])):
        shutil.rmtree(folder)
    assert all(map(is_whole, (runs[3], fork)))
    shutil.move(project.root / "away" / runs[2].folder.parent.name, campaign)
    assert is_whole(perdure.load(project.file)[runs[2].id])


def test_the_space_comes_back_once_no_run_needs_it(project):
    run = project.tuned().done_inline()
    shutil.rmtree(run.folder.parent)
    assert used(project.root) >= BASE - 16_384
    project.tuned(tables="[config]\nthaw = 1").done_inline()
    assert list(project.root.glob("runs/**/frozen/*")) == []


def test_weights_that_begin_to_train_are_saved_from_then_on_and_tied_ones_once(project):
    paused(project.tuned(tables="[config]\nthaw = 7"), 9)
    run = project.done_inline()
    assert is_whole(run)
    assert bits(run) == bits(project.inline(dir=project.root / "straight").runs[0])
    assert BASE < run.checkpoints[-1].stat().st_size < 1.1 * BASE


def test_a_base_that_set_up_makes_anew_is_still_kept_once(project):
    folder = paused(project.tuned(tables="[config]\nunseeded = true"))
    before = project.only().weights()["0.1.weight"]
    run = project.done_inline()
    assert torch.equal(run.weights()["0.2.weight"], before)
    assert used(folder) < 1.2 * BASE


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_frozen_file_is_loud_for_readers_and_mended_by_a_resume(project, expected, damage):
    folder = paused(project.tuned())
    DAMAGE[damage](max((folder / "frozen").iterdir(), key=os.path.getsize))
    with pytest.raises(Damaged, match="weights that training has not changed"):
        project.only().weights()
    run = project.done_inline()
    assert (bits(run), is_whole(run)) == (expected, True)
    assert "taken from the setup" in run.warnings[0]


def test_a_new_run_never_shares_damage_and_mends_the_others(project):
    first = project.tuned().done_inline()
    DAMAGE["NUL"](max((first.folder.parent / "frozen").iterdir(), key=os.path.getsize))
    assert all(map(is_whole, project.tuned("seeds = [0, 1]").inline()))


def test_frozen_weights_that_are_lost_for_good_stop_the_resume(project):
    shutil.rmtree(paused(project.tuned("retries = 0", "[config]\nunseeded = true")) / "frozen")
    (run,) = project.inline()
    assert run.state == "failed"
    assert "the setup did not recreate" in run.error


def test_without_hard_links_or_mmap_each_run_has_one_copy_and_resumes(project, expected, monkeypatch):
    def refuse(error):
        def refusing(*arguments, **named):
            raise error

        return refusing

    monkeypatch.setattr(os, "link", refuse(OSError(errno.EPERM, "Operation not permitted")))
    monkeypatch.setattr(torch, "from_file", refuse(RuntimeError("unable to mmap: No such device (19)")))
    paused(project.tuned())
    run = project.done_inline()
    assert (bits(run), run.warnings, is_whole(run)) == (expected, [], True)
    assert is_whole(perdure.load(project.file).fork("default", {"tag": 1}, at=8))
    assert used(project.root) < 2.4 * BASE


def test_export_trainable_has_all_that_changed_and_nothing_else(project):
    paused(project.tuned())
    run = project.done_inline()
    for which in ("last", "best"):
        project.cli("export", "c.toml", "--trainable", f"--{which}", "-o", which)
        trained = load_file(project.root / which / "model.safetensors")
        whole = run.weights(which)
        torch.testing.assert_close(trained, {name: whole[name] for name in whole if not name.startswith("0.")})
        assert "1.running_mean" in trained


def test_a_tensor_that_has_become_like_another_counts_as_trained(project):
    source = """
        def train(run):
            model = {"online": {"w": torch.ones(2)}, "target": {"w": torch.zeros(2)}}
            for _ in run.steps(1, model=model):
                model["target"]["w"].copy_(model["online"]["w"])
    """
    project.function(source).done_inline()
    project.cli("export", "c.toml", "--trainable", "-o", "w.safetensors")
    assert list(load_file(project.root / "w.safetensors")) == ["target.w"]
