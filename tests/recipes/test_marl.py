import shutil

import numpy as np
import pytest
import torch

import perdure
from harness import PROGRAMS
from perdure.recipes.marl.advantages import advantages
from perdure.recipes.marl.batched import Batched
from perdure.recipes.marl.environments import Spaces, Teams
from perdure.recipes.marl.networks import Critic, Moments

SPREAD = "perdure.recipes.marl:SimpleSpread"


def campaign(project, config, evaluate="window = 0.5\nepisodes = 3"):
    shutil.copy(PROGRAMS / "games.py", project.root)
    recipe = "perdure.recipes.marl"
    project.write(
        "c.toml",
        f'train = "{recipe}:train"\n[config]\n{config}\n[evaluate]\nfunction = "{recipe}:evaluate"\n{evaluate}',
    )
    return project


def test_gae_bootstraps_at_a_time_limit_and_not_at_a_true_end():
    # Three episodes with gamma 0.9 and lambda 0.5: cut off after 3 steps, ended after 3, and cut off after 2.
    rewards = torch.tensor([[1.0, 2, 3], [1, 2, 3], [1, 2, 0]]).T
    values = torch.tensor([[0.5, 1, 2, 10], [0.5, 1, 2, 10], [0.5, 1, 2, 99]]).T
    acting = torch.tensor([[1, 1, 1], [1, 1, 1], [1, 1, 0]]).T.bool()
    terminated = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 0]]).T.bool()
    # The errors are 1 + 0.9 - 0.5 = 1.4, then 2 + 1.8 - 1 = 2.8, then 3 + 9 - 2 = 10, or 3 - 2 = 1 at a true end.
    by_hand = [
        [4.685, 7.3, 10],  # 2.8 + 0.45 * 10 = 7.3, and 1.4 + 0.45 * 7.3 = 4.685.
        [2.8625, 3.25, 1],
        [2.66, 2.8, 0],
    ]
    torch.testing.assert_close(advantages(rewards, values, acting, terminated, 0.9, 0.5).T, torch.tensor(by_hand))


def test_moments_are_those_of_all_the_samples_so_far():
    samples, moments = torch.randn(100, 3, generator=torch.Generator().manual_seed(0)) * 5 + 2, Moments(3)
    for part in samples.split([1, 60, 39]):
        moments.update(part)
    torch.testing.assert_close((moments.mean, moments.variance), (samples.mean(0), samples.var(0, correction=0)))


def test_new_returns_change_the_critics_units_and_not_its_values():
    critic, seen = Critic(Spaces(2, 3, 4, True), 8), torch.ones(5, 2, 3)
    before = critic.returns.undo(critic(seen))
    critic.rescale(torch.tensor([10.0, 30.0]))
    assert critic.returns.mean == 20
    torch.testing.assert_close(critic.returns.undo(critic(seen)), before, atol=1e-4, rtol=0)


def test_the_example_is_exact(project):
    project.cli("init", "marl")
    assert "is exact" in project.cli("verify", "marl.toml", "--steps", "4", "--set", "episodes=3").stdout


@pytest.mark.parametrize(
    "arguments", [{}, {"N": 5, "local_ratio": 0.2, "max_cycles": 40}, {"continuous_actions": True}, {"N": 1}]
)
def test_the_batched_simple_spread_is_that_of_mpe2_step_for_step(arguments):
    ours, theirs = Batched(SPREAD, arguments, 16), Teams("mpe2.simple_spread_v4", arguments, 16)
    assert ours.shape == theirs.shape
    random, collisions = np.random.default_rng(0), 0
    view, wanted = (vars(each.reset(range(7, 23))) for each in (ours, theirs))
    torch.testing.assert_close(view, wanted, atol=0, rtol=0)
    size = view["acting"].shape
    for _ in range(arguments.get("max_cycles", 25)):
        assert view["acting"].all()
        actions = random.integers(5, size=size) if ours.shape.discrete else random.normal(size=(*size, 5))
        result, wanted = (vars(each.step(actions)) for each in (ours, theirs))
        view = vars(result.pop("view"))
        torch.testing.assert_close((view, result), (vars(wanted.pop("view")), wanted), atol=1e-6, rtol=1e-6)
        collisions += np.ptp(result["rewards"], axis=1).any()
    assert (view["acting"].any(), collisions > 5) == (False, size[1] > 1)


def test_it_trains_on_the_batched_environment_and_is_evaluated_on_the_other(project, monkeypatch):
    config = f'batched_env = "{SPREAD}"\nsteps = 2\nepisodes = 4\n'
    (alone,) = campaign(project, config + "env = { none = true }").inline()
    steps, step = [], Teams.step
    monkeypatch.setattr(Teams, "step", lambda self, actions: steps.append(len(actions)) or step(self, actions))
    (run,) = campaign(project, config).inline()
    assert (set(steps), run.digest) == ({3}, alone.digest)
    assert run.episodes() == [pytest.approx(episode) for episode in alone.episodes()]


def test_a_gymnasium_vector_environment_plays_whole_episodes_of_several_lengths(project):
    config = 'env = "CartPole-v1"\nbatched_env = "CartPole-v1"\nsteps = 8\nepisodes = 16\nanneal = false'
    (run,) = campaign(project, config, "").inline()
    first = run.metrics()[0]
    assert (first["train/return"], first["train/return"] < 35) == (first["train/length"], True)
    assert run.value("return") > 100


def test_agents_may_differ_leave_early_and_have_illegal_actions(project):
    (run,) = campaign(project, 'env = "games:Uneven"\nenv_args.length = 5\nsteps = 4\nepisodes = 4').inline()
    assert run.results == {"env_steps": 80}, run.error
    assert run.episodes()[0] == {"step": 3, "episode": 0, "success": 0.5, "return": 3.5, "length": 5}


@pytest.mark.parametrize(
    "env", ['"Pendulum-v1"', '"mpe2.simple_speaker_listener_v4"\nenv_args.continuous_actions = true']
)
def test_continuous_actions_train_and_an_evaluation_repeats_itself(project, env):
    (run,) = campaign(project, f"env = {env}\nsteps = 2\nepisodes = 2\nmax_length = 10").inline()
    assert run.value("length") == 10, run.error
    (shifted,) = campaign(
        project, f"env = {env}\nsteps = 2\nepisodes = 2\nmax_length = 10", "episodes = 3\nseed = 30001"
    ).inline()
    returns = [[row["return"] for row in each.episodes()] for each in (run, shifted)]
    assert returns[0][1:] == pytest.approx(returns[1][:2])
    assert len(set(returns[0])) == 3


def test_it_learns_to_balance_a_pole(project):
    (run,) = campaign(project, 'env = "CartPole-v1"\nsteps = 8\nepisodes = 16\nanneal = false', "").inline()
    assert run.metrics()[0]["train/return"] < 35
    assert run.value("return") > 100


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('env = "mpe2.simple_spred_v4"', "cannot be used: No module named"),
        ('env = "CartPol-v1"', "CartPol"),
        ('env = "mpe2.simple_spread_v4:env"', "take turns"),
        ("env_args.agents = 3", "agents"),
        ('batched_env = "CartPole-v1"', "are different tasks"),
        ('batched_env = "mpe2.simple_spread_v4"', '"batched_env" takes'),
        (f'batched_env = "{SPREAD}"\nenv_args.curriculum = true', "curriculum"),
        ("env = { none = true }", 'needs "env" or "batched_env"'),
        ('env = { none = true }\nbatched_env = "games:same_step"', "needs NEXT_STEP"),
    ],
)
def test_a_wrong_environment_is_refused_before_anything_trains(project, config, message):
    with pytest.raises(perdure.BadInput, match=message):
        campaign(project, config).inline()
