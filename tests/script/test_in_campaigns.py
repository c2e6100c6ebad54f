"""`perdure.loop` in a campaign's command, and inside its function."""

import json
import signal
import sys

import pytest

from harness import DAMAGE, until
from perdure.store import layout

SWEEPS = {
    "epochs.py": ["--lr={lr}", "--seed={seed}", "{noisy?--noisy}"],
    "with_hydra.py": ["lr={lr}", "seed={seed}", "hydra.job.chdir=true"],
}


def sweep(project, name="epochs.py", top="", tables=""):
    command = json.dumps([sys.executable, "train.py", *SWEEPS[name]])
    top = f'command = {command}\ngoal = "min val_loss"\nconfig = {{ lr = 0.1, noisy = false }}\n{top}'
    project.copy(name).write("c.toml", f"{top}\n[checkpoints]\nevery = 2\n{tables}")
    return project


def printed(project, run):
    return next(line for line in project.cli("logs", "c.toml", run.name).stdout.splitlines()[::-1] if line[:1] == "[")


def plain(project, name, run):
    words = [word.format(lr=run.config["lr"], seed=run.seed) for word in SWEEPS[name] if "?" not in word]
    return project.plain(*words)


def check_sweep(project, name, *flags):
    driver = sweep(project, name, "seeds = [1]\ngrid.lr = [0.1, 0.2]").start(*flags, faults={"step 5": "gate"})
    script = project.at("step 5")
    until(
        lambda: any(run.pid and run.checkpoints and run.checkpoints[-1].name >= "000000004" for run in project.runs())
    )
    script.kill()
    project.release("step 5")
    driver.wait()
    runs = project.runs()
    assert max(run.attempts for run in runs) == 2
    for run in runs:
        assert (run.state, run.warnings, run.digest is None) == ("done", [], False)
        assert [row["step"] for row in run.metrics()] == list(range(1, 9))
        assert printed(project, run) == plain(project, name, run)
    project.run("--dir", "straight")
    assert [run.digest for run in project.runs(dir=project.root / "straight")] == [run.digest for run in runs]


@pytest.mark.parametrize("name", SWEEPS)
def test_a_swept_script_is_exact(project, name):
    check_sweep(project, name)


@pytest.mark.services
@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("name", SWEEPS)
def test_a_swept_script_is_exact_on_slurm(project, slurm, name):
    check_sweep(project, name, "--engine", "slurm")


def test_a_command_is_paused_interrupted_and_judged_over_its_final_window(project):
    project.write(
        "judge.py", "def evaluate(snapshot): return {'size': snapshot.weights['0.weight'].abs().sum().item()}"
    )
    sweep(project, tables='[evaluate]\nfunction = "judge.py:evaluate"\nwindow = 0.5\n')
    project.run("--pause-after", "3", status=1)
    assert (project.only().state, project.only().step) == ("paused", 3)
    project.cli("resume", "c.toml", "default")
    driver = project.start(faults={"step 5": "gate"})
    project.at("step 5")
    driver.signal_group(signal.SIGINT)
    project.release("step 5")
    driver.wait(130)
    project.run()
    run = project.only()
    assert printed(project, run) == plain(project, "epochs.py", run)
    assert run.evaluation["metrics"]["size"]["mean"] > 0
    assert "is exact" in project.cli("verify", "c.toml").stdout


def test_a_file_that_a_command_has_read_makes_it_stale_when_it_changes(project):
    sweep(project).edit("train.py", "args.lr, None", 'float(open("lr.txt").read()), None')
    project.write("lr.txt", "0.1")
    project.run()
    assert not project.only().stale
    project.write("lr.txt", "0.2")
    assert project.only().stale


def test_patience_ends_a_commands_loop(project):
    sweep(project, top="patience = 1").edit("train.py", "val_loss=val_loss", "val_loss=abs(epoch - 3)")
    project.run()
    assert (project.only().state, project.only().step) == ("done", 4)


def test_a_wrapper_that_hides_the_programs_death_does_not_make_it_done(project):
    command = json.dumps(["sh", "-c", f"{sys.executable} train.py; true"])
    project.copy("epochs.py").write("c.toml", f"command = {command}\nretries = 0")
    project.run(status=1, faults={"step 2": "raise!"})
    assert "boom at step 2" in project.only().error


@pytest.mark.parametrize("name", [layout.PROGRAM, layout.PROGRAM_HEARTBEAT])
def test_losing_the_programs_side_files_loses_no_result(project, name):
    sweep(project).run("--pause-after", "3", status=1)
    project.cli("resume", "c.toml", "default")
    project.run()
    digest, files = project.only().digest, list(project.root.rglob(name))
    assert files
    for damage in reversed(DAMAGE.values()):
        list(map(damage, files))
        project.run()
        assert (project.only().digest, project.only().attempts) == (digest, 2)


FUNCTION = """
    @dataclass(frozen=True)
    class Config:
        lr: float = perdure.steerable(0.1)

    def train(run: perdure.Run[Config]):
        model, total = torch.nn.Linear(2, 1), 0.0
        optimizer = torch.optim.Adam(model.parameters())
        for step in perdure.loop(range(1, 9)):
            optimizer.param_groups[0]["lr"] = run.config.lr
            loss = model(torch.randn(4, 2)).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            total += loss.item()
            perdure.log(loss=loss)
            happen(step, run)
        return {"total": total}
    """


def test_inside_a_function_it_resumes_forks_and_verifies(project):
    project.function(FUNCTION, 'goal = "min loss"\ncheckpoints.every = 2').killed_at(5, saved=4).run()
    run = project.only()
    project.run("--dir", "straight")
    (straight,) = project.runs(dir=project.root / "straight")
    assert (run.digest, run.results, run.metrics(), run.warnings) == (
        straight.digest,
        straight.results,
        straight.metrics(),
        [],
    )
    assert set(run.weights()) == {"weight", "bias"}
    assert "is exact" in project.cli("verify", "c.toml").stdout
    project.cli("fork", "c.toml", "default", "--at", "3", "lr=0.0")
    project.run()
    fork = next(each for each in project.runs(all=True) if each.id != run.id)
    assert (fork.state, fork.warnings) == ("done", [])
    assert fork.metrics()[:4] == run.metrics()[:4]
    assert fork.metrics()[4] != run.metrics()[4]


def test_inside_a_function_other_data_fails_the_run_and_keeps_its_checkpoint(project):
    source = FUNCTION.replace("torch.randn(4, 2)", "noise").replace(
        "        for step",
        "        import os; noise = torch.tensor(list(os.urandom(8))).float().view(4, 2)\n        for step",
    )
    project.function(source, "checkpoints.every = 2").killed_at(5, saved=4).run(status=1)
    assert 'produced a different "noise"' in project.only().error
    assert project.only().checkpoints[-1].name.startswith("000000004")


@pytest.mark.services
def test_inside_a_function_each_of_several_ranks_gets_its_own_state_back(project):
    source = FUNCTION.replace(
        "torch.nn.Linear(2, 1)", "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))"
    )
    source = source.replace("torch.randn(4, 2)", "torch.randn(4, 2) + total * run.rank")
    source = source.replace("happen(step, run)", "run.rank or happen(step, run)")
    project.function(source, "checkpoints.every = 2\nresources.processes = 2").killed_at(5, saved=4).run()
    project.run("--dir", "straight")
    run, (straight,) = project.only(), project.runs(dir=project.root / "straight")
    assert (run.digest, run.metrics(), run.warnings, run.attempts) == (straight.digest, straight.metrics(), [], 2)
