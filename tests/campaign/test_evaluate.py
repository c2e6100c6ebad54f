"""The final window of a campaign's own runs."""

import json
import signal

import pytest

import perdure
from harness import Project, bits

COUNTER = """
    def train(run):
        model, average = torch.zeros(1), torch.zeros(1)
        for step in run.steps(run.config.steps, model=model, average=average, snapshot=["average"]):
            happen(step, run)
            model += 1
            average -= 1
            run.log(height=-1.0)
            if step == run.config.get("last"):
                break

    def evaluate(snapshot):
        assert snapshot.average == -snapshot.step
        return {"height": snapshot.weights["model"]}
"""


def counter(project, evaluate="window = 0.3", config="steps = 90"):
    return project.function(COUNTER, f'[config]\n{config}\n[evaluate]\nfunction = "train.py:evaluate"\n{evaluate}')


def steps_of(calls):
    return [step for _, _, step in calls]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The episodes of an undisturbed F, for its last 33 steps."""
    return Project(tmp_path_factory.mktemp("wide")).judged("window = 0.5").inline().runs[0].episodes()


def test_90_steps_with_a_window_of_three_tenths_are_judged_at_64_to_90(project):
    counter(project).inline()
    (run,) = json.loads(project.cli("status", "c.toml", "--json").stdout)["runs"]
    assert run["window"] == {"planned": list(range(64, 91)), "evaluated": list(range(64, 91)), "missing": []}
    assert run["evaluation"]["metrics"] == {"height": {"mean": 77, "min": 64, "max": 90}}
    assert run["evaluation"]["episodes"] == {"planned": 216, "available": 216, "completed": 216, "missing": 0}
    assert project.only().value("height") == 77  # And not the last logged value.
    rows = project.cli("metrics", "c.toml", "--window", "--format", "csv").stdout.splitlines()
    assert rows[:2] == ["run,step,episode,height", f"{run['id']},64,,64.0"]


def test_one_process_evaluates_each_run_and_a_second_call_does_nothing(project, straight):
    project.judged(top="seeds = [0, 1]").run()
    calls = project.evaluated()
    assert sorted((seed, step) for _, seed, step in calls) == [(s, step) for s in (0, 1) for step in range(59, 66)]
    assert len({pid for pid, _, _ in calls}) == 2
    assert bits(project.runs()[0]) == straight()
    assert project.inline().complete
    assert project.evaluated() == []


def test_kills_in_the_window_and_in_its_evaluation_repeat_at_most_one_snapshot(project, wide):
    project.judged("window = 0.5").killed_at(51, saved=48)
    driver = project.start(faults={"eval-40": "gate", "eval-50": "SIGKILL"})
    project.at("eval-40")
    assert project.only().evaluation["state"] == "running"
    assert project.only().value("score") is None
    driver.kill()
    assert project.only().window["missing"] == list(range(40, 66))
    project.cli("eval", "c.toml", faults={"eval-50": "SIGKILL"})
    assert steps_of(project.evaluated()) == sorted([*range(33, 66), 40, 50])
    assert project.only().episodes() == wide
    assert len(list(project.root.glob("runs/c/*/attempts/*/window/*"))) == 33


def test_ctrl_c_leaves_an_evaluation_at_once_and_it_goes_on_from_there(project):
    driver = project.judged().start(faults={"eval-62": "gate"})
    project.at("eval-62")
    driver.signal_group(signal.SIGINT)
    driver.wait(130)
    assert project.inline().complete
    assert steps_of(project.evaluated()) == [59, 60, 61, 62, 62, 63, 64, 65]


@pytest.mark.parametrize("change", ["seed = 1", "episodes = 3"])
def test_another_seed_or_episode_count_is_evaluated_anew_and_the_old_scores_are_kept(project, change):
    first = project.judged().inline().runs[0].episodes()
    project.evaluated(), project.trained()
    second = project.judged(change).inline().runs[0].episodes()
    assert steps_of(project.evaluated()) == list(range(59, 66))
    assert second != first
    assert project.judged().inline().runs[0].episodes() == first
    assert project.evaluated() == project.trained() == []


def test_a_wider_window_is_missing_until_a_replay_fills_it(project, wide):
    before = bits(project.judged().inline().runs[0])
    project.evaluated()
    project.judged("window = 0.5")
    refused = project.cli("eval", "c.toml", status=1)
    assert "incomplete: no snapshot at 33 to 58" in refused.stdout
    assert "264 planned, 56 available, 56 completed, 208 missing" in refused.stdout
    assert project.only().value("score") is None
    project.run("--allow-missing")
    project.cli("eval", "c.toml", "--fill-missing", faults={45: "SIGKILL"})
    assert steps_of(project.evaluated()) == list(range(33, 59))
    assert project.only().episodes() == wide
    assert bits(project.only()) == before
    assert project.only().attempts == 1
    assert not list(project.root.glob("runs/c/*/replays/*/attempts/*/checkpoints/*"))


def test_a_replay_that_misses_the_final_digest_is_not_trusted(project, wide):
    project.judged().inline()
    project.judged("window = 0.5").edit("f.py", "uniform(0.9, 1.1)", "uniform(0.8, 1.2)")
    (run,) = project.inline(fill_missing=True)
    assert run.window["missing"] == list(range(33, 59))
    assert "did not reach the run's final digest" in run.evaluation["error"]
    project.edit("f.py", "uniform(0.8, 1.2)", "uniform(0.9, 1.1)")
    (run,) = project.inline(fill_missing=True)
    assert (run.episodes(), run.evaluation["error"]) == (wide, None)


@pytest.mark.parametrize("last", [40, 80])
def test_a_run_that_stops_early_has_the_window_of_the_steps_that_it_did(project, last):
    campaign = counter(project, "window = 0.25", f"steps = 90\nlast = {last}").inline()
    assert campaign.complete
    first = last - last // 4 + 1
    assert campaign.runs[0].evaluation["metrics"]["height"] == {"mean": (first + last) / 2, "min": first, "max": last}


def test_a_steered_and_stopped_run_is_replayed_with_its_changes(project):
    project.judged("window = 0.5", every=100)
    campaign = project.inline(pause_after=15)
    campaign.steer("default", {"lr": 0.02})
    campaign.resume("default")
    campaign = project.inline(pause_after=20)
    campaign.stop("default")
    (run,) = project.inline()
    assert run.evaluation["state"] == "done"
    rates = {row["step"]: row["lr"] for row in run.episodes()}
    assert rates == {step: 0.01 if step <= 15 else 0.02 for step in range(11, 21)}


def test_a_forks_window_reaches_back_into_its_parent(project):
    fork = counter(project, "window = 0.5", "steps = 20").inline().fork("default", {"steps": 24})
    assert [row["height"] for row in fork.episodes()] == list(range(13, 25))


def test_a_damaged_snapshot_is_missing_and_can_be_made_again(project, wide):
    project.judged("window = 0.5\nseed = 1").inline()
    (path,) = project.root.glob("runs/c/*/attempts/*/window/000000050-*")
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert project.judged("window = 0.5").inline().runs[0].window["missing"] == [50]
    assert project.inline(fill_missing=True).runs[0].episodes() == wide


def test_damage_to_an_evaluation_or_a_replay_is_not_damage_to_the_run(project):
    counter(project, "window = 0.25", "steps = 90\nlast = 40").inline()
    for path in project.root.glob("runs/c/*/*/*/attempts/*/outcome.json"):
        path.write_text("{")
    (run,) = counter(project, "window = 0.5", "steps = 90\nlast = 40").inline()
    assert (run.state, run.evaluation["state"]) == ("done", "done")
    assert project.only().value("height") == 30.5


def test_evaluated_snapshots_may_be_deleted(project):
    counter(project).inline()
    for path in project.root.glob("runs/c/*/attempts/*/window/*"):
        path.unlink()
    assert project.only().value("height") == 77
    assert "Add --fill-missing" in project.cli("eval", "c.toml", "--force", "--inline", status=2).stderr
    assert project.only().value("height") == 77


def test_a_metric_that_only_some_episodes_have_is_flagged(project, capsys):
    project.judged().edit("judge.py", "snapshot.config.lr}", 'snapshot.config.lr} | ({} if episode else {"won": 1})')
    assert project.inline().runs[0].evaluation["sparse"] == {"won": 7}
    assert "Only some episodes have won" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ValueError('no map')", "ValueError: no map"),
        ("return {'score': float('nan')}", 'at step 62: it returned NaN for "score"'),
        ("return [{'score': 1}] * 7", "at step 62: it returned 7 records for 8 episodes"),
        ("return {'score': 'high'}", 'a str for "score"'),
        ("return None", "it returned None"),
    ],
)
def test_a_failing_evaluator_keeps_what_it_finished_and_stops_no_other(project, fault, cause):
    project.judged(top="seeds = [0, 1]\nretries = 0")
    project.edit(
        "judge.py", "    weight =", f"    if (snapshot.run_seed, snapshot.step) == (0, 62): {fault}\n    weight ="
    )
    campaign = project.inline()
    broken, other = campaign.runs
    assert not campaign.complete
    assert (broken.state, broken.evaluation["state"], other.evaluation["state"]) == ("done", "failed", "done")
    assert cause in broken.evaluation["error"]
    assert broken.window["evaluated"] == [59, 60, 61]


def test_allow_missing_does_not_forgive_a_failure_and_the_log_has_the_traceback(project):
    project.judged(top="retries = 0")
    done = project.run("--allow-missing", status=1, faults={"eval-62": "raise"})
    assert "boom at eval-62" in done.stderr
    assert "judge.py" in project.cli("logs", "c.toml", "default").stdout


def test_a_hung_evaluator_is_ended_and_retried(project):
    project.judged(top='timeout = "3s"').run(faults={"eval-62": "hang"})
    assert steps_of(project.evaluated()) == [59, 60, 61, 62, 62, 63, 64, 65]


def test_an_edited_evaluator_marks_its_scores_and_not_the_run(project):
    project.judged().inline()
    project.edit("judge.py", "weight + episode", "weight - episode")
    project.evaluated(), project.trained()
    (run,) = project.inline()
    assert (run.stale, run.evaluation["stale"], project.evaluated()) == (False, True, [])
    (again,) = project.inline(stale="rerun")
    assert not again.evaluation["stale"]
    assert again.value("score") == pytest.approx(run.value("score") - 7)
    assert project.trained() == []
    project.edit("judge.py", "weight - episode", "weight - (episode + 0)")
    assert not project.inline(stale="accept").runs[0].evaluation["stale"]


def test_eval_trains_nothing_and_names_the_runs_that_are_not_finished(project):
    project.judged(top="seeds = [0, 1]").inline(seeds=[0])
    project.trained(), project.evaluated()
    done = project.cli("eval", "runs/c", "--inline", "--eval-seed", "5", "--fraction", "0.04", status=1)
    assert "Not evaluated, because they have not finished: seed=1 (pending)" in done.stderr
    assert (project.trained(), steps_of(project.evaluated())) == ([], [63, 64, 65])
    assert project.runs()[0].window["evaluated"] == list(range(59, 66))  # The flags were for that command alone.


def test_two_drivers_evaluate_each_snapshot_once(project):
    project.judged(top="seeds = [0, 1, 2]")
    for driver in [project.start("--slots", "1") for _ in range(2)]:
        driver.wait()
    assert sorted(steps_of(project.evaluated())) == sorted([*range(59, 66)] * 3)


def test_a_diverged_run_has_no_window(project):
    counter(project).edit("train.py", "break", "raise perdure.Diverged")
    campaign = project.inline(set={"last": 80})
    assert campaign.complete
    assert (campaign.runs[0].window["planned"], campaign.runs[0].evaluation) == ([], None)


def test_a_loop_with_nothing_to_snapshot_fails_before_its_first_step(project):
    counter(project).edit("train.py", 'model=model, average=average, snapshot=["average"]', "net=model")
    (run,) = project.inline()
    assert (run.state, project.trained()) == ("failed", [])
    assert 'a state named "model"' in run.error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("window = 0", r'\[evaluate\] has "window" = 0, but'),
        ("window = 1.5", "above 0 and at most 1"),
        ("window = nan", "above 0 and at most 1"),
        ("every = 0", '"every" = 0'),
        ("episode = 3", 'Did you mean "episodes"'),
        ("[thermal]\nresume_at = 95", "for resuming must be below the one for pausing"),
        ('[thermal]\nsensor = ["./nowhere"]', "not a program"),
    ],
)
def test_bad_settings_are_refused_before_anything_trains(project, keys, message):
    with pytest.raises(perdure.BadInput, match=message):
        project.judged(keys).inline()
    assert not (project.root / "runs").exists()


def test_a_misnamed_evaluator_is_refused_before_anything_trains(project):
    project.judged().edit("c.toml", ":evaluate", ":evalute")
    with pytest.raises(perdure.BadInput, match='Did you mean "evaluate"'):
        project.inline()
