"""`perdure eval` on checkpoints that another trainer wrote."""

import json
import os
import shlex
import shutil
import sys

import pytest

from harness import PROGRAMS, until
from surface.recorded import assert_keys


def command(style="at-end"):
    return ["--command", shlex.join([sys.executable, str(PROGRAMS / "evaluator.py"), "--style", style])]


def stage(project, name, jobs, total="1e2"):
    """Each job is a state, or a dict from episodes to the content of their checkpoints."""
    listed = {}
    for job, checkpoints in jobs.items():
        project.write(f"{name}/{job}.yaml", f"max_train_episodes: {total}\nlr: 5e-4\ncuda: true\nmodel_dir: old\n")
        for episode, content in {} if isinstance(checkpoints, str) else checkpoints.items():
            file = "actor.pt" if episode == 100 else f"actor_ep{episode:06d}.pt"
            project.write(f"{name}/{job}/models/{file}", str(content))
        state = checkpoints if isinstance(checkpoints, str) else "completed"
        listed[job] = {"state": state, "config": f"{job}.yaml", "run_dir": str(project.root / name / job)}
    project.write(f"{name}/status.json", json.dumps({"jobs": listed}))


def evaluate(project, *flags, style="at-end", status=0):
    return project.cli(*arguments(style), *flags, status=status)


def arguments(style):
    return ["eval", "--stage", "main=s", "--output-dir", "out", "--fraction", "0.03", *command(style)]


def board(project):
    return json.loads((project.root / "out/status.json").read_text())


def calls(project):
    path = project.root / "calls.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return [json.loads(line) for line in lines]


def asked(project):
    return [[int(model["name"][2:]) for model in call["models"]] for call in calls(project)]


WHOLE = {98: 1, 99: 2, 100: 6}


def test_a_stage_is_evaluated_and_accounted_for_in_episodes(project):
    stage(project, "s", {"a": WHOLE | {97: 50}, "b": {99: 4, 100: 5}, "c": "failed", "d": "failed"})
    stage(project, "r", {"c": {98: 7, 99: 7, 100: 7}, "a": "running", "z": WHOLE})
    done = evaluate(project, "--recovery-stage", "retry=r", "--eval-episodes", "5", status=1)
    status = board(project)
    assert (status["state"], status["counts"]["completed"]) == ("completed", 3)
    assert [status[f"{name}_units"] for name in ("planned", "submitted", "completed", "missing")] == [45, 40, 40, 5]
    assert status["tasks"]["main/a"]["metrics"] == {"success_mean": 3, "success_min": 1, "success_max": 6}
    assert status["tasks"]["main/b"]["missing_checkpoint_episodes"] == [98]
    assert status["tasks"]["main/c"]["metrics"]["success_mean"] == 7
    assert status["unfinished_jobs"] == {"main/d": "failed"}
    assert_keys("eval", status)
    assert "main/d (failed)" in done.stderr
    assert "left out: retry/z" in done.stderr

    first, *others = calls(project)
    assert len(others) == 2
    assert first["config"].pop("progress_file").endswith(".json")
    assert first["config"] == {
        "max_train_episodes": 100,
        "lr": 0.0005,
        "cuda": False,
        "use_eval": True,
        "model_dir": None,
        "n_eval_rollout_threads": 1,
        "eval_episodes": 5,
        "eval_seed": 30000,
        "eval_reset_mode": "full_random",
        "eval_deterministic": True,
    }
    assert set(first["models"][0]) == {"name", "checkpoint", "overrides"}
    evaluate(project, "--recovery-stage", "retry=r", "--eval-episodes", "5", "--allow-missing")
    assert calls(project) == []


def test_a_score_belongs_to_its_settings_and_to_the_checkpoints_content(project):
    stage(project, "s", {"a": WHOLE, "other": WHOLE})
    evaluate(project, "--job-pattern", "^a$")
    assert asked(project) == [[98, 99, 100]]
    path = project.root / "s/a/models/actor_ep000099.pt"
    before = path.stat()
    path.write_text("5")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (project.root / "s/a/models/actor.pt").touch()
    evaluate(project, "--job-pattern", "^a$")
    assert asked(project) == [[99]]
    assert board(project)["tasks"]["main/a"]["metrics"]["success_mean"] == 4
    evaluate(project, "--job-pattern", "^a$", "--eval-seed", "1")
    project.edit("s/a.yaml", "5e-4", "1e-4")
    evaluate(project, "--job-pattern", "^a$")
    assert asked(project) == [[98, 99, 100]] * 2


@pytest.mark.parametrize(
    ("style", "content", "cause", "kept"),
    [
        ("as-it-goes", "crash", "exited with status 1: the simulator fell over", [98]),
        ("at-end", "null", 'it returned null for "success"', [98, 100]),
        ("at-end", "nan", 'at step 99: it returned NaN for "success"', [98, 100]),
        ("at-end", "skip", "no record for 1 checkpoint: 99", [98, 100]),
        ("nameless", "skip", "2 records for 3 checkpoints", []),
    ],
)
def test_a_failing_command_fails_its_own_task_and_keeps_what_it_finished(project, style, content, cause, kept):
    stage(project, "s", {"bad": WHOLE | {99: content}, "good": WHOLE})
    done = evaluate(project, "--allow-missing", "--retries", "0", style=style, status=1)
    status = board(project)
    bad, good = status["tasks"].values()
    assert (status["state"], bad["state"], good["state"]) == ("partial_failure", "failed", "completed")
    assert cause in bad["error"]
    assert cause in done.stderr
    assert bad["evaluated_checkpoint_episodes"] == kept


def test_a_command_that_fails_after_its_last_record_fails_once_and_is_not_run_for_nothing(project):
    stage(project, "s", {"a": WHOLE})
    evaluate(project, style="sulky", status=1)
    assert board(project)["state"] == "partial_failure"
    evaluate(project, style="sulky")
    assert (board(project)["state"], asked(project)) == ("completed", [[98, 99, 100]])


def test_an_old_summary_cannot_pass_for_a_new_attempts(project):
    stage(project, "s", {"a": WHOLE})
    shutil.copy(PROGRAMS / "evaluator.py", project.root)
    own = ["--command", f"{shlex.quote(sys.executable)} evaluator.py"]
    evaluate(project, *own)
    project.write("s/a/models/actor.pt", "9")
    project.edit("evaluator.py", 'default="at-end"', 'default="silent"')
    done = evaluate(project, *own, status=1)
    assert "wrote no" in board(project)["tasks"]["main/a"]["error"]
    assert "The evaluator has changed" in done.stderr
    assert board(project)["tasks"]["main/a"]["stale"]


@pytest.mark.parametrize(("style", "again"), [("as-it-goes", [99, 100]), ("at-end", [98, 99, 100])])
def test_after_a_kill_only_what_was_not_reported_is_repeated(project, style, again):
    stage(project, "s", {"a": WHOLE | {99: "gate"}})
    driver = project.background(*arguments(style))
    until((project.root / "at-gate").exists)
    seen = 8 * (style == "as-it-goes") + 3
    until(lambda: (project.root / "out/status.json").exists() and board(project)["completed_units"] == seen)
    assert (board(project)["state"], board(project)["counts"]["running"]) == ("running", 1)
    driver.kill()
    project.release("gate")
    evaluate(project, style=style)
    assert asked(project) == [[98, 99, 100], again]


def test_a_pattern_hands_paths_to_a_function_and_opens_no_file(project):
    for run, last in (("a b", 100), ("c", 50)):
        for step in range(10, last + 1, 10):
            project.write(f"old/{run}/models/actor_ep{step:04d}.pt", str(step))
    project.write("old/c/models/actor_ep0050_best.pt", "0")
    project.write("judge.py", "def evaluate(s):\n    return [{'x': int(s.path.read_text()) + s.seed}] * s.episodes\n")
    flags = ["old/*/models/actor_ep{step}.pt", "--function", "judge.py:evaluate", "--output-dir", "out"]
    project.cli("eval", *flags, "--fraction", "0.3", "--eval-seed", "1")
    means = {name: task["metrics"]["x_mean"] for name, task in board(project)["tasks"].items()}
    assert means == {"a b": 91, "c": 46}


def test_with_steps_and_every_a_pattern_has_gaps(project):
    for step in (80, 100):
        project.write(f"old/{step}.pt", "1")
    flags = ["--output-dir", "out", "--window", "0.3", "--steps", "110", "--every", "10"]
    project.cli("eval", "old/{step}.pt", *command(), *flags, status=1)
    assert board(project)["tasks"]["old"]["missing_checkpoint_episodes"] == [90, 110]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["s/*/modles/actor_ep{step}.pt"], "s/*/modles/actor_ep{step}.pt matches no checkpoint"),
        (["s/a/modles"], "s/a/modles"),
        (["--stage", "main=typo"], "typo/status.json"),
        (["--stage", "s"], "NAME=PATH"),
        (["--stage", "main=torn"], "torn/status.json cannot be read"),
        (["--stage", "main=endless"], "endless/a.yaml"),
        (["--stage", "main=empty"], "has no actor.pt"),
        (["--stage", "main=s", "--fraction", "0"], "--fraction = 0"),
        (["--stage", "main=s", "--fraction", "1.01"], "--fraction = 1.01"),
        (["--stage", "main=s", "--job-pattern", "z"], "matches no job. The jobs: a"),
        (["--stage", "main=s", "--job-pattern", "("], "not a regular expression"),
        (["--stage", "main=s", "--output-dir", "s"], "would be overwritten"),
        (["--stage", "main=s", "--command", "nowhere"], "not a program"),
        (["--stage", "main=s", "--fill-missing"], "does not apply"),
    ],
)
def test_bad_input_exits_2_and_is_named(project, flags, named):
    stage(project, "s", {"a": WHOLE})
    stage(project, "endless", {"a": WHOLE}, total="many")
    stage(project, "empty", {"a": {}})
    project.write("empty/a/log.txt", "")
    project.write("torn/status.json", '{"jobs": {')
    assert named in project.cli("eval", *command(), *flags, status=2).stderr
    assert not (project.root / "runs").exists()
