"""Bad input is refused before anything trains, with the file, the key and the mend."""

import numpy as np
import pytest

import perdure

TYPED = """
    from enum import Enum
    from pathlib import Path
    from typing import Literal

    class Size(Enum):
        SMALL = "small"
        LARGE = "large"

    @dataclass(frozen=True)
    class Inner:
        depth: int = 1

    @dataclass(frozen=True)
    class Config:
        steps: int = 1
        learning_rate: float = perdure.steerable(0.1, min=0.0)
        kind: Literal["a", "b"] = "a"
        size: Size = Size.SMALL
        widths: tuple[int, ...] = (1, 2)
        limit: int | None = None
        path: Path = Path("x")
        inner: Inner = Inner()

        def __post_init__(self):
            if self.steps == 13:
                raise ValueError("steps must not be 13")

    def train(run: perdure.Run[Config]):
        return {"config": repr(run.config)}
"""


def refusal(project, **options):
    with pytest.raises(perdure.BadInput) as caught:
        project.inline(**options)
    assert str(caught.value).startswith(str(project.file))
    assert not (project.root / "runs").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("toml", "said"),
    [
        ("seed = [1]", 'has "seed", which a campaign file does not. Did you mean "seeds"?'),
        ("[checkpoints]\nevry = 5", '[checkpoints] has "evry", which a campaign file does not. Did you mean "every"?'),
        (
            "[experiments.a]\ngrups = []",
            '[experiments.a] has "grups", which a campaign file does not. Did you mean "groups"?',
        ),
        ("[checkpoints]\nseeds = [1]", "belongs above the first [table]"),
        ('[grid]\ngoal = "max a"', "above the first [table]"),
        ("[sweep]\nsteps = [1]", 'has "sweep", which a campaign file does not. Did you mean "grid", or "search"?'),
        (
            "[grid]\nlearning_rat = [1]",
            '[grid] has "learning_rat", which Config does not. Did you mean "learning_rate"?',
        ),
        ("[config]\ninner.dept = 2", '[config] has "inner.dept", which Config does not. Did you mean "depth"?'),
        ('[config]\nsteps = "600"', '[config] has "steps" = "600", but it should be an integer'),
        ("[config]\nsteps = 1.5", '"steps" = 1.5, but it should be an integer'),
        ("[config]\nsteps = true", '"steps" = true, but it should be an integer'),
        (
            '[experiments.x]\nconfig.kind = "c"',
            "[experiments.x.config] has \"kind\" = \"c\", but it should be 'a' or 'b'",
        ),
        ("[config]\nlearning_rate = -1", '"learning_rate" = -1.0, but it should be at least 0.0'),
        ("[config]\nlearning_rate = nan", '"learning_rate" = nan, but it should be at least 0.0'),
        ("[config]\nsteps = 13", "steps must not be 13"),
        ("[grid]\nsteps = []", '[grid] has "steps", but an empty list leaves nothing to run'),
        ("[grid]\nsteps = 3", '[grid] has "steps", but it should be a list'),
        ("[grid]\nsteps = [1, 1]", "listed twice"),
        ("seeds = []", '"seeds" = [], but an empty list leaves nothing to run'),
        ("seeds = 3", '"seeds" = 3, but it should be a list'),
        ("seeds = [4294967296]", "less than 4294967296"),
        ("folds = 0", '"folds" = 0, but it should be greater than or equal to 1'),
        ("folds = 2\n[experiments.a]\nfolds = [2]", "the campaign has folds 0 to 1"),
        ('goal = "accuracy"', 'it should be "max" or "min" and then a metric'),
        ("patience = 3", '"patience" needs a goal'),
        ('timeout = "soon"', 'a duration such as "30s"'),
        ("[checkpoints]\nevery = 0", "a number of steps, or a duration"),
        ("[resources]\ngpus = 1.5", "a whole number of GPUs"),
        ('inputs = ["trian.py"]', '"inputs" has "trian.py", which does not exist. Did you mean "train.py"?'),
        ('inputs = ["."]', "contains the runs directory"),
        ('preload = ["no_such_module"]', '"preload" names the module no_such_module, which cannot be found'),
        ('require = ["../x"]', "inside the run's output folder"),
        ('command = ["true"]', 'both "train" and "command"'),
        ("[config]\nseeds = [1]", '[config] has "seeds", which belongs above the first [table]'),
        ("seeds = [1", "is not valid TOML"),
        pytest.param("config.x = " + "[" * 5000 + "]" * 5000, "nested more than 32 deep", id="deep lists"),
        pytest.param("a" + ".a" * 500_000 + " = 1", "nested more than 32 deep", id="endless key"),
        pytest.param("#" * 10_000_001, "over 10 MB", id="huge file"),
        pytest.param(
            "[grid]\n" + "".join(f"k{n} = [1, 2, 3]\n" for n in range(200)), "more than 100,000 runs", id="huge grid"
        ),
        ("folds = 1000000000000", "more than 100,000 runs"),
    ],
)
def test_a_bad_campaign_file(project, toml, said):
    assert said in refusal(project.function(TYPED, toml))


@pytest.mark.parametrize(
    ("train", "said"),
    [
        ("trian.py:train", 'names trian.py, which does not exist. Did you mean "train.py"?'),
        ("train.py:trian", 'names "trian", which train.py does not define. Did you mean "train"?'),
        ("train.py", 'it should look like "train.py:train"'),
        ("no.such.package:train", "names the module no.such.package, which cannot be found"),
    ],
)
def test_a_missing_function(project, train, said):
    project.function(TYPED).write("c.toml", f'train = "{train}"')
    assert said in refusal(project)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def train(): ...", "Write it as train(run)"),
        ("class Config: ...\ndef train(run: perdure.Run[Config]): ...", "Add @dataclass"),
        (
            "@dataclass\nclass C:\n    n: int\ndef train(run: perdure.Run[C]): ...",
            '[config] lacks "n", which has no default',
        ),
        ("@dataclass\nclass C:\n    n: str = None\ndef train(run: perdure.Run[C]): ...", 'default has "n" = null'),
        (
            "@dataclass\nclass C:\n    t: torch.dtype = torch.half\ndef train(run: perdure.Run[C]): ...",
            "cannot be written in a campaign file",
        ),
        ("@dataclass\nclass C: ...\ndef train(config: C): ...", "Annotate it as perdure.Run[C]"),
        ("def train(run: 'Missing'): ...", "name 'Missing' is not defined"),
        ("def train(run): ...\nperdure.run_campaign('c.toml')", 'Put the call under if __name__ == "__main__"'),
        (
            "@dataclass\nclass C:\n    n: int = 1\n    def __post_init__(self): self.n *= 2\n"
            "def train(run: perdure.Run[C]): ...",
            "__post_init__ changes again each time",
        ),
    ],
)
def test_a_function_that_cannot_be_given_a_run(project, source, said):
    assert said in refusal(project.function(source))


def test_a_bad_override_names_the_flag(project):
    assert '--set has "stesp"' in refusal(project.function(TYPED), set={"stesp": 2})


def test_an_import_error_shows_the_users_own_traceback(project):
    project.write("helper.py", "import no_such_dependency")
    said = project.function("import helper").run(status=2).stderr
    assert 'train.py", line 4, in <module>' in said
    assert 'helper.py", line 1, in <module>' in said
    assert "No module named 'no_such_dependency'" in said
    assert "perdure/" not in said
    assert "importlib" not in said


def test_values_arrive_with_their_types(project):
    toml = '[config]\nsteps = 1e3\nlearning_rate = 1\nsize = "large"\nwidths = [3]\n'
    toml += 'limit = 2e0\npath = "a/b"\ninner.depth = 4'
    (run,) = project.function(TYPED, toml).inline().runs
    assert run.results["config"] == (
        "Config(steps=1000, learning_rate=1.0, kind='a', size=<Size.LARGE: 'large'>, widths=(3,), limit=2, "
        "path=PosixPath('a/b'), inner=Inner(depth=4))"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_under_an_accented_name(project, encoding):
    plain = project.function(TYPED, '[config]\npath = "données"\n').inline(dry_run=True).runs[0]
    saved = project.root / "mon expérience.toml"
    saved.write_bytes(project.file.read_text().replace("\n", "\r\n").encode(encoding))
    (run,) = perdure.run_campaign(saved, inline=True).runs
    assert (run.id, run.state) == (plain.id, "done")
    assert (project.root / "runs" / "mon expérience" / "plan.json").exists()


def test_a_function_in_a_package_with_postponed_annotations(project):
    project.write("lab/__init__.py", "")
    project.write("lab/shapes.py", "from dataclasses import dataclass\n@dataclass\nclass Config:\n    n: int = 3")
    project.write(
        "lab/fit.py",
        """
        from __future__ import annotations
        import perdure
        from .shapes import Config
        def train(run: perdure.Run[Config]) -> NotImportedHere:
            return run.config.n
        """,
    )
    for train in ("lab/fit.py:train", "lab.fit:train"):
        project.write("c.toml", f'train = "{train}"')
        assert project.inline().runs[0].results == {"result": 3}


def test_a_nested_value_leaves_its_siblings_as_the_default_has_them(project):
    source = """
        from dataclasses import field

        @dataclass
        class Optimizer:
            lr: float = 0.01
            name: str = "adam"
            floor: float | None = None

            def __post_init__(self):
                self.floor = self.floor or self.lr / 2

        @dataclass
        class Config:
            optimizer: Optimizer = field(default_factory=lambda: Optimizer(name="sgd"))
            weights: dict[str, int] = field(default_factory=lambda: {"a": 1, "b": 2})

        def train(run: perdure.Run[Config]): ...
    """
    (run,) = project.function(source, "config.weights.a = 5").inline(set={"optimizer.lr": np.float32(4)}).runs
    assert run.config == {"optimizer": {"lr": 4, "name": "sgd", "floor": 2}, "weights": {"a": 5, "b": 2}}


def test_without_a_dataclass_tables_are_dicts_with_attributes_and_unlikely_keys_are_noted(project, capsys):
    source = "def train(run): return {'a': run.config.opt.lr, 'b': dict(**run.config['opt']), 'c': run.config.items}"
    (run,) = project.function(source, "[config]\nopt.lr = 1\nitems = 2\nseeds = [1]").inline(set={"itms": 3}).runs
    assert run.results == {"a": 1, "b": {"lr": 1}, "c": 2}
    said = capsys.readouterr().err
    assert '"seeds" is a config value here' in said
    assert '--set has "itms", which the file does not. Did you mean "items"?' in said
