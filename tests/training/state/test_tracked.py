"""State is restored in place, so that a second set-up goes on exactly as the first would have."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import perdure
from perdure.training.state.digest import state_digest
from perdure.training.state.tracked import TrackedState


def resumed(set_up, advance, before=3, after=4):
    """The objects of a straight and of a resumed run, once their digests are known to agree."""
    straight, second = set_up(), set_up()
    tracked, tracked_second = TrackedState(straight), TrackedState(second)
    for step in range(before):
        advance(step, **straight)
    tracked_second.restore(tracked.capture())
    for objects in (straight, second):
        for step in range(before, before + after):
            advance(step, **objects)
    assert state_digest(tracked.capture()) == state_digest(tracked_second.capture())
    return straight, second


OPTIMIZERS = {
    "fused adam": lambda p: torch.optim.Adam(p, fused=True),
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}
SCHEDULES = {
    "multi-step": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "sequential": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [2]),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_and_schedulers(optimizer, schedule):
    def set_up():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
        built = OPTIMIZERS[optimizer](model.parameters())
        return {"model": model, "optimizer": built, "scheduler": SCHEDULES[schedule](built)}

    def advance(step, model, optimizer, scheduler):
        model(torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(step))).pow(3).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step(1.0) if schedule == "plateau" else scheduler.step()

    straight, second = resumed(set_up, advance)
    torch.testing.assert_close(second["model"].state_dict(), straight["model"].state_dict(), rtol=0, atol=0)


def test_generators():
    def set_up():
        return {
            "kinds": [
                random.Random(1),
                np.random.default_rng(1),
                np.random.RandomState(1),
                torch.Generator().manual_seed(1),
            ],
            "drawn": [],
        }

    def advance(step, kinds, drawn):
        python, modern, legacy, of_torch = kinds
        drawn += [python.gauss(), modern.random(), modern.spawn(1)[0].random(), legacy.normal()]
        drawn.append(torch.rand(1, generator=of_torch).item())

    straight, second = resumed(set_up, advance)
    assert second["drawn"] == straight["drawn"]
    assert len(set(second["drawn"])) == 35


def test_modes_frozen_parameters_tied_weights_and_gradients():
    def set_up():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout())
        model[2].weight = model[1].weight
        return {"model": model}

    def advance(step, model):
        if step == 0:
            model[3].eval()
            model[1].bias.requires_grad_(False)
        model(torch.tensor([step % 4])).sum().backward()

    straight, second = resumed(set_up, advance)
    model = second["model"]
    assert (model[3].training, model[1].bias.grad, model[2].weight is model[1].weight) == (False, None, True)
    assert torch.equal(model[1].weight.grad, straight["model"][1].weight.grad)


def test_objects_keep_their_identity_when_the_loop_moves_them():
    def set_up():
        shared = torch.zeros(1)
        weights = [torch.ones(1, requires_grad=True), torch.full((1,), 2.0, requires_grad=True)]
        box = {"before": shared, "now": shared, "seen": defaultdict(lambda: 7), "recent": deque(maxlen=2), "gone": 0}
        return {"weights": weights, "optimizer": torch.optim.SGD(weights, 0.1), "box": box, "array": np.zeros(2)}

    def advance(step, weights, optimizer, box, array):
        weights.reverse()
        (weights[0] ** 2).sum().backward()
        optimizer.step()
        box["before"], box["now"] = box["now"], box["now"] + box["before"] + 1
        box["seen"][step] += 1
        box["recent"].append(step)
        box.pop("gone", None)
        array += step

    straight, second = resumed(set_up, advance)
    assert second["weights"] == straight["weights"]
    assert second["box"] == straight["box"]
    assert second["array"].tolist() == [21, 21]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (0, "Keep it in a dict"),
        (torch.utils.data.DataLoader([1]), "Use perdure.Stream"),
        ({"train": torch.utils.data.DataLoader([1])}, '"thing/train" is a DataLoader'),
        (nn.LazyLinear(1), "Call the model once"),
        (iter([1]), '"thing" is a list_iterator'),
    ],
)
def test_refusals(value, said):
    with pytest.raises(perdure.BadInput, match=said):
        TrackedState({"thing": value}).capture()


def test_a_checkpoint_that_no_longer_fits_the_code_is_refused():
    saved = TrackedState({"model": nn.Linear(2, 2)}).capture()
    with pytest.raises(perdure.BadInput, match=r"contains model, but run\.steps was given model, extra"):
        TrackedState({"model": nn.Linear(2, 2), "extra": []}).restore(saved)
    with pytest.raises(perdure.BadInput, match=r'"model" cannot load it.*size mismatch'):
        TrackedState({"model": nn.Linear(2, 3)}).restore(saved)
