import sys
import types

import pytest

from perdure import modules


@pytest.fixture
def inherited(monkeypatch):
    monkeypatch.setattr(modules, "_inherited", {})
    for name in ("older", "newest"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    modules.note_inherited()


def add(monkeypatch, *names):
    for name in names:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))


def test_only_the_added_names_are_read_and_later_ones_do_not_count(inherited, monkeypatch):
    assert modules.not_inherited() == []
    add(monkeypatch, "first", "second")
    assert modules.not_inherited() == ["first", "second"]
    so_far = modules.imported_so_far()
    add(monkeypatch, "late")
    assert [name in so_far for name in ("older", "first", "second", "late")] == [True, True, True, False]


@pytest.mark.parametrize("removed", ["older", "newest"])
@pytest.mark.parametrize("added", [(), ("first",), ("first", "second")])
def test_no_name_is_missed_after_one_is_removed(inherited, monkeypatch, removed, added):
    monkeypatch.delitem(sys.modules, removed)
    add(monkeypatch, *added)
    assert modules.not_inherited() == list(sys.modules)
    assert modules.imported_so_far() == set(sys.modules)
