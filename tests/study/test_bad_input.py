"""Each is refused before anything trains or is written, with the fix."""

import sys

import pytest
from studies import bowl

import perdure

LR = "search.space.lr = { low = 0.1, high = 1.0 }\n"
TRIALS = "search.trials = 5\n"
FORK = "experiments.a = {}\nexperiments.b.fork = { from = 'a', at = 4, steps = 1 }\n"

CASES = [
    (TRIALS + "search.space.lr = { low = 1.0, high = 1.0 }", "is empty. Widen it"),
    (TRIALS + "search.space.lr = { low = 2, high = 1 }", "Swap them"),
    (TRIALS + "search.space.lr = { low = 0, high = 1, log = true }", "a log range cannot reach 0"),
    (TRIALS + "search.space.lr = { min = 0, high = 1 }", 'Did you mean "low"'),
    (TRIALS + "search.space.lr = { low = '1e-5', high = 1 }", "without quotes"),
    (TRIALS + "search.space.lr = { low = 0.1, high = inf }", "numbers of at most"),
    (TRIALS + "search.space.lr = { loguniform = [1e-5, 0.1] }", "should be a range such as"),
    (TRIALS + "search.space.lr = []", "an empty list"),
    (TRIALS + "search.space.lr = 0.1", "A fixed value goes in [config]"),
    (TRIALS + "search.space.lrr = [0.1, 0.2]", '[search.space] has "lrr", which'),
    (TRIALS + "search.space.lr = [0.1, 'high']", '[search.space] has "lr" = "high"'),
    (TRIALS + "search.space.layers = { low = 1.0, high = 4.5 }", '[search.space] has "layers"'),
    (TRIALS, "has nothing to search"),
    (LR, 'lacks "trials"'),
    (LR + "search.trials = 10001", "10000"),
    (LR + "search.trials = 10000\nfolds = 11", "more than 100,000 runs"),
    (LR + TRIALS + "grid.lr = [1, 2]", '"lr" is in both [grid] and the search space'),
    (LR + TRIALS + "search.rungs = [3, 1]", "in increasing order"),
    (LR + TRIALS + "search.sampler = 'bayes'", "sobol"),
    (LR + TRIALS + "search.confirm = { seeds = [0, 1] }", "seeds that the search itself uses: 0"),
    (LR + TRIALS + "seeds = { min = 2, max = 4 }", 'cannot be combined with a range of "seeds"'),
    (LR + TRIALS + FORK, 'starts from "a", which has a search'),
    ("seeds = { min = 5, max = 3 }", "Swap them"),
    ("seeds = { min = 3 }", "max"),
    ("experiments.a.after = 'b'\nexperiments.b.after = 'a'", "makes a cycle: a -> b -> a"),
    ("experiments.a.after = 'a'", "makes a cycle: a -> a"),
    ("experiments.base = {}\nexperiments.b.after = 'bsae'", 'Did you mean "base"'),
    (FORK.replace("at = 4", "at = 10"), 'forks at step 10, but a has the steps 1 to 9. Change "at"'),
    (FORK + "experiments.c.fork = { from = 'b', at = 3, steps = 1 }", "has the steps 5 to 5"),
    (FORK + "experiments.b.config.steps = 20", "a fork sets that value to its last step"),
    (FORK + "experiments.b.train = 'bowl.py:tune'", "a fork always runs its parent's code"),
    (FORK + "experiments.b.seeds = [3]", 'has the seed 3, which "a" does not'),
    ("experiments.a.train = 'bowl.py:tuen'", "tuen"),
]


def refusal(project, **flags):
    with pytest.raises(perdure.BadInput) as error:
        project.inline(**flags)
    assert not (project.root / "runs").exists()
    return str(error.value)


@pytest.mark.parametrize(("text", "message"), CASES)
def test_a_study_that_cannot_work(project, text, message):
    assert message in refusal(bowl(project, text))


@pytest.mark.parametrize("text", [LR + TRIALS + "search.rungs = [2]", "seeds = { min = 2, max = 4 }"])
def test_what_needs_a_goal(project, text):
    bowl(project, text).edit("c.toml", 'goal = "min loss"', "")
    assert "a goal to" in refusal(project)


def test_a_range_from_0_to_1_for_a_config_without_types(project):
    project.function("def train(run): pass", "goal = 'min x'\nsearch = { trials = 2, space.p = { low = 0, high = 1 } }")
    assert "Write low = 0.0 and high = 1.0" in refusal(project)


def test_a_part_of_a_trials_seeds(project):
    assert "lower its trials" in refusal(bowl(project, LR + TRIALS + "seeds = [0, 1]"), seeds=[1])


def test_tpe_without_its_extra(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "pip install 'perdure[search]'" in refusal(bowl(project, LR + TRIALS))
    assert bowl(project, LR + TRIALS + "search.sampler = 'sobol'").inline().complete
