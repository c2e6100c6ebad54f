import pytest


@pytest.mark.parametrize(
    ("options", "kills"),
    [
        ("curriculum generator", (2, 4, 8, 11, 15)),
        ("old-name accumulate one-cycle bf16", (3, 5, 8)),
        ("mid-epoch early", (4, 8, 11)),
        ("plateau workers", (4, 8, 12)),
        ("iterable max-steps", (4, 8, 12)),
        ("iterable", (6, 14)),
        ("manual two-loaders", (6, 10)),
        ("swa", (8, 14)),
        ("unfreeze more-steps", (8, 10)),
        ("clean workers persistent late-validation", (4, 14)),
        ("unseeded workers", (4,)),
    ],
)
def test_a_killed_fit_ends_as_the_plain_trainer_does(script, options, kills):
    script("lit.py", options).resumes_exactly(*kills)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("ddp", "DDPStrategy"),
        ("ckpt-path", "Remove ckpt_path"),
        ("workers persistent", "Set persistent_workers=False"),
        ("iterable workers persistent", "Set persistent_workers=False"),
        ("workers any-order", "in_order=True"),
        ("own-fetching", "dataloader_iter"),
        ("max-time", "max_time"),
        ("reload", "reload_dataloaders_every_n_epochs"),
        ("finder", "LearningRateFinder"),
        ("future", "not been tested with lightning 9.0.0"),
    ],
)
def test_what_cannot_be_resumed_is_refused_before_any_step(script, options, message):
    refused = script("lit.py", options)
    assert message in refused.start(status=2)
    assert not list(refused.folder.rglob("*.ckpt"))


def test_another_set_up_is_refused_and_nothing_is_lost(script):
    killed = script("lit.py").killed_in(8)
    for option, name in [("other-data", '"train_loader.dataset"'), ("clip", '"trainer.gradient_clip_val"')]:
        assert name in killed.start(option, status=2)
    assert "returned a different batch for step 7" in killed.start("other-files", status=2)
    killed.finishes_as(killed.plain())


def test_a_split_without_a_seed_is_found(script):
    assert '"train_loader.dataset"' in script("lit.py", "unseeded-split").killed_in(4).start(status=2)


def test_other_batches_can_be_accepted_and_are_reported(script):
    killed = script("lit.py").killed_in(7)
    killed.start("other-files", IGNORE="batches")
    assert "returned a different batch for step 7" in killed.run.warnings[0]
    assert killed.run.exactness == "differs"


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_saves_at_the_end_of_the_step(script, name, status):
    stopped = script("lit.py")
    stopped.start(status=status, FAULT=f"{name} 7")
    assert (stopped.run.state, stopped.run.step) == ("interrupted", 7)
    stopped.finishes_as(stopped.plain())


def test_an_error_that_the_script_catches_does_not_make_the_run_done(script):
    failed = script("lit.py", "catch")
    failed.start(status=1, FAULT="raise 7")
    assert failed.run.state == "failed"
    assert "resuming from step 6" in failed.start()


def test_diverged_is_a_result(script):
    diverged = script("lit.py", "diverge")
    diverged.start(status=1)
    assert (diverged.run.state, diverged.run.step) == ("diverged", 4)


def test_state_that_cannot_be_saved_is_reported_after_the_first_step(script):
    output = script("lit.py", "iterator").start(status=-9, FAULT="SIGKILL 2")
    assert '"trainer.callbacks.0.ticks" is an iterator' in output


def test_a_callbacks_media_are_there_once(script):
    (fitted := script("lit.py", "media")).resumes_exactly(8)
    texts = [(each["step"], each["text"]) for each in fitted.run.media() if each["kind"] == "text"]
    assert texts == [(0, "1"), (5, "2"), (10, "3"), (15, "4")]
