"""The tuning environment cannot be gamed, and its episodes are ordinary runs."""

import contextlib
import dataclasses
import json

import psutil
import pytest

import perdure
from perdure.agent import scoring
from perdure.agent.baselines import acting
from perdure.agent.episode import DEFAULTS, SETTINGS, Episode
from perdure.agent.tasks import TASKS, task_named
from perdure.agent.training import Setup
from perdure.config.schema import ConfigType
from perdure.recipes import classify

TASK = TASKS["easy_digits"]


@pytest.fixture
def begin(tmp_path):
    with contextlib.ExitStack() as stack:

        def begin(task=TASK, overrides=None, **options):
            episode = stack.enter_context(
                contextlib.closing(Episode(Setup(tmp_path, overrides or {}), task, **options))
            )
            return episode, acting(episode, lambda *told: None)

        yield begin


def test_the_tools_take_what_the_recipe_does():
    assert ConfigType(classify.Config).steerable() == SETTINGS
    assert {name: getattr(classify.Config(), name) for name in SETTINGS} == DEFAULTS


def test_an_episode_is_a_run_that_can_be_inspected_and_replayed(begin):
    before = set(psutil.Process().children())
    episode, act = begin()
    first = act("run_epochs", num_epochs=2)
    assert first["reward"] == pytest.approx(
        0.3 * first["best_val_accuracy"] + 0.05 - 0.05 * max(0, first["train_accuracy"] - first["val_accuracy"] - 0.08)
    )
    assert act("adjust_learning_rate", new_lr=0.01)["reward"] == 0
    assert act("toggle_augmentation", enabled=True, strength=0.2)["reward"] == 0
    act("run_epochs", num_epochs=4)
    act("configure_training", optimizer="sgd")
    last = act("submit_model")
    assert set(psutil.Process().children()) <= before, "its process has ended"

    campaign = perdure.load(episode.campaign_file)
    (run,) = campaign.runs
    assert (run.state, run.step, run.steered, run.seed) == ("done", 6, True, 7)
    assert [row["learning_rate"] for row in run.metrics()] == [0.001] * 2 + [0.01] * 4, (
        "unconfigured, it has the defaults"
    )
    assert last["val_loss_history_last_10"] == [row["val/loss"] for row in run.metrics()]
    assert 0 < last["score"] == last["reward"] == pytest.approx((run.results["test/accuracy"] - 0.9) / 0.085)
    assert json.loads((campaign.folder.parent.parent / "episode.json").read_text())["score"] == last["score"]

    replay = campaign.fork(run.id, {"epochs": 6}, at=4)
    assert (replay.metrics(), replay.results) == (run.metrics(), run.results)


def test_an_untrained_model_scores_0(begin):
    assert begin()[1]("submit_model")["score"] == 0
    _, act = begin()
    act("configure_training", learning_rate=0)
    act("run_epochs", num_epochs=1)
    assert act("submit_model")["score"] == 0


def test_no_action_refunds_the_budget_and_the_score_is_paid_once(begin):
    _, act = begin(dataclasses.replace(TASK, epochs=5))
    assert act("configure_training", learning_rate=0.01)["remaining_budget"] == 5
    trained = act("run_epochs", num_epochs=3)
    assert "test_accuracy" not in trained
    again = act("configure_training", optimizer="adamw", batch_size=32)
    assert (again["remaining_budget"], again["best_val_accuracy"]) == (2, trained["best_val_accuracy"])
    with pytest.raises(perdure.BadInput, match="takes 1 to 2, which is the remaining budget"):
        act("run_epochs", num_epochs=3)
    act("run_epochs", num_epochs=2)
    for name, arguments in (("run_epochs", {"num_epochs": 1}), ("configure_training", {"dropout": 0.1})):
        with pytest.raises(perdure.BadInput, match="used its budget"):
            act(name, **arguments)
    assert act("submit_model")["reward"] > 0
    for name in ("submit_model", "get_training_status"):
        with pytest.raises(perdure.BadInput, match="episode is over"):
            act(name)


def test_status_calls_earn_nothing_and_the_fifteenth_action_submits(begin):
    _, act = begin()
    act("run_epochs", num_epochs=12)
    assert [(answer["reward"], answer["done"]) for answer in (act("get_training_status") for _ in range(13))] == [
        (0, False)
    ] * 13
    last = act("get_training_status")
    assert (last["done"], last["current_epoch"]) == (True, 12)
    assert last["reward"] == last["score"] > 0


def test_divergence_costs_reward_and_ends_training_but_keeps_the_best_weights(begin):
    _, act = begin()
    act("adjust_learning_rate", new_lr=0.01)
    act("run_epochs", num_epochs=4)
    act("adjust_learning_rate", new_lr=100)
    diverged = act("run_epochs", num_epochs=5)
    assert (diverged["is_diverged"], diverged["convergence_signal"], diverged["reward"]) == (True, "diverged", -0.2)
    with pytest.raises(perdure.BadInput, match="has diverged"):
        act("run_epochs", num_epochs=1)
    last = act("submit_model")
    assert last["score"] == scoring.score(TASK, [scoring.Epoch(0, 0, 0, 0)], last["test_accuracy"]) > 0


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("run_epochs", {"num_epochs": -3}, "an integer from 1 up to 20"),
        ("run_epochs", {"num_epochs": 21}, "an integer from 1 up to 20"),
        ("adjust_learning_rate", {}, "needs new_lr"),
        ("adjust_learning_rate", {"new_lr": float("nan")}, "a number from 0 up to 100"),
        ("configure_training", {"dropout": 0.1, "optimizer": "lion"}, "one of adam, adamw, sgd"),
        ("configure_training", {"epochs": 999}, 'has no argument "epochs"'),
        ("configure_training", [], "must be an object"),
        ("run_epoch", {}, 'Did you mean "run_epochs"'),
    ],
)
def test_a_refused_call_changes_nothing_and_costs_no_action(begin, name, arguments, said):
    episode, _ = begin()
    with pytest.raises(perdure.BadInput, match=said):
        episode.call(name, arguments)
    assert (episode.status()["remaining_actions"], episode.campaign_file) == (15, None)


def test_an_unknown_task_is_an_error():
    with pytest.raises(perdure.BadInput, match='Did you mean "easy_digits"'):
        task_named("easy_digit")


def test_a_long_action_says_how_to_wait_and_pays_its_reward_once(begin):
    episode, _ = begin(patience=0.05)
    answer = episode.call("run_epochs", {"num_epochs": 2})
    assert (answer["pending"], "Call get_training_status" in answer["message"]) == (True, True)
    while answer.get("pending"):
        assert answer["reward"] == 0
        answer = episode.call("get_training_status", {})
    assert (answer["current_epoch"], answer["remaining_actions"], answer["reward"] > 0) == (2, 14, True)
    assert episode.call("get_training_status", {})["reward"] == 0


def test_calls_without_arguments_train_ten_epochs_and_turn_augmentation_on(begin):
    episode, act = begin(dataclasses.replace(TASK, epochs=13))
    act("toggle_augmentation", enabled=False, strength=0.9)
    assert act("toggle_augmentation", enabled=True)["current_config"]["augmentation_strength"] == 0.9
    act("toggle_augmentation", enabled=False)
    act("toggle_augmentation")
    assert [act("run_epochs")["epochs_just_trained"] for _ in range(2)] == [10, 3]
    (run,) = perdure.load(episode.campaign_file).runs
    steered = [change["values"] for change in run.changes if change["command"] == "steer"]
    assert (run.step, steered[-1]) == (13, {"augmentation": True, "augmentation_strength": 0.5})


def test_the_status_has_the_rate_the_settings_and_the_time_that_the_run_had(begin):
    episode, act = begin()
    first = act("get_training_status")
    assert (first["current_lr"], first["current_config"], first["epoch_time_seconds"]) == (0.001, DEFAULTS, None)
    changed = {"learning_rate": 0.01, "lr_schedule": "warmup_cosine"}
    assert act("configure_training", **changed)["current_lr"] == 0.01
    act("run_epochs", num_epochs=2)
    status, (run,) = act("get_training_status"), perdure.load(episode.campaign_file).runs
    assert status["current_lr"] == run.metrics()[-1]["learning_rate"] < 0.01
    assert status["epoch_time_seconds"] == run.metrics(system=True)[-1]["epoch_seconds"] > 0
    assert status["current_config"] == DEFAULTS | changed


def test_an_action_after_a_pending_one_waits_for_both_and_no_reward_is_lost(begin):
    _, act = begin()
    patient = [act("run_epochs", num_epochs=count) for count in (2, 3, 4)] + [act("submit_model")]
    episode, _ = begin(patience=0)
    hasty = [episode.call("run_epochs", {"num_epochs": count}) for count in (2, 3, 4)]
    hasty.append(episode.call("submit_model", {}))
    assert [(answer.get("pending"), answer["current_epoch"]) for answer in hasty] == [
        (True, 0),
        (None, 5),
        (True, 5),
        (None, 9),
    ]
    assert hasty[-1]["grade"] == patient[-1]["grade"]
    assert sum(answer["reward"] for answer in hasty) == pytest.approx(sum(answer["reward"] for answer in patient))


def test_a_call_that_is_refused_after_its_wait_leaves_the_earlier_answer_to_fetch(begin):
    episode, _ = begin(dataclasses.replace(TASK, epochs=2), patience=0)
    assert episode.call("run_epochs", {})["pending"]
    with pytest.raises(perdure.BadInput, match="used its budget"):
        episode.call("run_epochs", {})
    answer = episode.call("get_training_status", {})
    assert (answer["current_epoch"], answer["remaining_actions"], answer["reward"] > 0) == (2, 14, True)


def test_a_submission_after_a_pending_last_action_gets_that_actions_score(begin):
    episode, act = begin(patience=0)
    for _ in range(14):
        act("get_training_status")
    assert episode.call("run_epochs", {"num_epochs": 12})["pending"]
    last = episode.call("submit_model", {})
    assert (last["auto_submitted"], last["current_epoch"], last["grade"]["score"] > 0) == (True, 12, True)


def test_missing_data_ends_the_episode_with_its_cause(begin, tmp_path):
    episode, act = begin(TASKS["easy_mnist"], {"easy_mnist": {"data_dir": str(tmp_path)}})
    with pytest.raises(perdure.BadInput, match=r"without a score.*should contain train-images"):
        act("run_epochs", num_epochs=1)
    assert episode.done
