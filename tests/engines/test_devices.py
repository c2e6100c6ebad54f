"""GPU slots, against a stand-in for NVML."""

import os
import runpy
import shutil
import sys
import types

import pytest

import perdure
from harness import PROGRAMS
from perdure.engines.devices import choose, gpu_slots, local_slots, visible_gpus
from perdure.engines.ray.cluster import inherited_variables
from perdure.worker.devices import InstalledGpu, device_type, variables_for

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
                os.environ.get("CUDA_DEVICE_ORDER"),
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
    assert {result["cards"] for result in results} == {"2", "3"}
    sharing = [
        sum(
            other["cards"] == one["cards"] and other["span"][0] <= one["span"][0] < other["span"][1]
            for other in results
        )
        for one in results
    ]
    assert max(sharing) == at_once
    assert results[0]["settings"] == ["cuda", True, False, ":4096:8", "PCI_BUS_ID"]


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


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """NVML's stand-in in this process, and for the process that asks torch, a torch with that many GPUs."""
    monkeypatch.setitem(sys.modules, "pynvml", types.SimpleNamespace(**runpy.run_path(str(PROGRAMS / "pynvml.py"))))
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "CUDA_MPS_PIPE_DIRECTORY"):
        monkeypatch.delenv(name, raising=False)

    def set_up(*, cuda=0, hip=0, xpu=0, mps=0, source=None, **variables):
        (tmp_path / "torch.py").write_text(
            source
            or f"""from types import SimpleNamespace as Module
print("a banner", end="")
__version__, version = "2.9", Module(hip={"6.4" if hip else None})
cuda = Module(is_available=lambda: {bool(cuda or hip)}, device_count=lambda: {cuda or hip})
xpu, mps = Module(device_count=lambda: {xpu}), Module(device_count=lambda: {mps})"""
        )
        for name, value in (variables | {"PYTHONPATH": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)

    return set_up


def test_a_gpu_that_is_named_by_its_uuid_is_passed_on_as_an_index(machine):
    machine(CUDA_VISIBLE_DEVICES=f"{UUIDS[3]},{UUIDS[1]}")
    assert variables_for(visible_gpus()) == {"CUDA_VISIBLE_DEVICES": "3,1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@pytest.mark.parametrize("variables", [{"NVML": "mig"}, {"NVML": "broken"}, {"CUDA_MPS_PIPE_DIRECTORY": "/pipes"}])
def test_uuids_stay_where_an_index_could_mean_another_gpu(machine, variables):
    machine(CUDA_VISIBLE_DEVICES=UUIDS[2], **variables)
    assert variables_for(visible_gpus()) == {"CUDA_VISIBLE_DEVICES": UUIDS[2]}


def test_each_mig_instance_is_a_gpu(machine):
    machine(NVML="mig")
    assert visible_gpus() == [UUIDS[0], "MIG-0", "MIG-2", *UUIDS[2:]]
    assert variables_for(["MIG-2"]) == {"CUDA_VISIBLE_DEVICES": "MIG-2"}


@pytest.mark.parametrize(
    ("hardware", "kind", "last"),
    [
        ({"hip": 2}, "cuda", {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}),
        ({"hip": 2, "HIP_VISIBLE_DEVICES": "4, 6"}, "cuda", {"HIP_VISIBLE_DEVICES": "6", "CUDA_VISIBLE_DEVICES": "6"}),
        ({"xpu": 3}, "xpu", {"ZE_AFFINITY_MASK": "2"}),
        ({"mps": 1}, "mps", {}),
    ],
)
def test_the_gpus_of_other_makers_are_found_by_torch(machine, hardware, kind, last):
    machine(NVML="broken", **hardware)
    slots = local_slots(1, 1, None)
    assert len(slots) == next(iter(hardware.values()))
    assert (device_type(slots[-1]), variables_for(slots[-1])) == (kind, last)


@pytest.mark.parametrize(("fault", "error"), [("broken", "version mismatch"), ("lost", "GPU is lost")])
def test_with_a_broken_nvml_its_error_is_shown_and_torchs_gpus_are_used(machine, fault, error):
    machine(NVML=fault, cuda=1, CUDA_VISIBLE_DEVICES="2,9")
    with pytest.warns(UserWarning, match=error):
        (slot,) = local_slots(1, 1, None)
    assert variables_for(slot) == {"CUDA_VISIBLE_DEVICES": "2"}


@pytest.mark.parametrize(
    ("source", "answer"), [(None, "torch 2.9 finds none"), ("raise OSError('no libcudnn')", "OSError: no libcudnn")]
)
def test_without_a_gpu_the_answers_of_both_are_shown(machine, source, answer):
    machine(NVML="broken", source=source)
    with pytest.raises(perdure.BadInput, match=f'0 GPUs. NVML says "Driver/library version mismatch", and .*{answer}'):
        local_slots(1, 1, None)


def test_the_real_torch_answers(project):
    project.environment["CUDA_VISIBLE_DEVICES"] = ""
    said = project.function(UNEVEN, "resources.gpus = 1").run(status=2).stderr
    assert "has 0 GPUs" in said
    assert "finds none" in said or "NVML" not in said  # Where NVML lists GPUs, torch is not asked.


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_preloaded_module_that_has_asked_for_cuda_rules_out_forks_where_there_is_a_gpu(project, gpus):
    """A torch with CUDA gives these answers once `is_available` has been called."""
    source = f"import torch\ntorch.cuda._is_in_bad_fork, torch.cuda.device_count = lambda: True, lambda: {gpus}"
    project.write("eager.py", source)
    said = project.function("def train(run): pass", 'preload = ["eager"]').run("--dry-run").stderr
    assert ('preloading "eager" has initialised CUDA' in said) == bool(gpus)


def test_the_drivers_choice_of_gpus_does_not_replace_that_of_its_own_ray_cluster(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "DATA_DEVICES"):
        monkeypatch.setenv(name, "0,1")
    assert [name for name in inherited_variables() if os.environ[name] == "0,1"] == ["DATA_DEVICES"]
