import json
import random
import re
import shutil
import sys
import time

import psutil
import pytest
from studies import SEARCH, bowl, history

import perdure
from harness import until
from surface.recorded import assert_keys
from warm import SCRIPTS


def trials(project, **options):
    return [run for run in project.runs(**options) if run.trial is not None and not run.confirms]


def report(project):
    return json.loads(project.cli("report", "c.toml", "--json").stdout)


@pytest.fixture
def finished(project, alone):
    shutil.copytree(alone().root, project.root, dirs_exist_ok=True)
    project.trained()
    return project


def test_a_trial_goes_on_exactly_if_it_is_in_the_best_third_of_those_up_to_itself(alone):
    runs = trials(alone())
    assert [(run.name, run.trial) for run in runs] == [(f"trial={number}", number) for number in range(16)]
    assert {(run.state, run.step) for run in runs} == {("pruned", 1), ("pruned", 3), ("done", 9)}
    for rung in (1, 3):
        losses = []
        for run in (run for run in runs if run.step >= rung):
            losses.append(run.metrics()[rung - 1]["loss"])
            assert (run.step > rung) == (sorted(losses).index(losses[-1]) < max(1, len(losses) // 3))
    assert all(len(f"{run.config['lr']:g}".lstrip("0.")) <= 3 and type(run.config["layers"]) is int for run in runs)
    assert {run.attempts for run in runs} == {1}, "with one slot every answer is known, so no run stops to ask"


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_any_slots_give_the_same_trials_stops_and_digests(project, alone, slots):
    bowl(project).environment["JITTER"] = "0.1"
    assert "[20/20]" in project.run("--slots", slots).stderr
    assert history(project.runs()) == history(alone().runs())
    assert len(set(trained := project.trained())) == len(trained) == sum(run.step for run in project.runs())


def test_two_drivers_share_a_search(project, alone):
    bowl(project).environment["JITTER"] = "0.2"
    drivers = [project.start("--slots", "2") for _ in range(2)]
    assert all("started " in driver.wait() for driver in drivers)
    assert history(project.runs()) == history(alone().runs())
    assert len(set(trained := project.trained())) == len(trained)


def test_kills_change_nothing(project, alone):
    bowl(project, SEARCH + "[checkpoints]\nevery = 2").environment["JITTER"] = "0.1"
    dice, log = random.Random(0), project.root / "trained.txt"
    for _ in range(6):
        project.trained()
        driver, steps = project.start("--slots", "3"), dice.randint(1, 12)
        until(lambda: log.exists() and log.read_text().count("\n") >= steps)  # noqa: B023
        time.sleep(dice.random() / 20)
        driver.kill()
    project.run()
    assert history(project.runs()) == history(alone().runs())


def test_a_run_that_must_wait_saves_and_frees_its_slot(project):
    search = "[search]\ntrials = 3\nsampler = 'sobol'\nrungs = [2]\nspace.lr = [0.01, 0.02, 0.5]"
    bowl(project, search).edit("bowl.py", "happen(step, run)", "happen(f'{step}-{run.folder.parent.name[:7]}', run)")
    driver = project.start("--slots", "2", faults={"1-trial=0": "gate"})
    project.at("1-trial=0")
    until(lambda: all(run.step == 2 and run.state in ("pending", "pruned") for run in project.runs()[1:]))
    assert "waits for other results at step 2" in project.cli("status", "c.toml").stdout
    project.release("1-trial=0")
    driver.wait()
    assert {run.config["lr"]: run.state for run in project.runs()}[0.01] == "done"


def test_raising_trials_goes_on_from_the_same_history(project, alone):
    bowl(project, SEARCH.replace("trials = 16", "trials = 12")).inline()
    project.trained()
    first = {run.id for run in trials(project)}
    bowl(project).inline()
    assert history(project.runs()) == history(alone().runs())
    assert not first & {id for id, _ in project.trained()}


def test_lost_records_are_made_again_and_recorded_ones_outlast_the_sampler(finished, alone, monkeypatch):
    shutil.rmtree(finished.root / "runs/c/searches")
    (finished.root / "runs/c/plan.json").unlink()
    assert (history(finished.inline()), finished.trained()) == (history(alone().runs()), [])
    monkeypatch.setattr("perdure.study.samplers.Sampler.propose", lambda *_: [1, 0.5])
    assert (history(finished.inline()), finished.trained()) == (history(alone().runs()), [])


def test_after_an_edit_to_the_space_old_trials_are_kept_and_not_misread(finished, alone, capsys):
    finished.edit("c.toml", "low = 1e-4, high = 1,", "low = 2, high = 3,")
    assert finished.inline().complete
    assert "no longer has 16 earlier trials" in capsys.readouterr().err
    assert all(2 <= run.config["lr"] <= 3 for run in finished.runs())
    old = {run.id: run.state for run in alone().runs()}
    assert {run.id: run.state for run in finished.runs(all=True) if run.id in old} == old
    finished.trained()
    assert (history(bowl(finished).inline()), finished.trained()) == (history(alone().runs()), [])


def test_changed_code_is_searched_anew_with_stale_rerun(finished, tmp_path):
    finished.edit("bowl.py", "(config.lr) + 2)", "(config.lr) + 1)")
    expected = finished.inline(dir=tmp_path / "fresh")
    assert history(finished.inline(stale="rerun")) == history(expected)


def test_a_dry_run_writes_nothing(project):
    output = bowl(project).run("--dry-run").stdout
    assert "The search has proposed 10 of its 16 trials." in output
    assert not (project.root / "runs").exists()


def test_the_report_rests_on_the_confirming_runs(alone):
    found, runs = report(alone()), alone().runs()
    assert_keys("search", found["searches"])
    (search,), done = found["searches"], [run for run in trials(alone()) if run.state == "done"]
    best = sorted(done, key=lambda run: run.value("loss"))[:2]
    assert {group["name"] for group in found["groups"]} == {f"{run.name},confirm" for run in best}
    assert all((group["n"], group["missing"]) == (2, []) for group in found["groups"])
    confirming = [run for run in runs if run.confirms and run.trial == best[0].trial]
    assert [(run.seed, run.config) for run in confirming] == [(101, best[0].config), (102, best[0].config)]
    assert found["groups"][0]["name"] == f"trial={search['best']},confirm"
    first, mean = search["trials"][best[0].trial], sum(run.value("loss") for run in confirming) / 2
    assert (first["value"], first["confirmed"]) == (best[0].value("loss"), pytest.approx(mean))
    assert max(search["importance"], key=search["importance"].get) == "lr"
    for format in ("table", "markdown", "latex"):
        assert "in the search" in alone().cli("report", "c.toml", "--format", format).stdout


def test_pruned_runs_are_in_no_mean_and_are_not_missing(finished):
    finished.edit("c.toml", "confirm =", "# confirm =")
    assert finished.inline().complete
    done = {run.name for run in finished.runs() if run.state == "done"}
    assert {group["name"]: group["missing"] for group in report(finished)["groups"]} == {name: [] for name in done}
    text = finished.cli("report", "c.toml", "--format", "table", "--all").stdout
    assert ("Missing" in text, "looks better than it is" in text) == (False, True)
    pruned = next(run for run in finished.runs() if run.state == "pruned")
    with pytest.raises(perdure.BadInput, match="has been pruned"):
        perdure.load(finished.file).steer(pruned.name, {"lr": 0.1})
    assert perdure.load(finished.file).fork(pruned.name).step == 9


def test_failed_and_diverged_trials_count_as_the_worst_and_hold_nothing_up(project):
    bowl(
        project, "retries = 0\n" + SEARCH.replace("[1, 3]", "[3]") + 'kind = ["plain", "fails", "diverges", "refused"]'
    )
    project.run("--slots", "3", status=1)
    runs, before = trials(project), history(project.runs())
    assert (len(runs), sum(run.confirms for run in project.runs())) == (16, 4)
    for run in runs:
        is_bad = run.config["kind"] == "fails" or (run.config["kind"] == "refused" and run.config["layers"] > 2)
        assert (run.state == "failed", run.state == "diverged") == (is_bad, run.config["kind"] == "diverges")
    assert any("too deep for that kind" in (run.error or "") for run in runs)
    assert history(project.inline(dir=project.root / "alone")) == before == history(project.inline())

    project.write("fixed", "")
    project.inline()
    assert [run.id for run in trials(project)] == [run.id for run in runs]
    assert {run.state for run in trials(project) if run.config["kind"] == "fails"} <= {"done", "pruned"}


def test_a_search_whose_trials_all_fail_stops_early(project, capsys):
    bowl(project, "retries = 0\nconfig.kind = 'fails'\n" + SEARCH.replace("16", "500").replace("[1, 3]", "[3]"))
    assert not project.inline().complete
    assert "The search has stopped: its first 20 trials have all failed." in capsys.readouterr().err
    assert sum(run.state == "failed" for run in project.runs()) == 20


def test_each_experiment_gets_the_same_budget_and_a_trial_is_judged_by_its_mean(project):
    text = """
        seeds = [0, 1]
        folds = 2
        search = { trials = 4, sampler = "random", rungs = [2], space.lr = { low = 1e-4, high = 1, log = true } }
        config.steps = 3
        experiments.deep.config.layers = 4
        experiments.noisy.search.space.noise = { low = 0, high = 2 }
        experiments.fixed.config.lr = 0.01
    """
    bowl(project, text).run("--slots", "3")
    assert history(project.runs()) == history(project.inline(dir=project.root / "alone"))
    searches = report(project)["searches"]
    assert [(search["name"], len(search["trials"])) for search in searches] == [("deep", 4), ("noisy", 4)]
    assert all(type(trial["settings"]["noise"]) is float for trial in searches[1]["trials"])
    for trial in searches[0]["trials"]:
        runs = [run for run in project.runs() if run.name.startswith(f"{trial['name']},")]
        assert (len(runs), {run.state for run in runs}) == (4, {trial["state"]})
        assert trial["scores"][0] == pytest.approx(sum(run.metrics()[1]["loss"] for run in runs) / 4)
    assert [(run.trial, run.state) for run in project.runs() if run.experiment == "fixed"] == [(None, "done")] * 4


def test_a_small_space_is_used_up_without_repeats(project):
    bowl(project, "[search]\ntrials = 50\nspace = { layers = { low = 1, high = 3 }, kind = ['a', 'b'] }\n")
    assert project.inline().complete
    assert len(project.runs()) == len({(run.config["layers"], run.config["kind"]) for run in project.runs()}) == 6


@pytest.mark.parametrize("rungs", ["[]", "[2]"])
def test_a_trial_is_judged_by_its_final_window(project, rungs):
    bowl(project, SEARCH.replace("[1, 3]", rungs).replace("16", "11") + "[evaluate]\nfunction = 'judge.py:evaluate'")
    project.write("judge.py", "def evaluate(snapshot):\n    return {'loss': snapshot.config.lr}\n")
    project.run()
    done = sorted((run for run in trials(project) if run.state == "done"), key=lambda run: run.config["lr"])
    assert [run.trial for run in project.runs() if run.seed == 101] == [run.trial for run in done[:2]]
    assert [run.evaluation for run in project.runs() if run.state == "pruned"] == [None] * (11 - len(done))


def test_a_command_is_searched_with_rungs(project):
    script = """
        import sys, perdure, torch
        model = torch.nn.Linear(1, 1)
        for step in perdure.loop(range(4)):
            perdure.log(loss=abs(float(sys.argv[1]) - 0.3))
    """
    project.write("fit.py", script)
    project.environment[SCRIPTS] = "1"
    search = "search = { trials = 3, sampler = 'random', rungs = [2], space.x = [0.3, 0.5, 0.9] }"
    project.write("c.toml", f"command = {json.dumps([sys.executable, 'fit.py', '{x}'])}\ngoal = 'min loss'\n{search}")
    project.run("--slots", "3")
    xs = [run.config["x"] for run in project.runs()]
    expected = [("done", 4) if x == min(xs[: number + 1]) else ("pruned", 2) for number, x in enumerate(xs)]
    assert [(run.state, run.step) for run in project.runs()] == expected
    assert ("pruned", 2) in expected


def test_a_dict_can_hold_a_search_and_a_function_for_each_experiment(project, monkeypatch):
    def first(run):
        return {"x": 1.0}

    def second(run):
        return {"x": run.parent.value("x") + run.config["optimizer"]["lr"]}

    monkeypatch.chdir(project.root)
    search = {"trials": 3, "sampler": "sobol", "space": {"optimizer.lr": {"low": 0.1, "high": 0.2}}}
    experiments = {"a": {"train": first}, "b": {"train": second, "after": "a", "search": search}}
    campaign = perdure.run_campaign({"goal": "min x", "experiments": experiments}, dir="runs")
    assert [1.1 <= run.value("x") <= 1.2 for run in campaign] == [False, True, True, True]


def resolver_of(driver, worker):
    """The driver's only child besides the fork server."""
    (found,) = set(psutil.Process(driver.process.pid).children()) - {worker.parent()}
    return found


def test_the_process_that_makes_configs_is_started_again(project, alone):
    driver = bowl(project).start("--slots", "1", faults={1: "gate"})
    resolver_of(driver, project.at(1)).kill()
    project.release(1)
    driver.wait()
    assert history(project.runs()) == history(alone().runs())


def test_no_process_outlives_a_killed_search(project):
    driver = bowl(project).start(faults={1: "gate"})
    resolver = resolver_of(driver, project.at(1))
    assert resolver in (family := driver.family())
    driver.kill()
    assert not [process for process in family if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rungs = [1, 3]", "rungs = [1, 30]", r'"rungs" has step 30, but the loop has 9 steps'),
        ("min loss", "min los", r'the goal, "los", was not logged in step 1, which is a rung. That step logged: loss'),
    ],
)
def test_rungs_that_do_not_fit_stop_the_search_at_its_first_trial(project, capsys, old, new, message):
    bowl(project).edit("c.toml", old, new)
    assert not project.inline().complete
    assert re.search(f"The search has stopped: in trial=0, {message}", capsys.readouterr().err)
    assert len(project.trained()) <= 1


def test_a_goal_that_no_run_has_stops_the_search_at_its_first_trial(project, capsys):
    bowl(project, SEARCH.replace("rungs", "# rungs")).edit("c.toml", "min loss", "min los")
    assert not project.inline().complete
    assert 'trial=0 has ended without the goal, "los". Its metrics are: loss.' in capsys.readouterr().err
    assert len(project.trained()) == 9


def test_outside_the_plan_confirming_runs_stay_apart_from_their_trial(project):
    search = "search = { trials = 1, sampler = 'random', space.lr = [0.1], confirm.seeds = [1, 2] }"
    bowl(project, search).inline(set={"layers": 3})
    found = json.loads(project.cli("report", "c.toml", "--json", "--all").stdout)
    assert {group["name"]: group["n"] for group in found["groups"]} == {
        "layers=3,trial=0": 1,
        "layers=3,trial=0,confirm": 2,
    }
