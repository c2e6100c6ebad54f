"""The values, rankings, estimates and messages that a campaign gives."""

import json
import re
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import perdure
from harness import until
from perdure.results.time_left import Effort, seconds_left
from warm import COLD


def groups_in(text):
    return re.findall(r"^(v=\S+)", text, re.MULTILINE)[:3]


@pytest.mark.parametrize("odd", ["inf", "-inf", "nan", "1e200"])
def test_the_closing_table_and_the_report_rank_alike(project, odd):
    score = f"float('{odd}') if (run.config.v, run.seed) == (1, 0) else run.seed / run.config.v"
    source = f"def train(run): return {{'score': {score}}}"
    closing = project.function(source, 'goal = "max score"\nseeds = [0, 1]\ngrid.v = [1, 2, 3]').run().stdout
    assert groups_in(closing) == groups_in(project.cli("report", "c.toml").stdout) == ["v=2", "v=3", "v=1"]
    assert "1 NaN or infinite, and left out" in closing


def test_a_script_that_seeds_itself_is_told_and_gets_no_interval(project):
    source = "def train(run):\n    torch.manual_seed(42)\n    return {'score': torch.rand(()) + run.config.v}"
    closing = project.function(source, "seeds = [0, 1, 2]\ngrid.v = [1, 2]").run()
    assert "The seed has no effect in v=1; v=2" in closing.stderr
    assert "±" not in closing.stdout
    assert "The seed has no effect in v=2; v=1" in project.cli("report", "c.toml").stdout
    report = json.loads(project.cli("report", "c.toml", "--json").stdout)
    assert [group["low"] for group in report["groups"]] == [None, None]
    assert [(each["p"], each["verdict"]) for each in report["comparisons"]] == [(None, "no spread")]


@pytest.mark.parametrize(
    ("first", "logged", "is_sure"),
    [
        ("saved + 1", "epoch=epoch, loss=1 / epoch", True),
        ("saved + 1", "loss=1 / epoch", False),
        ("max(1, saved - 1)", "loss=1 / epoch, seconds=time.time()", True),
        ("1", "loss=1 / epoch, seconds=time.time()", True),
    ],
)
def test_a_function_that_resumes_by_itself_has_each_row_once(project, monkeypatch, first, logged, is_sure):
    source = f"""
        import time
        def train(run):
            note = run.folder / "epoch"
            saved = int(note.read_text()) if note.exists() else 0
            run.log(parameters=123)
            for epoch in range({first}, 11):
                happen(epoch, run)
                run.log({logged})
                note.write_text(str(epoch))
        """
    monkeypatch.setenv("FAULTS", '{"8": "raise"}')
    assert project.function(source, "retries = 0").inline().runs[0].state == "failed"
    run = project.done_inline()
    assert [(row["step"], row["loss"]) for row in run.metrics()] == [(epoch, 1 / epoch) for epoch in range(1, 11)]
    assert (run.step, run.value("loss")) == (10, 0.1)
    assert ["Pass step= to run.log to" in warning for warning in run.warnings] == [True] * (not is_sure)


def test_short_runs_that_finish_first_do_not_shorten_the_estimate():
    short = [Effort({"epochs": 1, "batch": 50}, 50, 50, 0.01, 0.5, is_finished=True) for _ in range(20)]
    waiting = Effort({"epochs": 1800, "batch": 50})
    assert seconds_left([*short, waiting], 2) == pytest.approx(900)
    running = Effort({"epochs": 1800, "batch": 50}, 30_000, 90_000, 0.02, 600)
    assert seconds_left([*short, running, waiting, waiting, waiting], 2) == pytest.approx((1200 + 3 * 1800) / 2)
    assert seconds_left([waiting], 1) is None


def test_programs_take_as_long_as_those_like_them_did():
    done = [Effort({"size": size}, seconds=10.0 * size, is_finished=True) for size in (1, 9)]
    left = [Effort({"size": 9}, seconds=30), Effort({"size": 1}), Effort({"size": 9}, is_wanted=False)]
    assert seconds_left(done + left, 1) == 70


def test_status_gives_the_time_left_from_the_rate_of_steps(project):
    source = "def train(run):\n    for step in run.steps(run.config.steps): happen(step, run)"
    project.function(source, "grid.steps = [2, 9000, 18_000]").start("--slots", "1", faults={"pace": 0.02, 9: "gate"})
    project.at(9)
    until(lambda: project.runs()[1].step == 8)
    # No step is quicker than its sleep.
    assert json.loads(project.cli("status", "c.toml", "--json").stdout)["seconds_left"] >= 26_992 * 0.02
    assert re.search(r"1 pending, about \w+ left", project.cli("status", "c.toml").stdout)


def exported(project, source, *flags):
    project.function(source).done_inline()
    done = project.cli("export", "c.toml", "default", "-o", "w.safetensors", *flags)
    return load_file(project.root / "w.safetensors"), done.stderr


def test_a_compiled_model_is_exported_as_the_model_that_it_wraps(project):
    source = """
        def train(run):
            inner = torch.nn.Sequential(torch.compile(torch.nn.Linear(2, 2), backend="eager"))
            for _ in run.steps(1, model=torch.compile(inner, backend="eager")): pass
        """
    torch.nn.Sequential(torch.nn.Linear(2, 2)).load_state_dict(exported(project, source)[0])


def test_export_takes_whatever_a_checkpoint_can_hold(project):
    source = """
        import numpy as np
        def train(run):
            model = dict(array=np.arange(3, dtype=">i4"), scalar=np.float32(2), words=np.array(["a"]), nothing=None)
            model |= dict(sparse=torch.eye(2).to_sparse(), wide=torch.ones(1, dtype=torch.complex128), decay=0.5)
            model |= {7: torch.ones(1, dtype=torch.complex64), "grad": torch.ones(2, 3, requires_grad=True).T.detach()}
            for _ in run.steps(1, model=model): pass
        """
    weights, said = exported(project, source)
    assert (weights["array"].tolist(), weights["scalar"], weights["wide"].tolist()) == ([0, 1, 2], 2, [[1, 0]])
    sparse = torch.sparse_coo_tensor(
        weights["sparse.indices"], weights["sparse.values"], weights["sparse.shape"].tolist()
    )
    assert np.array_equal(sparse.to_dense(), np.eye(2))
    assert (weights["7"].dtype, weights["grad"].shape) == (torch.complex64, (3, 2))
    with safe_open(project.root / "w.safetensors", "pt") as file:
        assert json.loads(file.metadata()["values"]) == {"decay": 0.5}
    assert "left out, since they are not tensors: words, nothing" in said


def test_a_pipe_gets_the_last_state_of_a_progress_bar(project):
    bar = "for n in range(1001): print(end=f'\\r{n}/1000')\n"
    project.write("fit.py", f"print(end='windows\\r\\n')\n{bar}print()\n{bar}")
    project.write("c.toml", f'command = ["{sys.executable}", "fit.py"]')
    project.run()
    assert project.cli("logs", "c.toml", "default").stdout == "windows\n1000/1000\n1000/1000"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('inputs = ["/dev/zero"]', "a device or a pipe"),
        ("seeds\N{NO-BREAK SPACE}= [1]", "a no-break space (U+00A0)"),
        ("goal = \N{LEFT DOUBLE QUOTATION MARK}max a\N{RIGHT DOUBLE QUOTATION MARK}", "left double quotation mark"),
        ("grid.lr = {loguniform = [1e-4, 0.1]}", "Give the range in [search.space]"),
    ],
)
def test_a_mistake_in_the_file_is_named(project, line, said):
    project.write("c.toml", f'command = ["true"]\n{line}')
    with pytest.raises(perdure.BadInput, match=re.escape(said)):
        project.inline()


def test_a_programs_metric_that_is_named_run_is_pointed_out(project):
    project.write("job.sh", 'echo \'{"step": 1, "run": 3}\' > $PERDURE_FOLDER/metrics.jsonl')
    project.write("c.toml", 'command = ["sh", "job.sh"]')
    assert 'a metric named "run"' in project.run().stderr


def test_set_says_where_a_key_of_the_campaign_belongs(project, capsys):
    said = 'set "gpus" under [resources] in the campaign file'
    with pytest.raises(perdure.BadInput, match=re.escape(said)):
        project.f().inline(set={"gpus": 0})
    project.function("def train(run): pass").inline(set={"gpus": 0}, dry_run=True)
    assert said in capsys.readouterr().err


def test_preloading_pyarrow_starts_no_thread(project):
    project.environment[COLD] = "1"
    project.function("def train(run): pass", 'preload = ["pyarrow"]')
    assert "threads" not in project.run("--dry-run").stderr


def test_the_preload_that_starts_threads_is_named(project):
    project.write(
        "busy.py", "import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()"
    )
    project.function("def train(run): pass", 'preload = ["json", "busy", "csv"]')
    assert 'preloading "busy" has started threads' in project.run("--dry-run").stderr
