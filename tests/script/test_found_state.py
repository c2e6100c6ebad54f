"""Whatever a loop carries, a script that is stopped and started again prints what it prints without Perdure."""

import signal

import pytest
from safetensors.torch import load_file

EXACT = {
    "numbers, text and rebound names": """
        total, word, pair, best = 0.0, "", (0, 1), None
        for step in perdure.loop(range(1, 7)):
            total += random.random() + np.random.rand(); word += "ab"[step % 2]; pair = pair[1], sum(pair)
            if step == 1: first = torch.rand(2)
            happen(f"step {step}")
        show(total, word, pair, best, first, step)
        """,
    "locals, cells and nonlocal counters": """
        def main(rate):
            calls, kept = 0, []
            def count():
                nonlocal calls
                calls += 1
            for step in perdure.loop(range(1, 7)):
                count(); rate *= random.random(); kept = kept + [rate]
                if step == 1: early = rate
                happen(f"step {step}")
            return calls, rate, kept, early
        show(main(1.0))
        """,
    "globals that only a called function knows": """
        def note(value, seen=[]):
            global lowest
            lowest = min(value, globals().get("lowest", 9))
            seen.append(value); note.calls += 1
            return lowest + sum(seen) + note.calls
        note.calls = 0
        def main():
            for step in perdure.loop(range(1, 7)):
                last = note(random.random())
                happen(f"step {step}")
            show(last)
        main()
        """,
    "a trainer object, and its class's own counter": """
        class Trainer:
            made = 0
            def __init__(self):
                self.net = nn.Linear(2, 1); self.optimizer = torch.optim.Adam(self.net.parameters())
                self.meter = collections.defaultdict(list)
            def fit(self):
                for self.epoch in perdure.loop(range(1, 7)):
                    self.step()
                    happen(f"step {self.epoch}")
            def step(self):
                Trainer.made += 1
                loss = self.net(torch.randn(3, 2)).sum(); loss.backward(); self.optimizer.step()
                self.meter["loss"].append(loss.item())
        trainer = Trainer(); trainer.fit()
        show(trainer.net, trainer.optimizer, trainer.meter, Trainer.made, trainer.epoch)
        """,
    "a caller's variable that is read after the function returns": """
        history = []
        def fit(weights, out):
            for step in perdure.loop(range(1, 7)):
                weights -= torch.rand(2); out.append(step)
                happen(f"step {step}")
        weights = torch.zeros(2); fit(weights, history)
        show(weights, history)
        """,
    "writes through .data, NumPy and a view": """
        table = torch.zeros(4, 2); row, array, weight = table[1], table.numpy(), nn.Parameter(torch.ones(2))
        for step in perdure.loop(range(1, 7)):
            row += step; array[2] += table[1, 0].item(); weight.data.mul_(0.5)
            happen(f"step {step}")
        show(table, weight)
        """,
    "a new optimizer and a new layer in mid-run": """
        model = nn.Sequential(nn.Linear(2, 2)); optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for step in perdure.loop(range(1, 7)):
            if step == 2:
                model.append(nn.Linear(2, 1)); optimizer = torch.optim.Adam(model.parameters())
            model(torch.randn(3, 2)).sum().backward(); optimizer.step(); optimizer.zero_grad()
            happen(f"step {step}")
        show(model, optimizer)
        """,
    "the model's name bound to a copy": """
        model = nn.Linear(2, 1); saved = copy.deepcopy(model)
        for step in perdure.loop(range(1, 7)):
            with torch.no_grad(): model.weight += torch.rand(2)
            if step == 2: model, saved = saved, copy.deepcopy(model)
            happen(f"step {step}")
        show(model, saved)
        """,
    "gradients and a hidden state that span steps": """
        model = nn.GRUCell(1, 2); optimizer = torch.optim.SGD(model.parameters(), 0.1); hidden = torch.zeros(1, 2)
        for step in perdure.loop(range(1, 7)):
            hidden = model(torch.rand(1, 1), hidden.detach()); hidden.sum().backward()
            if step % 3 == 0: optimizer.step(); optimizer.zero_grad()
            happen(f"step {step}")
        show(model, hidden)
        """,
    "a loader with its own generator and workers": """
        class Noisy(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return index + torch.rand(1) + random.random()
        loader = DataLoader(Noisy(), 2, shuffle=True, num_workers=1, generator=torch.Generator().manual_seed(1))
        seen = []
        for step in perdure.loop(range(1, 7)):
            seen += list(loader)
            happen(f"step {step}")
        show(seen)
        """,
    "data that is shuffled in place": """
        samples = [(f"text {n}", n) for n in range(3000)]; order = np.arange(9); firsts = []
        for step in perdure.loop(range(1, 7)):
            random.shuffle(samples); np.random.shuffle(order); firsts.append(samples[0])
            happen(f"step {step}")
        show(firsts, order)
        """,
    "one item of a long list of objects": """
        class Sample:
            def __init__(self): self.weight = 1.0
        import perdure.training.found.origins as origins; origins.LONG = 50
        samples = [Sample() for _ in range(99)]
        for step in perdure.loop(range(1, 7)):
            samples[7].weight *= random.random()
            happen(f"step {step}")
        show(samples[7].weight)
        """,
    "an iterator that each step uses up and leaves lying about": """
        class Vector:
            def step(self, actions):
                self.actions, self.total = iter(actions), getattr(self, "total", 0)
                self.total += sum(action for _, action in zip(range(2), self.actions))
        envs = Vector()
        for step in perdure.loop(range(1, 7)):
            envs.step(np.random.rand(2))
            happen(f"step {step}")
        show(envs.total)
        """,
    "attributes that the loop gives to a function, a class and a module": """
        import shown
        class Counter: pass
        def warm_up():
            warm_up.calls = getattr(warm_up, "calls", 0) + 1
            Counter.total = getattr(Counter, "total", 0) + warm_up.calls
        for step in perdure.loop(range(1, 7)):
            warm_up(); vars(shown).setdefault("seen", []).append(step)
            happen(f"step {step}")
        show(warm_up.calls, Counter.total, shown.seen)
        """,
    "what Accelerate has prepared, by epochs and in mid-epoch": """
        from accelerate import Accelerator
        accelerator, model = Accelerator(gradient_accumulation_steps=3), nn.Linear(2, 1)
        loaders = [DataLoader(torch.rand(10, 2), 2, shuffle=True) for _ in range(2)]
        model, optimizer, *loaders = accelerator.prepare(model, torch.optim.Adam(model.parameters()), *loaders)
        batches = perdure.Stream(loaders.pop())
        for step in perdure.loop(range(1, 7)):
            for x in (*loaders[0], next(batches)):
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).square().mean()); optimizer.step(); optimizer.zero_grad()
            happen(f"step {step}")
        show(model)
        """,
    "pruning, whose hooks the loop replaces": """
        from torch.nn.utils import prune
        model = nn.Linear(6, 6); owner = os.getpid()
        for step in perdure.loop(range(1, 7)):
            prune.l1_unstructured(model, ["weight", "bias"][step > 2], 0.2)
            model.weight_orig.data += torch.rand(6, 6); last = model(torch.ones(6)).detach(); bool(owner)
            happen(f"step {step}")
        show(model, last)
        """,
    "a tensor that the loop puts in another's memory": """
        model, first = nn.Linear(2, 2), nn.Linear(2, 2)
        for step in perdure.loop(range(1, 7)):
            if step == 1: model.weight.data, model.bias.data = first.weight.data, first.weight.data[1]
            model.weight.data += torch.rand(2, 2)
            happen(f"step {step}")
        show(model, first)
        """,
    "settings that the loop changes": """
        import argparse
        args = argparse.Namespace(lr=1.0, name="a", out=f"out/{datetime.datetime.now():%Y%m%d-%H%M%S-%f}")
        for step in perdure.loop(range(1, 7)):
            args.lr *= random.random(); args.last = step; where = args.out
            happen(f"step {step}")
        show(args.lr, args.last)
        """,
    "items that are not a range, in a progress bar": """
        from tqdm import tqdm
        seen = []
        for step, rate in tqdm(perdure.loop(list(enumerate([0.5, 0.4, 0.3, 0.2, 0.1, 0.0], 1)))):
            seen.append(rate * random.random())
            happen(f"step {step}")
        show(seen)
        """,
    "a progress bar as the items": """
        from tqdm import trange
        bar, total = trange(1, 7), 0
        for step in perdure.loop(bar):
            total += random.random(); bar.set_description(f"{total}")
            happen(f"step {step}")
        show(total)
        """,
    "early stopping with break and else": """
        waited = 0
        for step in perdure.loop(range(1, 100)):
            waited += 1
            happen(f"step {step}")
            if waited == 5: break
        else:
            waited = "never stopped"
        show(waited, step)
        """,
    "a return from inside the loop": """
        def fit():
            total = 0
            for step in perdure.loop(range(1, 100)):
                total += random.random()
                happen(f"step {step}")
                if step == 5: return total
            return "never stopped"
        show(fit())
        """,
    "a second loop that is left as it was": """
        weights = torch.zeros(2)
        for step in perdure.loop(range(1, 7)):
            weights += torch.rand(2)
            happen(f"step {step}")
        for step in range(3):
            weights *= torch.rand(2)
        show(weights)
        """,
    "a deleted name, dataclasses and a named tuple": """
        Point = collections.namedtuple("Point", "x y")
        @dataclasses.dataclass
        class Best: loss: float; at: Point
        scratch, best = 1, Best(9, Point(0, 0))
        for step in perdure.loop(range(1, 7)):
            if step == 1: del scratch
            if (loss := random.random()) < best.loss: best = Best(loss, Point(step, -step))
            happen(f"step {step}")
        try: scratch
        except NameError: show(best)
        """,
    "times of every kind": """
        start, when, spent, total = time.perf_counter(), datetime.datetime.now(), [], 0
        for step in perdure.loop(range(1, 7)):
            spent.append(time.perf_counter() - start); start = time.perf_counter()
            total += random.random(); print(datetime.datetime.now() - when)
            perdure.log(total=total, took=spent[-1])
            happen(f"step {step}")
        show(total, len(spent))
        """,
    "a compiled model and an averaged one": """
        net = nn.Linear(2, 1); model = torch.compile(net, backend="eager")
        average = torch.optim.swa_utils.AveragedModel(net); optimizer = torch.optim.Adam(model.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for step in perdure.loop(range(1, 7)):
            loss = model(torch.randn(3, 2)).sum(); loss.backward(); optimizer.step(); optimizer.zero_grad()
            average.update_parameters(net); plateau.step(loss.item())
            happen(f"step {step}")
        show(net, average, optimizer)
        """,
}


@pytest.mark.parametrize("case", EXACT)
def test_it_is_found_saved_and_put_back(project, case):
    expected = project.script(EXACT[case]).plain()
    told = project.interrupted(2).stderr + project.interrupted(4).stderr + (done := project.python()).stderr
    assert project.last_line(done) == expected
    assert "resuming from step 4" in told
    assert "perdure: warning" not in told
    again = project.python()
    assert "has already finished" in again.stderr
    assert project.last_line(again) == expected


@pytest.mark.parametrize("name", ["epochs.py", "replay.py", "prefetch.py"])
def test_a_script_that_is_killed_ends_as_the_unchanged_one_does(project, name):
    expected = project.copy(name).plain()
    for step in (3, 6):
        script = project.python_in_background(faults={f"step {step}": "gate"}, PERDURE_EVERY="2")
        project.at(f"step {step}")
        project.saved(step - 1 & ~1)
        script.signal_group(signal.SIGKILL)
        script.wait(-signal.SIGKILL)
    done = project.python(PERDURE_EVERY="2")
    assert "resuming from step 4" in done.stderr
    assert project.last_line(done) == expected
    run = project.only()
    assert (run.state, run.warnings, run.attempts) == ("done", [], 3)
    assert [row["step"] for row in run.metrics()] == list(range(1, 9))
    project.python(PERDURE_DIR="straight")
    assert project.runs(dir=project.root / "straight")[0].digest == run.digest


def test_data_and_temporaries_are_not_saved_and_it_says_once_what_is(project):
    source = """
        def main():
            data, model, count = torch.rand(500_000), nn.Linear(100, 10), 0
            for step in perdure.loop(range(1, 7)):
                logits = data * step
                model.bias.data += logits[:10]; count += 1
        main()
        """
    told = project.script(source).python().stderr
    assert told.count("tracking") == 1
    assert "tracking model, count, and the random generators" in told
    assert project.only().checkpoints[-1].stat().st_size < 50_000


@pytest.mark.parametrize(
    ("made", "keys"),
    [
        ("model, other = nn.Linear(1, 1), nn.Linear(1, 1); used = model, other", {"weight", "bias"}),
        ("net, loss = nn.Linear(1, 1), nn.MSELoss(); used = net, loss", {"weight", "bias"}),
        ("g, d = nn.Linear(1, 1, False), nn.Linear(1, 1, False); used = g, d", {"g.weight", "d.weight"}),
    ],
)
def test_the_weights_are_those_of_model_or_of_the_only_module_or_of_all(project, made, keys):
    names = made.rpartition("used = ")[2]
    project.script(f"{made}\nfor step in perdure.loop(range(2)): print({names})").python()
    project.cli("export", "train.py", "default", "-o", "weights.safetensors")
    assert set(load_file(project.root / "weights.safetensors")) == keys


LOUD = {
    '"batches" is an iterator': ("batches = iter(itertools.cycle(range(9)))", "total += next(batches)", "Stream"),
    '"numbers" is an iterator': ("numbers = (n for n in range(9))", "total += next(numbers)", "Stream"),
    '"loader" is a DataLoader whose loader workers': (
        "loader = DataLoader(range(4), num_workers=1, persistent_workers=True)",
        "total += sum(loader)",
        "persistent_workers=False",
    ),
    '"weight" is a tensor whose gradient hooks': (
        "weight = nn.Parameter(torch.ones(1))",
        "weight.register_hook(abs)",
        "flag",
    ),
    '"digest" is a HASH': ("import hashlib; digest = hashlib.md5()", "digest.update(b'a')", "ignore"),
    '"squeeze" is a function': (
        "squeeze = abs",
        "total = squeeze(total); squeeze = lambda x: x / 2",
        "before the loop",
    ),
}


@pytest.mark.parametrize("said", LOUD)
def test_what_cannot_be_saved_is_named_after_the_first_step(project, said):
    before, inside, fix = LOUD[said]
    project.script(f'{before}; total = 0\nfor step in perdure.loop(range(1, 7)):\n  {inside}; happen(f"step {{step}}")')
    told = project.python(status=-signal.SIGKILL, faults={"step 2": "SIGKILL"}).stderr
    assert said in told
    assert fix in told
    project.interrupted(3)
    project.python()
    assert said in project.only().warnings[0]
    assert project.only().exactness in ("at risk", "differs")
    assert said in project.python().stderr


def test_a_name_that_is_ignored_is_neither_saved_nor_reported(project):
    source = """
        numbers, cache, noise = (n for n in range(9)), {}, os.urandom(4)
        for step in perdure.loop(range(1, 7), ignore=["numbers", "cache", "noise"]):
            cache[step] = next(numbers), noise
            happen(f"step {step}")
        print(sorted(cache))
        """
    told = project.script(source).interrupted(4).stderr
    done = project.python()
    assert "perdure: warning" not in told + done.stderr
    assert project.last_line(done) == "[5, 6]"
