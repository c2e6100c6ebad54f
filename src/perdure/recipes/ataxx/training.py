"""The training loop: a warm-up, and then iterations of self-play, with a tournament after every few."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import perdure
from perdure.recipes.ataxx.config import Config
from perdure.recipes.ataxx.network import Network
from perdure.recipes.ataxx.onnx_files import failed_exports, write_onnx
from perdure.recipes.ataxx.plan import StepPlan
from perdure.recipes.ataxx.practice import Practice
from perdure.recipes.ataxx.replay import Batch, Positions
from perdure.recipes.ataxx.roster import LEARNER, Roster, seat_learner, seat_teachers
from perdure.recipes.ataxx.tournaments import CHAMPION, UNTRAINED, Tournaments
from perdure.recipes.kernels import key_of
from perdure.recipes.muon import make_optimizer
from perdure.recipes.weights import load_weights


def train(run: perdure.Run[Config]) -> dict[str, Any]:
    """Train an Ataxx network by self-play. In a campaign file: `train = "perdure.recipes.ataxx:train"`.

    - `run`: the run, which Perdure passes in.

    Returns `score`, the names of the `best` and `champion` networks, and the ratings as `league`. A run that stops
    before its first tournament has none of these. If an ONNX export failed, `failed_exports` lists the files.
    """
    config, share = run.config, slice(run.rank, None, run.world_size)
    if config.batch_size < run.world_size:
        raise perdure.BadInput(f"batch_size must be at least {run.world_size}, so that each process gets a position.")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    model = Network(config.shape()).to(run.device)
    if config.start_from is not None:
        load_weights(model, config.start_from)
    # Only for the updates: the search's batches change size at every call.
    forward: Callable[[Tensor, float], tuple[Tensor, Tensor]] = (
        torch.compile(model, dynamic=False) if config.compile else model
    )
    optimizer = make_optimizer(config.optimizer, model, model.hidden_parameters())
    update = perdure.Updater(optimizer, precision=config.precision)
    plan, practice, players = StepPlan(config), Practice(config, run.seed), Roster(run, model)
    tournaments = Tournaments(run, plan, players, model, optimizer)
    run.log(parameters=sum(parameter.numel() for parameter in model.parameters()))

    def loss_of(batch: Batch) -> Tensor:
        policy, value = batch.losses(*forward(batch.planes, run.config.dropout))
        return policy + run.config.value_weight * value

    state = {"model": model, "optimizer": optimizer, "update": update, "practice": practice, **tournaments.state}
    # A search keeps the memory of its trees, but builds them from scratch at each call.
    for step in run.steps(plan.steps, snapshot=("optimizer",), ignore="players.learner", **state):
        config, span, began, nodes = run.config, plan.at(step), time.perf_counter(), players.learner.nodes
        if step == 1:
            run.pin(UNTRAINED)
            run.pin(CHAMPION)
        if span.stage in ("ladder", "gate"):
            if practice.training.added < config.batch_size:
                raise perdure.BadInput(
                    "Too few games ended to fill a batch. Raise warmup_steps, iteration_steps or games."
                )
            tournaments.advance(step, span)
            continue

        warming = span.stage == "warm-up"
        seating = (
            functools.partial(seat_teachers, config)
            if warming
            else functools.partial(seat_learner, config, span.iteration / config.iterations, tournaments.standing.top)
        )
        if step == span.first and span.iteration <= 1:
            practice.restart(seating)
        for _ in range(config.warmup_plies if warming else 1):
            practice.advance(players, seating, config.teachers if warming else [LEARNER])
        speed = (players.learner.nodes - nodes) * run.world_size / (time.perf_counter() - began)

        learnt = plan.learnt(step)
        if practice.training.added >= config.batch_size:
            rate = config.lr * perdure.schedules.cosine(learnt, plan.learning_steps, floor=0.02)
            optimizer.param_groups[0].update(lr=rate, weight_decay=config.weight_decay)
            update.clip = config.clip
            for n in range(config.updates):
                batch = practice.training.sample(config.batch_size, key_of(run.seed, 3, step, n), run.device, share)
                done = update(loss_of, batch, weights=[len(batch.values)])
            if learnt % config.log_every == 0:
                run.log(loss=done.loss, grad_norm=done.grad_norm, lr=rate)
                run.log_system({} if warming else {"nodes_per_second": speed})

        if step == span.last:
            run.log(practice.take_figures(), iteration=span.iteration, positions=practice.training.added)
            run.log(_validated(model, practice.validation.positions, run.device))

    if config.onnx:
        write_onnx(run, model, "model.onnx")
    return tournaments.results() | ({"failed_exports": failed} if (failed := failed_exports(run.folder)) else {})


@torch.no_grad()
def _validated(model: Network, positions: Positions, device: torch.device) -> dict[str, float]:
    means = torch.zeros(2)
    for first in range(0, len(positions), 1024):
        some = positions[first : first + 1024]
        batch = Batch.of(some, np.zeros(len(some), np.int64), device)
        means += torch.stack(batch.losses(*model(batch.planes))).cpu() * len(some) / len(positions)
    return dict(zip(("val/policy_loss", "val/value_loss"), means.tolist(), strict=True)) if len(positions) else {}
