"""The report and the dashboard in Chromium. Any console error, dialog or request to another host fails a test."""

import shutil
from xml.etree import ElementTree

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import perdure
from harness import until

pytestmark = pytest.mark.services
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "make test-services installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    page, faults, allowed = browser.new_page(), [], ["data:", "blob:"]
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(tuple(allowed)) or faults.append(request.url))

    def visit(address):
        allowed.append(address.partition("#")[0])
        page.goto(address)
        page.wait_for_selector("main[aria-busy=false]")
        return page

    visit.faults = faults
    yield visit
    page.close()
    assert faults == []


def report(project, tmp_path, *flags):
    project.cli("report", "c.toml", "--html", tmp_path / "report.html", *flags)
    return (tmp_path / "report.html").as_uri()


def part(page, name):
    return page.locator(f'[data-part="{name}"]')


def traces(page, name):
    return part(page, name).locator(".plot").evaluate("plot => plot.data")


def test_the_report_shows_the_ranking_and_keeps_users_text_as_text(visit, mixed, nasty, tmp_path):
    page = visit(report(mixed, tmp_path))
    expect(page.locator(".conclusion")).to_contain_text("better comes first")
    expect(part(page, "groups").locator("tr", has_text="base")).to_contain_text("[1.04, 4.96]")
    expect(page.locator(".warnings")).to_contain_text("Diverged, and in no mean: ragged,seed=1")
    expect(part(page, "places")).to_contain_text(perdure.__version__)
    expect(part(page, "intervals").locator(".ytick").last).to_contain_text("%{x}")
    loss = traces(page, "curves/of/loss")
    assert sum("fill" in trace for trace in loss) == 5
    assert [trace["x"] for trace in loss if trace.get("name") == "steered"] == [[6]]

    page.get_by_label("Each run").check()
    page.get_by_label("Log scale").check()
    until(lambda: len(traces(page, "curves/of/loss")) == 26)
    page.get_by_label("Rank by").select_option(label="loss")
    expect(part(page, "ranking").locator("h2")).to_have_text("loss (lower is better)")

    part(page, "matrix").locator("a").nth(20).click()
    expect(part(page, "config")).to_contain_text(nasty.partition("\x1b")[0])
    expect(part(page, "run/figures").locator(".xtitle")).to_contain_text("<img src=//elsewhere.invalid")
    assert page.locator("img, svg a").count() == 0
    page.go_back()
    expect(part(page, "ranking")).to_be_visible()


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
    assert traces(page, "heat")[0]["z"] == [[means[lr, count] for count in (1, 2, 4)] for lr in (0.01, 0.02)]
    assert [trace["x"] for trace in traces(page, "window/of/score")] == [[19, 20]] * 6
    assert traces(page, "figure/0")[0]["z"] == [[3, None]]
    expect(part(page, "figures")).to_contain_text("torn.json: It cannot be shown")
    page.set_viewport_size({"width": 360, "height": 700})
    until(lambda: part(page, "heat").locator("svg").first.bounding_box()["width"] < 360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_an_empty_a_half_finished_and_a_one_run_campaign_give_a_page(visit, project, tmp_path):
    expect(visit(report(project.f(), tmp_path / "empty")).locator("header")).to_contain_text("Nothing has been run yet")
    project.inline(pause_after=10).resume("default")
    page = visit(report(project, tmp_path / "half"))
    expect(page.locator(".conclusion")).to_have_text('No run has a value for "loss" yet.')
    assert traces(page, "curves/of/loss")[0]["x"] == list(range(1, 11))
    project.inline()
    expect(visit(report(project, tmp_path / "one")).locator(".conclusion")).to_contain_text("nothing to be compared")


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
    expect(page.locator("a.cell.running")).to_have_count(2)
    page.locator("a.cell").first.click()
    expect(part(page, "log")).to_contain_text("<b>begun</b>")

    field = part(page, "control").get_by_label("lr")
    field.fill("0.25")
    before = page.locator(".title").inner_text()
    until(lambda: page.locator(".title").inner_text() != before)
    expect(field).to_be_focused()  # The page has moved on around it.
    field.press("Enter")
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
    assert run.changes[0]["by"].endswith("(dashboard)")

    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".title .cell")).to_have_text("running")
    expect(part(page, "attempts").locator("tbody tr")).to_have_count(2)


def test_a_refused_change_is_explained_and_what_was_typed_stays(visit, project):
    project.f().inline(pause_after=5)
    page = visit(project.dashboard()[1])
    page.locator("a.cell.paused").click()
    field = part(page, "control").get_by_label("lr")
    field.fill("-1")
    field.press("Enter")
    expect(part(page, "answer")).to_contain_text("Nothing was changed")
    expect(field).to_have_value("-1")
    assert "status of 400" in visit.faults.pop()  # Chromium logs every refusal.
