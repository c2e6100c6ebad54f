"""Whole tasks on finished campaigns of 24, 60 and 1,000 runs, by mouse and by keyboard."""

from xml.etree import ElementTree

import pytest
from pages import GRID, SWEPT, cells, column, lines, part, report, settled, tab_to, traces
from playwright.sync_api import expect

from harness import Project

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("sweeps")]

FAILED = "architecture=resnet50,learning_rate=0.001,weight_decay=0.01"


@pytest.fixture(scope="module")
def sixty(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sixty")).function(SWEPT, GRID)
    project.run(status=1)
    return report(project, project.root)


def go(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    return settled(page)


def test_the_failed_run_is_on_the_first_screen_and_its_traceback_one_click_away(visit, sixty):
    page = visit(sixty)
    reason = part(page, "failed").get_by_text("RuntimeError: mat1 and mat2")
    expect(reason).to_be_in_viewport()
    assert column(go(page, "1 failed"), "weight_decay") == ["0.01"]
    expect(part(page, "why").get_by_text("torch.zeros(3, 4) @ torch.zeros(5, 2)")).to_be_in_viewport()
    part(page, "why").get_by_role("link", name=FAILED).click()
    expect(part(page, "traceback")).to_contain_text("train.py")


def test_the_two_worst_runs_are_found_and_compared_and_the_address_keeps_it(visit, sixty):
    page = go(visit(sixty), "Runs")
    page.get_by_label("Search").fill("vit learning_rate < 0.01")
    assert (set(column(page, "architecture")), len(column(page, "state"))) == ({"vit_small_patch16"}, 10)
    page.get_by_role("button", name="val/accuracy").click()
    assert (values := column(page, "val/accuracy")) == sorted(values)
    for row in range(2):
        part(page, "runs/body").get_by_role("checkbox").nth(row).check()
    go(page, "Compare 2")
    drawn = lines(page, "compare/of/loss")
    assert cells(page, "differences")[1:] == [["learning_rate", "0.0001", "0.001"]]
    expect(part(page, "made")).to_contain_text("They have the same code")

    rough = traces(page, "compare/of/loss")[0]
    page.get_by_label("Smoothing").fill("90")
    page.get_by_label("By").select_option("time")
    smooth = traces(settled(page), "compare/of/loss")[1]
    assert (rough["x"][-1], 0 < smooth["x"][-1] < 30, smooth["y"][0]) == (40, True, pytest.approx(rough["y"][0]))
    assert smooth["y"][1] == pytest.approx((0.9 * rough["y"][0] + rough["y"][1]) / 1.9)

    shared = page.url
    page.goto("about:blank")
    assert (lines(visit(shared), "compare/of/loss"), traces(page, "compare/of/loss")[1]) == (drawn, smooth)
    for _ in range(4):
        page.go_back()
    expect(page.get_by_label("Search")).to_have_value("vit learning_rate < 0.01")


def test_the_same_by_the_keyboard_alone(visit, sixty):
    page = visit(sixty)
    tab_to(page, page.get_by_role("link", name="58 done")).press("Enter")
    tab_to(page, page.get_by_label("Search")).type("weight_decay=0.05")
    sorter = page.get_by_role("button", name="latency_ms")
    for _ in range(2):
        tab_to(page, sorter).press("Enter")
        expect(sorter).to_be_focused()
    assert column(page, "architecture") == ["resnet18"] * 4 + ["vit_small_patch16"] * 4 + ["resnet50"] * 4
    for row in (0, 11):
        tab_to(page, part(page, "runs/body").get_by_role("checkbox").nth(row)).press("Space")
    tab_to(page, page.get_by_role("link", name="Compare 2")).press("Enter")
    assert cells(page, "differences")[1] == ["architecture", "resnet18", "resnet50"]
    tab_to(page, page.get_by_label("Smoothing")).press("End")
    tab_to(page, page.get_by_label("Log scale")).press("Space")
    assert all(each in page.url for each in ("smooth=99", "log=1"))


def test_hiding_or_dropping_one_of_eleven_curves_changes_no_colour(visit, sixty):
    page = visit(sixty + "#tab=runs")
    for row in range(11):
        part(page, "runs/body").get_by_role("checkbox").nth(row).check()
    colours = lines(go(page, "Compare 11"), "compare/of/loss")
    assert len(set(colours.values())) == 11
    part(page, "compare/legend").get_by_role("button").nth(2).click()
    part(go(page, "Runs"), "runs/body").get_by_role("checkbox").first.uncheck()
    left = lines(go(page, "Compare 10"), "compare/of/loss")
    assert (len(left), left.items() <= colours.items()) == (9, True)


def test_the_direction_can_be_changed_and_a_saved_ranking_has_distinct_labels(visit, sixty, tmp_path):
    page = visit(sixty)
    page.get_by_label("Rank by").select_option("latency_ms")
    page.get_by_label("Direction").select_option("lower is better")
    expect(page.locator(".conclusion")).to_contain_text("architecture=resnet18")
    with page.expect_download() as download:
        part(page, "intervals").get_by_role("button", name="svg").click()
    ticks = ElementTree.parse(download.value.path()).findall(".//*[@class='ytick']")
    labels = {"".join(tick.itertext()) for tick in ticks}
    assert (len(labels), any("…" in label for label in labels)) == (10, False)


def test_a_filter_that_cannot_work_says_why(visit, sixty):
    page = visit(sixty + "#tab=runs&page=99&sort=nothing&show=gone")
    assert len(column(page, "state")) == 10
    for typed, said in (
        ("lr>1", 'There is no column "lr"'),
        ("learning_rate>big", "takes a number"),
        (FAILED, "1 of 60"),
    ):
        page.get_by_label("Search").fill(typed)
        expect(part(page, "runs")).to_contain_text(said)
    expect(go(page, "Compare (1)").locator(".warnings")).to_contain_text("does not have 1 of")


def test_the_sweep_follows_the_filter_and_opens_a_run(visit, sixty):
    page = go(visit(sixty), "Sweep")
    assert sum(trace["x"].count(0) for trace in traces(page, "parallel")) == 58
    page.get_by_label("Search").fill("resnet18 weight_decay=0.05")
    assert len(traces(settled(page), "against/learning_rate")[0]["x"]) == 4
    part(page, "against/learning_rate").locator(".point").first.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text("learning_rate=0.01,")
    page.mouse.down(), page.mouse.up()
    expect(page.locator(".title h2")).to_have_text("architecture=resnet18,learning_rate=0.01,weight_decay=0.05")


def test_groups_of_24_runs_have_their_verdicts_in_view_and_are_compared_with_bands(visit, project, tmp_path):
    toml = GRID.replace("0.0001, 0.001, 0.01, 0.1]", "0.01, 0.0001]").replace(
        "0.0, 0.0001, 0.001, 0.01, 0.05", "0.0, 0.05"
    )
    project.function(SWEPT, f"seeds = [0, 1, 2]\n{toml}".replace(', "resnet50"', "")).inline()
    page = visit(report(project, tmp_path))
    expect(page.locator("header")).to_contain_text("24 runs in 8 groups")
    table = part(page, "headline")
    assert (cells(page, "headline")[1][1], table.evaluate("box => box.scrollWidth <= box.clientWidth")) == (
        "A is better",
        True,
    )
    go(page, "Runs").get_by_label("Rows").select_option("groups")
    for row in (0, 7):
        part(page, "runs/body").get_by_role("checkbox").nth(row).check()
    assert sum("fill" in trace for trace in traces(go(page, "Compare 2"), "compare/of/loss")) == 2
    assert [row[0] for row in cells(page, "differences")[1:]] == ["architecture", "learning_rate", "weight_decay"]


def test_one_of_1000_runs_is_found_and_drawn_in_the_report_and_the_dashboard(visit, project, tmp_path):
    source = """
        def train(run):
            for step in (1, 2):
                run.log(loss=(40 * run.config.a + run.config.b) / step, step=step)
    """
    project.function(source, f"goal = 'min loss'\ngrid.a = {[*range(25)]}\ngrid.b = {[*range(40)]}").inline()
    for address in (report(project, tmp_path), project.dashboard()[1]):
        page = go(visit(address), "1,000 done")
        assert column(page, "b") == [str(number % 40) for number in range(50)]
        page.get_by_role("button", name="Next").click()
        assert column(page, "loss")[0] == "25"
        page.get_by_label("Search").fill("a=24 b>=38")
        tab_to(page, page.get_by_label("Compare all on this page")).press("Space")
        drawn = traces(go(page, "Compare 2"), "compare/of/loss")
        assert sorted(trace["y"] for trace in drawn) == [[998, 499], [999, 499.5]]
        assert len(traces(go(page, "Sweep"), "against/b")[0]["x"]) == 2
