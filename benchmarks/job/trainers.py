"""The job under Lightning and Accelerate, each saving and resuming as its documentation says."""

import json
import logging
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from mnist import BATCH, digits, network
from torch.utils.data import DataLoader, TensorDataset

SAVE_EVERY = 50


def loader():
    return DataLoader(TensorDataset(*digits()), BATCH, shuffle=True)


def lightning(steps, folder=None, note=lambda step: None):
    """The weights, and the seconds from the first step to the last. With a folder it saves there, and has dropout."""
    import lightning as L

    logging.getLogger("lightning").setLevel(logging.ERROR)
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    times = []

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network(0.1 if folder else 0)

        def training_step(self, batch, index):
            times.append(time.perf_counter())
            note(self.global_step + 1)
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    L.seed_everything(0, verbose=False)
    saving = (
        [L.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=SAVE_EVERY, save_last=True)] if folder else []
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        max_steps=steps, callbacks=saving, enable_checkpointing=bool(folder), deterministic=True, **quiet
    )
    trainer.fit(module := Module(), loader(), ckpt_path="last" if folder else None)
    return module.model.state_dict(), time.perf_counter() - times[0]


def accelerate(steps, folder=None, note=lambda step: None):
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration, set_seed

    set_seed(0)
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    model = network(0.1 if folder else 0)
    model, optimizer, data = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader())
    step = max((int(path.name) for path in Path(folder).glob("[0-9]*")), default=0) if folder else 0
    if step:
        accelerator.load_state(f"{folder}/{step}")
    began = time.perf_counter()
    while step < steps:
        epoch, within = divmod(step, len(data))
        data.set_epoch(epoch)
        for x, y in accelerator.skip_first_batches(data, within) if within else data:
            note(step := step + 1)
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            if folder and step % SAVE_EVERY == 0:
                accelerator.save_state(f"{folder}/partial")
                os.rename(f"{folder}/partial", f"{folder}/{step}")
            if step == steps:
                break
    return model.state_dict(), time.perf_counter() - began


if __name__ == "__main__":
    name, steps, folder, fatal = json.loads(sys.argv[1])
    weights = globals()[name](steps, folder, lambda step: step == fatal and os.kill(os.getpid(), 9))[0]
    torch.save(weights, f"{folder}/weights")
