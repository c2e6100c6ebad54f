"""A live function, carried to another interpreter state as source, does what it did where it was defined."""

import contextlib
import importlib
import linecache
import sys
import textwrap
import types
import typing

import pytest
import torch

import perdure
from perdure.campaign.carry.modules import carry

HEADER = "import functools, random, dataclasses, enum, typing\nimport numpy as np, torch, perdure\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs source as the main script, and gives its variables."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(source, first=""):
        (path := tmp_path / "script.py").write_text(first + HEADER + textwrap.dedent(source))
        linecache.checkcache(str(path))
        sys.modules.pop("own", None)
        importlib.invalidate_caches()
        main = types.ModuleType("__main__")
        main.__file__ = str(path)
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(compile(path.read_text(), path, "exec"), vars(main))
        return vars(main)

    yield run
    sys.modules.pop("own", None)


@contextlib.contextmanager
def arrived(tmp_path, **functions):
    carried = carry(functions)
    for name, chunks in carried.files.items():
        (tmp_path / name).write_bytes(b"".join(chunks))
    importlib.invalidate_caches()
    sys.modules.pop("own", None)
    try:
        places = [reference.split(":") for reference in carried.references.values()]
        yield [getattr(importlib.import_module(module), name) for module, name in places]
    finally:
        for module in ("perdure_train", "perdure_evaluate"):
            sys.modules.pop(module, None)


def text_of(function):
    return b"".join(carry({"train": function}).files["perdure_train.py"])


#: Each has a 3 that decides its result.
SHAPES = {
    "global": "N = 3\ndef train(run): return N",
    "helper": "def a(): return b() + 1\ndef b(): return 3\ndef train(run): return a()",
    "recursion": "def f(n): return g(n - 1) if n else 3\ndef g(n): return f(n)\ndef train(run): return f(2)",
    "default": "N = 3\ndef train(run, n=N, *, m=[N]): return n, m\nN = 0",
    "lambdas": "fs = [lambda k=k: k for k in (1, 3)]; a, b = lambda: 1, lambda: lambda: 2\n"
    "train = lambda run: ([f() for f in fs], a(), b()())",
    "nested lambdas": "a = lambda f=lambda: 3: lambda: 1\nb, c = a(), a.__defaults__[0]\n"
    "train = lambda run: (a()(), b(), c())",
    "closure": """
        def make(n):
            def bump():
                nonlocal n
                n += 1
            def train(run, again=True):
                bump()
                return train(run, False) if again else n
            return train
        train = make(3)""",
    "partial": "def f(run, n): return n\ntrain = functools.partial(f, n=3)",
    "method": "class T:\n def __init__(self, n): self.n = n\n def go(self, run): return self.n\ntrain = T(3).go",
    "earlier function": "def f(): return 3\nold = f\ndef f(): return 1\ndef train(run): return old(), f()",
    "decorators": """
        def twice(f):
            @functools.wraps(f)
            def wrapper(*args): return 2 * f(*args)
            return wrapper
        @torch.no_grad()
        def a(): return torch.is_grad_enabled(), b(1)
        @functools.cache
        @twice
        def b(n): return 3 * n
        def c(): return torch.is_grad_enabled()
        d = torch.no_grad()(c)
        def train(run): return a(), d()""",
    "classes": """
        class Base(torch.nn.Module):
            def twin(self): return Net()
        class Net(Base):
            def __init__(self):
                super().__init__()
                self.__w = torch.nn.Parameter(torch.full((2,), 3.0))
            @property
            def w(self): return self.__w
            def forward(self): return self.w.sum().item()
        net = Net()
        def train(run): return net(), net.twin()(), isinstance(net, Net), net.w.requires_grad""",
    "changed class": """
        class Settings:
            lr = 1
            def f(self): return 0
        def f(self): return self.lr
        Settings.lr, Settings.f, Settings.g = 3, f, staticmethod(lambda: 2)
        def train(run): return Settings().f(), Settings.g()""",
    "config": """
        import collections, pydantic
        N = 3
        def size(): return N
        class Kind(enum.Enum): A = size()
        class Inner(pydantic.BaseModel):
            n: int = pydantic.Field(N, gt=0)
        class Pair(typing.NamedTuple):
            a: int = 1
        Point = collections.namedtuple("Point", "x y", defaults=[0])
        @dataclasses.dataclass(frozen=True, slots=True)
        class Config:
            kind: Kind = Kind.A
            inner: "Inner" = dataclasses.field(default_factory=lambda: Inner())
            lr: float = perdure.steerable(0.1)
        values = Config(), Pair(), Point(1)
        def train(run): return repr(values), values[0] == Config()""",
    "local class": """
        def make(n):
            class Net:
                def f(self): return n, Net.__name__
            return lambda run: Net().f()
        train = make(3)""",
    "shared memory": """
        x = torch.arange(6.0).reshape(2, -1) + 3
        y, empty = x.t()[1:], torch.zeros(0, dtype=torch.bfloat16)
        def train(run):
            x.add_(1)
            return y.tolist(), y.stride(), empty.dtype""",
    "data": """
        import argparse, collections, pandas, pathlib, re
        loop = [3]; loop.append({"self": loop})
        data = (
            np.arange(500.0), np.float16(0.1), "é" * 500, list(range(500)), {"b", "a"}, float("-inf"), 1j, range(2),
            argparse.Namespace(a=pathlib.Path("x")), collections.Counter("aab"), collections.defaultdict(list, a=[]),
            re.compile("a+"), pandas.DataFrame({"a": [1], "b": ["x"]}), torch.device("cpu"), torch.relu, np.sin,
            torch.utils.data.TensorDataset(torch.ones(2)).tensors, type(None), dataclasses.MISSING,
        )
        def train(run): return repr(data[:4] + data[5:]), data[4], loop[0], loop[1]["self"] is loop""",
    "generators": """
        from random import random as draw, shuffle
        from numpy.random import rand
        own = np.random.default_rng(3), torch.Generator().manual_seed(1), random.Random(1)
        def train(run):
            random.seed(1), np.random.seed(1), shuffle(items := list(range(9)))
            return draw(), rand(), items, own[0].random(), torch.rand(1, generator=own[1]).item(), own[2].random()""",
    "own module": """
        import own
        from own import SIZES, LOCK, make
        own.SCALE = 3
        SIZES["a"] = 2
        inner = make(5)
        def train(run): return own.scaled(), inner(), LOCK.locked()""",
}
OWN = """
import threading
SCALE, SIZES, LOCK = 1, {"a": 1}, threading.Lock()
def scaled(): return SCALE * SIZES["a"]
def make(n): return lambda: n * SCALE
"""


@pytest.mark.parametrize("shape", SHAPES)
def test_it_gives_the_same_result_and_its_text_changes_only_with_what_it_reads(script, tmp_path, shape):
    (tmp_path / "own.py").write_text(OWN)
    source = textwrap.dedent(SHAPES[shape])
    train = script(source)["train"]
    text = text_of(train)
    with arrived(tmp_path, train=train) as (copy,):
        result = copy(None)
    assert result == script(source)["train"](None)
    assert text_of(script(f"unread = random.random()\n# A comment.\n{source}")["train"]) == text
    assert text_of(script(source.replace("3", "4"))["train"]) != text


@pytest.mark.parametrize("first", ["", "from __future__ import annotations\n"])
def test_a_config_class_that_is_local_to_the_running_function_arrives(script, tmp_path, first):
    source = """
        def main(then, lr):
            @dataclasses.dataclass
            class Config:
                rate: typing.Optional[float] = lr
            def train(run: perdure.Run[Config]): pass
            return then(train)
    """

    def default(train):
        with arrived(tmp_path, train=train) as (copy,):
            (kind,) = typing.get_args(copy.__annotations__["run"])
            return kind().rate, typing.get_type_hints(kind)

    assert script(source, first)["main"](default, 0.5) == (0.5, {"rate": float | None})


@pytest.mark.parametrize("statement", ["seen.append(1)", "global seen; seen = [1]"])
def test_the_evaluator_shares_the_functions_objects(script, tmp_path, statement):
    found = script(
        f"seen = []\ndef train(run): {statement}\ndef evaluate(snapshot): return look()\nlook = lambda: seen"
    )
    with arrived(tmp_path, train=found["train"], evaluate=found["evaluate"]) as (train, evaluate):
        train(None)
        assert evaluate(None) == [1]


def test_the_callers_torch_settings_arrive(script, tmp_path):
    try:
        train = script("torch.set_default_dtype(torch.float64)\ndef train(run): pass")["train"]
        text = text_of(train)
    finally:
        torch.set_default_dtype(torch.float32)
    assert b"set_default_dtype(_rebuild.named('torch', 'float64'))" in text
    assert b"set_default_dtype" not in text_of(train)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "import threading\nlog = {'a': threading.Lock()}\ndef f(): return log\ndef train(run): f()",
            '"log" cannot be sent to a worker: it is, or contains, an object of type lock. It is needed by f, which '
            "is needed by train. Create it inside the function instead.",
        ),
        ("rows = (n for n in [1])\ndef train(run): next(rows)", '"rows" .* type generator'),
        ("def train(run): globals().get('N')", '"globals" .* Use a dict of the choices'),
        ("exec('def train(run): pass')", '"train" .* source cannot be found'),
        (
            "class A:\n def f(self): pass\na = A()\nclass A: pass\ndef train(run): a",
            '"A" .* earlier definition .* by a,',
        ),
        ("if True:\n class A: n = 1\nelse:\n class A: n = 2\ndef train(run): A", '"A" .* several classes'),
        ("def f(n):\n class A: m = n\n return A\nA = f(1)\ndef train(run): A", "from n, a variable of a function that"),
        ("rows = [[] for _ in range(60_000)]\ndef train(run): rows", '"rows" .* over 50,000 objects'),
        (
            "N = 1\n@dataclasses.dataclass\nclass A:\n n: int = N\nN = 2\ndef train(run): A",
            "A cannot be sent to a worker: it has n = 1, but its definition now gives 2. Run its definition again",
        ),
    ],
)
def test_what_cannot_be_carried_is_named_with_its_fix(script, tmp_path, source, message):
    with pytest.raises(perdure.BadInput, match=message), arrived(tmp_path, train=script(source)["train"]):
        pass


def test_a_script_that_was_edited_since_it_started_is_not_taken_for_what_is_running(script, tmp_path):
    train = script("def train(run): return 1")["train"]
    (tmp_path / "script.py").write_text(f"{HEADER}def train(run): return 2")
    with pytest.raises(perdure.BadInput, match="has been edited since it was loaded"):
        carry({"train": train})


def test_a_change_that_a_call_made_in_the_users_module_is_reported(script, tmp_path):
    (tmp_path / "own.py").write_text(OWN + "DEPTH = 1\nWIDTH = 1\ndef deepen():\n global DEPTH; DEPTH = 2")
    train = script("import own\nown.deepen()\nown.WIDTH = 2\ndef train(run): return own.DEPTH")["train"]
    (warning,) = carry({"train": train}).warnings
    assert warning.startswith("own.DEPTH is 2 here, but the workers import own again and get 1.")


def test_two_functions_of_one_name_stay_apart_and_hide_no_global(script, tmp_path):
    source = """
        inner = 1
        def make(n):
            def outer(_):
                global calls
                calls = 1
                return n + inner
            outer.__name__ = "inner"
            return outer
    """
    make = script(source)["make"]
    with arrived(tmp_path, train=make(10), evaluate=make(20)) as (train, evaluate):
        assert (train(None), evaluate(None)) == (11, 21)
