"""The dashboard in Chromium, beside runs that train."""

import pytest
from pages import column, lines, part, settled, traces
from playwright.sync_api import expect

from harness import until

pytestmark = pytest.mark.services

LONG = """
    import time
    @dataclass(frozen=True)
    class Config:
        lr: float = perdure.steerable(0.1, min=0.0)

    def train(run: perdure.Run[Config]):
        print("<b>begun</b>")
        for step in run.steps(100_000, model=torch.zeros(1)):
            time.sleep(0.02)
            run.log(lr=run.config.lr)
"""


def test_a_real_run_is_steered_paused_and_resumed_from_the_dashboard(visit, project):
    _, address = project.function(LONG, "seeds = [0, 1]").dashboard()
    page = visit(address)
    assert "token" not in page.url
    project.start("--slots", "2")
    expect(part(page, "now/runs").locator("a")).to_have_count(2)
    part(page, "now/runs").locator("a").first.click()
    expect(part(page, "log")).to_contain_text("<b>begun</b>")

    field = part(page, "control").get_by_label("lr")
    field.fill("0.25")
    before = page.locator(".title").inner_text()
    until(lambda: page.locator(".title").inner_text() != before)
    expect(field).to_be_focused()  # The page has moved on around it.
    page.get_by_role("button", name="Steer").dblclick()
    expect(page.locator(".answer")).to_contain_text("Changed from step")
    step = int(page.locator(".answer").inner_text().split()[-1].rstrip("."))
    expect(part(page, "changes")).to_contain_text("lr = 0.25")
    until(lambda: [t["x"] for t in traces(page, "run/curves/of/lr") if t["name"] == "steered"] == [[step]])

    page.get_by_role("button", name="Pause").click()
    expect(page.locator(".title .cell")).to_have_text("paused")
    expect(part(page, "checkpoints")).to_contain_text(".safetensors")
    run = project.runs()[0]
    assert run.state == "paused"
    assert [row["lr"] for row in run.metrics()] == [0.1] * (step - 1) + [0.25] * (run.step - step + 1)
    assert [(change["command"], change["by"][-11:]) for change in run.changes] == [
        ("steer", "(dashboard)"),
        ("pause", "(dashboard)"),
    ]

    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".title .cell")).to_have_text("running")
    expect(part(page, "attempts").locator("tbody tr")).to_have_count(2)


def test_a_refused_change_is_explained_and_what_was_typed_stays(visit, project):
    project.f().inline(pause_after=5)
    page = visit(project.dashboard()[1])
    page.get_by_role("link", name="1 paused").click()
    part(page, "runs/body").locator("a").click()
    field = part(page, "control").get_by_label("lr")
    field.fill("-1")
    field.press("Enter")
    expect(part(page, "answer")).to_contain_text("Nothing was changed")
    expect(field).to_have_value("-1")
    assert "status of 400" in visit.faults.pop()  # Chromium logs every refusal.


SIXTY = """
    import time
    def train(run):
        if run.config.a == 3:
            raise RuntimeError("no such data")
        for step in run.steps(10 if run.config.a < 8 else 100_000, model=torch.zeros(1)):
            time.sleep(0.02 * (run.config.a >= 8))
            run.log(loss=run.config.a + step / 100)
"""


def test_the_first_screen_of_60_runs_says_what_runs_and_a_zoom_stays(visit, project):
    server, address = project.function(SIXTY, f"goal = 'min loss'\nretries = 0\ngrid.a = {[*range(60)]}").dashboard()
    project.start("--slots", "1")
    page = visit(address)
    expect(part(page, "now/runs")).to_contain_text("a=8")
    for name, words in (("now", "left"), ("now", "of 100,000"), ("failed", "no such data"), ("ahead", "a=0")):
        expect(part(page, name).get_by_text(words)).to_be_in_viewport()
    expect(page.locator(".warnings")).to_have_text("Missing (failed): a=3")
    until(lambda: len(lines(page, "curves/of/loss")) == 7 and "a=8" in lines(page, "curves/of/loss"))

    plot = part(page, "curves/of/loss").locator(".plot")
    plot.scroll_into_view_if_needed()
    box, ranges = plot.bounding_box(), "plot => [plot.layout.xaxis.range, plot.layout.yaxis.range]"
    whole = plot.evaluate(ranges)
    page.mouse.move(box["x"] + 200, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 160, steps=5)
    page.mouse.up()
    until(lambda: plot.evaluate(ranges)[1][0] > whole[1][0] + 1)
    zoomed = plot.evaluate(ranges)
    for _ in range(2):
        before = traces(page, "curves/of/loss")
        until(lambda: traces(page, "curves/of/loss") != before)  # noqa: B023
    assert plot.evaluate(ranges) == zoomed
    plot.dblclick()
    until(lambda: plot.evaluate(ranges)[1][0] < 1)

    page.keyboard.press("End")
    server.kill()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_role("alert")).to_contain_text("no longer live")
    assert page.evaluate("scrollY") > 100
    page.goto("about:blank")
    assert all("net::ERR_" in fault for fault in visit.faults)
    visit.faults.clear()


def test_a_paused_failure_stays_failed_and_a_run_without_a_slot_says_that_it_waits(visit, project):
    address = project.function(SIXTY, "retries = 0\ngrid.a = [3, 8, 9]").dashboard()[1]
    project.start("--slots", "1")
    page = visit(address)
    part(page, "failed").get_by_role("link", name="a=3").click()
    page.get_by_role("button", name="Pause").click()
    expect(part(page, "answer")).to_contain_text("The run stays failed")
    expect(page.locator(".title .cell")).to_have_text("failed")
    expect(part(page, "traceback")).to_contain_text("no such data")

    page.get_by_role("link", name="Overview").click()
    part(page, "now").get_by_role("link", name="a=8").click()
    page.get_by_role("button", name="Pause").click()
    until(lambda: project.runs()[2].state == "running")
    page.get_by_role("button", name="Resume").click()
    expect(part(page, "answer")).to_contain_text("when a slot is free")
    page.get_by_role("link", name="Runs", exact=True).click()
    until(lambda: sorted(column(settled(page), "state")) == ["failed", "interrupted", "running"])
