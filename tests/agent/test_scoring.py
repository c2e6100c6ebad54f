import random

import pytest

from perdure.agent import scoring
from perdure.agent.scoring import Epoch
from perdure.agent.tasks import TASKS

EASY, MEDIUM, HARD = TASKS["easy_mnist"], TASKS["medium_fashion"], TASKS["hard_cifar"]


def losses(val, train=None):
    return [Epoch(t, v, 0.9, 0.9) for v, t in zip(val, train or [1 / (n + 1) for n in range(len(val))], strict=True)]


@pytest.mark.parametrize(
    ("epochs", "signal"),
    [
        ([], "not_started"),
        (losses([2, 1]), "warming_up"),
        (losses([1.5, 0.6, 0.4]), "improving"),
        (losses([9, 0.500, 0.501, 0.502, 0.503, 0.504]), "plateaued"),
        (losses([0.5, 0.53, 0.54, 0.58, 0.6]), "overfitting"),
        (losses([0.5, 0.53, 0.54, 0.58, 0.6], [1, 2, 3, 4, 5]), "stalling"),
        (losses([0.5, 0.56, 0.49, 0.52, 0.55]), "stalling"),
    ],
)
def test_signals(epochs, signal):
    assert scoring.convergence_signal(epochs, diverged=False) == signal
    assert scoring.convergence_signal(epochs, diverged=True) == "diverged"


def test_noise_is_seldom_called_overfitting():
    chance = random.Random(0)
    signals = [scoring.convergence_signal(losses([chance.gauss(1, 0.1) for _ in range(5)]), False) for _ in range(2000)]
    assert 0.03 < signals.count("overfitting") / 2000 < 0.07


def test_scores_against_a_calculation_by_hand():
    epochs = [Epoch(1, 0.6, 0.86, 0.8), *(Epoch(1, loss, 1, 0.7) for loss in [0.55, 0.45] * 6)]
    assert scoring.score(EASY, epochs, 0.956) == pytest.approx(0.8)
    assert scoring.score(MEDIUM, epochs, 0.87) == pytest.approx(0.8 * (0.6 + 0.4 * 0.5))
    assert scoring.score(HARD, epochs, 0.54) == pytest.approx(0.5 * (0.5 + 0.3 * 0.8 + 0.2 * 0.75))


def test_no_term_pays_beyond_its_bounds():
    assert scoring.score(MEDIUM, [Epoch(1, 1, 0.1, 0.9)], 1.0) == 1, "a negative gap earns no extra"
    assert scoring.score(MEDIUM, [Epoch(1, 1, 1.0, 0.1)], 1.0) == 0.6
    assert scoring.score(HARD, losses([1] * 60), 0.1) == 0, "a steady model that has learned nothing"


def test_step_rewards_against_a_calculation_by_hand():
    first = [Epoch(1, 0.5, 0.6, 0.6)]
    assert scoring.step_reward(EASY, first, [*first, Epoch(1, 0.4, 0.88, 0.7)], False) == pytest.approx(
        0.03 + 0.05 - 0.005
    )
    assert scoring.step_reward(EASY, first, first, True) == -0.2
    assert [scoring.step_reward(HARD, first, first * count, False) for count in (11, 12)] == [0, -0.02]
    assert scoring.step_reward(EASY, first, first * 12, False) == 0
