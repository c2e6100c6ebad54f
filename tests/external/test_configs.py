"""Jobs' YAML with Python tags, as `yaml.dump` really writes them."""

import argparse
import collections
import enum
import math
from pathlib import Path

import numpy as np
import pytest
import yaml

import perdure
from perdure.external.configs import load_config


class Mode(enum.Enum):
    FAST = "fast"


class AttributeDict(dict):
    pass


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Path("/data/run 1"), "/data/run 1"),
        (Path("1e3"), "1e3"),
        (Path(), "."),
        (argparse.Namespace(lr=0.1, shape=(2, 3), out=Path("a/b")), {"lr": 0.1, "shape": [2, 3], "out": "a/b"}),
        (AttributeDict(depth=2), {"depth": 2}),
        (collections.OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        (Mode.FAST, "fast"),
        (math.tanh, "math.tanh"),
        (argparse.Namespace, "argparse.Namespace"),
        (np.float32(0.25), 0.25),
        (np.float64(1e-5), 1e-5),
        (np.int64(-7), -7),
        (np.bool_(True), True),
    ],
)
def test_a_python_object_is_read_as_its_data(tmp_path, value, plain):
    (path := tmp_path / "job.yaml").write_text(yaml.dump({"v": value, "again": value}) + "n: 1e3\ntext: '1e3'\n")
    loaded = load_config(path)
    assert loaded == {"v": plain, "again": plain, "n": 1000, "text": "1e3"}
    assert type(loaded["v"]) is type(plain)


def test_the_whole_file_may_be_one_object(tmp_path):
    (path := tmp_path / "job.yaml").write_text(yaml.dump(argparse.Namespace(max_train_episodes=5)))
    assert load_config(path) == {"max_train_episodes": 5}


@pytest.mark.parametrize(
    "text",
    [
        "a: &a !!python/object:m.Node {parent: *a}",
        "a: !!python/list " + "[" * 5000,
        "a0: &a0 !!python/list [1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)),
        "a: !!python/name:m.f ''\nb: " + "1" * 2_000_000,
        "a: !!python/name:m.f ''\nb: !include other.yaml",
        "a: !!python/int many",
    ],
    ids=["cycle", "deep", "aliases", "large", "own-tag", "not-a-number"],
)
def test_tags_lift_no_limit(tmp_path, text):
    (path := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(perdure.BadInput, match=r"job\.yaml"):
        load_config(path)
