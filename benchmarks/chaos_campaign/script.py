"""A plain script, whose state Perdure must find: a loader in mid-epoch, a replay buffer and plain variables."""

import collections
import random

import numpy as np
import torch
from torch import nn

import perdure

random.seed(0), np.random.seed(0), torch.manual_seed(0)

from train import Noisy, network  # noqa: E402

model = network()
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3000)
batches = perdure.Stream(torch.utils.data.DataLoader(Noisy(), batch_size=16, shuffle=True))
recent, average = collections.deque(maxlen=8), 0.0

for _ in perdure.loop(range(3000)):
    recent.append(next(batches))
    x, y = random.choice(recent)
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    average = 0.9 * average + 0.1 * loss.item()
    perdure.log(loss=loss, average=average)
