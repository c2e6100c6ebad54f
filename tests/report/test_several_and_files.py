"""Several campaigns in one report, and figures as files."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from PIL import Image

import perdure
from perdure.campaign.api import index_of
from perdure.report.campaigns import Campaigns
from perdure.report.table import swept
from warm import SCRIPTS

SCORED = "def train(run): return {'x': run.config.shift + run.seed + run.seed**2 * run.config.shift / 100}"


@pytest.fixture
def two(project):
    project.function(SCORED, "goal = 'max x'\nseeds = [0, 1, 2]\ngrid.shift = [0, 1]").inline(
        dir=project.root / "a/runs"
    )
    project.edit("c.toml", "[0, 1]", "[0, 5]")
    project.inline(dir=project.root / "b/runs")
    return project


def test_campaigns_are_ranked_together_and_paired_by_seed(two):
    found = json.loads(two.cli("report", "a/runs", "b/runs", "b/runs", "--json", "--baseline", "a/runs/shift=1").stdout)
    assert [group["name"] for group in found["groups"]][:2] == ["b/runs/shift=5", "a/runs/shift=1"]
    assert len({id for group in found["groups"] for id in group["values"]}) == 12
    assert (found["comparisons"][0]["pairs"], found["comparisons"][0]["verdict"]) == (3, "better")
    two.cli("report", "a/runs", "b/runs")
    assert (two.root / "report.html").exists()
    assert "give their runs directories" in two.cli("report", "c.toml", "c.toml", "--dir", "a/runs", status=2).stderr


def test_figures_are_saved_with_users_text_as_text(mixed, tmp_path):
    for format in ("svg", "png"):
        mixed.cli("report", "c.toml", "--format", "csv", "--figures", tmp_path, "--figure-format", format)
    for name in ("ranking-score", "curves-loss", "score-by-experiment"):
        texts = "".join(ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext())
        assert all(words in texts for words in ("better", "</script>", "50%_$&*"))
        assert Image.open(tmp_path / f"{name}.png").width > 1000


def test_figures_of_a_recipe_and_of_nothing(project, tmp_path):
    assert "Saved 0 figures" in project.f("config.steps = 3").cli("report", "c.toml", "--figures", "out").stdout
    folder = project.inline().folder
    perdure.save_figure(folder, "../Heat", cells={"rows": ["a"], "columns": [1, 2], "values": [[3, None]]})
    perdure.save_figure(
        folder, "Heat!", lines={"_a": {"x": [1, 9], "y": [1, None], "low": [0, 0], "high": [2, 2]}}, log_x=True
    )
    project.cli("report", "c.toml", "--figures", "out")
    saved = {path.name: path.read_bytes()[:4] for path in (project.root / "out").iterdir()}
    assert {"Heat.pdf", "Heat-2.pdf", "curves-loss.pdf"} <= saved.keys()
    assert set(saved.values()) == {b"%PDF"}
    assert "Pass --figures with another path" in project.cli("report", "c.toml", "--figures", "c.toml", status=2).stderr


def test_groups_with_another_goal_that_have_the_metric_are_named(project):
    project.function(
        "def train(run): return {'x': 1, 'y': 2}", "experiments = { a.goal = 'max x', b.goal = 'max y' }"
    ).inline()
    assert "(pass --metric to include them): b" in project.cli("report", "c.toml", "--format", "table").stdout


def test_a_scripts_flags_are_its_settings(project):
    project.write("fit.py", "import perdure\nperdure.log(loss=1)")
    project.environment[SCRIPTS] = "1"
    for flags in (["--lr", "0.5", "--amp"], ["data.csv", "--lr=1e-3"]):
        subprocess.run([sys.executable, "fit.py", *flags], cwd=project.root, env=project._env(None), check=True)
    found = swept(Campaigns([index_of(perdure.load(project.root / "fit.py"))]))
    settings = {each["name"]: each["numbers"] or each["values"] for each in found}
    assert settings == {"lr": [0.001, 0.5], "amp": ["true", "-"], "(arguments)": ["-", "data.csv"]}
