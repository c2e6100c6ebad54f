"""Each file of a run is lost in four ways. The answer is then the same, or it comes with the reason why not."""

import builtins
import errno
import os
import shutil
import signal
import subprocess
import warnings

import pytest

import perdure
from harness import DAMAGE, Project, alive, bits, until
from perdure import disk
from perdure.errors import Damaged
from perdure.store import files
from perdure.training.checkpoint import tensor_file

SOURCE = """
    @dataclass(frozen=True)
    class Config:
        lr: float = perdure.steerable(1.0)

    def train(run: perdure.Run[Config]):
        model = torch.nn.Linear(1, 1)
        for step in run.steps(12, model=model):
            model.bias.data += run.config.lr * torch.rand(())
            run.log(bias=model.bias, score=-abs(step - 2))
            run.log_system(memory=step)
        return {"bias": model.bias}

    def evaluate(snapshot):
        return {"judged": snapshot.weights["bias"]}
    """
TOML = 'goal = "max score"\ncheckpoints.every = 3\nevaluate = { function = "train.py:evaluate", window = 0.2 }'


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """One run, steered at step 5: as it is when paused after step 8, and when it is done and evaluated."""
    root = tmp_path_factory.mktemp("stages")
    project = Project(root / "done").function(SOURCE, TOML)
    campaign = project.inline(pause_after=4)
    campaign.steer("default", {"lr": 2.0})
    campaign.resume("default")
    project.inline(pause_after=8)
    campaign.resume("default")
    shutil.copytree(project.root, root / "paused")
    run = project.done_inline()
    for stage in ("done", "paused"):
        (folder,) = root.glob(f"{stage}/runs/c/default-*")
        for name in ("assumed.json", "accepted.json"):
            (folder / name).write_text('{"gone": 1}')
    return root, answer(run)


def answer(run):
    weights = run.weights()["bias"].item(), run.weights("best")["bias"].item()
    scores = run.value("judged"), run.episodes()
    return run.state, run.digest, run.results, run.steered, run.metrics(), run.metrics(system=True), weights, scores


def damaged_copies(root, project, how):
    for name in sorted(path.relative_to(root) for path in root.glob("runs/**/*") if path.is_file()):
        shutil.rmtree(project.root)
        shutil.copytree(root, project.root)
        DAMAGE[how](project.root / name)
        yield name


def told(run, caught):
    return " ".join([*run.warnings, run.error or "", *(str(warning.message) for warning in caught)])


@pytest.mark.parametrize("how", DAMAGE)
def test_a_done_run_keeps_its_result_whichever_file_is_lost(stages, project, how):
    root, whole = stages
    names = set()
    for name in damaged_copies(root / "done", project, how):
        names.add(name.name)
        with warnings.catch_warnings(record=True, action="always") as caught:
            (before,) = project.runs()
            project.edit("c.toml", "goal", 'takeover = "1s"\ngoal')
            (run,) = project.inline()
            is_marker = name.parts[-2:] == ("0003", "outcome.json")
            assert (before.state, before.steered) == ("done", True) or is_marker, name
            assert (run.state, run.digest, run.results, run.steered) == whole[:4], (name, run.error)
            assert run.stale == (name.name == "sources.json" and "evaluations" not in name.parts), name
            try:
                is_same = answer(run) == whole
            except Damaged:
                assert name.suffix == ".safetensors"
                continue
        assert is_same or (name.suffix == ".jsonl" and f"gone from {name.name}" in told(run, caught)), name
    assert names >= {"plan.json", "spec.json", "start.json", "journal.jsonl", "scores.jsonl", "evaluator.json"}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_paused_run_ends_the_same_or_says_what_is_lost(stages, project, how):
    root, whole = stages
    for name in damaged_copies(root / "paused", project, how):
        if name.parts[-2] == "inbox" and name.name.startswith("000005"):
            perdure.load(project.file).resume("default")  # That was the command to resume.
        with warnings.catch_warnings(record=True, action="always") as caught:
            project.edit("c.toml", "goal", 'takeover = "1s"\ngoal')
            (run,) = project.inline()
            said = told(run, caught)
            if run.state != "done":
                assert name.name == "journal.jsonl" or "snapshots" in name.parts, (name, said)
                assert "--force" in said, name
            elif answer(run) != whole:
                assert (run.digest, run.results) == whole[1:3], name
                assert f"gone from {name.name}" in said, name


def test_lost_rows_are_named_by_every_view(stages, project):
    shutil.copytree(stages[0] / "paused", project.root, dirs_exist_ok=True)
    (rows,) = project.root.glob("runs/c/*/attempts/0002/metrics.jsonl")
    rows.write_text(rows.read_text().splitlines(keepends=True)[0])
    said = "the rows of steps 6 to 8 are gone from metrics.jsonl of attempt 2"
    assert said in project.cli("status", "c.toml").stdout
    assert said in project.run().stderr
    assert said in project.cli("metrics", "c.toml").stderr


def test_the_rows_that_a_program_has_lost_are_named(project):
    project.write(
        "job.sh", 'for n in 1 2 3; do echo "{\\"step\\": $n, \\"x\\": 1}"; done > $PERDURE_FOLDER/metrics.jsonl'
    )
    project.write("c.toml", 'command = ["sh", "job.sh"]')
    (project.done_inline().folder / "metrics.jsonl").write_text('{"step": 1, "x": 1}\n')
    assert (project.only().state, project.only().warnings) == ("done", ["the rows of steps 2 to 3 are gone"])


def test_a_steered_run_says_so_without_its_inbox(stages, project):
    shutil.copytree(stages[0] / "done", project.root, dirs_exist_ok=True)
    shutil.rmtree(project.only().folder.parent / "inbox")
    assert [(change["step"], change["values"]) for change in project.only().changes] == [(5, {"lr": 2.0})]


def test_without_its_plan_a_campaign_is_listed_and_says_so(stages, project):
    shutil.copytree(stages[0] / "done", project.root, dirs_exist_ok=True)
    (project.root / "runs/c/plan.json").unlink()
    for command in ("status", "report"):
        done = project.cli(command, "c.toml")
        assert "plan.json is missing or damaged" in done.stderr
        assert all(word in done.stdout for word in ("default", "score"))


@pytest.mark.parametrize("gone", ["attempts", "attempts/*"])
def test_deleted_attempts_are_no_reason_to_start_anew(stages, project, gone):
    shutil.copytree(stages[0] / "paused", project.root, dirs_exist_ok=True)
    for path in project.root.glob(f"runs/c/*/{gone}"):
        shutil.rmtree(path)
    (run,) = project.inline()
    assert (run.state, run.attempts) == ("failed", 0)
    assert "attempts has been deleted or emptied" in run.error
    assert project.inline(force=True).complete


def test_a_run_whose_folder_has_gone_says_that_it_starts_anew(project):
    project.write("c.toml", 'command = ["true"]')
    shutil.move(project.done_inline().folder.parent, project.root / "elsewhere")
    assert "its folder has been moved or deleted, so it starts from scratch" in project.run().stderr
    assert "warning" not in project.run("--force").stderr


def test_a_folder_that_is_moved_under_a_run_ends_it_in_words(project):
    driver = project.f().start(faults={10: "gate"})
    project.at(10)
    project.only().folder.parent.rename(project.root / "elsewhere")
    project.release(10)
    output = driver.wait(1)
    assert "has been moved or deleted while it was being trained" in output
    assert ".tmp" not in output


def test_a_read_only_run_says_so(project):
    project.f().inline(pause_after=3).resume("default")
    folder = project.only().folder.parent
    mounted = subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], capture_output=True, text=True)
    if mounted.returncode:
        pytest.skip(f"tests may not mount a file system here: {mounted.stderr}")
    try:
        output = project.run(status=1).stderr
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
    assert f"A folder cannot be written to (Read-only file system): '{folder}/attempts'" in output


def test_the_old_worker_of_a_run_that_is_claimed_anew_leaves(project, straight):
    old = project.f().start(faults={10: "gate"})
    worker = project.at(10)
    old.process.send_signal(signal.SIGSTOP)
    worker.suspend()
    project.only().folder.parent.rename(project.root / "set aside by hand")
    project.run()
    before = {path: path.stat().st_mtime_ns for path in project.only().folder.parent.glob("attempts/**/*")}
    worker.resume()
    until(lambda: not alive(worker))
    old.kill()
    assert (project.only().attempts, bits(project.only())) == (1, straight())
    assert {path: path.stat().st_mtime_ns for path in project.only().folder.parent.glob("attempts/**/*")} == before


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EMFILE])
@pytest.mark.parametrize("lasts", [False, True])
def test_a_read_that_fails_is_tried_again_and_is_never_damage(stages, project, monkeypatch, number, lasts):
    shutil.copytree(stages[0] / "paused", project.root, dirs_exist_ok=True)
    tries = {}

    def failing(opener, suffix):
        def open_file(path, *arguments, **named):
            tries[str(path)] = tries.get(str(path), 0) + 1
            is_hit = "/window/" in str(path) if lasts else tries[str(path)] <= 2
            if str(path).endswith(suffix) and is_hit:
                raise OSError(number, os.strerror(number), str(path))
            return opener(path, *arguments, **named)

        return open_file

    with monkeypatch.context() as patch:
        patch.setattr(disk, "READ_AGAIN_AFTER", (0, 0, 0))
        patch.setattr(tensor_file, "open", failing(builtins.open, ".safetensors"), raising=False)
        patch.setattr(files, "open", failing(builtins.open, ".json"), raising=False)
        project.edit("c.toml", "goal", "retries = 0\ngoal")
        (run,) = project.inline()
    assert (run.state, run.warnings, run.evaluation["state"]) == ("done", [], "failed" if lasts else "done")
    assert answer(project.done_inline()) == stages[1]
