import hashlib

from perdure.config.identity import Identity
from perdure.config.values import parse_assignments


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
