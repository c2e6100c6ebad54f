import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import until
from perdure.errors import Damaged
from perdure.processes import Process
from perdure.store import claims, files
from perdure.store.history import History
from perdure.store.layout import RunFolder
from perdure.store.metrics import read_rows
from perdure.store.records import Outcome, Start, State


def start(token="t", resumed=0):
    return Start(token=token, owner=Process.current(), time=0, resumed=resumed, environment={}, warnings=[])


def test_one_of_many_claimants_wins(tmp_path):
    run = RunFolder(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        for number in range(1, 20):
            won = list(pool.map(lambda token, number=number: claims.claim(run, number, start(token)), "abcdefgh"))
            assert [token for token, attempt in zip("abcdefgh", won, strict=True) if attempt] == [
                run.attempt(number).start().token
            ]
    assert len(os.listdir(run.attempts_folder)) == 19


def test_a_rename_that_happened_but_reported_failure_is_a_win(tmp_path, monkeypatch):
    rename = os.rename

    def like_nfs(source, target):
        rename(source, target)
        raise FileNotFoundError(source)

    monkeypatch.setattr(os, "rename", like_nfs)
    assert claims.claim(RunFolder(tmp_path), 1, start()) is not None


def test_an_older_attempt_counts_up_to_the_lowest_later_resume(tmp_path):
    run = RunFolder(tmp_path)
    for number, (resumed, last) in enumerate([(0, 2), (0, 7), (6, 9), (None, 0), (3, 5)], 1):
        attempt = claims.claim(run, number, start(resumed=resumed))
        steps = range((resumed or 0) + 1, last + 1)
        (attempt / "metrics.jsonl").write_text("".join(json.dumps({"step": s, "by": number}) + "\n" for s in steps))
        for step in steps:
            attempt.checkpoint(step).path.touch()
    history = History(run)
    assert [(row["step"], row["by"]) for row in read_rows(history)] == [(1, 2), (2, 2), (3, 2), (4, 5), (5, 5)]
    assert [int(file.path.parent.parent.name) for file in history.checkpoints()] == [2, 2, 2, 5, 5]


def test_rows_that_have_been_deleted_are_missed_aloud(tmp_path):
    (claims.claim(RunFolder(tmp_path), 1, start()) / "metrics.jsonl").unlink()
    with pytest.warns(match="metrics.jsonl is gone"):
        assert list(read_rows(History(RunFolder(tmp_path)))) == []


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    def chunks():
        yield b"half"
        raise OSError("no more")

    files.write_file(tmp_path / "file", [b"old"])
    with pytest.raises(OSError, match="no more"):
        files.write_file(tmp_path / "file", chunks())
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


def test_liveness():
    me = Process.current()
    assert me.is_alive() is True
    assert dataclasses.replace(me, started="1").is_alive() is False, "its pid has been reused"
    assert dataclasses.replace(me, boot="earlier").is_alive() is False, "this host has restarted"
    assert dataclasses.replace(me, host="elsewhere").is_alive() is None
    assert dataclasses.replace(me, namespace="a container").is_alive() is None
    code = "import json; from perdure.processes import Process; print(json.dumps(vars(Process.current())))"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
        zombie = Process(**json.load(child.stdout))
        until(lambda: zombie.is_alive() is False)


def test_a_record_ignores_keys_that_it_does_not_know_at_any_depth(tmp_path):
    data = dataclasses.asdict(start())
    files.write_json(tmp_path / "start.json", data | {"later": 1, "owner": data["owner"] | {"later": 1}})
    assert Start.read(tmp_path / "start.json") == start()


def test_a_record_keeps_its_values_as_they_were_written(tmp_path):
    last = {"count": 2**70, "flag": True, "loss": float("inf"), "\udc80": 1.0}
    files.write_json(tmp_path / "outcome.json", Outcome(state=State.DONE, error="null", last=last))
    outcome = Outcome.read(tmp_path / "outcome.json")
    assert (outcome.error, repr(outcome.last)) == ("null", repr(last))


@pytest.mark.parametrize("text", ["[]", "{}", '{"state": "gone"}', '{"state": "done", "step": []}'])
def test_a_record_of_another_shape_is_damaged(tmp_path, text):
    (tmp_path / "outcome.json").write_text(text)
    with pytest.raises(Damaged, match=r"outcome\.json is damaged"):
        Outcome.read(tmp_path / "outcome.json")
