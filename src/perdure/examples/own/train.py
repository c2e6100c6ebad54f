"""A template for your own training function: replace the data, the model and the loss."""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn

import perdure


@dataclass(frozen=True)
class Config:
    steps: int = 2_000
    width: int = 128
    lr: float = perdure.steerable(1e-3, min=0.0)


def train(run: perdure.Run[Config]) -> dict[str, float]:
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32, device=run.device)
    labels = torch.tensor(digits.target, device=run.device)
    held_out = torch.arange(len(labels), device=run.device) % 5 == 0

    width = run.config.width
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10)).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = perdure.Batches((images[~held_out], labels[~held_out]), size=64, seed=run.seed)

    def accuracy() -> float:
        model.eval()
        with torch.no_grad():
            hits = model(images[held_out]).argmax(1) == labels[held_out]
        model.train()
        return float(hits.float().mean())

    # Pass every object that changes during training. `perdure verify own.toml` finds any that you missed.
    for step in run.steps(run.config.steps, model=model, optimizer=optimizer, batches=batches):
        optimizer.param_groups[0]["lr"] = run.config.lr * perdure.schedules.cosine(step, run.config.steps)
        x, y = next(batches)
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)
        if step % 100 == 0:
            run.log({"val/accuracy": accuracy()})

    return {"val/accuracy": accuracy()}
