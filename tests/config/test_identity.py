import dataclasses
import datetime
import enum
import hashlib
from pathlib import Path

import numpy as np

from perdure.config.identity import Identity
from perdure.config.schema import ConfigType
from perdure.config.values import from_dotted, parse_assignments


def test_an_id_is_the_hash_of_a_fixed_spelling():
    identity = Identity(
        function="train.py:train",
        command=None,
        config={"lr": 1e-3, "b": [1, "é"]},
        seed=1,
        fold=None,
        folds=None,
        patience=None,
        stopping_goal=None,
        inputs={},
    )
    spelling = rb'{"config":{"b":[1,"\u00e9"],"lr":0.001},"function":"train.py:train","inputs":{},"seed":1}'
    assert identity.hashed() == hashlib.sha256(spelling).hexdigest()[:16]


def test_assignments_are_toml_or_else_text():
    given = ["a=1e-3", "b=[1, 2]", "c=adam", 'd="3"', "e=True", "f=.5", "g=a=b", "h="]
    expected = {"a": 0.001, "b": [1, 2], "c": "adam", "d": "3", "e": True, "f": 0.5, "g": "a=b", "h": ""}
    assert parse_assignments(given) == expected


class Color(enum.Enum):
    RED = "red"


def test_a_config_has_one_spelling_whatever_types_it_uses():
    @dataclasses.dataclass(frozen=True)
    class Config:
        color: Color = Color.RED
        path: Path = Path("a/b")
        sizes: frozenset[str] = frozenset({"a", "a b"})
        weights: dict[Color, tuple[int, float]] = dataclasses.field(default_factory=lambda: {Color.RED: (1, 2)})
        day: datetime.date = datetime.date(2020, 1, 2)

    expected = {"color": "red", "path": "a/b", "sizes": ["a b", "a"], "weights": {"red": [1, 2.0]}, "day": "2020-01-02"}
    assert repr(ConfigType(Config).resolve({})) == repr(expected)


def test_values_given_in_python_become_json():
    given = {"a.b": np.float32(0.5), "c": (np.arange(2), Color.RED, Path("x")), "d": {1: None, None: True}}
    assert from_dotted(given) == {"a": {"b": 0.5}, "c": [[0, 1], "red", "x"], "d": {"1": None, "null": True}}
