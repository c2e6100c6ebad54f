"""Days of uploads, on a clock that only the test moves."""

import pytest

from perdure.mirror.quota import FREED_AFTER, GB, Quota
from perdure.store import files

#: The weights of 110M parameters and Adam's two moments, saved every five minutes.
CHECKPOINT, EVERY = 1_320_000_000, 300


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    monkeypatch.setattr(files.os, "fsync", lambda descriptor: None)


def mirrored(tmp_path, runs, size, hours, *, squashes=True):
    """The most that replaced files took of the quota, the longest time between uploads, and the first warning."""
    now, held, dropped, most, sent, warnings = 0, dict.fromkeys(runs, 0), [], 0, [0], []
    quota = Quota(tmp_path / "replaced.json", 50 * GB, lambda: now)
    quota.count_upload(runs[0], 0)
    for now in range(EVERY, hours * 3600, EVERY):
        for run in list(runs):
            if not quota.delay(run):
                quota.count_upload(run, size)
                held[run] += size
                if squashes and quota.should_squash(run):
                    quota.count_squash(run)
                    dropped.append((now, held[run]))
                    held[run] = 0
                runs.append(runs.pop(runs.index(run)))
                sent.append(now)
                warnings.append(quota.projection(run))
        most = max(most, sum(held.values()) + sum(size for at, size in dropped if now - at < FREED_AFTER))
    gap = max(later - earlier for earlier, later in zip(sent, [*sent[1:], now], strict=True))
    return most, gap, next(filter(None, warnings), None)


@pytest.mark.parametrize(("runs", "size"), [("a", CHECKPOINT), ("abcd", CHECKPOINT), ("abcdefgh", CHECKPOINT // 10)])
def test_replaced_checkpoints_stay_within_the_limit_and_uploads_never_stop_for_long(tmp_path, runs, size):
    most, gap, _ = mirrored(tmp_path, list(runs), size, hours=80)
    assert 25 * GB < most <= 50 * GB
    assert gap <= 2 * 3600


def test_the_warning_projects_what_the_quota_would_come_to(tmp_path):
    warning = mirrored(tmp_path, ["a"], CHECKPOINT, hours=1)[2]
    assert all(figure in warning for figure in ("16 GB an hour", "would use 570 GB", "next upload is in 1h03m"))


def test_a_history_that_cannot_be_squashed_is_bounded_too(tmp_path):
    assert mirrored(tmp_path, ["a"], CHECKPOINT, hours=200, squashes=False)[0] <= 50 * GB


def test_small_checkpoints_are_neither_held_back_nor_warned_of(tmp_path):
    assert mirrored(tmp_path, ["a"], 5_000_000, hours=24)[1:] == (EVERY, None)


@pytest.mark.parametrize(("frozen", "own", "said"), [(0, CHECKPOINT, "about 158 GB"), (14 * 10**9, 10**7, None)])
def test_a_campaign_that_will_outgrow_a_free_account_is_told_early(tmp_path, frozen, own, said):
    quota = Quota(tmp_path / "replaced.json", 50 * GB)
    first, second = (quota.forecast({"frozen": frozen, step: own}, runs=60, keep=2) for step in ("1", "2"))
    assert first is None
    assert said in second if said else second is None
