"""GPU slots, against a stand-in for NVML."""

import runpy
import shutil

import pytest

import perdure
from harness import PROGRAMS
from perdure.engines.devices import InstalledGpu, choose, gpu_slots

UUIDS = runpy.run_path(str(PROGRAMS / "pynvml.py"))["UUIDS"]

UNEVEN = """
    import os, time
    def train(run):
        began = time.monotonic()
        time.sleep([1.5, 0.6, 0.9][run.seed % 3])
        return {
            "cards": os.environ["CUDA_VISIBLE_DEVICES"],
            "span": [began, time.monotonic()],
            "settings": [
                run.device.type,
                torch.are_deterministic_algorithms_enabled(),
                torch.backends.cudnn.benchmark,
                os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
            ],
        }
"""


@pytest.fixture
def four_gpus(project, tmp_path):
    shutil.copy(PROGRAMS / "pynvml.py", tmp_path)
    project.environment |= {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "2,3"}
    return project


@pytest.mark.parametrize(("gpus", "at_once"), [(1, 1), (0.5, 2)])
def test_only_the_visible_gpus_are_used_and_never_shared_unless_asked(four_gpus, gpus, at_once):
    four_gpus.function(UNEVEN, f"seeds = [0, 1, 2, 3, 4, 5]\nresources.gpus = {gpus}").run("--slots", "8")
    results = [run.results for run in four_gpus.runs()]
    assert {result["cards"] for result in results} == set(UUIDS[2:])
    sharing = [
        sum(
            other["cards"] == one["cards"] and other["span"][0] <= one["span"][0] < other["span"][1]
            for other in results
        )
        for one in results
    ]
    assert max(sharing) == at_once
    assert results[0]["settings"] == ["cuda", True, False, ":4096:8"]


def test_without_gpus_a_run_sees_no_gpu_and_the_user_is_told(four_gpus):
    four_gpus.write("c.toml", 'command = ["sh", "-c", "echo cards=$CUDA_VISIBLE_DEVICES"]')
    assert 'set "gpus" under [resources]' in four_gpus.run().stderr
    assert four_gpus.cli("logs", "c.toml", "default").stdout == "cards=\n"


def test_more_gpus_than_there_are_is_bad_input(four_gpus):
    said = four_gpus.function(UNEVEN, "resources.gpus = 3").run(status=2).stderr
    assert 'this machine has 2 GPUs within CUDA_VISIBLE_DEVICES="2,3"' in said


@pytest.mark.parametrize(
    ("visible", "chosen"),
    [
        (None, "abc"),
        ("", ""),
        ("-1", ""),
        ("2, 0", "ca"),
        ("GPU-b,0", "ba"),
        ("1,7,0", "b"),
        ("GPU-", ""),
        ("0,0", "a"),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(visible, chosen):
    gpus = [InstalledGpu(f"GPU-{letter}00", "same") for letter in "abc"]
    assert choose(gpus, visible, by_bus=False) == [f"GPU-{letter}00" for letter in chosen]


def test_indices_among_different_models_are_refused_unless_they_are_by_bus():
    gpus = [InstalledGpu("GPU-a", "slow"), InstalledGpu("GPU-b", "fast")]
    assert choose(gpus, "1,MIG-x", by_bus=True) == ["GPU-b", "MIG-x"]
    with pytest.raises(perdure.BadInput, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        choose(gpus, "1", by_bus=False)


def test_slots_of_several_gpus_and_of_fractions():
    assert gpu_slots(list("abcde"), 2) == [["a", "b"], ["c", "d"]]
    assert gpu_slots(list("ab"), 0.33) == [["a"], ["b"]] * 3
    assert len(gpu_slots(["a"], 0.1)) == 10
