"""What a training function can rely on."""

import random

import pytest
import torch

from perdure.store.metrics import RowWriter, read_lines
from perdure.training.metrics import Rows

TO_STEP_4 = ["    model.bias.data += 1", "    if step == 4: break"]


def one_run(project, body, toml=""):
    source = "def train(run):\n    model = torch.nn.Linear(1, 1)\n" + "".join(f"    {line}\n" for line in body)
    return project.function(source, "retries = 0\n" + toml).inline().runs[0]


@pytest.mark.parametrize("steps", ["run.steps(9, model=model)", "held", "(step for step in held)"])
def test_break_records_the_state_at_the_loops_end(project, steps):
    body = ["held = run.steps(9, model=model)"] if "held" in steps else []
    body += [f"for step in {steps}:", "    torch.nn.init.constant_(model.bias, step)", "    if step == 4: break"]
    run = one_run(project, [*body, "torch.nn.init.constant_(model.bias, -1)"])
    assert (run.state, run.step, run.steps, run.weights()["bias"]) == ("done", 4, 9, 4)


@pytest.mark.parametrize(
    "loop",
    [
        ["steps = iter(run.steps(4, model=model))", "while next(steps, None): model.bias.data += 1"],
        ["def each(steps): yield from steps", "for step in each(iter(run.steps(9, model=model))):", *TO_STEP_4],
        [
            "def each(steps):",
            "    for step in steps: yield step",
            "for step in each(run.steps(9, model=model)):",
            *TO_STEP_4,
        ],
    ],
)
def test_the_checks_neither_keep_the_steps_open_nor_take_them_for_state(project, loop):
    run = one_run(project, ["model.bias.data.zero_()", *loop, "torch.nn.init.constant_(model.bias, -1)"])
    assert (run.step, run.weights()["bias"], run.warnings) == (4, 4, [])


def test_rows_gather_a_steps_values_and_those_around_the_loop(project):
    body = [
        "import numpy",
        "run.log(size=3)",
        "total = torch.zeros(())",
        "for step in run.steps(3):",
        "    total += 1",
        "    run.log({'a/b': total}, flag=step == 1)",
        "    if step == 2: run.log(rare=numpy.float32(0.5), step=step)",
        "    run.log_system(seconds=0.25)",
        "run.log(after=1)",
    ]
    run = one_run(project, body)
    assert run.metrics() == [
        {"step": 0, "size": 3},
        {"step": 1, "a/b": 1.0, "flag": 1},
        {"step": 2, "a/b": 2.0, "flag": 0, "rare": 0.5},
        {"step": 3, "a/b": 3.0, "flag": 0, "after": 1},
    ]
    assert run.metrics(system=True) == [{"step": step, "seconds": 0.25} for step in (1, 2, 3)]
    assert (run.value("rare"), run.value("after"), run.value("none")) == (0.5, 1, None)


def test_a_value_on_a_device_is_copied_when_logged_and_read_only_at_the_flush(tmp_path):
    reads = []

    class Remote(torch.Tensor):
        is_cpu = False

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            reads.extend({function.__name__} & {"item", "tolist", "__float__", "cpu"})
            return super().__torch_function__(function, types, args, kwargs)

    rows, total = Rows(RowWriter(tmp_path / "rows")), torch.zeros(1).as_subclass(Remote)
    for step in (1, 2, 3):
        total += 1
        rows.add({"total": total})
        rows.close_row(step)
    assert reads == []
    rows.flush()
    assert reads == ["tolist"]
    assert [row["total"] for row in read_lines(tmp_path / "rows")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (["list(run.steps(1))", "run.steps(1)"], "can be called only once"),
        (["steps = run.steps(2)", "list(steps)", "list(steps)"], "looped over only once"),
        (["for step in list(run.steps(5, model=model)): run.log(a=step)"], "uses up the steps"),
        (["run.steps(2)"], "returned without looping"),
        (["run.steps(2.5)"], "a whole number of steps"),
        (["run.steps(2, things={'a': [iter([1])]})"], '"things/a/0" is a list_iterator'),
        (["run.steps(2, loader=torch.utils.data.DataLoader([1]))"], "Use perdure.Stream"),
        (["run.steps(2, model=model, snapshot=['modle'])"], 'Did you mean "model"?'),
        (["run.log(loss=torch.ones(2))"], '"loss" is a Tensor of shape (2,)'),
        (["run.log(note='text')"], '"note" is a str'),
        (["run.log(0.5)"], "Log values by name"),
        (["run.log(run=1)"], "cannot name a metric"),
        (["for step in run.steps(2): run.log(step=7)"], "the loop numbers its rows"),
        (["run.pin('a')"], "only be called inside the loop"),
        (["return {'model': model}"], 'The result "model" is a Linear'),
        (["raise SystemExit(0)"], "done only when its function returns"),
        (["run.config.lr"], 'The campaign has no config value "lr"'),
        (["box = {}", "for step in run.steps(2, box=box):", "    box['new'] = iter([1])"], '"box/new" is a list_iter'),
    ],
)
def test_misuse_fails_the_run_with_a_mend(project, body, said):
    run = one_run(project, body)
    assert run.state == "failed"
    assert said in run.error


def test_pins_survive_a_resume_and_released_ones_are_deleted(project, monkeypatch):
    body = [
        "average = torch.zeros(1)",
        "for step in run.steps(12, model=model, average=average, snapshot=('average',)):",
        "    happen(step, run)",
        "    torch.nn.init.constant_(model.bias, step)",
        "    average += 1",
        "    run.pin(f'member {step}')",
        "    if step > 5: run.release(run.pins[0])",
        "    assert run.pinned(run.pins[0]).weights['bias'] == max(1, step - 4)",
        "return {name: run.pinned(name).state['average'] for name in run.pins}",
    ]
    monkeypatch.setenv("FAULTS", '{"9": "raise"}')
    assert one_run(project, body, "checkpoints = { every = 7, keep = 1 }").state == "failed"
    (run,) = project.inline().runs
    assert run.results == {f"member {step}": step for step in range(8, 13)}
    assert run.weights(pin="member 8")["bias"] == 8
    assert len(list(run.folder.parent.glob("attempts/*/snapshots/*"))) == 5


def test_diverged_is_a_result_and_is_not_run_again(project):
    body = ["for step in run.steps(9, model=model):", "    if step == 3: raise perdure.Diverged('too hot')"]
    one_run(project, body)
    campaign = project.inline()
    run = campaign.runs[0]
    assert (campaign.complete, run.state, run.step, run.error, run.attempts) == (True, "diverged", 3, "too hot", 1)


def test_checkpoints_by_time(project):
    body = ["import time", "for step in run.steps(6, model=model): time.sleep(0.3 if step == 2 else 0)"]
    run = one_run(project, body, 'checkpoints = { every = "250ms", keep = 9 }')
    assert "000000002.safetensors" in [path.name for path in run.checkpoints]


def test_a_function_without_steps_is_completed_once_in_its_own_folder(project, monkeypatch):
    body = [
        "note = run.folder / 'epoch'",
        "first = int(note.read_text()) if note.exists() else 1",
        "for epoch in range(first, 5):",
        "    note.write_text(str(epoch))",
        "    run.log(step=epoch, first=first)",
        "    happen(epoch, run)",
    ]
    monkeypatch.setenv("FAULTS", '{"3": "raise"}')
    assert one_run(project, body).state == "failed"
    (run,) = project.inline().runs
    assert (run.state, run.step, run.digest) == ("done", 4, None)
    assert [(row["step"], row["first"]) for row in run.metrics()] == [(1, 1), (2, 1), (3, 3), (4, 3)]


def test_rows_outside_a_loop_are_numbered_and_none_is_overwritten(project):
    run = one_run(project, ["for loss in (3, 2): run.log(loss=loss); run.log(other=-loss)"])
    assert run.metrics() == [{"step": 1, "loss": 3, "other": -3}, {"step": 2, "loss": 2, "other": -2}]


def test_data_drawn_at_import_is_the_same_for_every_seed(project):
    source = "DATA = torch.rand(1)\ndef train(run): return {'data': DATA, 'drawn': torch.rand(1), 'fold': run.fold}"
    runs = project.function(source, "seeds = [1, 2]\nfolds = 1").inline().runs
    assert runs[0].results["data"] == runs[1].results["data"]
    assert runs[0].results["drawn"] == torch.rand(1, generator=torch.Generator().manual_seed(1))
    assert runs[0].results["fold"] == 0


def test_a_late_import_does_not_shift_the_generator(project):
    project.write("drawing.py", "import random\nrandom.random()")
    run = one_run(project, ["import random, drawing", "return random.random()"])
    assert run.results == {"result": random.Random(0).random()}


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (["for step in run.steps(2): run.log(a=1); run.log(a=2)"], '"a" was logged more than once for one step'),
        (["for step in run.steps(2): run.log(a=1)", "run.log(a=2)"], '"a" was logged more than once for one step'),
        (["for step in run.steps(2, net=model): run.log(a=1)"], 'no state named "model"'),
        (
            [
                "schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)",
                "for step in run.steps(2, model=model, schedule=schedule): schedule.step(); run.log(a=1)",
            ],
            '"schedule.optimizer" changes in the loop',
        ),
        (
            [
                "optimizer = torch.optim.SGD(model.parameters()); rate = torch.optim.lr_scheduler.StepLR(optimizer, 1)",
                "for step in run.steps(2, model=model, optimizer=optimizer): rate.step(); run.log(a=1)",
            ],
            "Pass it to run.steps, as rate=rate",
        ),
    ],
)
def test_a_likely_mistake_is_a_warning(project, capsys, body, said):
    (warning,) = one_run(project, body, 'goal = "max a"').warnings
    assert said in warning
    assert said in capsys.readouterr().err


def test_a_setting_that_is_taken_from_the_run_itself_is_pointed_to_its_config(project):
    assert "Did you mean run.config.lr?" in one_run(project, ["run.lr"], "config.lr = 1").error


def test_a_progress_bar_may_ask_for_the_length_at_any_time(project):
    body = ["steps = run.steps(3, model=model)", "numbered, total = enumerate(steps), len(steps)"]
    run = one_run(project, [*body, "for _, step in numbered: run.log(left=total - step)"])
    assert (run.warnings, [row["left"] for row in run.metrics()]) == ([], [2, 1, 0])
