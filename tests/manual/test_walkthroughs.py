"""The starts and the how-to guides, followed from top to bottom as a reader would."""

import contextlib
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import perdure
from manual.blocks import DOCS, blocks

pytestmark = pytest.mark.services


def follow(project, page, edit=lambda text: text):
    """A block that begins with a file's name is that file. What a `text` block shows must have been printed."""
    project.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    project.environment["OMP_NUM_THREADS"] = "1"  # Beside other tests, a script's threads would wait for each other.
    printed = ""
    for language, text in blocks(edit((DOCS / page).read_text())):
        if language == "sh":
            printed = "".join(call(project, line) for line in text.splitlines() if not line.startswith("pip "))
        elif language == "text":
            assert without_numbers(text) in without_numbers(printed)
        elif name := re.match(r"# (\S+\.(?:py|toml))\n", text):
            project.write(name[1], text)


def call(project, line):
    program, *arguments = shlex.split(line, comments=True)
    command = [sys.executable, *{"perdure": ["-m", "perdure"], "python": []}[program], *arguments]
    done = subprocess.run(command, cwd=project.root, env=project._env(None), capture_output=True, text=True)
    assert done.returncode == int("Exits 1" in line), done.stdout + done.stderr
    return done.stderr + done.stdout


def without_numbers(text):
    """They differ between processors."""
    return re.sub(r"[-+]?\d[\d.e+-]*|\s+", "", text)


def states(project, campaign):
    return [run.state for run in perdure.load(project.root / campaign)]


def test_starting_with_a_script(project, no_alarm):
    follow(project, "start/script.md")
    assert [(run.step, run.value("accuracy") > 0.85) for run in perdure.load(project.root / "train.py")] == [
        (20, True)
    ] * 2


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_starting_with_a_trainer(project, no_alarm, library):
    follow(project, "start/trainer.md", lambda text: text.replace("init lightning", f"init {library}"))
    assert states(project, "train.py") == ["done"]


def test_the_function_learns_as_the_plain_script_does(project, no_alarm):
    follow(project, "start/function.md")
    runs = perdure.load(project.root / "study.toml").runs
    assert [run.steered for run in runs] == [False, False, True, False, False, False]
    assert runs[3].value("accuracy") == pytest.approx(float(call(project, "python plain.py").split()[-1]), abs=0.05)
    assert len(list(project.root.glob("*/model.safetensors"))) == 1


def test_tuning(project, no_alarm):
    follow(project, "how-to/tune.md")
    runs = perdure.load(project.root / "tuning.toml").runs
    assert sum(run.confirms for run in runs) == 6
    assert {run.state for run in runs} == {"done", "pruned"}


def test_comparing(project, no_alarm):
    follow(project, "how-to/compare.md")
    assert states(project, "compare.toml") == ["done"] * 6


@pytest.mark.xdist_group("slurm")
def test_training_on_a_cluster(project, slurm, no_alarm):
    follow(project, "how-to/cluster.md")
    assert states(project, "cluster.toml") == ["done"] * 2


def test_fixing_a_warning(project):
    follow(project, "how-to/exactness-warnings.md")
    (run,) = perdure.load(project.root / "warmup.toml")
    assert (run.state, run.warnings) == ("done", [])


def test_the_fine_tuning_is_exact_and_runs(project, tmp_path, no_alarm):
    """With a tiny encoder of the same kind in place of the download."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "of", "return", "file", "data", "log"]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(words), **shape)).save_pretrained(tmp_path)
    follow(project, "how-to/fine-tune.md", lambda text: re.sub(r"sentence-transformers/[\w-]+", str(tmp_path), text))
    runs = perdure.load(project.root / "tune.toml").runs
    assert [(run.state, run.step) for run in runs] == [("done", 40)] * 4
    with contextlib.chdir(project.root):
        model = runpy.run_path("use.py")["model"].from_pretrained("tuned")
    torch.testing.assert_close(model.state_dict(), runs[2].weights())
