"""Damaged files and full disks cost time, and nothing else."""

import json
import shutil
import subprocess

import pytest

import perdure
from harness import Project, bits, until
from perdure.store.records import FORMAT


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """F, killed in step 30, with checkpoints at 24 and 28."""
    project = Project(tmp_path_factory.mktemp("killed") / "project").f()
    driver = project.start(faults={29: "nap", 30: "gate"})
    project.at(30)
    until(lambda: [path.stem for path in project.only().checkpoints] == ["000000024", "000000028"])
    driver.kill()
    return project


@pytest.fixture
def copy(killed, project):
    shutil.copytree(killed.root, project.root, dirs_exist_ok=True)
    return project


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-200] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, flip_a_byte, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_falls_back_loudly_to_the_one_before(copy, straight, capsys, damage):
    damage(copy.only().checkpoints[-1])
    (run,) = copy.inline().runs
    assert "the checkpoint at step 28 is damaged" in capsys.readouterr().err
    assert run.warnings[0].endswith("resuming from step 24")
    assert bits(run) == straight()


def test_a_save_that_was_killed_halfway_is_ignored_and_cleaned_up(copy, straight):
    newest = copy.only().checkpoints[-1]
    half = newest.rename(newest.with_name(".tmp-0-1-half"))
    truncate(half)
    assert bits(copy.inline().runs[0]) == straight()
    assert not half.exists()


@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: path.unlink()])
def test_with_no_checkpoint_readable_the_run_fails_and_keeps_its_files(copy, straight, damage):
    before = copy.only()
    for path in before.checkpoints:
        damage(path)
    left = {path: path.read_bytes() for path in before.checkpoints if path.exists()}
    copy.trained()
    for _ in range(2):
        (run,) = copy.inline().runs
        assert (run.state, run.cause, copy.trained()) == ("failed", "damage", [])
    assert "--force" in run.error
    assert {path: path.read_bytes() for path in run.checkpoints} == left
    assert run.metrics() == before.metrics()
    assert bits(copy.inline(force=True).runs[0]) == straight()


def test_damage_fails_its_run_alone(copy):
    shutil.rmtree(copy.only().folder.parent / "attempts")
    copy.edit("c.toml", "goal", "seeds = [0, 1]\ngoal")
    damaged, other = copy.inline().runs
    assert (damaged.state, other.state) == ("failed", "done")
    assert "attempts has been deleted" in damaged.error


@pytest.mark.parametrize("name", ["plan.json", "*/spec.json"])
def test_a_newer_format_is_refused_and_left_alone(copy, name):
    (path,) = copy.root.glob(f"runs/c/{name}")
    path.write_text(json.dumps({"format": FORMAT + 1, "unknown": "shape"}))
    before = {file: file.stat().st_mtime_ns for file in copy.root.glob("runs/**/*")}
    assert f"has format {FORMAT + 1}, from a newer Perdure" in copy.cli("status", "c.toml", status=2).stderr
    with pytest.raises(perdure.BadInput, match="Upgrade Perdure"):
        copy.inline(force=True)
    assert {file: file.stat().st_mtime_ns for file in copy.root.glob("runs/**/*")} == before


@pytest.fixture
def small_disk(project):
    """A real file system of 2 MB as the project's folder of runs."""
    disk = project.root / "runs"
    disk.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True, text=True)
    if mounted.returncode:
        pytest.skip(f"tests may not mount a file system here: {mounted.stderr}")
    yield disk
    project.close()
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space left"):
        (disk / "filler").write_bytes(bytes(3 << 20))


def test_a_full_disk_holds_the_queue_until_there_is_room(project, small_disk, straight):
    project.f("seeds = [0, 1, 2]\nretries = 0")
    driver = project.start("--slots", "1", faults={"29@0": "nap", "30@0": "gate"})
    project.at(30)
    project.saved(28)
    fill(small_disk)
    project.release(30)
    until(lambda: "The disk or the quota is full" in driver.output)
    assert [(run.state, run.step) for run in project.runs()] == [("interrupted", 28), ("pending", 0), ("pending", 0)]
    assert project.runs()[0].weights()
    (small_disk / "filler").unlink()
    assert "failed" not in driver.wait()
    assert [run.attempts for run in project.runs()] == [2, 1, 1]
    assert bits(project.runs()[0]) == straight()


def test_a_disk_that_is_full_from_the_start_is_waited_for(project, small_disk):
    project.write("c.toml", 'command = ["true"]')
    fill(small_disk)
    driver = project.start()
    until(lambda: "Waiting for free space" in driver.output)
    (small_disk / "filler").unlink()
    driver.wait()


def test_a_command_that_fails_on_a_full_disk_is_not_blamed(project, small_disk):
    project.write("fit.sh", '[ -e began ] && exit 0\ntouch began\nhead -c 3000000 /dev/zero > "$1/big"')
    project.write("c.toml", 'command = ["sh", "fit.sh", "{folder}"]\nretries = 0')
    driver = project.start()
    until(lambda: "Waiting for free space" in driver.output)
    (project.only().folder / "big").unlink()
    driver.wait()


def test_a_full_quota_is_named_and_costs_no_retry(project, straight):
    project.f('preload = ["quota"]\nretries = 0')
    project.write(
        "quota.py",
        """
        import errno, os
        replace = os.replace
        def over_quota_once(source, target):
            if target.name == "000000032.safetensors" and not os.path.exists("refused"):
                open("refused", "w").close()
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
            replace(source, target)
        os.replace = over_quota_once
        """,
    )
    said = project.run().stderr
    assert "the disk or the quota is full; saved at step 28" in said
    assert bits(project.only()) == straight()
