import pytest
from hypothesis import given
from hypothesis import strategies as st

import perdure
from perdure.config import yamlfile
from perdure.config.window import window_steps


@pytest.mark.parametrize(
    ("total", "fraction", "every", "steps"),
    [
        (90, 0.3, 1, range(64, 91)),
        (100, 0.07, 1, range(94, 101)),  # 100 * 0.07 is 7.000000000000001 in floats.
        (90, 0.3, 10, [70, 80, 90]),
        (5, 0.01, None, [5]),
        (3, 1.0, None, [1, 2, 3]),
        (0, 0.5, None, []),
    ],
)
def test_the_window_is_the_last_share_counted_back(total, fraction, every, steps):
    assert list(window_steps(total, fraction, every)) == list(steps)


@given(st.integers(1, 10**9), st.integers(1, 1000))
def test_by_default_it_has_the_last_step_and_at_most_fifty(total, thousandths):
    steps, span = window_steps(total, thousandths / 1000, None), -(-total * thousandths // 1000)
    assert steps[-1] == total
    assert min(span, 26) <= len(steps) <= 50
    assert total - span < steps[0] <= total - span + steps.step


def test_yaml_numbers_are_numbers_and_text_stays_text(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("a: 1e3\nb: -5E-4\nc: '1e3'\nd: 1.5e+2\ne: 1e3x\nf: !!python/tuple [1, 2]\n")
    expected = {"a": 1000.0, "b": -0.0005, "c": "1e3", "d": 150.0, "e": "1e3x", "f": [1, 2]}
    assert yamlfile.load(path) == expected
    path.write_bytes(yamlfile.dump(expected))
    assert yamlfile.load(path) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [*a]",
        "a: " + "[" * 5000,
        "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)),
        "a: !!python/object/apply:os.getcwd []",
        "- a list",
        "a: " + "1" * 2_000_000,
    ],
    ids=["cycle", "deep", "aliases", "object", "list", "large"],
)
def test_yaml_that_is_not_a_plain_config_is_refused_by_name(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(perdure.BadInput, match=r"c\.yaml"):
        yamlfile.load(tmp_path / "c.yaml")
