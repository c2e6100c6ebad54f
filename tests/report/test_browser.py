"""The report's figures and its page for a run, in Chromium."""

from xml.etree import ElementTree

import pytest
from pages import cells, column, lines, part, report, settled, tab_to, traces
from PIL import Image
from playwright.sync_api import expect
from studies import bowl

import perdure
from harness import until

pytestmark = pytest.mark.services


def test_the_report_shows_the_ranking_and_keeps_users_text_as_text(visit, mixed, nasty, tmp_path):
    page = visit(report(mixed, tmp_path))
    expect(page.locator(".conclusion")).to_contain_text("better comes first")
    expect(part(page, "groups").locator("tr", has_text="base")).to_contain_text("[1.04, 4.96]")
    expect(page.locator(".warnings")).to_contain_text("Diverged, and not counted: ragged,seed=1")
    expect(part(page, "places")).to_contain_text(perdure.__version__)
    expect(part(page, "intervals").locator(".ytick").last).to_contain_text("%{x}")
    loss = traces(page, "curves/of/loss")
    assert sum("fill" in trace for trace in loss) == 5
    assert [trace["x"] for trace in loss if trace.get("name") == "steered"] == [[6]]

    page.get_by_label("Each run").check()
    page.get_by_label("Log scale").check()
    assert sum(trace["mode"] == "lines" for trace in traces(settled(page), "curves/of/loss")) == 25
    page.get_by_label("Rank by").select_option(label="loss")
    expect(part(page, "ranking").locator("h2")).to_have_text("loss (lower is better)")

    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_label("Search").fill("script seed=0")
    part(page, "runs/body").locator("a").click()
    expect(part(page, "config")).to_contain_text(nasty.partition("\x1b")[0])
    expect(part(page, "run/figures").locator(".xtitle")).to_contain_text("<img src=//elsewhere.invalid")
    assert page.locator("img, svg a").count() == 0
    page.go_back()
    part(page, "runs/body").get_by_role("checkbox").check()
    for tab in ("Compare (1)", "Sweep"):
        page.get_by_role("link", name=tab).click()
        expect(page.locator("main")).to_contain_text("=</script><")
        assert page.locator("img, svg a").count() == 0


def test_figures_are_saved_for_a_paper_in_black_on_white(visit, mixed, tmp_path):
    page = visit(report(mixed, tmp_path))
    page.emulate_media(color_scheme="dark")
    for format in ("svg", "png"):
        with page.expect_download() as download:
            part(page, "curves/of/loss").get_by_role("button", name=format).click()
        download.value.save_as(tmp_path / download.value.suggested_filename)
    assert {"loss", "step", "base", "better"} <= set(ElementTree.parse(tmp_path / "loss.svg").getroot().itertext())
    picture = Image.open(tmp_path / "loss.png")
    assert (picture.width, picture.convert("RGB").getpixel((1, 1))) == (2880, (255, 255, 255))


def test_a_sweep_has_a_heat_map_its_windows_and_a_recipes_figure_and_fits_a_phone(visit, project, tmp_path):
    project.judged(top="config.steps = 20\ngrid.lr = [0.02, 0.01]\ngrid.accumulate = [1, 2, 4]")
    campaign = project.inline()
    perdure.save_figure(campaign.folder, "Pooled", cells={"rows": ["a"], "columns": [1, 2], "values": [[3, None]]})
    project.write("runs/c/figures/torn.json", '{"title": ')
    page = visit(report(project, tmp_path, "--metric", "score"))
    means = {(run.config["lr"], run.config["accumulate"]): run.value("score") for run in campaign}
    assert [trace["x"] for trace in traces(page, "window/of/score")] == [[19, 20]] * 6
    assert traces(page, "figure/0")[0]["z"] == [[3, None]]
    expect(part(page, "figures")).to_contain_text("torn.json: It cannot be shown")
    page.get_by_role("link", name="Sweep").click()
    assert traces(page, "heat")[0]["z"] == [[means[lr, count] for count in (1, 2, 4)] for lr in (0.01, 0.02)]
    page.set_viewport_size({"width": 360, "height": 700})
    until(lambda: part(page, "heat").locator("svg").first.bounding_box()["width"] < 360)
    for tab in ("Sweep", "Runs", "Overview"):
        page.get_by_role("link", name=tab, exact=True).click()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_an_empty_a_half_finished_and_a_one_run_campaign_give_a_page(visit, project, tmp_path):
    expect(visit(report(project.f(), tmp_path / "empty")).locator("header")).to_contain_text("Nothing has been run yet")
    project.inline(pause_after=10).resume("default")
    page = visit(report(project, tmp_path / "half"))
    expect(page.locator(".conclusion")).to_have_text('No run has a value for "loss" yet.')
    assert traces(page, "curves/of/loss")[0]["x"] == list(range(1, 11))
    project.inline()
    expect(visit(report(project, tmp_path / "one")).locator(".conclusion")).to_contain_text("no other group to compare")


def test_a_spike_that_the_mean_would_hide_is_marked(visit, project, tmp_path):
    source = """
        def train(run):
            for step in run.steps(5000):
                run.log(loss=9 if (run.seed, step) == (1, 3333) else 1 - step / 5000)
    """
    project.function(source, "seeds = [0, 1]").inline()
    page = visit(report(project, tmp_path))
    assert [trace["x"] for trace in traces(page, "curves/of/loss") if trace.get("name") == "spike"] == [[3333]]
    page.get_by_label("Each run").check()
    until(lambda: max(max(trace["y"]) for trace in traces(page, "curves/of/loss")) == 9)


def test_a_search_shows_its_pruned_trials_as_such(visit, project, tmp_path):
    trials = [run for run in bowl(project).inline() if not run.confirms]
    page = visit(report(project, tmp_path))
    expect(part(page, "search")).to_contain_text("What mattered: lr")
    page.get_by_role("link", name="Sweep").click()
    drawn = {trace["name"]: trace for trace in traces(page, "best")}
    for state in ("pruned", "done"):
        assert sorted(drawn[state]["x"]) == [run.trial for run in trials if run.state == state]
    assert drawn["best so far"]["y"][-1] == pytest.approx(min(run.value("loss") or 9 for run in trials))
    assert part(page, "against/lr").locator(".plot").evaluate("plot => plot.layout.xaxis.type") == "log"
    page.get_by_label("Only finished").check()
    assert [trace["name"] for trace in traces(page, "against/lr")] == ["done"]


def test_two_campaigns_are_compared_with_their_code_and_what_happened_to_their_runs(visit, project, tmp_path):
    project.f().run("--pause-after", "20", status=1)  # Inline, it would count the recipes that other tests import.
    project.cli("resume", "c.toml")
    project.run()
    project.cli("fork", "c.toml", "default", "lr=0.5", "--at", "40")
    (project.root / "runs/c").rename(project.root / "runs/old")
    project.edit("f.py", "0.9, 1.1", "0.8, 1.2")
    project.run()
    page = visit(report(project, tmp_path, "runs/old", "--all") + "#tab=runs")
    assert sorted(column(page, "campaign")) == ["c", "old", "old"]
    page.get_by_label("Compare all on this page").check()
    page.get_by_role("link", name="Compare 3").click()
    assert set(lines(page, "compare/of/loss")) == {"c/default", "old/default", "old/default@40,lr=0.5"}
    marks = [(trace["name"], trace["x"]) for trace in traces(page, "compare/of/loss") if trace["mode"] == "markers"]
    assert sorted(marks) == [("forked", [40]), ("resumed", [20])]
    assert [[row[0] for row in cells(page, name)[1:]] for name in ("differences", "made")] == [["lr"], ["code: f.py"]]


def test_a_slider_moves_through_a_runs_media_in_the_report_and_the_dashboard(visit, project, tmp_path):
    source = """
        def train(run):
            for step in run.steps(40):
                noise = torch.rand(3, 100, 100 + step)
                run.log_media(sample=noise, weights=noise.flatten()[:step], note=f"<img src=x> {step}")
    """
    id = project.function(source).done_inline().id
    for address, has_all in ((report(project, tmp_path), False), (project.dashboard()[1].partition("#")[0], True)):
        page = visit(f"{address}#run={id}")
        expect(part(page, "media").locator("img")).to_have_js_property("naturalWidth", 140)
        assert ("Showing only" in part(page, "media").inner_text()) != has_all
        tab_to(page, page.get_by_label("Step", exact=True)).press("Home")
        page.reload()
        expect(part(page, "media").locator("img")).to_have_js_property("naturalWidth", 101)
        expect(part(page, "media").locator("pre")).to_have_text("<img src=x> 1")
        assert sum(traces(settled(page), "media/of/weights/chart")[0]["y"]) == 1


def test_a_group_that_lacks_runs_is_never_the_best_and_odd_names_and_values_can_be_filtered(visit, project, tmp_path):
    source = """
        def train(run):
            for step in run.steps(9):
                is_lost = run.config.layers == [64, 64] and run.seed
                run.log({"Val Acc": float("nan") if is_lost else len(run.config.layers), "rate": 0.1})
    """
    grid = "grid.layers = [[64], [64, 64]]\ngrid.clip = [{ none = true }, 1.0]"
    project.function(source, f"goal = 'max Val Acc'\nseeds = [0, 1]\n{grid}").inline()
    page = visit(report(project, tmp_path) + "#tab=runs")
    for typed, count in (("Val Acc > 1", 2), ('"val acc"=1', 4), ("layers=[64, 64] clip=None", 2), ("nan", 2)):
        page.get_by_label("Search").fill(typed)
        assert len(column(page, "state")) == count
    page.get_by_label("Search").fill("")
    page.get_by_label("Rows").select_option("groups")
    assert column(page, "runs") == ["2/2", "2/2", "1/2", "1/2"]
    page.get_by_role("link", name="Sweep").click()
    assert {trace["name"]: trace["y"] for trace in traces(page, "against/clip")} == {
        "done": [1, 1],
        "incomplete": [2, 2],
    }
    page.get_by_role("link", name="Overview").click()
    page.get_by_label("Smoothing").fill("99")
    assert {y for trace in traces(settled(page), "curves/of/rate") for y in trace["y"]} == {0.1}
