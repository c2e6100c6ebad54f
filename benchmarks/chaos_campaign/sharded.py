"""A model that FSDP2 shards over the run's ranks, each of which writes its own part of a checkpoint."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train import Noisy, network

import perdure


def train(run):
    model, mesh = network(), init_device_mesh("cpu", (run.world_size,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    update, batches = perdure.Updater(optimizer, clip=1.0), perdure.Batches(Noisy(), size=16, seed=run.seed)
    for _ in run.steps(600, model=model, optimizer=optimizer, update=update, batches=batches):
        run.log(loss=update(lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]), next(batches)).loss)
