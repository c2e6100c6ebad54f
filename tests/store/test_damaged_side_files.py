"""The files that only some runs have, each lost in four ways."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import perdure
from harness import DAMAGE, bits
from perdure.results.figures import read_figures
from perdure.store import replays
from perdure.store.layout import RunFolder

pytestmark = pytest.mark.parametrize("how", DAMAGE)


def each_damaged(project, pattern, how):
    """For each matching file, the project as it was, with only that file damaged."""
    whole = shutil.copytree(project.root, project.root.with_name("whole"))
    names = sorted(path.relative_to(whole) for path in whole.glob(pattern) if path.is_file())
    assert names
    for name in names:
        shutil.rmtree(project.root)
        shutil.copytree(whole, project.root)
        DAMAGE[how](project.root / name)
        yield name


def test_a_run_stays_at_risk_without_its_findings(project, how):
    source = """
        def train(run):
            total = 0.0
            for step in run.steps(4, model=torch.nn.Linear(1, 1)):
                total += 1
        """
    campaign = project.function(source, "checkpoints = { every = 1, keep = 4 }").inline()
    fork = campaign.fork("default", at=3, train=False)
    for path in project.root.glob("runs/c/*/attempts/*/exactness.json"):
        DAMAGE[how](path)
    assert [run.exactness for run in (project.only(), perdure.load(project.file)[fork.id])] == ["at risk"] * 2


def test_the_rows_that_an_earlier_attempt_has_lost_are_named(project, how):
    source = """
        def train(run):
            is_first = not (run.folder / "begun").exists()
            (run.folder / "begun").touch()
            for step in (1, 2, 3) if is_first else (4, 5):
                run.log(step=step, x=step)
            assert not is_first
        """
    project.function(source, "retries = 0").inline()
    assert project.done_inline().warnings == []
    DAMAGE[how](*project.root.glob("runs/c/*/attempts/0001/loose.jsonl"))
    assert project.only().warnings == ["rows up to step 3 are gone from loose.jsonl of attempt 1"]


def test_a_run_that_loses_its_list_of_reads_is_stale_with_its_teacher(project, how):
    teacher = project.write("teacher.toml", 'command = ["true"]')
    perdure.run_campaign(teacher, inline=True)
    source = f"""
        from harness import DAMAGE, until

        def train(run):
            perdure.load("teacher.toml")["default"]
            for step in run.steps(3):
                if step == 2:
                    until(lambda: list(run.folder.parent.glob("attempts/*/checkpoints/0*")))
                    DAMAGE[{how!r}](*run.folder.parent.glob("attempts/*/reads.jsonl"))
        """
    assert project.function(source, "checkpoints.every = 1").done_inline().stale == (how in ("cut short", "NUL"))
    perdure.run_campaign(teacher, inline=True, force=True)
    assert project.only().stale


REPLAYED = """
    def train(run):
        model = torch.nn.Linear(1, 1)
        for step in run.steps(8, model=model):
            model.bias.data += 1

    def evaluate(snapshot):
        return {"bias": snapshot.weights["bias"]}
    """
EVALUATED = 'retries = 0\ncheckpoints.every = 2\nevaluate = { function = "train.py:evaluate", window = 0.2 }'


def test_a_finished_replay_is_trusted_or_made_again(project, how):
    project.function(REPLAYED, EVALUATED).inline()
    project.edit("c.toml", "0.2", "0.5")
    project.run("--fill-missing")  # In another process, since an attempt whose owner lives is waited for.
    whole = project.only()
    expected = whole.digest, whole.episodes()
    shutil.rmtree(whole.folder.parent / "evaluations")
    for name in each_damaged(project, "runs/c/*/replays/**/*", how):
        project.inline(fill_missing=True)
        (run,) = project.inline(fill_missing=True)
        assert (run.digest, run.episodes()) == expected, name


@pytest.mark.parametrize("name", ["replay.json", "spec.json"])
def test_an_unfinished_replay_never_goes_on_without_the_digest_to_reach(project, how, name):
    run = project.function(REPLAYED, EVALUATED).done_inline()
    folder, replay = RunFolder(run.folder.parent), replays.Replay(steps=[5, 6], digest=run.digest)
    replays.create(folder, place := replays.place(folder, replay), replay)
    DAMAGE[how](place.path / name)
    project.edit("c.toml", "0.2", "0.5")
    project.edit("train.py", "+= 1", "+= 2")
    (run,) = project.inline(fill_missing=True)
    assert len(folder.replays()) == 2
    assert run.window["missing"] == [5, 6]
    assert "did not reach the run's final digest" in run.evaluation["error"]


def test_a_mirror_without_its_ledger_is_sent_the_same_again(project, how):
    project.write("rows", '{"step": 1, "loss": 2}\n')
    project.write("c.toml", 'command = ["cp", "rows", "{folder}/metrics.jsonl"]\nmirror.tensorboard = true')
    project.run()
    for name in each_damaged(project, "runs/c/mirror/*/*.json", how):
        assert project.only().state == "done", name
        project.cli("push", "c.toml")
        assert "TensorBoard is up to date" in project.cli("status", "c.toml").stdout, name


def test_a_damaged_figure_is_an_error_in_its_place(project, how):
    for title in "ab":
        path = perdure.save_figure(project.root, title, lines={"x": {"x": [1], "y": [2]}})
    DAMAGE[how](path)
    assert ["error" in figure for figure in read_figures(project.root)] == [False] + [True] * (how != "missing")


def test_the_signs_of_life_are_no_part_of_a_result(project, how):
    run = project.function(REPLAYED, EVALUATED).done_inline()
    expected = run.digest, run.episodes(), run.warnings
    for attempt in project.root.glob("runs/c/**/attempts/0*"):
        for name in ("cooling", "process.json", "heartbeat"):
            (attempt / name).write_text('{"pid": 1, "return_code": 0}')
            DAMAGE[how](attempt / name)
    run = project.done_inline()
    assert (run.digest, run.episodes(), run.warnings) == expected


def test_a_job_without_its_files_fails_in_words_and_the_campaign_goes_on(project, how):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1-queued", project.root, dirs_exist_ok=True)
    slurm = project.root / "runs/c/slurm"
    for path in filter(Path.is_file, slurm.rglob("*")):
        text = path.read_text().replace("/project", str(project.root))
        path.write_text(text.replace("/venv/bin/python", sys.executable))
    (slurm / "queue.json").write_text('{"name": {}}')
    for name in each_damaged(project, "runs/c/slurm/**/*.json", how):
        if name.name != "queue.json":
            variables = os.environ | {"SLURM_ARRAY_TASK_ID": "0"}
            job = subprocess.run(["bash", slurm / "0001/job.sh"], env=variables, capture_output=True, text=True)
            assert (job.returncode, name.name in job.stderr, "Traceback" in job.stderr) == (1, True, False)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert [run.results for run in project.inline()] == [{"sum": 15}, {"sum": 30}]
        assert any("submission.json" in str(each.message) for each in caught) == (name.name == "submission.json")


def test_a_run_that_loses_its_record_and_its_source_says_so_and_resumes(project, how, straight):
    project.f().inline(pause_after=8).resume("default")
    for path in project.root.glob("runs/c/source/*"):
        DAMAGE[how](path)
    project.cli("source", "c.toml", "-o", "from-the-checkout")
    project.file.write_text(project.file.read_text() + "\n# Edited.")
    assert "missing or damaged" in project.cli("source", "c.toml", "-o", "old", status=1).stderr
    DAMAGE[how](*project.root.glob("runs/c/*/attempts/*/provenance.json"))
    assert "lost its provenance file" in project.cli("source", "c.toml", "-o", "old", status=2).stderr
    assert bits(project.done_inline()) == straight()
