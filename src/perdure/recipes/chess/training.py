"""The training loop."""

import contextlib
import functools
import time

import psutil
import torch
from torch import Tensor

import perdure
from perdure.recipes.chess.config import Config
from perdure.recipes.chess.data import Batch, Feed
from perdure.recipes.chess.loss import head_loss
from perdure.recipes.chess.model import Decoder
from perdure.recipes.chess.validation import Validation, validate
from perdure.recipes.muon import make_optimizer
from perdure.recipes.weights import load_weights

BETAS = 0.9, 0.95


def train(run: perdure.Run[Config]) -> dict[str, float]:
    """Train a model to predict chess moves. In a campaign file: `train = "perdure.recipes.chess:train"`.

    - `run`: the run, which Perdure passes in.

    Returns the validation metrics of the last step, such as `val/loss` and `val/legal`.
    """
    config = run.config
    if config.batch_size < run.world_size:
        raise perdure.BadInput(f"batch_size must be at least {run.world_size}, so that each process gets a game.")
    model = Decoder(config.shape())
    if config.start_from is not None:
        load_weights(model, config.start_from)
    model.to(run.device)
    if config.compile:
        # In place, so the weights keep their names. Shapes are static, or the kernels would depend on which batches
        # an attempt had seen, and a resume would not be exact.
        model.compile(dynamic=False)
    optimizer = make_optimizer(config.optimizer, model, model.blocks.parameters(), BETAS)
    update = perdure.Updater(optimizer, precision=config.precision)
    shape = config.batch_size, config.accumulate, config.generator_threads
    feed = Feed(config.generator(), run.seed, *shape, run.rank, run.world_size)
    run.log(parameters=sum(parameter.numel() for parameter in model.parameters()))

    def loss_of(batch: Batch) -> Tensor:
        vectors = model.vectors(batch.sequences, batch.positions)
        return head_loss(vectors, model.head.matrix(), model.head.rows(batch.targets), hits if logged else None)

    def logits_of(batch: Batch) -> Tensor:
        return model.head.forward(model.vectors(batch.sequences, batch.positions))

    @functools.lru_cache(1)
    def validated(step: int) -> Validation:
        return validate(logits_of, config.generator(), config.validation_seed, config.validation_games)

    with contextlib.closing(feed):
        for step in run.steps(config.steps, model=model, optimizer=optimizer, update=update, feed=feed):
            config, began = run.config, time.perf_counter()
            rate = config.lr * perdure.schedules.warmup_cosine(
                step, config.steps, warmup=config.warmup_steps, floor=config.lr_floor
            )
            optimizer.param_groups[0].update(lr=rate, weight_decay=config.weight_decay)
            update.clip = config.clip
            logged = step % config.log_every == 0 or step == config.steps
            hits: list[Tensor] = []

            batches = next(feed)
            sizes = [len(batch.targets) for batch in batches]
            done = update(loss_of, *batches, weights=sizes)

            if logged:
                counts = torch.stack([sum(hits[1:], hits[0]), hits[0].new_tensor(sum(sizes))])
                if run.world_size > 1:
                    torch.distributed.all_reduce(counts)
                run.log(loss=done.loss, accuracy=counts[0] / counts[1], lr=rate, grad_norm=done.grad_norm)
                run.log(games=feed.games)
                speed = config.batch_size * config.accumulate / (time.perf_counter() - began)
                run.log_system(games_per_second=speed, memory_mb=_memory(run.device) / 1e6)
            if run.rank == 0 and (step % config.validate_every == 0 or step == config.steps):
                run.log(validated(step).metrics)

    if run.rank > 0:
        return {}
    metrics, shares = validated(step)
    line = {"top prediction": {"x": range(len(shares)), "y": shares}}
    perdure.save_figure(run.folder, "Legal predictions through a game", lines=line, x="moves so far", y="legal share")
    return metrics


def _memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
