"""`perdure report` as text, `perdure export`, and data frames."""

import csv
import io
import json
import shutil

import pytest
import safetensors.torch
import torch
from markdown_it import MarkdownIt

import perdure
from harness import Project
from perdure.campaign.api import index_of
from perdure.report import formats, prose
from perdure.report.campaigns import Campaigns
from perdure.report.groups import Choices
from perdure.report.ranking import rankings_of


def ranked(project, *, all=False, **choices):
    campaign = perdure.load(project.file, all=all)
    return rankings_of(Campaigns([index_of(campaign)]), Choices(**choices))[0]


def groups(ranking):
    return {group["name"]: group for group in ranking.json()["groups"]}


def test_the_json_has_intervals_and_names_every_run_that_does_not_count(mixed):
    report = json.loads(mixed.cli("report", "c.toml", "--json").stdout)
    ids = {run.name: run.id for run in mixed.runs()}
    assert (report["metric"], report["source"]) == ("score", "result")
    better, close, base, ragged, _ = report["groups"]
    assert [group["name"] for group in (better, close, base, ragged)] == ["better", "close", "base", "ragged"]
    assert [base[key] for key in ("planned", "n", "mean", "low", "high")] == pytest.approx(
        [5, 5, 3, 1.037, 4.963], abs=1e-3
    )
    assert [ragged[key] for key in ("planned", "n", "mean", "low")] == [5, 1, 100, None]
    assert ragged["missing"] == [ids["ragged,seed=2"], ids["ragged,seed=3"]]
    assert (ragged["diverged"], ragged["steered"]) == ([ids["ragged,seed=1"]], [ids["ragged,seed=4"]])

    found = {(each["a"], each["b"]): each for each in report["comparisons"]}
    gain = found["better", "base"]
    assert (gain["difference"], gain["verdict"]) == (pytest.approx(2.2), "better")
    assert gain["p"] == pytest.approx(6 * gain["p_unadjusted"])  # The smallest of six tests.
    assert found["close", "base"]["verdict"] == "not distinguishable"
    assert (found["base", "ragged"]["p"], found["base", "ragged"]["verdict"]) == (None, "too few runs")
    assert not (mixed.root / "runs/c/report.html").exists()


def test_the_terminal_says_which_is_better_and_what_was_left_out(mixed):
    text = formats.as_terminal(ranked(mixed))
    for line in (
        "better comes first among the planned groups that have all their runs. It is better than base",
        "Diverged, and not counted: ragged,seed=1",
        "Missing (its value is NaN): ragged,seed=3",
        "Missing (failed): ragged,seed=2",
        "Steered, and left out: ragged,seed=4",
        "A run's value is the result that it returned.",
    ):
        assert line in text
    assert "\x1b" not in text


def test_steered_runs_count_only_when_asked(mixed):
    asked = ranked(mixed, steered=True)
    assert groups(asked)["ragged"]["mean"] == 95
    assert "Steered, and counted: ragged,seed=4" in formats.as_terminal(asked)


def test_a_baseline_narrows_the_family_of_tests(mixed):
    report = ranked(mixed, baseline="base")
    assert {each["b"] for each in report.json()["comparisons"]} == {"base"}
    assert report.comparisons[0].p == pytest.approx(3 * report.comparisons[0].tested.p)
    assert "The baseline, base, is worse than better" in formats.as_terminal(report)


def test_another_metric_has_its_own_direction_and_source(mixed, nasty):
    report = ranked(mixed, metric="loss").json()
    assert (report["direction"], report["source"], report["groups"][0]["mean"]) == ("min", "last", 0.1)
    assert ranked(mixed, metric="min score").groups[0].name == "base"
    rare = ranked(mixed, metric=f"rare{nasty}")
    assert [len(group.values) for group in rare.groups] == [4, 0, 0, 0, 0]
    assert "Missing (no such value): base,seed=0" in formats.as_terminal(rare)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "scor"], 'Did you mean "score"?'),
        (["--baseline", "bas"], 'Did you mean "base"?'),
        (["--json", "--format", "csv"], "either"),
        (["--html", "c.toml"], "is not an HTML file"),
    ],
)
def test_bad_input_exits_2(mixed, flags, message):
    assert message in mixed.cli("report", "c.toml", *flags, status=2).stderr


def test_names_stay_text_in_csv_markdown_and_latex(mixed, nasty):
    report, name = ranked(mixed), nasty.replace("\x1b", "\\x1b")
    rows = list(csv.DictReader(io.StringIO(formats.as_csv(report, comparisons=False))))
    assert (rows[-1]["name"], float(rows[2]["mean"])) == (f"'{name}", 3)
    assert len(formats.as_csv(report, comparisons=True).splitlines()) == 11

    parsed = MarkdownIt("commonmark").enable("table").parse(formats.as_markdown(report))
    inline = [token for block in parsed for token in block.children or []]
    assert {token.type for token in inline} == {"text", "strong_open", "strong_close"}
    assert name in [token.content for token in inline]

    latex = formats.as_latex(report)
    assert r"\textbar{}\textbackslash{}input\{x\} 50\%\_\$\&{*}{[}a{]}" in latex
    assert r"base & $5/5$ & $3.00$ & $[1.04, 4.96]$" in latex


def test_stale_runs_are_counted_and_named(mixed, tmp_path):
    copy = Project(shutil.copytree(mixed.root, tmp_path / "copy"))
    copy.edit("train.py", "1 / step + run.seed", "2 / step")
    report = ranked(copy)
    assert (groups(report)["base"]["n"], len(groups(report)["base"]["stale"])) == (5, 5)
    assert "Stale (its code or data has changed since), and counted: better,seed=0" in formats.as_terminal(report)


def test_a_late_window_is_missing_and_never_replaced_by_the_training_log(project):
    project.judged(top="seeds = [0, 1]\nretries = 0")
    project.edit("c.toml", "min loss", "max weight")  # Both the loop and the evaluator give it.
    project.edit("judge.py", "    weight =", "    assert snapshot.run_seed == 0 or snapshot.step < 62\n    weight =")
    first, second = project.inline()
    group = groups(ranked(project))["default"]
    assert (group["missing"], group["sources"]) == ([second.id], {first.id: "window"})
    assert group["mean"] == first.evaluation["metrics"]["weight"]["mean"]
    assert groups(ranked(project, allow_missing=True))["default"]["sources"][second.id] == "partial window"
    assert groups(ranked(project, metric="order"))["default"]["n"] == 2


def test_folds_are_corrected_unless_all_runs_share_one(project):
    source = "def train(run):\n    return {'score': run.fold + run.seed + 1}"
    project.function(source, "folds = 5\n[experiments.all]\n[experiments.one]\nfolds = [0]\nseeds = [0, 1, 2, 3, 4]")
    project.inline()
    found = groups(ranked(project))
    assert (found["all"]["high"], found["one"]["high"]) == pytest.approx((5.9449, 4.9632), abs=1e-4)


def test_a_run_that_is_valued_from_another_source_is_named(project):
    source = "def train(run):\n    run.log(acc=0.1)\n    return {'acc': 0.9} if run.seed else {}"
    project.function(source, "seeds = [0, 1, 2]").inline()
    text = formats.as_terminal(ranked(project))
    assert "Value taken from its last logged value: seed=0" in text
    assert "1 from another source" in text


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e3, 1e12), (1e-6, 1)])
def test_a_table_has_the_digits_that_tell_its_groups_apart(project, scale, offset):
    source = f"def train(run):\n    return {{'score': {offset} + {scale} * (run.config.a + run.seed / 10)}}"
    project.function(source, "seeds = [0, 1]\ngrid.a = [1, 2, 3]").inline()
    means = [float(row[2]) for row in prose.group_table(ranked(project)).rows]
    assert [(mean - offset) / scale for mean in means] == pytest.approx([3.05, 2.05, 1.05], abs=0.06)


def test_all_adds_trials_and_forks_as_groups_of_their_own(project):
    project.f("seeds = [0, 1]").inline(set={"steps": 5})
    project.inline(seeds=0).fork("seed=0", {"lr": 0.02}, at=60)
    found = {name: (group["n"], group["planned"]) for name, group in groups(ranked(project, all=True)).items()}
    assert found == {"default": (1, 2), "steps=5": (2, 2), "seed=0@60,lr=0.02": (1, 1)}


def test_data_frames_have_a_row_for_each_run_and_each_step(mixed):
    campaign = perdure.load(mixed.file)
    runs, rows = campaign.runs_frame(), campaign.metrics_frame()
    assert runs.groupby("experiment")["score"].mean()["base"] == 3
    assert runs["state"].value_counts().to_dict() == {"done": 22, "failed": 2, "diverged": 1}
    assert set(runs["config.lr"]) == {0.1}
    merged = rows.merge(runs[["run", "name"]], on="run")
    assert list(merged.query("name == 'base,seed=0'")["loss"]) == [1 / step for step in range(1, 11)]
    assert list(campaign.episodes_frame().columns) == ["run", "step"]


TIED = """
    @dataclass(frozen=True)
    class Config:
        lr: float = perdure.steerable(0.1)

    def train(run: perdure.Run[Config]):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        for step in run.steps(6, model=model):
            model[0].weight.data.fill_(step)
            run.log(score=-abs(step - 2))
"""


def test_export_writes_plain_weights_with_the_config_that_trained_them(project):
    campaign = project.function(TIED, 'goal = "max score"').inline(pause_after=3)
    campaign.steer("default", {"lr": 0.5})
    campaign.resume("default")
    project.inline()
    for flags, step, lr in ((["--best", "-o", "out/best.safetensors"], 2, 0.1), ([], 6, 0.5)):
        weights, config = (
            project.root / name for name in project.cli("export", "c.toml", "def", *flags).stdout.split()
        )
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model.load_state_dict(safetensors.torch.load_file(weights))
        assert [layer.weight.unique().item() for layer in model] == [step, step]
        assert json.loads(config.read_text()) == {"lr": lr}
    assert "--force" in project.cli("export", "c.toml", "default", status=2).stderr


def test_export_takes_any_state_of_the_best_or_of_a_pin(project, capsys):
    source = """
        def train(run):
            model, ema = torch.zeros(1), torch.zeros(1)
            for step in run.steps(3, model=model, ema=ema, other=torch.zeros(1), snapshot=["ema"]):
                ema += 10
                run.log(score=-abs(step - 2))
                run.pin(f"at {step}")
    """
    run = project.function(source, 'goal = "max score"').done_inline()
    assert "by the last score that it logged, not by its best" in capsys.readouterr().out
    assert (run.weights("best", state="ema"), run.weights(state="ema")) == ({"ema": 20}, {"ema": 30})
    written = project.cli("export", "c.toml", "default", "--pin", "at 1", "--state", "ema").stdout.split()
    assert safetensors.torch.load_file(project.root / written[0]) == {"ema": 10}
    with pytest.raises(perdure.BadInput, match='no state named "other" in these weights, which have: model, ema'):
        run.weights("best", state="other")


@pytest.mark.parametrize(
    ("figure", "message"),
    [
        ({}, 'either "lines" or "cells"'),
        ({"lines": {"a": {"x": [1], "y": [1, 2]}}}, "the same length"),
        ({"lines": {"a": {"x": [1], "why": [1]}}}, '"lines.a.why"'),
        ({"cells": {"rows": ["a"], "columns": ["b"], "values": [[1, 2]]}}, "a number for each"),
        ({"lines": {"a": {"x": [0.123456] * 10**5, "y": [0.123456] * 10**5}}}, "over 1 MB"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_refused(tmp_path, figure, message):
    with pytest.raises(perdure.BadInput, match=message):
        perdure.save_figure(tmp_path, "title", **figure)
