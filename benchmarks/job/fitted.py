"""The jobs of benchmarks/fit.py, with dropout, shuffling, noise, a scheduler and validation.

Lightning trains the 784-128-10 network on 5,000 random images, and the Hugging Face Trainer a GPT-2 of two layers.
"""

import contextlib
import hashlib
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import mnist
import torch
import torch.nn.functional as F

import perdure


class Watch:
    def __init__(self, clock):
        self.clock, self.times, self.rows = getattr(time, clock), [], {}

    def on_step(self):
        self.times.append(self.clock())

    def on_log(self, step, values):
        exact = {name: value for name, value in values.items() if not name.endswith(("_runtime", "_per_second"))}
        self.rows.setdefault(step, {"step": step}).update(exact)


def noisy(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x + 0.1 * torch.randn(784), y


def lightning(watch, epochs):
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mnist.network(dropout=0.1)

        def training_step(self, batch):
            self.log("loss", loss := F.cross_entropy(self.layers(batch[0]), batch[1]))
            return loss

        def on_train_batch_end(self, *arguments):
            watch.on_step()

        def validation_step(self, batch):
            self.log("val_loss", F.cross_entropy(self.layers(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    class Rows(lightning.pytorch.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            watch.on_log(step + 1, metrics)

    lightning.seed_everything(0, verbose=False)
    data = [
        torch.utils.data.TensorDataset(torch.randn(count, 784), torch.randint(10, (count,))) for count in (5000, 128)
    ]
    train = torch.utils.data.DataLoader(data[0], mnist.BATCH, shuffle=True, collate_fn=noisy)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, logger=Rows(), log_every_n_steps=1, **quiet)
    arguments = (model := Net(), train, torch.utils.data.DataLoader(data[1], mnist.BATCH))
    return model, trainer, trainer.fit, arguments


def transformers(watch, epochs):
    import transformers

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            watch.on_step()

        def on_log(self, args, state, control, logs, **keywords):
            watch.on_log(state.global_step, logs)

    def masked(samples):
        tokens = torch.stack([sample["input_ids"] for sample in samples])
        return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.1), "labels": tokens}

    transformers.set_seed(0)
    sizes = {"vocab_size": 100, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [[{"input_ids": each} for each in torch.randint(100, (count, 16))] for count in (200, 16)]
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings = transformers.TrainingArguments(
        "out", num_train_epochs=epochs, eval_strategy="epoch", logging_steps=1, use_cpu=True, **quiet
    )
    trainer = transformers.Trainer(model, settings, masked, *data, callbacks=[Steps()])
    trainer.remove_callback(transformers.PrinterCallback)
    return model, trainer, trainer.train, ()


def train(name, clock, *, plain, epochs=3):
    watch = Watch(clock)
    model, trainer, own_method, arguments = globals()[name](watch, epochs)
    if plain:
        own_method(*arguments)
    else:
        perdure.fit(trainer, *arguments)
    times = watch.times[1:] or [0]
    return {
        "seconds": (times[-1] - times[0]) / max(1, len(times) - 1),
        "steps": len(watch.times),
        "weights": hashlib.md5(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest(),
        "rows": list(watch.rows.values()),
    }


@dataclass
class Config:
    trainer: str
    clock: str
    plain: bool


def timed(run: perdure.Run[Config]):
    return {"seconds": train(run.config.trainer, run.config.clock, plain=run.config.plain)["seconds"]}


def untimed(run):
    with contextlib.chdir(run.folder):
        return {"weights": train(run.config.trainer, "perf_counter", plain=False, epochs=24)["weights"]}


if __name__ == "__main__":
    found = train(sys.argv[1], "perf_counter", plain="plain" in sys.argv, epochs=24)
    Path("result.json").write_text(json.dumps(found))
