"""A run for several processes, with state that differs between its ranks."""

import os
import random
from dataclasses import dataclass

import torch
from f import Rows
from faults import happen
from torch import nn

import perdure


@dataclass(frozen=True)
class Config:
    steps: int = 30
    lr: float = perdure.steerable(0.01, min=0.0)
    #: Otherwise it draws nothing and keeps no statistics, and so learns the same with any number of processes.
    noisy: bool = True


def train(run: perdure.Run[Config]):
    between = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if run.config.noisy else []
    model = nn.Sequential(nn.Linear(6, 16), *between, nn.ReLU(), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    update = perdure.Updater(optimizer, clip=1.0)
    batches = perdure.Batches(Rows(), size=12, seed=run.seed, drop_last=True)
    own = {"draws": [], "rates": 0.0}

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    for step in run.steps(run.config.steps, model=model, optimizer=optimizer, batches=batches, own=own):
        happen(step if run.rank == 0 else f"{step} on {run.rank}", run)
        optimizer.param_groups[0]["lr"] = run.config.lr
        run.log(loss=update(loss_of, next(batches)).loss)
        own["draws"].append(random.random())
        own["rates"] += run.config.lr
        if step % 10 == 3:
            run.pin("recent")
        if run.pins:
            own["pinned"] = sum(float(weights.sum()) for weights in run.pinned("recent").weights.values())

    mine = own | {"best": run.best().step, "weight": model[0].weight.sum().item(), "rank": os.environ.get("RANK")}
    everyone = [mine] * run.world_size
    if run.world_size > 1:
        torch.distributed.all_gather_object(everyone, mine)
    return {"ranks": everyone}
