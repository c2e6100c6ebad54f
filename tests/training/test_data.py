import gc
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import perdure

counts, sizes, seeds = st.integers(1, 40), st.integers(1, 12), st.integers(0, 2**64)


def take(batches, count):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


class Noisy:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


@given(counts, sizes, seeds, st.booleans())
def test_an_epoch_holds_each_sample_once(count, size, seed, drop_last):
    drop_last = drop_last and size <= count
    batches = perdure.Batches(torch.arange(count), size, seed, drop_last=drop_last)
    for epoch in range(3):
        assert batches.epoch == epoch
        seen = [batch.tolist() for batch in batches.rest_of_epoch()]
        short = [count % size] if count % size and not drop_last else []
        assert [len(batch) for batch in seen] == [size] * (count // size) + short
        assert len(seen) == batches.per_epoch
        assert len({sample for batch in seen for sample in batch}) == sum(map(len, seen))


@given(counts, seeds, st.lists(sizes, min_size=1, max_size=30))
def test_the_stream_of_samples_does_not_depend_on_the_sizes(count, seed, changing):
    batches, stream = perdure.Batches(torch.arange(count), 1, seed), []
    for batches.size in changing:
        stream += next(batches).tolist()
    assert [[sample] for sample in stream] == take(perdure.Batches(torch.arange(count), 1, seed), len(stream))


@given(counts, sizes, seeds, st.integers(0, 30), st.booleans(), st.booleans())
def test_a_resume_goes_on_where_it_left_off(count, size, seed, passed, drop_last, tensors):
    data, drop_last = torch.arange(count) if tensors else Noisy(count), drop_last and size <= count
    straight, resumed = (perdure.Batches(data, size, seed, drop_last=drop_last) for _ in range(2))
    take(straight, passed)
    resumed.load_state_dict(straight.state_dict())
    assert take(resumed, 10) == take(straight, 10)


@settings(max_examples=6)
@given(counts, seeds, st.integers(1, 2), st.lists(sizes, min_size=2, max_size=3))
def test_workers_change_no_batch(count, seed, workers, changing):
    alone, helped = (perdure.Batches(Noisy(count), 1, seed, workers=number) for number in (0, workers))
    for size in changing:
        alone.size = helped.size = size
        assert take(helped, 7) == take(alone, 7)


def test_workers_leave_without_being_terminated_when_their_batches_are_collected_in_a_cycle(monkeypatch):
    terminated, terminate = [], multiprocessing.process.BaseProcess.terminate
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", lambda p: terminated.append(terminate(p)))
    batches, others = perdure.Batches(Noisy(9), 2, 0, workers=1), set(multiprocessing.active_children())
    batches.cycle = next(batches), batches
    (worker,) = set(multiprocessing.active_children()) - others
    del batches
    gc.collect()
    assert (worker.is_alive(), terminated) == (False, [])


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_global_generators_alone(workers):
    def draws(load):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(3)
        load()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: take(perdure.Batches(Noisy(9), 2, 0, workers=workers), 3)) == draws(lambda: None)


def test_order_and_noise_differ_by_epoch_and_by_seed():
    epochs = [epoch for seed in (0, 1, 2**32) for epoch in take(perdure.Batches(Noisy(30), 30, seed), 2)]
    assert len({tuple(sample[0] for sample in epoch) for epoch in epochs}) == 6
    noise = [value for epoch in epochs for sample in epoch for value in sample[1:]]
    assert len(set(noise)) == len(noise)


def test_a_size_from_set_up_wins_and_a_size_from_the_loop_is_restored():
    first, second = perdure.Batches(torch.arange(99), 4, 0), perdure.Batches(torch.arange(99), 8, 0)
    second.load_state_dict(first.state_dict())
    assert second.size == 8
    first.size = 5
    second.load_state_dict(first.state_dict())
    assert second.size == 5


def test_every_form_of_data_gives_the_same_rows():
    x, y = torch.arange(10.0), np.arange(10)
    expected = next(perdure.Batches(x, 4, 5)).tolist()
    assert [column.tolist() for column in next(perdure.Batches((x, y), 4, 5))] == [expected, expected]
    assert next(perdure.Batches({"y": y}, 4, 5))["y"].tolist() == expected
    assert next(perdure.Batches(torch.utils.data.TensorDataset(x), 4, 5))[0].tolist() == expected
    assert next(perdure.Batches(list(range(10)), 4, 5, collate=list)) == expected
    assert next(perdure.Batches(x, 4, 5, shuffle=False)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "options", "said"),
    [
        ((torch.zeros(3), torch.zeros(4)), {}, r"lengths are \[3, 4\]"),
        ((torch.zeros(3), [1, 2, 3]), {}, "mixed with other things"),
        ([torch.zeros(9), torch.zeros(9)], {}, "Pass inputs and labels as a tuple"),
        (torch.zeros(0), {}, "no samples"),
        (torch.zeros(3), {"size": 0}, "size to be an integer of at least 1"),
        (torch.zeros(3), {"size": 4, "drop_last": True}, "too few for one batch"),
        (iter([1]), {}, "__len__ and __getitem__"),
        (torch.utils.data.DataLoader([1]), {}, "Use perdure.Stream"),
    ],
)
def test_refusals(data, options, said):
    with pytest.raises(perdure.BadInput, match=said):
        perdure.Batches(data, **{"size": 2, "seed": 0} | options)


def test_data_of_another_length_is_refused_on_resume():
    with pytest.raises(perdure.BadInput, match="had 3 samples, and now has 4"):
        perdure.Batches(torch.zeros(4), 1, 0).load_state_dict(perdure.Batches(torch.zeros(3), 1, 0).state_dict())


@given(counts, st.integers(1, 4), st.integers(2, 4), seeds, st.booleans())
def test_the_ranks_shares_make_up_the_batch_that_one_process_gets(count, each, ranks, seed, tensors):
    data, shares = torch.arange(count) if tensors else Noisy(count), []
    for rank in range(ranks):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("perdure.training.data.place", lambda rank=rank: (rank, ranks))
            shares.append(take(perdure.Batches(data, each * ranks, seed), 8))
            whole = take(perdure.Batches(data, each * ranks, seed, shard=False), 8)
            with pytest.raises(perdure.BadInput, match="split equally"):
                perdure.Batches(data, each * ranks + 1, seed)
    for batch, *parts in zip(whole, *shares, strict=True):
        assert {len(part) for part in parts} == {-(-len(batch) // ranks)}
        assert list(itertools.chain(*parts))[: len(batch)] == batch
