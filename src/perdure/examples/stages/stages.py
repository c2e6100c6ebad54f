"""Pre-training on scikit-learn's digits with an optional cooldown, and a new head for another task."""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import perdure


@dataclass(frozen=True)
class Config:
    steps: int = 200
    lr: float = 0.01
    #: The learning rate falls to zero over this many final steps.
    cooldown: int = 0


def digits() -> tuple[TensorDataset, torch.Tensor, torch.Tensor]:
    """The training set, and the images and labels for validation."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, held_out = images.float() / 16, torch.arange(len(labels)) % 4 == 0
    return TensorDataset(images[~held_out], labels[~held_out]), images[held_out], labels[held_out]


def network() -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def train(run: perdure.Run[Config]) -> None:
    config, model = run.config, network()
    data, val_images, val_labels = digits()
    optimizer = torch.optim.AdamW(model.parameters())
    batches = perdure.Batches(data, size=16, seed=run.seed)

    for step in run.steps(config.steps, model=model, optimizer=optimizer, batches=batches):
        # A fork restores the optimizer, so set the learning rate from the config in every step.
        share = min(1, (config.steps - step + 1) / config.cooldown) if config.cooldown else 1
        optimizer.param_groups[0]["lr"] = config.lr * share
        images, labels = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if step % 50 == 0:
            with torch.no_grad():
                run.log({"val/loss": nn.functional.cross_entropy(model(val_images), val_labels)})


def tune(run: perdure.Run[Config]) -> None:
    """Fine-tune the pre-trained network to tell odd digits from even ones. Only a new last layer is trained."""
    assert run.parent is not None
    body, head = network(), nn.Linear(64, 2)
    body.load_state_dict(run.parent.weights())
    model = nn.Sequential(body[:-1].requires_grad_(False), head)
    data, val_images, val_labels = digits()
    optimizer = torch.optim.AdamW(head.parameters(), run.config.lr)
    batches = perdure.Batches(data, size=16, seed=run.seed)

    for step in run.steps(run.config.steps, model=model, optimizer=optimizer, batches=batches):
        images, labels = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels % 2).backward()
        optimizer.step()
        if step % 50 == 0:
            with torch.no_grad():
                run.log({"parity/accuracy": (model(val_images).argmax(1) == val_labels % 2).float().mean()})
