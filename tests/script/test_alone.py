"""`python train.py`: which run it is, how it is stopped, and what it refuses."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

import warm
from harness import DAMAGE, until

COUNTS = """
    total = 0
    for step in perdure.loop(range(1, 7)):
        total += step * 1
        happen(f"step {step}")
        perdure.log(total=total)
    print(total)
    """


def test_each_set_of_arguments_is_a_run_and_seeds_are_grouped(project):
    project.copy("epochs.py")
    for arguments in (["--lr", "0.1"], ["--lr", "0.1", "--seed", "1"], ["--lr", "0.1", "--seed", "2"], []):
        project.python(*arguments)
    assert sorted(run.name for run in project.runs()) == ["default", "lr=0.1", "lr=0.1,seed=1", "lr=0.1,seed=2"]
    assert len({run.digest for run in project.runs()}) == 4
    assert "4 done" in project.cli("status", "train.py").stdout
    assert "2/2" in project.cli("report", "train.py").stdout
    project.cli("export", "train.py", "lr=0.1,seed=2", "-o", "weights.safetensors")
    assert (project.root / "weights.safetensors").exists()
    assert "has several runs. Pass one of them" in project.cli("logs", "train.py", status=2).stderr


def test_its_folder_is_beside_it_from_wherever_it_is_started(project):
    project.script(COUNTS).interrupted(2)
    (elsewhere := project.root / "elsewhere").mkdir()
    done = subprocess.run([sys.executable, "../train.py"], cwd=elsewhere, env=project._env({}), capture_output=True)
    assert b"resuming from step 2, in ../runs/train/" in done.stderr
    project.python(PERDURE_DIR="other")
    assert "1 done" in project.cli("status", "other").stdout


@pytest.mark.parametrize(
    ("number", "start"), [(signal.SIGINT, {warm.COLD: "1", "OMP_NUM_THREADS": "1"}), (signal.SIGTERM, {})]
)
def test_a_signal_saves_and_leaves_though_the_script_catches_ctrl_c(project, number, start):
    expected = project.copy("epochs.py").plain()
    script = project.python_in_background(faults={"step 3": "gate"}, **start)
    project.at("step 3")
    script.signal_group(number)
    time.sleep(0.1)
    project.release("step 3")
    assert "run the same command to continue" in script.wait(128 + number)
    assert "Traceback" not in script.output
    assert (project.only().state, project.only().step) == ("interrupted", 3)
    done = project.python()
    assert "resuming from step 3" in done.stderr
    assert project.last_line(done) == expected


def test_ctrl_c_saves_although_it_reaches_the_loaders_workers_too(project):
    source = """
        total, loader = 0, DataLoader(range(40), num_workers=2)
        for step in perdure.loop(range(1, 7)):
            for batch in loader:
                total += batch.item()
                happen(f"step {step}")
        print(total)
        """
    script = project.script(source).python_in_background(faults={"step 3": "gate"})
    project.at("step 3")
    time.sleep(0.5)
    script.signal_group(signal.SIGINT)
    time.sleep(0.5)
    project.release("step 3")
    assert script.wait(130).count("Press Ctrl-C again") == 1
    assert project.only().step == 3
    assert project.last_line(project.python()) == str(6 * sum(range(40)))


def test_a_second_ctrl_c_leaves_in_mid_step_and_the_run_is_not_done(project):
    expected = project.copy("epochs.py").plain()
    script = project.python_in_background(faults={"step 3": "gate"}, PERDURE_EVERY="2")
    project.at("step 3")
    project.saved(2)
    script.signal_group(signal.SIGINT)
    until(lambda: "Press Ctrl-C again" in script.output)
    script.signal_group(signal.SIGINT)
    script.wait(130)
    assert project.only().state == "interrupted"
    assert project.last_line(project.python()) == expected


@pytest.mark.parametrize("caught", ["BaseException", "Exception"])
@pytest.mark.parametrize(("action", "status", "state"), [("SIGTERM", 143, "interrupted"), ("raise", 1, "failed")])
def test_a_script_that_swallows_what_ended_its_loop_is_not_done(project, caught, action, status, state):
    source = f"""
        total = 0
        try:
            for step in perdure.loop(range(1, 7)):
                total += step
                happen(f"step {{step}}")
        except {caught}:
            pass
        print(total)
        """
    project.script(source).python(status=status, faults={"step 3": action})
    assert project.only().state == state
    assert project.last_line(project.python()) == "21"


@pytest.mark.parametrize("ending", ["raise RuntimeError('no disk')", "sys.exit(3)", "raise SystemExit(3)"])
def test_a_failure_after_the_loop_leaves_the_run_to_be_finished(project, ending):
    project.script(f"{COUNTS}if 'FAIL' in os.environ: {ending}")
    project.python(status=1 if "Error" in ending else 3, FAIL="1", PERDURE_EVERY="5")
    if "SystemExit" not in ending:  # Python tells no one of that one. The training is whole either way.
        assert project.only().state == "failed"
    assert project.last_line(project.python()) == "21"
    assert [row["total"] for row in project.only().metrics()] == [1, 3, 6, 10, 15, 21]


def test_an_edit_to_a_finished_script_trains_it_anew_and_keeps_the_old_run(project):
    project.script(COUNTS).python()
    before = project.stored()
    project.edit("train.py", "print(total)", "print(total)  # A comment changes nothing.")
    assert "has already finished" in project.python().stderr
    project.edit("train.py", "step * 1", "step * 2")
    done = project.python()
    assert "train.py has changed since the script was last run, so the run trains from scratch" in done.stderr
    assert project.last_line(done) == "42"
    assert set(before.values()) < set(project.stored().values())
    assert "trains from scratch" in project.python(PERDURE_FORCE="1").stderr


def test_an_edit_to_a_module_that_it_imports_counts_too(project):
    project.write("settings.py", "FACTOR = 1")
    project.script("    import settings" + COUNTS.replace("* 1", "* settings.FACTOR")).python()
    project.write("settings.py", "FACTOR = 10")
    assert project.last_line(project.python()) == "210"


@pytest.mark.parametrize(("choice", "total"), [("accept", "36"), ("rerun", "42")])
@pytest.mark.parametrize("in_terminal", [False, True])
def test_an_unfinished_script_that_was_edited_never_guesses(project, choice, total, in_terminal):
    project.script(COUNTS).interrupted(3)
    before = project.stored()
    project.edit("train.py", "step * 1", "step * 2")
    told = project.python(status=2).stderr
    assert "PERDURE_STALE=accept" in told
    assert "PERDURE_STALE=rerun" in told
    assert "Traceback" not in told
    assert project.stored() == before
    if in_terminal:
        ours, theirs = pty.openpty()
        os.write(ours, f"what?\n{choice[0]}\n".encode())
        streams = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.PIPE, "text": True}
        done = subprocess.run([sys.executable, "train.py"], cwd=project.root, env=project._env({}), **streams)
        os.close(ours), os.close(theirs)
    else:
        done = project.python(PERDURE_STALE=choice)
    assert project.last_line(done) == total
    assert "has already finished" in project.python().stderr


OTHER_DATA = {
    "split": "split = torch.utils.data.random_split(range(99), [50, 49], torch.Generator().manual_seed(luck))[0]",
    "rows": "rows = [(n, {'text': str(n * luck)}) for n in range(50_000)]",
    "table": "table = np.full(9, luck)",
    "offset": "offset = [luck]",
    "frame": "import pandas; frame = pandas.DataFrame({'a': [luck]}).a",
    "squash": "squash = [torch.tanh, torch.sigmoid][luck - 1]",
    "shrink": "shrink = [lambda x: x / 2, lambda x: x / 3][luck - 1]",
    "scale": "scale = functools.partial(torch.mul, other=luck)",
    # These a resume would replace. But they show that a file or a variable has given the script other settings.
    "torch.manual_seed": "torch.manual_seed(luck)",
    "model": "model = nn.Sequential(nn.Linear(1, 1)); nn.init.constant_(model[0].bias, luck)",
    "rate": "rate = 1 / luck",
}
USES = {"torch.manual_seed": "pass", "rate": "rate /= 2", "frame": "frame[0]"}


@pytest.mark.parametrize("name", OTHER_DATA)
def test_set_up_that_makes_other_data_is_named_and_nothing_is_lost(project, name):
    made = f"    luck = int(dict(os.environ)['LUCK']); {OTHER_DATA[name]}; perdure.log(luck=luck)"
    use = USES.get(name, f"repr({name})")
    project.script(made + COUNTS.replace("* 1", f"* 1; {use}")).interrupted(3, LUCK="1")
    before = project.stored()
    told = project.python(status=2, LUCK="2").stderr
    assert f'produced a different "{name}' in told
    assert "seed it" in told
    assert project.stored() == before
    assert "resuming from step 3" in project.python(LUCK="1").stderr
    assert "trains from scratch" in project.python(LUCK="2").stderr
    assert project.only().metrics()[0] == {"step": 0, "luck": 2}


@pytest.mark.parametrize("read", ["before", "inside"])
def test_a_file_that_it_reads_counts_as_its_code_does(project, read):
    source = """
        import pathlib
        factor = lambda: int(pathlib.Path("factor.txt").read_text())
        np.random.seed(factor())
        total = 0
        for step in perdure.loop(range(1, 7)):
            total += np.random.rand()
            happen(f"step {step}")
        print(total, open("unit.txt").read())
        """
    project.script(
        source
        if read == "before"
        else source.replace("np.random.seed(factor())", "").replace("np.random.rand()", "factor()")
    )
    project.write("unit.txt", "m"), project.write("factor.txt", "1")
    project.interrupted(3)
    project.write("factor.txt", "2")
    assert "factor.txt has changed" in project.python(status=2).stderr
    project.write("factor.txt", "1")
    assert project.last_line(project.python()) == project.plain()
    project.write("unit.txt", "km")
    assert "has already finished" in project.python().stderr
    project.write("factor.txt", "3")
    assert project.last_line(project.python()) == project.plain()


def test_a_variable_that_it_reads_counts_once_it_has_finished_and_no_secret_is_stored(project):
    project.script(COUNTS.replace("* 1", '* int(os.getenv("SCALE", 1)); os.environ.get("API_KEY")')).interrupted(3)
    assert "note: $SCALE" in project.python(SCALE="1", API_KEY="a").stderr
    assert "has already finished" in project.python(SCALE="1", API_KEY="b").stderr
    assert project.last_line(project.python(SCALE="2")) == "42"
    assert not any("API_KEY" in file.read_text() for file in project.root.rglob("sources.json"))


def test_a_finished_script_never_reads_back_another_runs_best_model(project):
    source = """
        curve = open("curve.csv", "w")
        for step in perdure.loop(range(1, 4)):
            torch.save(torch.tensor(step * int(sys.argv[1])), "best.pt")
            print(step, file=curve)
        with open("all.txt", "a") as results:
            print(torch.load("best.pt").item(), file=results)
        print(open("all.txt").read().split()[-1])
        """
    assert project.last_line(project.script(source).python(1)) == "3"
    told = project.python(1).stderr
    assert "has already finished" in told
    assert "starting the script again emptied curve.csv" in told
    assert project.last_line(project.python(2)) == "6"
    done = project.python(1)
    assert "best.pt has changed" in done.stderr
    assert project.last_line(done) == "3"


def test_a_resumed_script_is_told_that_it_has_read_another_runs_best_model(project):
    source = """
        for step in perdure.loop(range(1, 4)):
            if step == 1: torch.save(torch.tensor(int(sys.argv[1])), "best.pt")
            happen(f"step {step}")
        print(torch.load("best.pt").item())
        """
    project.script(source).interrupted(2, 1)
    time.sleep(2.5)
    project.python(2)
    told = project.python(1).stderr
    assert "the script read best.pt, which was written while this run was interrupted" in told
    assert "may not have been exact" in told


def test_a_folder_with_the_time_in_its_name_is_pointed_out(project):
    project.script('    out = f"out/{datetime.datetime.now()}"' + COUNTS.replace("* 1", "* 1; len(out)")).interrupted(3)
    assert "note: out contains the date or time" in project.python().stderr


def test_a_script_with_resume_code_of_its_own_is_told_to_remove_it(project):
    project.script(COUNTS.replace("range(1, 7)", "range(int(dict(os.environ)['START']), 7)")).interrupted(3, START="1")
    assert "its own code for resuming" in project.python(status=2, START="4").stderr
    project.python(START="1")
    assert "no items this time" in project.python(status=2, START="7").stderr
    assert (project.only().state, project.only().step) == ("done", 6)


def test_ctrl_c_saves_although_it_ends_the_program_that_the_output_is_piped_to(project):
    project.script(COUNTS.replace("perdure.log(total=total)", "print(step, flush=True); print(step, file=sys.stderr)"))
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    env = project._env({"step 3": "gate"})
    script = subprocess.Popen([sys.executable, "train.py"], cwd=project.root, env=env, **streams)
    project.at("step 3")
    script.stdout.close()
    script.send_signal(signal.SIGINT)
    time.sleep(0.1)
    project.release("step 3")
    assert script.wait(60) == 130
    assert project.only().step == 3


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("for a in perdure.loop(n for n in range(3)): pass", "a generator with no length. Use list(...)"),
        ("for a in perdure.loop(enumerate('ab')): pass", "with no length"),
        ("for a in perdure.loop(3): pass", "Write perdure.loop(range(3))"),
        ("for a in perdure.loop({1, 2}): pass", "sorted(...) for a set"),
        ("for a in perdure.loop(DataLoader([1])): pass", "perdure.Stream(loader)"),
        ("b = []\nfor a in perdure.loop(range(3), ignore=[b]): pass", "in quotes"),
        ("print(list(perdure.loop(range(3))))", "Write: for item in perdure.loop(items)"),
        ("for a in perdure.loop(range(3)): pass\nfor b in perdure.loop(range(3)): pass", "once in a run"),
        ("for a in perdure.loop(range(3)):\n  for b in perdure.loop(range(3)): pass", "once in a run"),
        ("for fold in (0, 1):\n  for b in perdure.loop(range(3)): pass", "once in a run"),
        ("todo = [1]\nfor a in perdure.loop(todo): todo.append(1)", "changed the length"),
        ("for a in perdure.loop(range(3)): perdure.log(a='text')", '"a" is a str'),
    ],
)
def test_bad_input_gets_its_fix_and_no_run_is_done(project, source, said):
    told = project.script(source).python(status=2).stderr
    assert said in told
    assert "Traceback" not in told
    assert not (project.root / "runs").exists() or project.only().state != "done"


def test_a_state_that_is_too_large_is_named(project):
    source = """
        import perdure.training.checkpoint.tensor_file as file
        file.MAX_HEADER = 100_000
        seen = []
        for step in perdure.loop(range(3)):
            seen += [str(random.random()) for _ in range(9000)]
        """
    told = project.script(source).python(status=2).stderr
    assert '"seen"' in told
    assert "tensor" in told


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"PERDURE_EVERY": "soon"}, "PERDURE_EVERY"),
        ({"PERDURE_EVERY": "0"}, "PERDURE_EVERY"),
        ({"PERDURE_STALE": "yes"}, "accept or rerun"),
        ({"PERDURE_DIR": "train.py/runs"}, "Set PERDURE_DIR to another"),
    ],
)
def test_a_bad_variable_is_named(project, variables, said):
    assert said in project.script(COUNTS).python(status=2, **variables).stderr


def test_the_interval_may_be_a_duration(project):
    project.script(COUNTS.replace("* 1", "* 1; time.sleep(0.1)"))
    project.python(status=-signal.SIGKILL, faults={"step 5": "SIGKILL"}, PERDURE_EVERY="0.05s")
    assert "resuming from step" in project.python().stderr


def test_it_is_paused_stopped_and_guarded_while_it_runs(project):
    project.script(COUNTS.replace("range(1, 7)", "range(1, 10**9)").replace("* 1", "* 1; time.sleep(0.01)"))
    script = project.python_in_background()
    until(lambda: "tracking" in script.output)
    assert "is being trained by process" in project.python(status=2).stderr
    project.cli("pause", "train.py", "default")
    script.wait(1)
    assert "perdure resume train.py default" in project.python(status=2).stderr
    project.cli("resume", "train.py", "default")
    script = project.python_in_background()
    until(lambda: "resuming" in script.output)
    project.cli("stop", "train.py", "default")
    script.wait()
    run = project.only()
    assert (run.state, run.metrics()[-1]["total"]) == ("done", run.step * (run.step + 1) // 2)
    assert "tracking" in project.cli("logs", "train.py").stdout


def test_verify_takes_a_script_and_minds_no_clock(project):
    project.copy("epochs.py").python("--epochs", "4", "--seed", "3")
    assert "is exact" in project.cli("verify", "train.py").stdout
    project.edit("train.py", "        train()\n", "        train()\n        lr *= next(halves)\n")
    project.edit("train.py", "try:\n", "halves = iter([0.5, 0.25] * 9)\ntry:\n")
    assert "halves" in project.cli("verify", "train.py", status=1).stdout


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_finished_run_whose_checkpoint_is_lost_does_not_go_on_untrained(project, damage):
    project.script(COUNTS).python()
    DAMAGE[damage](project.only().checkpoints[-1])
    assert "PERDURE_FORCE=1" in project.python(status=2).stderr


def test_a_script_that_only_logs_is_completed_once(project):
    project.script("for step in range(3): perdure.log(step=step, half=step / 2)").python()
    assert [row["half"] for row in project.only().metrics()] == [0, 0.5, 1]
    assert json.loads(project.cli("status", "train.py", "--json").stdout)["runs"][0]["state"] == "done"


@pytest.mark.services
def test_under_torchrun_several_ranks_are_refused_and_one_works(project, loopback_only):
    project.script(COUNTS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29611"]
    for ranks in (2, 1):
        command = [*torchrun, f"--nproc-per-node={ranks}", "train.py"]
        done = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
        assert ("is one of 2 ranks" in done.stderr) == bool(done.returncode) == (ranks == 2)
        assert (project.root / "runs").exists() == (ranks == 1)


def test_a_start_that_was_killed_before_its_first_checkpoint_is_mentioned(project):
    project.script("for step in perdure.loop(range(4)): happen(f'step {step}')")
    assert "PERDURE_EVERY" not in project.python(status=-9, faults={"step 2": "SIGKILL"}).stderr
    assert "the last start ended before its first checkpoint" in project.python().stderr
    assert (
        'no such script or runs directory. Did you mean "train.py"?'
        in project.cli("status", "trian.py", status=2).stderr
    )


def test_the_example_learns_and_is_skipped_the_second_time(project):
    assert "Next: python train.py" in project.cli("init", "script").stderr
    first = project.python("--epochs", "10")
    assert project.only().metrics()[-1]["val/accuracy"] > 0.8
    assert project.last_line(project.python("--epochs", "10")) == project.last_line(first)
