"""The store's mirror, in a folder. test_s3.py has what needs a server."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest

import perdure
from harness import bits, until
from perdure.config.file import read_campaign
from perdure.mirror.objects import Objects
from perdure.mirror.shared import SharedObjects
from warm import COLD, SCRIPTS

SCRIPT = """
    import sys, perdure
    total = 0
    for step in perdure.loop(range(1, 7)):
        total += step
    print(total, "obstore" in sys.modules, "perdure.campaign.mirrors" in sys.modules)
    """


def python(project, *arguments, status=0, **variables):
    env = project._env({}) | {SCRIPTS: "1"} | variables
    done = subprocess.run(
        [sys.executable, "train.py", *arguments], cwd=project.root, env=env, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done


def test_a_mirror_that_is_killed_is_started_again(project, folder_store, straight):
    driver = project.f(folder_store.key).start(faults={9: "gate", 42: "gate"})
    until(lambda: 8 in folder_store.steps())
    (mirror,) = set(psutil.Process(driver.process.pid).children()) - {project.at(9).parent()}
    mirror.kill()
    project.release(9)
    until(lambda: 40 in folder_store.steps())
    project.release(42)
    assert "the mirror for the store was ended by SIGKILL. It starts again in 1s." in driver.wait()
    assert (bits(project.only()), folder_store.steps()[-1], folder_store.unneeded()) == (straight(), 65, [])


def test_a_mirror_that_dies_at_every_start_does_not_use_up_the_wait(project, capsys, monkeypatch):
    site = project.write("site/sitecustomize.py", "import os, sys\nif 'perdure.mirror' in sys.orig_argv: os._exit(3)")
    monkeypatch.setenv("PYTHONPATH", str(site.parent))
    assert project.f('mirror.tensorboard = true\nmirror.wait = "1h"').inline().complete
    said = capsys.readouterr().err
    assert ("the mirror for TensorBoard exited with status 3.\n" in said, "is behind on 1 run" in said) == (True, True)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("changed", "does not match its checksum"),
        ("missing", "000000020.safetensors is missing"),
        ("manifest", "its manifest is damaged"),
        ("path", "is not a path inside a run's folder"),
        ("name", "the names of its objects"),
    ],
)
def test_damage_never_restarts_training_and_a_forced_push_repairs_it(project, folder_store, capsys, damage, complaint):
    store, other = folder_store, project.root / "other"
    project.f().inline(pause_after=20)
    project.f(store.key).cli("push", "c.toml")
    ((name, manifest),) = store.manifests().items()
    checksum = manifest["files"][manifest["checkpoints"][-1]["files"][0]]
    (checkpoint,) = (each for each in store.names() if each.endswith(checksum))
    if damage == "changed":
        store.client.put(checkpoint, store.read(checkpoint)[:-1] + b"!")
    elif damage == "missing":
        store.client.delete(checkpoint)
    else:
        manifest["files"] |= {"../../../escaped": checksum} if damage == "path" else {}
        manifest["objects"] |= {checksum: "../../../elsewhere"} if damage == "name" else {}
        store.client.put(name, json.dumps(manifest).encode()[: 100 if damage == "manifest" else None])
    project.trained()
    assert not project.inline(dir=other).complete
    said = capsys.readouterr().err
    assert (complaint in said, "--no-pull" in said, project.trained()) == (True, True, [])
    assert not list(project.root.parent.rglob("escaped"))

    if damage == "changed":
        store.client.delete(store.names("c/objects"))
    project.cli("push", "c.toml", "--force")
    assert "at step 20" in project.cli("pull", "c.toml", "--dir", other).stderr
    assert store.unneeded() == []


def test_a_store_that_was_emptied_and_has_another_training_is_not_taken_for_up_to_date(project, folder_store):
    for folder in ("first", "second"):
        folder_store.client.delete(folder_store.names())
        project.f().inline(dir=project.root / folder, pause_after=4)
        project.f(folder_store.key).cli("push", "c.toml", "--dir", folder)
    assert "a conflicting version of this run" in project.cli("push", "c.toml", "--dir", "first", status=1).stderr


@pytest.mark.parametrize("moment", [0, 1])
def test_a_shared_file_is_kept_for_a_run_that_claims_it_while_it_is_being_deleted(folder_store, tmp_path, moment):
    (file := tmp_path / "frozen").write_bytes(b"weights")
    shared, claims, used, looks = SharedObjects(Objects(folder_store.address, "c")), set(), [], []
    shared.add("0" * 64, file, lambda copy: None)

    def claimed():
        seen = set(claims)
        if len(looks) == moment:  # Just after the one who deletes has looked.
            used.append(shared.add("0" * 64, file, claims.add))
        looks.append(seen)
        return seen

    shared.delete_unclaimed(claimed)
    assert folder_store.read(f"c/shared/{used[0]}") == b"weights"
    shared.delete_unclaimed(set)
    assert folder_store.names() == []


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("s3://id:very/Secret@bucket/runs", "must not contain credentials"),
        ("az://container/runs?sig=Secret", "must not contain credentials"),
        ("abfs://id:Secret@account/runs", "must not contain credentials"),
        ("https://storage.example/bucket", "goes in AWS_ENDPOINT_URL"),
        *((bad, "it should be like") for bad in ("bucket/runs", "s3://", "s3://b/../c", "memory:///", "file://runs")),
    ],
)
def test_a_bad_address_is_refused_without_showing_its_keys(project, address, complaint):
    with pytest.raises(perdure.BadInput, match=complaint) as refusal:
        read_campaign(project.f(f'mirror.store = "{address}"').file)
    assert "Secret" not in str(refusal.value)


def test_a_missing_extra_gives_the_line_that_installs_it(project, folder_store, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(perdure.BadInput, match=r"\[mirror\] store needs Perdure's store extra.*'perdure\[store\]'"):
        project.f(folder_store.key).inline()


def test_a_script_is_pushed_and_pulled_by_its_name(project, folder_store):
    project.write("train.py", SCRIPT)
    assert python(project, "--seed", "1", **{COLD: "1"}).stdout == "21 False False\n"
    assert "Set PERDURE_STORE=" in project.cli("push", "train.py", status=2).stderr
    project.environment["PERDURE_STORE"] = folder_store.address + "/"
    assert "1 run added" in project.cli("push", "train.py").stderr
    python(project, "--seed", "2")
    shutil.rmtree(project.root / "runs")

    again = python(project, "--seed", "1")
    assert ("has already finished" in again.stderr, again.stderr.count("pulled"), again.stdout[:2]) == (True, 1, "21")
    assert "Pulled 1 run" in project.cli("pull", "train.py").stderr
    assert "2 done\nThe store is up to date." in project.cli("status", "train.py").stdout
    before = folder_store.manifests("train")
    python(project, "--seed", "1", PERDURE_FORCE="1")
    assert len(folder_store.manifests("train").keys() - before.keys()) == 1


def test_a_script_does_not_start_from_step_0_while_its_store_cannot_be_read(project, tmp_path):
    project.write("train.py", SCRIPT)
    said = python(project, status=2, PERDURE_STORE="s3://id:Secret@bucket").stderr
    assert ("PERDURE_STORE" in said, "Secret" in said) == (True, False)
    project.environment["PERDURE_STORE"] = (tmp_path / "not-mounted").as_uri()
    assert "not-mounted is not a folder" in python(project, status=2).stderr
    assert "The store is behind on 1 run" in python(project, PERDURE_PULL="0").stderr
    assert "PERDURE_PULL=0" in python(project, "--other", status=2).stderr
    assert "has already finished" in python(project).stderr


def test_the_source_goes_to_a_mirror_only_while_the_campaign_asks_for_it(project, folder_store):
    def has_source():
        return any(b"Dropout(0.2)" in folder_store.read(name) for name in folder_store.names())

    def pulled(folder):
        project.cli("pull", "c.toml", "--dir", folder)
        return project.root / folder

    run = project.f(folder_store.key + "config.steps = 10").done_inline()
    assert not has_source()
    without = pulled("without")
    assert perdure.load(without).runs[0].provenance == run.provenance
    project.cli("source", without, "-o", "from-the-checkout")
    project.edit("f.py", "Dropout(0.2)", "Dropout(0.5)")
    assert "source = true" in project.cli("reproduce", without, status=1).stderr

    project.f(folder_store.key + "config.steps = 10\nmirror.source = true").cli("push", "c.toml")
    assert has_source()
    project.edit("f.py", "Dropout(0.2)", "Dropout(0.5)")
    assert f"its digest is {run.digest} again" in project.cli("reproduce", pulled("with")).stdout

    project.f(folder_store.key + "config.steps = 10").cli("push", "c.toml")
    assert not has_source()


def test_clean_keeps_a_run_until_the_store_has_it_and_then_it_is_not_pulled_back(project, folder_store):
    project.f(folder_store.key + "config.steps = 4").inline()
    project.f(folder_store.key + "config.steps = 5").inline()
    (run,) = perdure.load(project.file)
    (old,) = (each for each in perdure.load(project.file, all=True) if each.id != run.id)
    (project.root / f"runs/c/mirror/store/{old.id}.json").unlink()
    project.cli("clean", "c.toml", "--outside", "--yes")
    assert len(perdure.load(project.file, all=True)) == 2

    project.cli("push", "c.toml")
    project.cli("clean", "c.toml", "--outside", "--yes")
    assert "Pulled 0 runs" in project.cli("pull", "c.toml").stderr
    assert len(perdure.load(project.file, all=True)) == 1
    project.cli("pull", "c.toml", "--force")
    assert perdure.load(project.file, all=True)[old.id].digest == old.digest


def test_a_fork_and_a_later_evaluation_reach_the_store(project, folder_store):
    campaign = project.judged(top=folder_store.key + "config.steps = 10").inline()
    fork = campaign.fork("default", at=4)
    assert fork.id in {name.split("/")[2] for name in folder_store.manifests()}
    before = folder_store.manifests()
    project.cli("eval", "c.toml", "--eval-seed", 5)
    assert not folder_store.manifests().keys() & before.keys()
    assert "The store is up to date" in project.cli("status", "c.toml").stdout
