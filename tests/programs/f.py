"""F: a small run that uses every source of randomness, for comparing interrupted runs with a straight one."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from faults import happen
from torch import nn

import perdure


@dataclass(frozen=True)
class Config:
    steps: int = 65  # 5 epochs of 13 batches.
    lr: float = perdure.steerable(0.01, min=0.0)
    workers: int = 0
    #: Steps whose gradients add up to one update.
    accumulate: int = 1
    #: Changes nothing but the run's id.
    tag: int = 0


class Rows:
    def __init__(self):
        drawn = torch.randn(100, 6, generator=torch.Generator().manual_seed(1))
        self.x, self.y = drawn, (drawn.sum(1) > 0).long()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        happen("loading")
        noise = random.gauss(0, 0.1) + np.random.normal(0, 0.1) + 0.1 * torch.randn(6)
        return self.x[index] + noise, self.y[index], index


def train(run: perdure.Run[Config]):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=run.config.steps + 1)
    batches = perdure.Batches(Rows(), size=8, seed=run.seed, workers=run.config.workers)
    run.log(parameters=sum(parameter.numel() for parameter in model.parameters()))
    happen("setup", run)

    for step in run.steps(run.config.steps, model=model, optimizer=optimizer, schedule=schedule, batches=batches):
        x, y, indices = next(batches)
        x = x * random.uniform(0.9, 1.1) + np.random.normal(0, 0.01)
        loss = nn.functional.cross_entropy(model(x), y) * run.config.lr * 100
        loss.register_hook(lambda gradient, step=step: happen(step, run))  # Faults strike during backward.
        loss.backward()
        if step % run.config.accumulate == 0 or step == run.config.steps:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        run.log(loss=loss, order=sum(int(index) * 101**place for place, index in enumerate(indices)))

    happen("after", run)
    run.log(weight=model[0].weight.sum())
    return {"loss": loss, "step": step}
