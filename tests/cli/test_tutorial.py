"""The tutorial's files and commands, as they stand in the manual."""

import contextlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import perdure

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("no_alarm")]

TEXT = (Path(__file__).parents[2] / "docs/start/function.md").read_text()


def follow(project, campaign):
    for name, content in re.findall(r"```\w+\n# (\S+\.(?:py|toml))\n(.*?)```", TEXT, re.DOTALL):
        if not (project.root / name).exists():
            project.write(name, content)
    for line in re.findall(rf"^perdure (\w+ {campaign}.*)", TEXT, re.MULTILINE):
        project.cli(*shlex.split(line, comments=True), status=int("Exits 1" in line))
    return perdure.load(project.root / campaign).runs


def test_the_port_learns_as_the_plain_script_does(project):
    runs = follow(project, "study.toml")
    plain = subprocess.run([sys.executable, "plain.py"], cwd=project.root, capture_output=True, text=True, check=True)
    assert [run.steered for run in runs] == [False, False, True, False, False, False]
    assert runs[3].value("accuracy") == pytest.approx(float(plain.stdout.split()[-1]), abs=0.05)
    assert len(list(project.root.glob("*/model.safetensors"))) == 1


def test_the_fine_tuning_is_exact_and_runs(project, tmp_path):
    """With a tiny encoder of the same kind in place of the download."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "of", "return", "file", "data", "log"]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(words), **shape)).save_pretrained(tmp_path)
    (campaign,) = re.findall(r"# tune\.toml\n(.*?)```", TEXT, re.DOTALL)
    project.write("tune.toml", f'{campaign}config.pretrained = "{tmp_path}"')
    assert [(run.state, run.step) for run in follow(project, "tune.toml")] == [("done", 40)] * 4
    with contextlib.chdir(project.root):
        model = runpy.run_path("use.py")["model"].from_pretrained("tuned")
    torch.testing.assert_close(model.state_dict(), perdure.load(project.root / "tune.toml").runs[2].weights())
