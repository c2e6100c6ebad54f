import json
import math

from perdure.formatting import strict_json, table


def test_json_has_no_bare_nan_wherever_it_lies():
    text = strict_json({"a": (math.nan, [math.inf]), 1: {"b": -math.inf, "c": 0.1}})
    assert text == json.dumps({"a": ["NaN", ["Infinity"]], "1": {"b": "-Infinity", "c": 0.1}})


def test_a_table_lines_up_wide_and_combining_characters():
    rows = [["学習", "1"], ["e\u0301", "22"], ["abcde", "3"]]
    assert table(["run", "n"], rows, right=[1]).split("\n") == [
        "run     n",
        "学習    1",
        "e\u0301      22",
        "abcde   3",
    ]
