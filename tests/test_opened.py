"""Which of the files that a script opens count as its inputs."""

import sys

import pytest

from perdure import opened

USERS = """
    /usr/src/app/data.csv /usr/app/config.yaml /usr/local/data/x.npy /usr/local/share/corpus/a.txt /usr/library/a.txt
    /run/media/me/disk/x.npy /run/user/1000/gvfs/smb-share/x.npy /dev/shm/train.npy /data/debian-packages/list.txt
    """
OTHERS = """
    /usr/lib/os-release /usr/lib64/gconv/modules /usr/share/zoneinfo/UTC /usr/local/lib/python3.12/LICENSE.txt
    /usr/local/cuda-12.4/version.json /usr/local/bin/tool /run/secrets/token /run/user/1000/bus /etc/hosts
    /proc/cpuinfo /sys/fs/cgroup/cpu.max /dev/urandom /dev/shm/torch_1_2 /usr/src/app/.venv/lib/site-packages/a/b.json
    """


@pytest.mark.parametrize("script", ["/usr/src/app/train.py", "/train.py"])
def test_only_the_files_of_the_system_and_of_libraries_are_passed_over(monkeypatch, script):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", script, raising=False)
    assert [path for path in (USERS + OTHERS).split() if opened.is_passed_over(path)] == OTHERS.split()


def test_a_project_in_one_of_the_systems_folders_has_its_own_files(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/usr/share/app/train.py", raising=False)
    assert not opened.is_passed_over("/usr/share/app/data/x.npy")
    assert opened.is_passed_over("/usr/share/application/x.npy")


def test_the_interpreter_is_not_taken_for_data():
    assert opened.is_passed_over(sys.executable)
