"""A run with every kind of state, which saves so often that many kills land in a write."""

import random

import numpy as np
import torch
from torch import nn

import perdure

X = torch.randn(500, 32)
Y = (X[:, :4].sum(1) > 0).long()


class Noisy:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1) + 0.1 * torch.randn(32), Y[index]


def network():
    return nn.Sequential(nn.Linear(32, 256), nn.LayerNorm(256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 2))


def train(run):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, run.config.get("lr", 0.01), total_steps=601)
    data = (X, Y) if run.config.loader == "tensors" else Noisy()
    batches = perdure.Batches(data, size=16, seed=run.seed, workers=int(run.config.loader == "workers"))
    for step in run.steps(600, model=model, optimizer=optimizer, schedule=schedule, batches=batches):
        x, y = next(batches)
        loss = nn.functional.cross_entropy(model(x + random.random() * np.random.rand()), y)
        loss.backward()
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 50 == 0:
            run.pin("recent")
        run.log(loss=loss)
    return {"loss": loss, "best": run.best().weights["4.bias"], "pinned": run.pinned("recent").weights["4.bias"]}
