"""A resume compares the rows that it logs again, and every view of the campaign shows what it found."""

import json

import pytest

from perdure.store.metrics import rows_after

#: No search can find state that is kept in the environment.
SOURCE = """
    import os
    from faults import kill_once

    @dataclass(frozen=True)
    class Config:
        kill: bool = True
        hidden: bool = False
        scale: float = perdure.steerable(1.0)

    def train(run: perdure.Run[Config]):
        for step in run.steps(12, ignore=()):
            kill_once(run, step, at=8)
            happen(step, run)
            os.environ["DOTS"] = os.environ.get("DOTS", "") + "."
            run.log(loss=run.config.scale * torch.rand(()))
            if step % 2 == 0:
                run.log(dots=len(os.environ["DOTS"]) * run.config.hidden)
    """
TOML = 'goal = "min loss"\ncheckpoints.every = 4\n'


def test_a_difference_lasts_and_a_match_is_reported(project):
    closing = project.function(SOURCE, TOML + "grid.hidden = [false, true]").run().stdout
    same, different = project.runs()
    assert (same.exactness, same.warnings) == ("confirmed", [])
    assert same.resumes == [{"attempt": 2, "step": 4, "matched": 3, "differs_at": None, "metrics": []}]
    assert (
        "the resume from step 4 logged the same metrics as the attempt before it (3 rows compared)"
        in project.cli("logs", "c.toml", same.id).stdout
    )
    assert different.exactness == "differs"
    assert different.resumes == [{"attempt": 2, "step": 4, "matched": 1, "differs_at": 6, "metrics": ["dots"]}]
    assert 'at step 6, "dots" is 2 and was 6' in different.warnings[0]

    status, report = project.cli("status", "c.toml").stdout, project.cli("report", "c.toml").stdout
    for text in (closing, status, report):
        marked = {
            line.split()[0]: "not exact" in line for line in text.splitlines()[::-1] if line.startswith("hidden=")
        }
        assert marked == {"hidden=false": False, "hidden=true": True}
    assert "resumed exactly" in closing
    assert "resumed exactly" in status
    assert "Known to differ from an uninterrupted run: hidden=true" in report
    groups = json.loads(project.cli("report", "c.toml", "--json").stdout)["groups"]
    assert [id for group in groups for id in group["differs"]] == [different.id]


@pytest.mark.parametrize("kind", ["function", "command"])
def test_runs_without_a_loop_were_never_promised(project, kind):
    project.function("def train(run): return {'loss': 1}", TOML)
    if kind == "command":
        project.write("c.toml", 'command = ["true"]')
    for text in (project.run().stdout, project.cli("status", "c.toml").stdout, project.cli("report", "c.toml").stdout):
        assert "not promised to be exact" in text
    assert project.only().exactness == "not promised"


def failed_in_step_8(project, monkeypatch, config=""):
    monkeypatch.setenv("DOTS", "")
    monkeypatch.setenv("FAULTS", '{"8": "raise"}')
    campaign = project.function(SOURCE, f"retries = 0\n{TOML}config.kill = false\n{config}").inline()
    assert campaign.runs[0].state == "failed"
    return campaign


def test_a_change_that_is_steered_between_two_attempts_is_no_difference(project, monkeypatch):
    failed_in_step_8(project, monkeypatch).steer("default", {"scale": 2.0})
    run = project.done_inline()
    assert (run.warnings, run.changes[0]["step"], run.resumes[0]["matched"]) == ([], 5, 0)


def test_an_edit_may_add_a_metric_but_not_change_one(project, monkeypatch):
    failed_in_step_8(project, monkeypatch)
    project.edit("train.py", "run.log(dots=len(", "run.log(more=1, dots=1 + len(")
    (run,) = project.inline(stale="accept")
    assert run.resumes[0]["metrics"] == ["dots"]
    assert "The code was edited in between" in run.warnings[0]


def test_a_metric_may_be_silenced(project, monkeypatch):
    failed_in_step_8(project, monkeypatch, "config.hidden = true")
    project.edit("train.py", "ignore=()", "ignore='dots'")
    (run,) = project.inline(stale="accept")
    assert (run.exactness, run.warnings) == ("confirmed", [])


@pytest.mark.parametrize("ignore", ["'seen'", "('seen',)", "['seen']"])
def test_silencing_a_name_withdraws_an_earlier_attempts_warning(project, ignore):
    project.function("def train(run):\n    seen = []\n    for step in run.steps(6): seen.append(step)")
    campaign = project.inline(pause_after=3)
    assert campaign.runs[0].exactness == "at risk"
    campaign.resume("default")
    project.edit("train.py", "steps(6)", f"steps(6, ignore={ignore})")
    (run,) = project.inline(stale="accept")
    assert (run.state, run.exactness, run.warnings) == ("done", "promised", [])


def test_a_resume_on_another_processor_is_told(project):
    start = project.f().killed_at(6, saved=4).only().folder.parent / "attempts/0001/start.json"
    record = json.loads(start.read_text())
    record["environment"]["processor"] = "Another CPU"
    start.write_text(json.dumps(record))
    run = project.done_inline()
    assert run.exactness == "at risk"
    assert ["(processor Another CPU -> " in warning for warning in run.warnings] == [True]


def test_rows_after_a_step_are_found_in_any_file(tmp_path):
    rows = [{"step": step, "x": "x" * (step * 7 % 40)} for step in (0, 1, 2, 2, 5, 9, 10)]
    for count in range(len(rows) + 1):
        (tmp_path / "rows").write_text("".join(json.dumps(row) + "\n" for row in rows[:count]) + '{"step": 11, "x')
        for step in range(12):
            assert list(rows_after(tmp_path / "rows", step)) == [row for row in rows[:count] if row["step"] > step]
    assert list(rows_after(tmp_path / "gone", 0)) == []


@pytest.mark.parametrize("end", ["", '{"step": 30', "\0" * 10_000], ids=["whole", "torn", "NUL"])
def test_rows_after_a_step_are_found_however_far_from_the_end(tmp_path, end):
    (tmp_path / "rows").write_text("".join(f'{{"step": {step}}}\n' for step in range(1, 3001)) + end)
    for step in (*range(0, 3000, 97), *range(2720, 2735), 2999, 3000, 3001):
        assert [row["step"] for row in rows_after(tmp_path / "rows", step)] == list(range(step + 1, 3001))
