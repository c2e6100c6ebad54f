"""`{ none = true }` in a file, and `{amp?--amp}` in a command."""

import json
import sys

import pytest

import perdure
from perdure.config.command import substitute
from perdure.config.file import read_campaign
from perdure.config.grid import expand
from perdure.config.values import parse_assignments

CLIP = """
    @dataclass(frozen=True)
    class Config:
        clip: float | None = 1.0
        steps: int = 1

    def train(run: perdure.Run[Config]):
        return {"clip": repr(run.config.clip)}
"""


def test_none_is_read_wherever_a_value_is_typed(project):
    toml = """
        train = "t.py:train"
        [config]
        a = { none = true }
        deep = { b = [1, { none = true }], c.none = true }
        tables = [{ none = false }, { none = 1 }, { none = true, some = true }]
        [grid]
        d = [{ none = true }, 2]
        [experiments.none]
        config = { none = true }
        grid.e = [{ none = true }]
    """
    first, second = expand(read_campaign(project.write("c.toml", toml)))
    tables = [{"none": False}, {"none": 1}, {"none": True, "some": True}]
    shared = {"a": None, "deep": {"b": [1, None], "c": None}, "tables": tables, "none": True, "e": None}
    assert (first.values, second.values) == (shared | {"d": None}, shared | {"d": 2})
    assert parse_assignments(["a={none=true}", "b=[1, {none=true}]"]) == {"a": None, "b": [1, None]}


def test_none_replaces_a_default_and_is_the_same_run_as_set_gives(project):
    runs = project.function(CLIP, "[grid]\nclip = [{ none = true }, 0.5]").inline().runs
    assert [run.results["clip"] for run in runs] == ["None", "0.5"]
    assert project.inline(set={"clip": None}).runs[0].id == runs[0].id


def test_none_for_a_field_that_refuses_it_says_how_it_was_read(project):
    with pytest.raises(perdure.BadInput, match=r'"steps" = null, but it should be an integer. \{ none = true \} st'):
        project.function(CLIP, "[config]\nsteps = { none = true }").inline()


def test_runs_that_got_a_table_for_it_are_kept_and_their_owner_is_told(project, capsys):
    project.function("def train(run):\n    return {'norm': repr(run.config.norm)}", "[config]\nnorm.none = true")
    (old,) = project.inline(set={"norm": {"none": True}})  # The config that the release made of this file.
    capsys.readouterr()
    (new,) = project.inline()
    assert 'stands for None, but earlier runs got a table for it in "norm"' in capsys.readouterr().err
    assert (old.results, new.results) == ({"norm": "{'none': True}"}, {"norm": "None"})
    assert {run.id for run in project.runs(all=True)} == {old.id, new.id}


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("{on?--amp}", ["--amp"]),
        ("{off?--amp}", []),
        ("{nothing?--clip={nothing}}", []),
        ("{opt.clip?--clip={opt.clip}}", ["--clip=0.5"]),
        ("{on?a b}", ["a b"]),
        ("fit {off?--amp} {on?--ema}", ["fit  --ema"]),
        ("{empty}", [""]),
        ("{{on?--amp}}", ["{on?--amp}"]),
        ("${on?unset}", ["${on?unset}"]),
        ("awk {n?{opt.clip}:b}", ["awk {n?0.5:b}"]),
    ],
)
def test_a_switch_gives_its_argument_or_none(argument, expected):
    values = {"on": True, "off": False, "nothing": None, "opt.clip": 0.5, "empty": ""}
    assert substitute(["fit", argument], values) == ["fit", *expected]


@pytest.mark.parametrize(
    ("config", "message"),
    [("ampp = true", 'uses {amp}, which has no value. Did you mean "ampp"'), ('amp = "false"', "Write false, unq")],
)
def test_a_bad_switch_is_refused_before_any_run(project, config, message):
    project.write("c.toml", f'command = ["echo", "{{amp?--amp}}"]\n[config]\n{config}')
    with pytest.raises(perdure.BadInput) as refusal:
        project.inline()
    assert message in str(refusal.value)


def test_an_argparse_flag_is_swept(project):
    source = """
        import argparse, json, os
        parser = argparse.ArgumentParser()
        parser.add_argument("--amp", action="store_true")
        json.dump(vars(parser.parse_args()), open(os.environ["PERDURE_FOLDER"] + "/results.json", "w"))
    """
    project.write("fit.py", source)
    command = json.dumps([sys.executable, "fit.py", "{amp?--amp}"])
    project.write("c.toml", f"command = {command}\n[grid]\namp = [true, false]")
    project.run()
    assert [run.results for run in project.runs()] == [{"amp": True}, {"amp": False}]


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("clip = [None, 1]", "For None, write { none = true }."),
        ("clip = null", "For null, write { none = true }."),
        ("amp = [True, False]", "For True, write true."),
        ("# Old Mac\ramp = true\r", "Save the file with Unix or Windows line endings.\n    # Old Mac"),
    ],
)
def test_what_toml_spells_otherwise_gets_its_spelling(project, text, hint):
    with pytest.raises(perdure.BadInput) as refusal:
        read_campaign(project.write("c.toml", text))
    assert hint in str(refusal.value)


@pytest.mark.parametrize("argument", ["{amp ? --amp}", "{ amp?--amp }", "{amp? --amp}"])
def test_a_flag_with_spaces_does_not_reach_the_program(argument):
    with pytest.raises(perdure.BadInput, match=r"with spaces. Write \{amp\?--amp\}"):
        substitute(["fit", argument], {"amp": True})


def test_a_table_that_is_nearly_none_gets_a_note(project, capsys):
    project.function("def train(run): pass", "[config]\nclip = { None = true }").inline(dry_run=True)
    assert "{ None = true } is a table here. Only { none = true } stands for None" in capsys.readouterr().err
