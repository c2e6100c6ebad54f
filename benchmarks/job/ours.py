"""The job under Perdure."""

import time

import torch
from mnist import BATCH, digits, learn, network

import perdure


def train(run):
    model, batches = network(run.config.get("dropout", 0)), perdure.Batches(digits(), BATCH, run.seed)
    optimizer = torch.optim.Adam(model.parameters())
    for step in run.steps(run.config.steps, model=model, optimizer=optimizer, batches=batches, ignore=["began"]):
        if step == 1:
            began = time.perf_counter()
        run.log(loss=learn(model, optimizer, *next(batches)))
        ended = time.perf_counter()
    return {"seconds": ended - began} if run.config.get("timed") else {}
