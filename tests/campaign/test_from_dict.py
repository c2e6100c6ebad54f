"""`run_campaign` with a dict and live functions, from a script and from a Jupyter kernel."""

import json
import os
import shutil
import signal
import sys

import numpy as np
import psutil
import pytest
import torch
from jupyter_client import KernelManager

import perdure
from harness import PROGRAMS, Driver, alive, bits, until

CELLS = [
    """
from dataclasses import dataclass
import torch, perdure
from faults import happen
X = torch.linspace(-1, 1, 32).reshape(8, 4)
""",
    "SCALE = 2.0",
    """
@dataclass
class Config:
    lr: float = 0.1
    clip: float | None = 1.0
""",
    """
def loss_of(model):
    return (model(X) - SCALE).square().mean()

def network():
    return torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

def train(run: perdure.Run[Config]):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), run.config.lr)
    for step in run.steps(12, model=model, optimizer=optimizer):
        happen(step, run)
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        run.log(loss=loss)
""",
]
KEYS = '{"train": train, "goal": "min loss", "config": {"clip": None}, "checkpoints": {"every": 2}}'
CALL = f'campaign = perdure.run_campaign({KEYS}, dir="runs/study")'


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The digest, results and rows of the same code as an uninterrupted campaign file."""
    root = tmp_path_factory.mktemp("plain")
    shutil.copy(PROGRAMS / "faults.py", root)
    (root / "train.py").write_text("\n".join(CELLS))
    (root / "c.toml").write_text('train = "train.py:train"\ngoal = "min loss"\nconfig.clip = { none = true }')
    return bits(perdure.run_campaign(root / "c.toml", inline=True).runs[0])[:3]


@pytest.fixture
def here(project, monkeypatch):
    shutil.copy(PROGRAMS / "faults.py", project.root)
    monkeypatch.chdir(project.root)
    return project


def only():
    (run,) = perdure.load("runs/study").runs
    return run


def test_a_script_without_a_guard_is_killed_and_ends_with_the_same_bits(here, plain):
    here.write("code/study.py", "\n".join(['print("began", file=open("began.txt", "a"))', *CELLS, CALL]))
    shutil.move("faults.py", "code")

    def start(**faults):
        environment = os.environ | {"FAULTS": json.dumps(faults)}
        here.drivers.append(Driver([sys.executable, "code/study.py"], here.root, environment, here.root / "log"))
        return here.drivers[-1]

    driver = start(**{"7": "gate"})
    here.at(7)
    until(lambda: only().checkpoints)
    driver.kill()
    here.release(7)
    assert "resumed" in start().wait()
    assert (bits(only())[:3], only().attempts, only().stale) == (plain, 2, False)
    assert (here.root / "began.txt").read_text() == "began\n" * 2

    # The folder has all that the commands need, and the script is no longer needed.
    (here.root / "code/study.py").unlink()
    assert "done" in here.cli("status", "runs/study").stdout
    assert "1 finished, 0 to train" in here.cli("run", "runs/study").stderr
    here.cli("report", "runs/study")
    here.cli("export", "runs/study", "default", "-o", "weights.safetensors")
    assert perdure.load("runs/study").fork("default", {"lr": 0.5}, at=10).state == "done"
    here.edit("code/faults.py", "def happen", "EDITED = 1\ndef happen")
    assert only().stale


class Kernel:
    def __init__(self, root):
        self.manager = KernelManager(ip="127.0.0.1", connection_file=str(root / "kernel.json"))
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=root, env=os.environ | {"IPYTHONDIR": str(root / "ipython")})
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(90)
        self.process = psutil.Process(self.manager.provisioner.pid)

    def run(self, *cells):
        """Gives what they have printed."""
        shown = []
        for cell in cells:
            reply = self.client.execute_interactive(cell, timeout=200, output_hook=shown.append)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(message["content"].get("text", "") for message in shown)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernels(here, loopback_only):
    started = []
    yield lambda: started.append(Kernel(here.root)) or started[-1]
    for kernel in started:
        kernel.close()


def test_a_notebook_is_interrupted_and_killed_and_ends_with_the_same_bits(here, kernels, plain):
    gates = """import asyncio, os; asyncio.get_running_loop(); os.environ["FAULTS"] = '{"3": "gate", "9": "gate"}'"""
    (kernel := kernels()).run(gates, *CELLS)
    kernel.client.execute(CALL)
    worker = here.at(3)
    kernel.manager.interrupt_kernel()
    until(lambda: "saving" in kernel.client.get_iopub_msg(timeout=90)["content"].get("text", "").lower())
    here.release(3)
    assert kernel.client.get_shell_msg(timeout=90)["content"]["ename"] == "KeyboardInterrupt"
    assert (only().state, alive(worker)) == ("interrupted", False)

    kernel.client.execute(CALL)
    here.at(9)
    family = kernel.process.children(recursive=True)
    kernel.process.send_signal(signal.SIGKILL)
    until(lambda: not any(map(alive, family)), 10)

    # The new kernel has run other cells too, and in another order.
    (kernel := kernels()).run("SCALE = 7; unread = open('faults.py')", CELLS[0])
    kernel.run(f"%%time\n{CELLS[2]}", f"%%time\n{CELLS[3]}", CELLS[1])
    assert "changed" not in kernel.run(CALL)
    assert (bits(only())[:3], only().attempts, only().stale) == (plain, 3, False)

    inline = CALL.replace("dir=", "inline=True, dir=")
    for cell, name in [("SCALE = 3.0", "SCALE"), ("X[0, 0] = 5", "X"), ("def loss_of(model): return 1", "loss_of")]:
        said = kernel.run(cell, inline)
        assert name in said.partition("changed since the last call: ")[2].splitlines()[0]
        assert 'stale="rerun"' in said
        assert only().stale
        kernel.run(CELLS[0], CELLS[1], CELLS[3], inline)
        assert (only().stale, only().attempts) == (False, 3)
    kernel.run("SCALE = 3.0", inline.replace("dir=", 'stale="rerun", dir='))
    assert not only().stale
    assert only().digest != plain[0]


def scaled(factor):
    def train(run):
        for step in run.steps(2, model=torch.nn.Linear(1, 1)):
            run.log(value=factor * step)
        return {"config": json.dumps(run.config)}

    return train


def test_an_edited_evaluator_leaves_the_runs_and_a_changed_closure_does_not(here):
    def run(factor, score, **options):
        keys = {"train": scaled(factor), "evaluate": lambda snapshot: {"score": score}}
        return perdure.run_campaign(keys, dir="runs/study", inline=True, **options).runs[0]

    assert run(1, 5.0).evaluation["metrics"]["score"]["mean"] == 5.0
    assert ((again := run(1, 6.0)).stale, again.evaluation["stale"]) == (False, True)
    assert run(2, 6.0, dry_run=True).stale
    assert not only().stale
    assert run(2, 6.0).stale
    assert run(2, 6.0, stale="rerun").metrics()[0]["value"] == 2
    shutil.move("runs/study", "moved")
    assert not perdure.load("moved").runs[0].stale


def test_values_arrive_as_given_and_paths_are_the_callers(here):
    config = {"a.b": None, "table": {"z": {}, "y": [None, (1, 2)], 'é"\x7f🙂': float("inf")}}
    keys = {"train": scaled(1), "seeds": range(2), "grid": {"lr": np.array([1e-5])}, "goal": None, "config": config}
    runs = perdure.run_campaign(keys | {"inputs": ["faults.py"]}, dir="runs/study", inline=True).runs
    table = config["table"] | {"y": [None, [1, 2]]}
    assert [run.results["config"] for run in runs] == [json.dumps({"a": {"b": None}, "table": table, "lr": 1e-5})] * 2


def test_a_command_runs_in_the_callers_folder(here):
    keys = {"command": ["sh", "-c", "cp faults.py {folder}"], "require": ["faults.py"]}
    assert perdure.run_campaign(keys, dir="runs/study").complete


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": [0]}, 'the campaign: the top level has "seed", which .* Did you mean "seeds"?'),
        ({"seeds": 3}, '"seeds" = 3, but it should be a list'),
        ({"grid": {"lr": 0.1}}, r'\[grid\] has "lr", but it should be a list'),
        (
            {"grid": {"act": [np.tanh]}},
            '"grid.act" has tanh, which is not plain data. Use a string that names the choice',
        ),
        ({"grid": {"lr": {1, 2}}}, '"grid.lr" has a set, which is not plain data. Use a list'),
        ({"trian": print}, '"trian" has print, .* Only "train" and "evaluate" take a function'),
        ({"train": 3}, '"train" = 3, but it should be'),
        ({"train": None}, "nothing to run"),
    ],
)
def test_a_bad_dict_is_refused_and_nothing_is_written(here, keys, message):
    with pytest.raises(perdure.BadInput, match=message):
        perdure.run_campaign({"train": scaled(1)} | keys, dir="runs/study")
    assert not (here.root / "runs").exists()


def test_a_dict_needs_a_folder():
    with pytest.raises(perdure.BadInput, match='dir="runs/study"'):
        perdure.run_campaign({"train": scaled(1)})


@pytest.mark.services
@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("slurm", "ray")]
)
def test_a_cluster_trains_a_scripts_function_to_the_same_bits(here, plain, engine, request):
    request.getfixturevalue(engine)
    here.write("study.py", "\n".join([*CELLS, CALL.replace("dir=", f'engine="{engine}", dir=')]))
    here.drivers.append(
        Driver([sys.executable, "study.py"], here.root, os.environ | here.environment, here.root / "log")
    )
    here.drivers[-1].wait()
    assert bits(only())[:3] == plain
