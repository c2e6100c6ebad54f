"""`perdure eval` on checkpoints that another trainer wrote."""

import json
import os
import shlex
import shutil
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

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
    assert (status["state"], status["counts"]["completed"]) == ("completed", 4)
    assert [status[f"{name}_units"] for name in ("planned", "submitted", "completed", "missing")] == [60, 55, 55, 5]
    assert status["tasks"]["main/a"]["metrics"] == {"success_mean": 3, "success_min": 1, "success_max": 6}
    assert status["tasks"]["main/b"]["missing_checkpoint_episodes"] == [98]
    assert status["tasks"]["main/c"]["metrics"]["success_mean"] == 7
    assert status["unfinished_jobs"] == {"main/d": "failed"}
    assert_keys("eval", status)
    assert "main/d (failed)" in done.stderr
    assert status["tasks"]["retry/z"]["metrics"]["success_mean"] == 3

    first, *others = calls(project)
    assert len(others) == 3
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


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("cut", [None, 70])
def test_another_queues_status_file_is_kept(project, indent, cut):
    stage(project, "s", {"a": WHOLE})
    theirs = {"state": "completed", "planned_units": 24, "counts": {"completed": 1}, "tasks": {"main/a": {"pid": 5}}}
    path = project.write("out/status.json", text := json.dumps(theirs, indent=indent)[:cut])
    assert "was written by another program" in evaluate(project, status=2).stderr
    assert (path.read_text(), os.listdir(path.parent), calls(project)) == (text, ["status.json"], [])


def test_its_own_status_file_is_replaced_when_it_is_damaged_or_from_an_older_version(project):
    stage(project, "s", {"a": WHOLE})
    evaluate(project)
    text = (project.root / "out/status.json").read_text()
    older = {key: value for key, value in board(project).items() if key != "written_by"}
    for content in ("", "\0" * 500, text[:100], json.dumps(older | {"completed_units": 0})):
        project.write("out/status.json", content)
        evaluate(project)
        assert board(project)["completed_units"] == 24
    assert len(calls(project)) == 1


def test_jobs_without_checkpoints_have_missing_windows_and_the_others_are_evaluated(project):
    stage(project, "s", {"no-folder": {}, "no-files": {}, "good": WHOLE})
    project.write("s/no-files/models/critic.pt", "1")
    said = evaluate(project, status=1).stderr
    assert "The whole window of main/no-files is missing" in said
    assert "The whole window of main/no-folder is missing" in said
    status = board(project)
    assert [status[f"{name}_units"] for name in ("planned", "completed", "missing")] == [72, 24, 48]
    for name in ("main/no-folder", "main/no-files"):
        task = status["tasks"][name]
        assert (task["missing_checkpoint_episodes"], task["metrics"], task["summary_path"]) == ([98, 99, 100], {}, None)
    evaluate(project, "--allow-missing")


@pytest.mark.parametrize("config", [None, "lr: 1", "a: [", "a: !include other.yaml"])
def test_a_job_whose_config_cannot_be_used_fails_alone(project, config):
    stage(project, "s", {"bad": WHOLE, "good": WHOLE})
    (project.root / "s/bad.yaml").unlink()
    if config is not None:
        project.write("s/bad.yaml", config)
    assert "bad.yaml" in evaluate(project, "--allow-missing", status=1).stderr
    bad, good = board(project)["tasks"].values()
    assert (bad["state"], "bad.yaml" in bad["error"], good["completed_units"]) == ("failed", True, 24)


def test_jobs_that_only_a_recovery_stage_has_count_like_any_other(project):
    stage(project, "s", {"a": WHOLE})
    stage(project, "first", {"late": WHOLE, "twice": "failed", "lost": "failed"})
    stage(project, "second", {"twice": {98: 9, 99: 9, 100: 9}})
    evaluate(project, "--recovery-stage", "main=first", "--recovery-stage", "again=second", status=1)
    means = {name: task["metrics"]["success_mean"] for name, task in board(project)["tasks"].items()}
    assert means == {"main/a": 3, "main/late": 3, "main/twice": 9}
    assert board(project)["unfinished_jobs"] == {"main/lost": "failed"}


def test_python_tags_reach_either_kind_of_evaluator_as_plain_data(project):
    stage(project, "s", {"a": WHOLE})
    tagged = """
        max_train_episodes: 1e2
        logs: !!python/object/apply:pathlib.PosixPath [logs, a]
        made: !!python/object/apply:os.mkdir [was-run]
    """
    project.write("s/a.yaml", tagged)
    evaluate(project)
    assert {"logs": "logs/a", "made": "was-run"}.items() <= calls(project)[0]["config"].items()
    project.write("judge.py", "def evaluate(s):\n    return {'same': s.config.logs == 'logs/a'}\n")
    project.cli(*arguments("")[:-2], "--function", "judge.py:evaluate")
    assert board(project)["tasks"]["main/a"]["metrics"]["same_mean"] == 1
    assert summarised(board(project)["tasks"]["main/a"], "same") == {"ep000098": 1, "ep000099": 1, "ep000100": 1}
    assert not (project.root / "was-run").exists()


def test_a_config_that_is_edited_while_its_job_waits_gets_no_score_under_the_old_one(project):
    stage(project, "s", {"a": WHOLE | {99: "gate"}, "b": WHOLE})
    driver = project.background(*arguments("at-end"), "--slots", "1")
    until((project.root / "at-gate").exists)
    project.edit("s/b.yaml", "5e-4", "0.25")
    project.release("gate")
    driver.wait()
    evaluate(project)
    assert [call["config"]["lr"] for call in calls(project)] == [0.0005, 0.0005, 0.25]


def summarised(task, metric="success"):
    return {model["name"]: model[metric] for model in json.loads(Path(task["summary_path"]).read_text())["models"]}


def test_a_watching_script_finds_times_processes_and_summaries(project):
    stage(project, "s", {"a": WHOLE | {99: "gate"}, "b": WHOLE | {98: "crash"}})
    began = datetime.now(UTC) - timedelta(seconds=1)
    driver = project.background(*arguments("at-end"), "--slots", "1", "--retries", "0")
    until((project.root / "at-gate").exists)
    status = until(lambda: (seen := board(project))["completed_units"] and seen)
    running, waiting = status["tasks"].values()
    assert (running["stage"], running["job_name"], running["state"]) == ("main", "a", "running")
    assert running["pid"] == calls(project)[0]["pid"]
    assert [status["finished_at"], *(running[key] for key in ("finished_at", "return_code", "summary_path"))] == [
        None
    ] * 4
    assert [waiting[key] for key in ("started_at", "heartbeat_at", "pid")] == [None] * 3
    until(lambda: board(project)["tasks"]["main/a"]["heartbeat_at"] > running["heartbeat_at"])
    assert board(project)["updated_at"] > status["updated_at"]

    project.release("gate")
    driver.wait(1)
    last = board(project)
    good, bad = last["tasks"].values()
    times = [last["created_at"], good["started_at"], good["finished_at"], bad["finished_at"], last["finished_at"]]
    order = [began, *map(datetime.fromisoformat, times), datetime.now(UTC)]
    assert (order, last["created_at"]) == (sorted(order), status["created_at"])
    assert (good["return_code"], bad["return_code"], bad["summary_path"]) == (0, 1, None)
    assert summarised(good, "map") == dict.fromkeys(["ep000098", "ep000099", "ep000100"], "north")


def test_a_failed_task_has_its_commands_exit_status(project):
    stage(project, "s", {"a": WHOLE})
    evaluate(project, "--command", "sh -c 'exit 7'", "--retries", "0", status=1)
    assert board(project)["tasks"]["main/a"]["return_code"] == 7


def test_the_summary_has_the_whole_window_and_no_more_however_many_attempts_made_it(project):
    stage(project, "s", {"a": WHOLE})
    whole = {"ep000098": 1, "ep000099": 2, "ep000100": 6}
    for fraction, expected in (("0.01", {"ep000100": 6}), ("0.03", whole), ("0.01", {"ep000100": 6})):
        evaluate(project, "--fraction", fraction)
        assert summarised(board(project)["tasks"]["main/a"]) == expected
    assert asked(project) == [[100], [98, 99]]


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
        (["--stage", "main=s", "--status-file", "runs/eval/status.json"], "is for the guard's status"),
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
