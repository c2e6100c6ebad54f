"""Loops of 12 steps with one awkward feature each. The config's `loop` names one, and `kill` kills it in step 7."""

import contextlib
import copy
import dataclasses
import functools
import heapq
import itertools
import logging
import random
import threading
import time
from collections import defaultdict, deque, namedtuple

import numpy as np
import torch
from faults import kill_once
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import perdure

N = 12
X, Y = torch.randn(40, 4), torch.randn(40, 1)
TOTALS = {"calls": 0}
calls = 0


def train(run):
    return globals()[run.config.loop](run)


def fit(model, optimizer, x=None):
    x = torch.randn(8, 4) if x is None else x
    loss = model(x.to(next(model.parameters()).dtype)).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def linear():
    model = nn.Linear(4, 1)
    return model, torch.optim.Adam(model.parameters(), 0.1)


# Everything is given, so each of these must end the same, without a warning.


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().float())
            parameter.data.copy_(master.sub_(parameter.grad.float(), alpha=0.003))


def same_bf16_weights_with_fp32_optimizer_state(run):
    model = nn.Linear(4, 4).bfloat16()
    optimizer = MasterWeights(model.parameters())
    for step in run.steps(N, model=model, optimizer=optimizer):
        kill_once(run, step)
        run.log(loss=fit(model, optimizer))
    return {"dtype": str(optimizer.state[model.weight]["master"].dtype)}


def same_buffer_and_attribute_that_the_state_dict_leaves_out(run):
    model, optimizer = linear()
    model.register_buffer("mean", torch.zeros(()), persistent=False)
    model.temperature = 1.0
    for step in run.steps(N, model=model, optimizer=optimizer):
        kill_once(run, step)
        model.mean += fit(model, optimizer)
        model.temperature *= 0.9
        run.log(mean=model.mean, temperature=model.temperature)


def same_torchmetrics(run):
    import torchmetrics

    mean, ranked = torchmetrics.MeanMetric(), torchmetrics.MetricCollection([torchmetrics.AUROC("binary")])
    for step in run.steps(N, mean=mean, ranked=ranked):
        kill_once(run, step)
        mean(torch.rand(1))
        ranked.update(torch.rand(4), torch.tensor([0, 1, 0, 1]))
        run.log(ranked.compute(), mean=mean.compute())


def same_added_parameter_group(run):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model[1].parameters())
    for step in run.steps(N, model=model, optimizer=optimizer):
        kill_once(run, step)
        if step == 2:
            optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters()), "lr": 0.01})
        run.log(loss=fit(model, optimizer))


def same_added_layer(run):
    model = nn.Sequential(nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in run.steps(N, model=model, optimizer=optimizer):
        kill_once(run, step)
        if step == 3:
            model.append(nn.Linear(4, 4))
            optimizer.add_param_group({"params": model[1].parameters()})
        run.log(loss=fit(model, optimizer))


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]
        self.later.step()
        return self.later.get_last_lr()


def same_scheduler_that_holds_another(run):
    model, optimizer = linear()
    scheduler = WarmUp(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, N))
    for step in run.steps(N, model=model, optimizer=optimizer, scheduler=scheduler):
        kill_once(run, step)
        run.log(loss=fit(model, optimizer), rate=optimizer.param_groups[0]["lr"])
        scheduler.step()


class Best:
    def __init__(self):
        self.first = self.best = torch.zeros(2)

    def state_dict(self):
        return {"best": self.best}

    def load_state_dict(self, state):
        self.best = state["best"]


def same_attribute_that_has_left_an_object_which_another_still_holds(run):
    tracker = Best()
    for step in run.steps(N, tracker=tracker):
        kill_once(run, step)
        tracker.best = tracker.best + 1
        run.log(gain=(tracker.best - tracker.first).sum())


def same_new_optimizer_and_scheduler_for_a_second_phase(run):
    model, optimizer = linear()
    phase = {"optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 1), "act": torch.tanh}
    for step in run.steps(N, model=model, phase=phase):
        kill_once(run, step)
        if step == 3:
            phase["optimizer"], phase["act"] = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.sigmoid
            phase["scheduler"] = lr_scheduler.CosineAnnealingLR(phase["optimizer"], N)
        run.log(loss=fit(model, phase["optimizer"], phase["act"](X)))
        phase["scheduler"].step()


def same_first_scheduler_that_the_loop_makes(run):
    (model, optimizer), later = linear(), []
    for step in run.steps(N, model=model, optimizer=optimizer, later=later):
        kill_once(run, step)
        if step == 3:
            later.append(lr_scheduler.StepLR(optimizer, 2))
        run.log(loss=fit(model, optimizer))
        for scheduler in later:
            scheduler.step()


def same_two_entries_that_are_one_list(run):
    games = {"all": []}
    for step in run.steps(N, games=games):
        kill_once(run, step)
        if step % 8 == 1:
            games["current"] = []
            games["all"].append(games["current"])
        games["current"].append(step)
    return {"moves": sum(map(len, games["all"]))}


def same_set_whose_order_is_not_used(run):
    seen = set()
    for step in run.steps(N, seen=seen):
        kill_once(run, step)
        number = random.randrange(8)
        run.log(new=number not in seen, count=len(seen), least=min(seen, default=0))
        seen.add(number)
    return {"seen": sorted(seen)}


Transition = namedtuple("Transition", "state reward")


class Replay:
    def __init__(self):
        self.rewards, self.recent, self.position = np.zeros(5), deque(maxlen=3), 0
        self.generator, self.lock = np.random.default_rng(0), threading.Lock()

    def add(self, reward):
        with self.lock:
            self.rewards[self.position % 5] = reward
            self.recent.append(Transition(torch.randn(2), reward))
            self.position += 1


@dataclasses.dataclass(slots=True)
class Progress:
    best: float = -1.0
    scores: list = dataclasses.field(default_factory=list)


def same_replay_buffer_and_dataclass(run):
    replay, progress = Replay(), Progress()
    for step in run.steps(N, replay=replay, progress=progress):
        kill_once(run, step)
        replay.add(random.random())
        progress.best = max(progress.best, replay.rewards.sum())
        heapq.heappush(progress.scores, replay.generator.choice(replay.rewards).item())
        run.log(best=progress.best, oldest=replay.recent[0].state.sum(), position=replay.position)
    return {"scores": progress.scores}


def same_gymnasium_environment(run):
    import gymnasium

    environment = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1", max_episode_steps=5))
    environment.reset(seed=0)
    environment.action_space.seed(0)
    clock = ("environment.episode_start_time", "environment.time_queue")
    for step in run.steps(N, environment=environment, ignore=clock):
        kill_once(run, step)
        seen, _, ended, cut, _ = environment.step(environment.action_space.sample())
        if ended or cut:
            environment.reset()
        run.log(seen=seen.sum(), episodes=len(environment.return_queue))


class Trainer:
    def __init__(self):
        self.model, self.optimizer = linear()
        self.average, self.seen = copy.deepcopy(self.model), 0

    def step(self):
        self.seen += 8
        self.average.weight.data.lerp_(self.model.weight.data, 0.1)
        return fit(self.model, self.optimizer)


def same_trainer_that_holds_everything(run):
    trainer = Trainer()
    for step in run.steps(N, model=trainer):
        kill_once(run, step)
        run.log(loss=trainer.step(), seen=trainer.seen, average=trainer.average.weight.sum())


def same_module_that_draws_when_the_loop_imports_it(run):
    for step in run.steps(N):
        kill_once(run, step)
        from drawn import PROJECTION

        run.log(x=torch.randn(()) * PROJECTION.sum() + np.random.rand())


def same_zip_of_steps_and_batches(run):
    model, optimizer = linear()
    batches = perdure.Batches(X, 8, 0)
    for step, x in zip(run.steps(N, model=model, optimizer=optimizer, batches=batches), batches):  # noqa: B905
        kill_once(run, step)
        run.log(loss=fit(model, optimizer, x))


class Meter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.values, self.total = [], torch.zeros(())

    def add(self, value):
        self.values.append(value)
        self.total += value


@functools.cache
def doubled(number):
    return 2 * number


def same_temporaries_and_unchanged_data(run):
    model, optimizer = linear()
    teacher, scratch, held_out = nn.Linear(4, 1), torch.zeros(8, 4), DataLoader(TensorDataset(X, Y), batch_size=20)
    parameters, weights = list(model.parameters()), model.state_dict()
    before, after, generator, twin = Meter(), Meter(), torch.Generator(), copy.deepcopy(model)
    loss = extra = x = None
    started = tick = time.perf_counter()
    logger, no_teacher = logging.getLogger("train"), None
    bar = tqdm(run.steps(N, model=model, optimizer=optimizer))

    def target():
        return teacher(x)

    with open(run.folder / "train.log", "a") as file:
        for step in bar:
            kill_once(run, step)
            before.reset()
            generator.manual_seed(step)
            scratch.normal_(generator=generator)
            for x in scratch.chunk(2):
                loss = fit(model, optimizer, x) + target().sum().item()
                before.add(loss)
                after.add(loss)
            if no_teacher is not None:
                extra = 1.0 + loss
            if extra is not None:
                loss += extra
            if step % 3 == 0:
                twin.load_state_dict(weights)
                with torch.no_grad(), contextlib.nullcontext():
                    score = sum((twin(a) - b).square().sum() for a, b in held_out)
            if step % 3 == 0:
                run.log(score=score)
            try:
                norm = max([each.norm() for each in parameters])
            except ValueError:
                norm = 0.0
            run.log(loss=loss, norm=norm, before=before.total, after=after.total, twice=doubled(step))
            after.reset()
            run.log_system(seconds=time.perf_counter() - tick, since=time.perf_counter() - started)
            tick = time.perf_counter()
            bar.set_postfix(loss=loss)
            logger.info("step %s", step)
            print(step, file=file)
    return {"loss": loss, "score": score.item()}


class Fitter:
    def __init__(self):
        self.model, self.optimizer = linear()

    def fit(self, run):
        for self.step in run.steps(N, model=self.model, optimizer=self.optimizer):  # noqa: B020
            self.x = torch.randn(8, 4)
            self.learn(run)

    def learn(self, run):
        kill_once(run, self.step)
        run.log(loss=fit(self.model, self.optimizer, self.x))


def same_attributes_that_each_step_assigns(run):
    Fitter().fit(run)


def same_silenced_name(run):
    cache = {}
    for step in run.steps(N, ignore="cache"):
        kill_once(run, step)
        run.log(square=cache.setdefault(step % 5, (step % 5) ** 2))


def same_break_inside_with_and_try(run):
    state = {"total": 0}
    for step in run.steps(100, state=state):
        kill_once(run, step)
        with torch.no_grad():
            try:
                if step == N:
                    break
            finally:
                state["total"] += step
    state["total"] = -1


def same_state_that_is_called_ignore(run):
    ignore = []
    for step in run.steps(N, ignore=ignore):
        kill_once(run, step)
        ignore.append(f"sample {step}")
    return {"count": len(ignore)}


# Something is not given. Each comment has a name that a warning must have, with that line, before any kill.


def told_optimizer(run):
    model, optimizer = linear()
    for step in run.steps(N, model=model):
        kill_once(run, step)
        run.log(loss=fit(model, optimizer))  # optimizer


def told_model(run):
    model, optimizer = linear()
    for step in run.steps(N, optimizer=optimizer):
        kill_once(run, step)
        run.log(loss=fit(model, optimizer))  # model


def told_batches_scaler_and_generators(run):
    model, optimizer = linear()
    batches, scaler = perdure.Batches(X, 8, 0), torch.amp.GradScaler("cpu", growth_interval=3)
    noise, chooser = torch.Generator().manual_seed(0), np.random.default_rng(0)
    for step in run.steps(N, model=model, optimizer=optimizer):
        kill_once(run, step)
        x = next(batches)  # batches
        x = x + torch.randn(4, generator=noise)  # noise
        x = x * chooser.random()  # chooser
        scaler.scale(model(x).mean()).backward()  # scaler
        scaler.step(optimizer)
        scaler.update()


def told_one_of_two_schedulers(run):
    model, optimizer = linear()
    first, second = lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, 5)
    for step in run.steps(N, model=model, optimizer=optimizer, first=first):
        kill_once(run, step)
        run.log(loss=fit(model, optimizer))
        first.step()
        second.step()  # second


def told_counter_best_and_prefetched_batch(run):
    model, optimizer = linear()
    count, best, best_step, x = 0, float("inf"), None, torch.randn(8, 4)
    for step in run.steps(N, model=model, optimizer=optimizer):
        kill_once(run, step)
        loss = fit(model, optimizer, x)
        x = torch.randn(8, 4)  # x
        count += 1  # count
        if step % 2 == 0 and loss < best:
            best = loss  # best
            best_step = step  # best_step
    return {"count": count, "best": best, "best_step": best_step}


def told_rebound_name(run):
    average = torch.zeros(())
    for step in run.steps(N, average=average):
        kill_once(run, step)
        average = 0.9 * average + 1  # average
    return {"average": average.item()}


def told_average_that_is_only_written_to_a_file(run):
    model, optimizer = linear()
    average = torch.zeros(1)
    for step in run.steps(N, model=model, optimizer=optimizer):
        kill_once(run, step)
        fit(model, optimizer)
        average.numpy()[:] += 0.1 * model.bias.item()  # average
    (run.folder / "average.txt").write_text(repr(average.item()))


def count_call():
    global calls
    calls += 1  # calls
    TOTALS["calls"] += 1  # TOTALS
    return calls


def told_globals_of_a_called_function(run):
    for step in run.steps(N):
        kill_once(run, step)
        run.log(calls=count_call())


def told_variable_of_a_local_function(run):
    total = 0

    def add(number):
        nonlocal total
        total += number  # total
        return total

    for step in run.steps(N):
        kill_once(run, step)
        run.log(total=add(step))


def told_value_from_an_earlier_evaluation(run):
    score = 0.0
    for step in run.steps(N):
        kill_once(run, step)
        if step % 3 == 0:
            score = random.random()  # score
        run.log(score=score)


def told_value_from_an_inner_loop_that_may_be_empty(run):
    reward = 0.0
    for step in run.steps(N):
        kill_once(run, step)
        for _ in range(step % 3 == 1):
            reward = random.random()  # reward
        run.log(reward=reward)


def told_iterators(run):
    rows, cycle = iter(DataLoader(X, batch_size=2)), itertools.cycle([1, 2, 3])
    for step in run.steps(N):
        kill_once(run, step)
        run.log(row=next(rows).sum())  # rows
        run.log(number=next(cycle))  # cycle


def told_object_inside_an_object(run):
    parts = {"tools": [Replay()], "counts": defaultdict(int)}
    for step in run.steps(N):
        kill_once(run, step)
        parts["tools"][0].add(1.0)  # parts
        run.log(position=parts["tools"][0].position)


def steps_of(run):
    seen = 0
    for step in run.steps(N):
        seen += 8  # seen
        yield step, seen


def told_counter_of_a_generator_around_the_steps(run):
    for step, seen in steps_of(run):
        kill_once(run, step)
        run.log(seen=seen)


def told_islice(run):
    for step in itertools.islice(run.steps(100), N):  # islice
        kill_once(run, step)


def told_zip(run):
    for step, x in zip(run.steps(N), DataLoader(X, batch_size=2), strict=False):  # zip
        kill_once(run, step)
        run.log(x=x.sum())


def told_enumerate(run):
    numbered = tqdm(enumerate(run.steps(N)))  # enumerate
    for index, step in numbered:
        kill_once(run, step)
        run.log(index=index)


def told_comprehension(run):
    steps = [kill_once(run, step) for step in run.steps(N)]  # comprehension
    return {"count": len(steps)}


def told_set_whose_order_is_used(run):
    pool = set(range(0, 4000, 37))
    for step in run.steps(N, pool=pool):
        kill_once(run, step)
        run.log(taken=sum(pool.pop() for _ in range(4)))  # pool


# These have no line to name.


def loud_optimizer_behind_an_updater(run):
    model = nn.Linear(4, 1)
    update = perdure.Updater(torch.optim.Adam(model.parameters()))
    for step in run.steps(N, model=model, update=update):
        kill_once(run, step)
        update(lambda x: model(x).mean(), torch.randn(8, 4))


class Noisy(nn.Linear):
    calls = 0

    def forward(self, x):
        Noisy.calls += 1
        return super().forward(x) / Noisy.calls


def loud_attribute_of_a_class(run):
    model = Noisy(4, 1)
    for step in run.steps(N, model=model):
        kill_once(run, step)
        run.log(y=model(X).sum())


class Drifting:
    reads = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return X[index] * self.reads


def loud_data_set_with_a_counter(run):
    data = Drifting()
    batches = perdure.Batches(data, 4, 0)
    for step in run.steps(N, batches=batches):
        kill_once(run, step)
        run.log(x=next(batches).sum())


def loud_change_of_the_config(run):
    for step in run.steps(N):
        kill_once(run, step)
        run.config["rate"] = run.config.get("rate", 1.0) * 0.9
        run.log(rate=run.config["rate"])


def loud_hook_that_cannot_be_rebuilt(run):
    model, optimizer = linear()
    for step in run.steps(N, model=model, optimizer=optimizer):
        kill_once(run, step)
        if step == 2:
            model.register_forward_hook(lambda module, inputs, output: 2 * output)
        run.log(loss=fit(model, optimizer))


class Forgetful:
    def __init__(self):
        self.rows, self.count = iter(range(100)), 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        pass


def loud_state_that_does_not_come_back(run):
    source = Forgetful()
    for step in run.steps(N, source=source):
        kill_once(run, step)
        source.count = next(source.rows)


def loud_stateful_data_loader(run):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(X, batch_size=2, shuffle=True)
    for step in run.steps(N, loader=loader):
        kill_once(run, step)
        run.log(x=next(iter(loader)).sum())


def loud_streaming_data_set(run):
    import datasets

    stream = datasets.Dataset.from_dict({"x": list(range(40))}).to_iterable_dataset().shuffle(0, buffer_size=8)
    rows = iter(stream)
    for step in run.steps(N, stream=stream, ignore="rows"):
        kill_once(run, step)
        run.log(next(rows))


def loud_new_batches(run):
    data = {"batches": perdure.Batches(X, 8, 0)}
    for step in run.steps(N, data=data):
        kill_once(run, step)
        if step == 2:
            data["batches"] = perdure.Batches(-X, 8, 0)
        next(data["batches"])


def loud_new_scheduler_with_a_new_function(run):
    model, optimizer = linear()
    phase = {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda step: 1)}
    for step in run.steps(N, model=model, optimizer=optimizer, phase=phase):
        kill_once(run, step)
        if step == 2:
            phase["scheduler"] = lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        fit(model, optimizer)
        phase["scheduler"].step()


def loud_file_that_a_resume_empties(run):
    with open(run.folder / "rows.csv", "w") as file:
        for step in run.steps(N):
            kill_once(run, step)
            print(step, file=file)


def loud_loader_with_a_generator(run):
    loader = DataLoader(X, batch_size=20, shuffle=True, generator=torch.Generator())
    for step in run.steps(N):
        kill_once(run, step)
        run.log(x=next(iter(loader)).sum())


def loud_data_frame(run):
    import pandas as pd

    table = pd.DataFrame({"step": [0]})
    for step in run.steps(N):
        kill_once(run, step)
        table.loc[step] = [step]
    return {"rows": len(table)}


def loud_held_iterator(run):
    model = nn.Linear(4, 1)
    steps = iter(run.steps(100, model=model))
    for step in steps:
        kill_once(run, step)
        if step == N:
            break
    model.bias.data.zero_()


def loud_caught_exception(run):
    try:
        for step in run.steps(20):
            kill_once(run, step)
            if step == N:
                raise torch.OutOfMemoryError("out of memory")
    except RuntimeError as error:
        print(error)


def loud_cudnn_benchmark(run):
    torch.backends.cudnn.benchmark = True
    for step in run.steps(N):
        kill_once(run, step)


def loud_change_of_torchs_settings(run):
    for step in run.steps(N):
        kill_once(run, step)
        if step == 2:
            torch.set_default_dtype(torch.float64)
        run.log(x=torch.randn(()))
