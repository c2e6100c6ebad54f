import contextlib
import gc
import itertools
import multiprocessing
import random
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from programs import sources
from programs.sources import IN_THIS_PROCESS, LOADED, WITH_WORKERS, Buffered, Noisy, Plain, Resumable, noise
from torch.utils.data import DataLoader

import perdure
from harness import PROGRAMS
from perdure.training.rng import GlobalGenerators, seed_globals
from perdure.training.state.codec import decode, encode
from perdure.training.state.digest import state_digest
from perdure.training.state.tracked import TrackedState
from perdure.training.stream import draws, progress, snapshots

pytestmark = pytest.mark.filterwarnings("error:.*source of this Stream", "ignore:.*set_vital")


def listed(batch):
    if isinstance(batch, dict):
        return {key: listed(value) for key, value in batch.items()}
    return [listed(item) for item in batch] if isinstance(batch, list) else np.asarray(batch).tolist()


def step(batch):
    """As dropout does, it draws between the batches; here across the generators' blocks too."""
    torch.rand(700), np.random.rand(400), random.getrandbits(30_000)
    return listed(batch), noise()


def plain(make, count, work=step):
    seed_globals(0)
    return [work(batch) for batch in itertools.islice(sources.again_and_again(make()), count)]


class Training:
    """Set-up and a loop, whose checkpoints go through the codec."""

    def __init__(self, make, checkpoint=None, work=step):
        seed_globals(0)
        self.source, self.work = make(), work
        self.stream = perdure.Stream(self.source)
        if checkpoint is not None:
            state = decode(checkpoint)
            self.stream.load_state_dict(state["stream"])
            GlobalGenerators().load_state_dict(state["generators"])

    def steps(self):
        while True:
            sources.set_epoch(self.source, self.stream.epoch)
            yield from map(self.work, self.stream.rest_of_epoch())

    def take(self, count):
        return list(itertools.islice(self.steps(), count))

    def checkpoint(self):
        return encode({"stream": self.stream.state_dict(), "generators": GlobalGenerators().state_dict()})


def check_resumes(make, count, places, work=step):
    expected, straight = plain(make, count, work), Training(make, work=work)
    checkpoints, seen = {0: straight.checkpoint()}, []
    for done, result in enumerate(itertools.islice(straight.steps(), count), 1):
        seen.append(result)
        if done in places or done == count:
            checkpoints[done] = straight.checkpoint()
    assert seen == expected
    for done in places:
        resumed = Training(make, checkpoints[done], work)
        assert state_digest(resumed.checkpoint()) == state_digest(checkpoints[done])
        assert resumed.take(count - done) == expected[done:], done
        assert state_digest(resumed.checkpoint()) == state_digest(checkpoints[count]), done


@pytest.mark.parametrize("name", IN_THIS_PROCESS)
def test_it_gives_the_plain_loops_batches_and_resumes_anywhere_in_an_epoch(name):
    check_resumes(IN_THIS_PROCESS[name], 14, (0, 1, 4, 5, 6, 7, 10, 12))


@pytest.mark.parametrize("name", WITH_WORKERS)
def test_it_does_so_with_workers(name):
    check_resumes(WITH_WORKERS[name], 13, (6, 9))


@pytest.mark.parametrize("name", ["own sampler", "iterable in a loader", "persistent workers", "stateful"])
def test_next_goes_on_over_epochs_and_a_used_stream_can_go_back(name):
    make = (IN_THIS_PROCESS | WITH_WORKERS)[name]
    expected, stream = plain(make, 14), Training(make).stream
    assert [step(next(stream)) for _ in range(3)] == expected[:3]
    state, generators = stream.state_dict(), GlobalGenerators().state_dict()
    for _ in range(2):
        assert [step(next(stream)) for _ in range(11)] == expected[3:]
        stream.load_state_dict(state)
        GlobalGenerators().load_state_dict(generators)


@pytest.mark.parametrize("name", ["shuffled", "iterable in a loader", "resumable"])
def test_an_epoch_can_be_a_step(name):
    seed_globals(0)
    source, checkpoint = IN_THIS_PROCESS[name](), None
    expected = [([step(batch) for batch in source], noise()) for _ in range(3)]
    for epoch in range(3):
        training = Training(IN_THIS_PROCESS[name], checkpoint)
        assert training.stream.epoch == epoch
        assert ([step(batch) for batch in training.stream.rest_of_epoch()], noise()) == expected[epoch]
        checkpoint = training.checkpoint()


def test_an_epoch_is_complete_with_its_last_batch_if_the_length_is_known():
    for source, epochs in ([1, 2], [0, 1, 1, 2, 2]), (Resumable(2), [0, 0, 1, 1, 2]):
        stream = perdure.Stream(source)
        assert [stream.epoch for _ in itertools.islice(stream, 5)] == epochs
    stream = perdure.Stream([1, 2])
    assert [next(stream), *stream.rest_of_epoch(), next(stream), next(stream), *stream.rest_of_epoch()] == [1, 2] * 3


@pytest.mark.parametrize("make", [sources.SharedEpoch, lambda: sources.streaming(5), IN_THIS_PROCESS["distributed"]])
def test_set_epoch_is_called_before_each_epoch(make):
    def made():
        seed_globals(0)
        source = make()
        return perdure.Stream(source, set_epoch=lambda epoch: sources.set_epoch(source, epoch))

    expected, first = plain(make, 17), made()
    assert [step(next(first)) for _ in range(7)] == expected[:7]
    state, generators, resumed = first.state_dict(), GlobalGenerators().state_dict(), made()
    resumed.load_state_dict(state)
    GlobalGenerators().load_state_dict(generators)
    assert [step(next(resumed)) for _ in range(10)] == expected[7:]


def test_it_says_when_a_call_of_set_epoch_would_be_late_and_when_a_resume_would_be_slow(capsys):
    for source, said in (sources.SharedEpoch(), "set_epoch=dataset"), (sources.Slices(), "all earlier epochs"):
        list(itertools.islice(perdure.Stream(source), 12))
        assert capsys.readouterr().err.count(said) == 1


def test_a_file_that_is_read_on_in_the_next_epoch_is_read_again(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{number}\n" for number in range(20)))
    with contextlib.ExitStack() as files:

        def make():
            source = sources.Slices()
            source.items = files.enter_context(open(tmp_path / "lines"))
            return source

        check_resumes(make, 12, (5, 7, 10))


def loaded_by_a_resume(make, done):
    first = Training(make)
    first.take(done)
    resumed = Training(make, first.checkpoint())
    LOADED.clear()
    resumed.take(1)
    return len(LOADED)


def test_by_indices_it_loads_the_epochs_first_batch_and_no_other():
    assert loaded_by_a_resume(lambda: DataLoader(Noisy(100), 2, shuffle=True), 90) == 2 + 2


@pytest.mark.parametrize(
    ("make", "skips"),
    [
        (lambda: Resumable(60), True),
        (lambda: sources.stateful(Resumable(60), 1), True),
        (lambda: DataLoader(sources.streaming(60, shuffled=False), 1), True),
        (lambda: sources.streaming(60), False),
        (lambda: sources.Forgetful(60), False),
    ],
)
def test_it_skips_by_the_sources_own_state_only_if_that_is_whole(make, skips, monkeypatch):
    monkeypatch.setattr("perdure.training.stream.epoch.BOOKMARK_EVERY", 8)
    monkeypatch.setattr("perdure.training.stream.epoch.BOOKMARK_BYTES", 10**6)
    check_resumes(make, 85, (16, 45, 60, 80))
    assert (loaded_by_a_resume(make, 45) < 20) == skips


def test_the_loop_may_seed_torch_again():
    def work(batch):
        torch.manual_seed(int(batch[0, 0]) % 2)
        return step(batch)

    check_resumes(IN_THIS_PROCESS["iterable in a loader"], 9, (4, 8), work)


class Failing(Noisy):
    def __getitem__(self, index):
        if index == 2:
            raise OSError("damaged")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_may_go_on_after_a_batch_that_failed(workers):
    first = Training(make := lambda: DataLoader(Failing(), num_workers=workers))
    first.take(2)
    with pytest.raises(OSError, match="damaged"):
        first.take(1)
    checkpoint, expected = first.checkpoint(), first.take(2)
    assert Training(make, checkpoint).take(2) == expected


def unseeded_split():
    return DataLoader(torch.utils.data.Subset(Plain(999), random.SystemRandom().sample(range(999), 90)), 9)


def reseeding(batch):
    random.seed(1)


@pytest.mark.parametrize(
    ("first", "second", "work"),
    [
        (sources.Unseeded, sources.Unseeded, step),
        (unseeded_split, unseeded_split, step),
        (lambda: range(9), lambda: range(2), step),
        (lambda: DataLoader(Plain(), 2), lambda: DataLoader(Plain(), 3), step),
        (Buffered, Buffered, reseeding),
    ],
)
def test_other_batches_on_replay_are_an_error(first, second, work, monkeypatch):
    monkeypatch.setattr(draws, "MAX_BLOCKS", 64)
    training = Training(first, work=work)
    training.take(4)
    resumed = Training(second, training.checkpoint())
    for _ in range(2):
        with pytest.raises(perdure.BadInput, match="returned different batches"):
            next(resumed.stream)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (3, "not a int"),
        ([], "has no batches"),
        (DataLoader([1], 2, drop_last=True), "drop_last"),
        (iter([1, 2]), "used up after one epoch"),
        (DataLoader([1], num_workers=2, in_order=False), "Remove in_order=False"),
    ],
)
def test_refusals(source, said):
    with pytest.raises(perdure.BadInput, match=said):
        list(itertools.islice(perdure.Stream(source), 3))


def test_state_that_only_a_state_dict_shows_is_missed_after_a_restore():
    def make():
        source, begun = sources.Resumable(2), []
        source.state_dict = lambda: {"epochs": len(begun)}
        return {"batches": perdure.Stream(source, set_epoch=begun.append)}

    first = make()
    list(first["batches"].rest_of_epoch())
    assert TrackedState(make()).restore(TrackedState(first).capture()) == ["batches/own/"]


def test_a_change_that_cannot_be_saved_is_reported_and_a_file_that_is_opened_late_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_BYTES", 20_000)
    dataset = Plain()
    dataset.rows, dataset.transform = [[index] for index in range(999)], abs
    stream = perdure.Stream(DataLoader(dataset))
    np.save(tmp_path / "rows.npy", np.arange(9))
    dataset.file = np.load(tmp_path / "rows.npy", "r")
    stream.state_dict()
    for name, change in {
        "transform": lambda: setattr(dataset, "transform", lambda x: x),
        "augment": lambda: setattr(dataset, "augment", SimpleNamespace(crop=lambda x: x, rng=random.Random(0))),
        "cache": lambda: setattr(dataset, "cache", np.zeros(9999)),
        "rows": lambda: [row.append(0) for row in dataset.rows],
    }.items():
        change()
        with pytest.warns(UserWarning, match=f'"dataset.{name}" in the source .* would not restore it'):
            stream.state_dict()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_reading_again_shows_its_progress_and_draws_nothing_for_that(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    check_resumes(Buffered, 9, (6,), listed)
    assert "Reading batches again" in capsys.readouterr().err


def test_workers_outlast_a_signal_to_the_job_and_leave_when_their_stream_is_collected(monkeypatch):
    terminated, terminate = [], multiprocessing.process.BaseProcess.terminate
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", lambda p: terminated.append(terminate(p)))
    stream, others = perdure.Stream(DataLoader(Plain(), num_workers=1)), set(multiprocessing.active_children())
    stream.cycle = next(stream), stream
    (worker,) = set(multiprocessing.active_children()) - others
    subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"], check=True)
    assert [int(next(stream)[0, 0]) for _ in range(9)] == list(range(1, 10))
    del stream
    gc.collect()
    assert (worker.is_alive(), terminated) == (False, [])


def campaign(project, names, found, kills):
    for name in ("streamed.py", "sources.py"):
        shutil.copy(PROGRAMS / name, project.root)
    top = f'train = "streamed.py:train"\ngrid.source = {names}\ngrid.found = {found}\n[checkpoints]\nevery = 1'
    project.configured(top, {"kills": kills}).run()
    return project.runs()


def test_runs_that_are_killed_end_with_the_plain_loops_weights(project, no_alarm, monkeypatch):
    names = ["persistent workers", "iterable in a loader", "own noise"]
    runs = campaign(project, names, "[false, true]", [7, 14])
    monkeypatch.setitem(sys.modules, "sources", sources)
    plain_weights = runpy.run_path(PROGRAMS / "streamed.py")["plain"]
    assert len(runs) == 6
    for run in runs:
        seed_globals(run.seed)
        assert (run.state, run.attempts) == ("done", 3)
        torch.testing.assert_close(run.weights(), plain_weights(run.config["source"]), rtol=0, atol=0)


def test_a_run_is_told_of_other_batches_and_of_state_outside_the_source(project):
    said = {
        run.config["source"]: " ".join(run.warnings) for run in campaign(project, list(sources.INEXACT), "[false]", [4])
    }
    assert 'the source of "batches" returned different batches' in said["unseeded"]
    assert "COUNT" in said["counting"]
