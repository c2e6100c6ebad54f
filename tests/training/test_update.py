import math

import pytest
import torch

import perdure
from perdure import schedules


def line():
    weight = torch.nn.Parameter(torch.tensor([[1.0]]))
    return weight, torch.optim.SGD([weight], 0.1), lambda x: (x[:, None] @ weight).float().pow(2).mean()


def test_accumulation_over_unequal_batches_equals_one_batch():
    weight, optimizer, loss_of = line()
    update = perdure.Updater(optimizer)(loss_of, torch.tensor([1.0, 2.0]), torch.tensor([3.0]), weights=[2, 1])
    assert update.loss == pytest.approx(14 / 3)
    assert weight.item() == pytest.approx(1 - 0.1 * 28 / 3, abs=1e-6)
    assert weight.grad is None


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_clipping_sees_the_unscaled_gradient(precision):
    weight, optimizer, loss_of = line()
    update = perdure.Updater(optimizer, precision=precision, clip=0.0625)(loss_of, torch.tensor([0.25]))
    assert update.grad_norm == 0.125
    assert weight.item() == pytest.approx(1 - 0.1 * 0.0625)


def test_autocast_is_really_on():
    weight, optimizer, _ = line()
    seen = []
    perdure.Updater(optimizer, precision="bf16")(lambda x: seen.append(x @ weight) or seen[0].sum(), torch.ones(1, 1))
    assert seen[0].dtype == torch.bfloat16


def test_an_fp16_overflow_skips_the_step_and_the_lower_scale_is_state():
    weight, optimizer, loss_of = line()
    updater, resumed = perdure.Updater(optimizer, precision="fp16"), perdure.Updater(optimizer, precision="fp16")
    updater(loss_of, torch.tensor([8.0]))
    resumed.load_state_dict(updater.state_dict())
    assert (weight.item(), resumed.state_dict()["scale"]) == (1, 2**15)


@pytest.mark.parametrize("x", [math.nan, math.inf, 11.0])
def test_divergence_leaves_the_weights_untouched(x):
    weight, optimizer, loss_of = line()
    with pytest.raises(perdure.Diverged):
        perdure.Updater(optimizer, max_loss=100)(loss_of, torch.tensor([x]))
    assert weight.item() == 1


def test_schedules():
    assert schedules.constant(3, 9) == 1
    assert [schedules.step(step, 6) for step in range(1, 7)] == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert [schedules.cosine(step, 3) for step in (1, 2, 3)] == pytest.approx([1, 0.75, 0.25])
    warm = [schedules.warmup_cosine(step, 5, warmup=2, floor=0.2) for step in range(1, 7)]
    assert warm == pytest.approx([0.5, 1, 1, 0.8, 0.4, 0.2])
    assert schedules.warmup_cosine(1, 5, warmup=0) == 1
