"""Loops that are put together at random: each ends the same after a SIGKILL, or has a warning with the right name."""

import os
import random
import re
import textwrap

#: How each kind of state is made, changed in place, and read as a number. `{v}` is where it is.
KINDS = {
    "tensor": ("torch.zeros(3)", "{v}.add_(torch.rand(3))", "{v}.sum()"),
    "array": ("np.zeros(3)", "{v}[step % 3] += np.random.rand()", "{v}.sum()"),
    "list": ("[]", "{v}.append(random.random())", "sum({v})"),
    "dict": ("dict(n=0)", "{v}['n'] += step", "{v}['n']"),
    "deque": ("deque(maxlen=9)", "{v}.append(torch.rand(1))", "sum({v})"),
    "object": ("Box(0)", "{v}.item += step", "{v}.item"),
    "module": ("torch.nn.BatchNorm1d(2)", "{v}(torch.rand(3, 2))", "{v}.running_mean.sum()"),
    "generator": ("np.random.default_rng(0)", "{v}.random()", "{v}.random()"),
}
NESTINGS = [("[{}]", "[0]"), ("dict(a={})", "['a']"), ("Box({})", ".item"), ("(None, {})", "[1]")]
GUARDS = ["", "", "if step % 2: ", "if step > 1: ", "for _ in range(2): "]
#: Of each ingredient, whether a resume gets it wrong.
INGREDIENTS = {
    "listed": False,
    "aliased": False,
    "nested": False,
    "made anew inside": False,
    "temporary": False,
    "unchanged": False,
    "forgotten": True,
    "forgotten and nested": True,
    "rebound": True,
    "number": True,
}
HEADER = """
import random
from collections import deque
import numpy as np
from faults import kill_once

class Box:
    def __init__(self, item):
        self.item = item

def train(run):
    return globals()[f"loop_{run.config.loop}"](run)
"""


def ingredient(which, v, chance):
    """Its set-up, whether it is given, a step's lines, and its value."""
    make, change, value = chance.choice(list(KINDS.values()))
    guard, place = chance.choice(GUARDS), v
    if "nested" in which:
        for wrap, index in chance.choices(NESTINGS, k=chance.randint(1, 3)):
            make, place = wrap.format(make), v + index + place.removeprefix(v)
    set_up, body = [f"{v} = {make}"], [guard + change.format(v=place)]
    if which == "aliased":
        set_up += [f"{v}_too = {v}"]
        body = [guard + change.format(v=f"{v}_too")]
    elif which == "made anew inside":
        set_up, place = [f"{v} = dict()"], f"{v}['b'][0]"
        body = [f"if step % 8 == 1: {v}['a'] = {make}; {v}['b'] = [{v}['a']]", change.format(v=f"{v}['a']")]
    elif which == "temporary":
        set_up, body = chance.choice([[], [f"{v} = None"], set_up]), [f"{v} = {make}", change.format(v=v)]
    elif which == "unchanged":
        set_up, body, value = [f"{v} = [torch.rand(3), dict(a=np.ones(2))]"], [], "{v}[0].sum()"
    elif which in ("rebound", "number"):
        set_up = [f"{v} = {'torch.zeros(())' if which == 'rebound' else chance.choice(['0', '0.5'])}"]
        body, value = [f"{guard}{v} = 0.5 * {v} + step"], "{v}"
    is_given = which in ("listed", "aliased", "nested", "made anew inside", "rebound")
    return set_up, is_given, body, f"float({value.format(v=place)})"


def generated(number):
    """A function's source, and the names of the variables that a resume gets wrong."""
    chance = random.Random(number)
    safe = [name for name, is_wrong in INGREDIENTS.items() if not is_wrong]
    chosen = {f"v{n}": which for n, which in enumerate(chance.choices(safe if number % 2 else list(INGREDIENTS), k=5))}
    set_up, given, body, results = [], [], ["kill_once(run, step)"], []
    for v, which in chosen.items():
        lines, is_given, steps, value = ingredient(which, v, chance)
        set_up += lines
        given += [f"{v}={v}"] * is_given
        body += steps
        if chance.random() < 0.5:
            body += [f"if step > 1: run.log({v}={value})"]
        else:
            results += [f"{v}={value}"]
    loop = [f"for step in run.steps(10, {', '.join(given)}):", *(f"    {line}" for line in body)]
    text = textwrap.indent("\n".join([*set_up, *loop, f"return dict({', '.join(results)})"]), "    ")
    return f"def loop_{number}(run):\n{text}\n", {v for v, which in chosen.items() if INGREDIENTS[which]}


def test_each_ends_the_same_or_is_told_by_name(project):
    loops = [generated(number) for number in range(int(os.environ.get("GENERATED_LOOPS", "24")))]
    grid = f"checkpoints.every = 4\ngrid.loop = {list(range(len(loops)))}\ngrid.kill = [false, true]"
    project.function(HEADER + "\n".join(source for source, _ in loops), grid).run("--slots", "2")
    runs = {(run.config["loop"], run.config["kill"]): run for run in project.runs()}
    for number, (source, wrong) in enumerate(loops):
        straight, killed = runs[number, False], runs[number, True]
        assert killed.attempts == 2
        assert {re.match(r'"(\w+)"', warning)[1] for warning in straight.warnings} == wrong, source
        endings = [(run.digest, run.results, run.metrics()) for run in (straight, killed)]
        assert wrong or (endings[0] == endings[1] and not killed.warnings), source
    assert sum(bool(wrong) for _, wrong in loops) >= len(loops) // 3
