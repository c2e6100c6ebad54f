"""`command = [...]` runs any program."""

import json
import signal
import sys

import pytest

import perdure
from harness import until


def campaign(project, source, toml="", arguments=()):
    project.write("fit.py", source)
    project.write("c.toml", f"command = {json.dumps([sys.executable, 'fit.py', *arguments])}\n{toml}")
    return project


def test_values_reach_the_program_whole_and_never_through_a_shell(project):
    source = """
        import json, os, sys
        given = {name: value for name, value in os.environ.items() if name.startswith("PERDURE_")}
        results = {"argv": sys.argv[1:], "env": given, "file": json.load(open(given["PERDURE_CONFIG"]))}
        json.dump(results, open(given["PERDURE_FOLDER"] + "/results.json", "w"))
    """
    nasty = "a b; touch hacked $(touch hacked) '{seed}\n"
    toml = f"seeds = [7]\nfolds = 1\n[config]\nnote = {json.dumps(nasty)}\nopt.lr = 1e-3\non = true\nsizes = [1, 2]"
    arguments = [
        "{note}",
        "--lr={opt.lr}",
        "{on}",
        "{sizes}",
        "{seed}/{fold}/{folds}",
        "{{seed}}",
        '{"a": 1}',
        "${HOME}",
        "{folder}",
    ]
    campaign(project, source, toml, arguments).run()
    run = project.only()
    assert run.results["argv"] == [
        nasty,
        "--lr=0.001",
        "true",
        "[1, 2]",
        "7/0/1",
        "{seed}",
        '{"a": 1}',
        "${HOME}",
        str(run.folder),
    ]
    expected = {
        "PERDURE_CONFIG_NOTE": nasty,
        "PERDURE_CONFIG_OPT_LR": "0.001",
        "PERDURE_SEED": "7",
        "PERDURE_FOLD": "0",
    }
    assert expected.items() <= run.results["env"].items()
    assert run.results["file"] == run.config == {"note": nasty, "opt": {"lr": 0.001}, "on": True, "sizes": [1, 2]}
    assert not (project.root / "hacked").exists()


RESUMING = """
    import json, os, pathlib, signal, sys, time
    folder = pathlib.Path(os.environ["PERDURE_FOLDER"])
    def save_and_exit_cleanly(*_):
        (folder / "saved").write_text("2")
        sys.exit(0)
    signal.signal(signal.SIGTERM, save_and_exit_cleanly)
    first = int((folder / "saved").read_text()) if (folder / "saved").exists() else 1
    for step in range(first, 5):
        with open(folder / "metrics.jsonl", "a") as file:
            file.write(json.dumps({"step": step, "score": step, "first": first}) + "\\n")
            file.write('{"step": 4, "sco' if (step, first) == (3, 1) else "")
        print("step", step)
        time.sleep(600 if (step, first) == (3, 1) else 0)
"""


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_program_that_exits_0_on_a_signal_is_not_done_and_resumes_by_itself(project, wrapped):
    campaign(project, RESUMING, 'goal = "max score"')
    if wrapped:
        project.write("c.toml", f'command = ["sh", "-c", "{sys.executable} fit.py; echo after"]\ngoal = "max score"')
    driver = project.start()
    until(lambda: [run.step for run in project.runs()] == [3])
    assert project.cli("logs", "c.toml", "default").stdout == "step 1\nstep 2\nstep 3\n", "output streams"
    driver.signal_group(signal.SIGTERM)
    driver.wait(143)
    assert project.only().state == "interrupted"
    assert project.run().stdout.splitlines()[-1].split()[:3] == ["default", "1/1", "4.00"]
    assert [(row["step"], row["first"]) for row in project.only().metrics()] == [(1, 1), (2, 2), (3, 2), (4, 2)]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("pass", 'did not write summary.json, which "require" lists'),
        ("open(folder + '/summary.json', 'w'); sys.exit(3)", "exited with status 3"),
        ("open(folder + '/results.json', 'w').write('{')", "its results.json is not JSON"),
    ],
)
def test_done_needs_exit_0_and_the_required_files(project, source, said):
    campaign(
        project, f"import sys\nfolder = sys.argv[1]\n{source}", 'require = ["summary.json"]\nretries = 0', ["{folder}"]
    )
    project.run(status=1)
    assert said in project.only().error


def test_a_program_that_hangs_is_ended_with_its_stack(project):
    campaign(project, "import time\ndef stuck(): time.sleep(600)\nstuck()", 'timeout = "2s"\nretries = 0').run(status=1)
    assert project.only().cause == "hung"
    assert "in stuck" in project.cli("logs", "c.toml", "default").stdout


def test_an_edit_to_the_script_marks_its_runs_stale(project):
    campaign(project, "x = 1").inline()
    project.write("fit.py", "x = 1  # The same.")
    assert not project.only().stale
    project.write("fit.py", "x = 2")
    assert project.only().stale


@pytest.mark.parametrize(
    ("toml", "said"),
    [
        ('command = ["true", "{lrr}"]\nconfig.lr = 1', 'uses {lrr}, which has no value. Did you mean "lr"?'),
        ('command = ["true", "{lr:.3f}"]\nconfig.lr = 1', "a value cannot be formatted. Write {lr}."),
        ('command = ["true", "{fold}"]', "Add a count, such as folds = 5"),
        ('command = ["true"]\nconfig.seed = 1', "Rename the key"),
        ('command = ["no-such-program"]', "not a program that can be run"),
        ('command = ["python fit.py"]', "Write each argument as a separate string"),
        ('command = ["sh", "fit.sh"]', "names fit.sh, which does not exist"),
        ('command = "python fit.py"', "it should be a list"),
    ],
)
def test_a_bad_command_is_refused_before_anything_runs(project, toml, said):
    project.write("c.toml", toml)
    with pytest.raises(perdure.BadInput) as caught:
        project.inline()
    assert said in str(caught.value)


def test_rows_without_a_step_are_reported(project):
    campaign(project, "import sys; open(sys.argv[1], 'w').write('{\"epoch\": 1}\\n')", "", ["{folder}/metrics.jsonl"])
    assert (
        'metrics.jsonl: skipped 1 line; each line must be a JSON object with an integer "step"' in project.run().stderr
    )
