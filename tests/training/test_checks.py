"""A change that a torch optimizer or scheduler would swallow is named, and the manual's way round it works."""

import re
import textwrap
from pathlib import Path

import pytest

import perdure
from harness import until

MANUAL = (Path(__file__).parents[2] / "docs/reference/steering.md").read_text()
FOLLOW = re.search(r"```python\n(def follow.*?)```", MANUAL, re.DOTALL)[1]
SOURCE = """
    from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

    @dataclass(frozen=True)
    class Config:
        steps: int = 6
        lr: float = perdure.steerable(0.1)

    def train(run: perdure.Run[Config]):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=run.config.lr)
        scheduler = {scheduler}
        for step in run.steps(run.config.steps, model=model, optimizer=optimizer, scheduler=scheduler):
            {top}
            run.log(rate=optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        return {{"lr": run.config.lr}}
"""
COSINE, FOLLOWING = "CosineAnnealingLR(optimizer, run.config.steps)", "follow(scheduler, run.config.lr)"


def written(project, top, scheduler=COSINE):
    return project.function(FOLLOW + textwrap.dedent(SOURCE).format(top=top, scheduler=scheduler))


def steered(project):
    campaign = project.inline(pause_after=3)
    campaign.steer("default", {"lr": 0.2})
    campaign.resume("default")
    return project.done_inline()


def test_a_loop_that_never_reads_what_was_steered_is_told_so(project):
    (warning,) = steered(written(project, "pass")).warnings
    assert warning.startswith('"lr" was steered, but the loop has not read run.config')


@pytest.mark.parametrize("scheduler", [COSINE, "LambdaLR(optimizer, lambda step: 1 / (1 + step))"])
def test_the_manuals_function_scales_a_schedule(project, scheduler):
    (straight,) = written(project, FOLLOWING, scheduler).inline(dir=project.root / "straight")
    run = steered(project)
    ratios = [ours["rate"] / theirs["rate"] for ours, theirs in zip(run.metrics(), straight.metrics(), strict=True)]
    assert (ratios, run.warnings) == (pytest.approx([1, 1, 1, 2, 2, 2]), [])


@pytest.mark.parametrize(
    ("top", "undone"), [("pass", {"lr": "optimizer", "steps": "scheduler"}), (FOLLOWING, {"steps": "scheduler"})]
)
def test_a_fork_is_told_which_of_its_values_its_parents_state_has_replaced(project, top, undone):
    written(project, top).inline()
    perdure.load(project.file).fork("default", {"lr": 0.5, "steps": 9}, at=3, train=False)
    assert dict(re.findall(r'"(\w+)"', warning) for warning in project.inline().runs[1].warnings) == undone


def test_a_fork_is_told_of_values_that_set_up_applies_in_any_form(project):
    source = """
        def train(run):
            dropout = torch.nn.Dropout(run.config.dropout)
            model = torch.nn.Sequential(torch.nn.Linear(2, 2), dropout, torch.nn.Linear(2, 1))
            model[0].requires_grad_(not run.config.freeze)
            optimizer = torch.optim.AdamW(model.parameters(), lr=run.config.lr, weight_decay=run.config.decay)
            for step in run.steps(6, model=model, optimizer=optimizer):
                optimizer.param_groups[0]["lr"] = run.config.lr / step
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                run.log(dropout=model[1].p)
        """
    campaign = project.function(source, "config = { freeze = false, decay = 0.1, lr = 0.01, dropout = 0.0 }").inline()
    forks = {"freeze": True, "decay": 0.2, "lr": 0.02, "dropout": 0.5}
    for field, value in forks.items():
        campaign.fork("default", {field: value}, at=3, train=False)
    runs = {field: run for run in project.inline() for field, value in forks.items() if run.config[field] == value}
    told = {field: [re.findall(r'"(\w+)"', warning) for warning in run.warnings] for field, run in runs.items()}
    assert told == {"freeze": [["freeze", "model"]], "decay": [["decay", "optimizer"]], "lr": [], "dropout": []}
    assert [row["dropout"] for row in runs["dropout"].metrics()] == [0, 0, 0, 0.5, 0.5, 0.5]


def test_a_fork_gets_its_parents_settings_even_where_the_loop_never_changed_them(project):
    source = """
        def train(run):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=run.config.lr)
            group = optimizer.param_groups[0]
            for step in run.steps(4, model=model, optimizer=optimizer):
                run.log(rate=group["lr"], same=group is optimizer.param_groups[0])
        """
    project.function(source, "config.lr = 0.5\ncheckpoints.every = 2").inline().fork(
        "default", {"lr": 0.25}, at=2, train=False
    )
    fork = project.inline().runs[1]
    assert [(row["rate"], row["same"]) for row in fork.metrics()] == [(0.5, 1)] * 4
    assert [re.findall(r'"(\w+)"', warning) for warning in fork.warnings] == [["lr", "optimizer"]]


def test_a_fork_that_is_killed_is_still_told_of_its_replaced_values(project):
    source = """
        def train(run):
            model = torch.nn.Linear(2, 2).requires_grad_(not run.config.freeze)
            optimizer = torch.optim.AdamW(model.parameters(), weight_decay=run.config.decay)
            for step in run.steps(6, model=model, optimizer=optimizer):
                happen(step, run)
        """
    campaign = project.function(source, "config = { freeze = false, decay = 0.1 }\ncheckpoints.every = 1").inline()
    fork = campaign.fork("default", {"freeze": True, "decay": 0.2}, at=3, train=False).id
    driver = project.start(faults={6: "gate"})
    project.at(6)
    until(lambda: (run := perdure.load(project.file)[fork]).warnings and run.checkpoints[-1].stem == "000000005")
    driver.kill()
    run = project.inline()[fork]
    assert (run.state, run.resumes[-1]["step"]) == ("done", 5)
    assert [re.findall(r'"(\w+)"', warning) for warning in run.warnings] == [
        ["freeze", "model"],
        ["decay", "optimizer"],
    ]
