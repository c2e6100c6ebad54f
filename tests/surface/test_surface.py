"""What is released stays. A line may be added to names.txt, by running recorded.py, and never taken out."""

import json
import shutil
import tomllib

import jsonschema
import pytest

from surface.recorded import JSON, RECORD, ROOT, SCHEMA, assert_keys, names, schema

RECORDED = set(RECORD.read_text().splitlines())


def test_no_name_flag_or_key_is_gone_and_each_is_recorded():
    now = names()
    assert [name for name in sorted(RECORDED - now) if not name.startswith(JSON)] == []
    assert sorted(now - RECORDED) == []


def test_the_json_has_all_its_keys(project):
    shutil.copytree(ROOT / "tests/fixtures/format-1-judged", project.root, dirs_exist_ok=True)
    for name in ("status", "report"):
        assert_keys(name, json.loads(project.cli(name, "c.toml", "--json", "--all").stdout))


def test_the_published_schema_is_current_and_takes_every_example():
    assert SCHEMA.read_text() == schema()
    files = list(ROOT.glob("src/perdure/examples/*/*.toml"))
    assert len(files) >= 10
    for file in files:
        jsonschema.validate(tomllib.loads(file.read_text()), json.loads(schema()))


@pytest.mark.parametrize("line", ["seed = [0]", "slurm.pack = 0", 'timeout = "soon"', "experiments.a.sedes = [1]"])
def test_the_schema_refuses_what_perdure_does(line):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomllib.loads(f'train = "t.py:f"\n{line}'), json.loads(schema()))
