import os

import pytest
from safetensors.torch import load_file, save_file


@pytest.mark.parametrize(
    ("options", "kills"),
    [
        ("best", (2, 4, 8, 11, 15)),
        ("lora accumulate bf16 best", (3, 5, 8)),
        ("mid-epoch early list", (4, 8, 10)),
        ("plateau workers model-init", (4, 12)),
        ("iterable accumulate", (4, 6, 10)),
        ("streaming", (4, 10)),
        ("seq2seq unseeded", (8,)),
        ("extras", (6, 10)),
    ],
)
def test_a_killed_fit_ends_as_the_plain_trainer_does(script, options, kills):
    script("hf.py", options).resumes_exactly(*kills)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("resume", "resume_from_checkpoint"),
        ("persistent", "dataloader_persistent_workers"),
        ("own-loop", "OwnLoop, which has its own training loop"),
    ],
)
def test_what_cannot_be_resumed_is_refused(script, options, message):
    assert message in script("hf.py", options).start(status=2)


def test_another_set_up_is_refused(script):
    killed = script("hf.py").killed_in(4)
    assert '"trainer.args"' in killed.start("clip", status=2)
    assert "returned a different batch for step 3" in killed.start("other-data", status=2)


def test_the_digest_is_that_of_an_uninterrupted_run(script):
    twice = script("hf.py", "best")
    twice.start()
    straight = twice.run.digest
    twice.start(status=-9, PERDURE_FORCE=1, FAULT="SIGKILL 8")
    twice.start()
    assert (twice.run.attempts, twice.run.digest) == (2, straight)
    assert {"eval_runtime", "train_runtime"} <= twice.run.metrics(system=True)[-1].keys()


def test_other_pretrained_weights_are_a_change(script):
    tuned = script("hf.py")
    tuned.start("save-base", SHIFT=0)
    tuned.start("pretrained")
    tuned.start("save-base", SHIFT=1)
    assert "base/model.safetensors has changed" in tuned.start("pretrained")


def test_other_first_weights_are_a_change_if_the_script_sets_a_seed(script):
    seeded = script("hf.py")
    source = seeded.folder / "hf.py"
    source.write_text(source.read_text().replace("seed_quietly(0)", 'torch.manual_seed(int(on("other-seed")))'))
    os.utime(source, (0, 0))
    assert 'produced a different "model"' in seeded.killed_in(4).start("other-seed", status=2)


def test_a_best_checkpoint_that_another_run_has_replaced_is_reported(script):
    killed = script("hf.py", "best worse").killed_in(15)
    best = killed.folder / "out/checkpoint-5/model.safetensors"
    save_file({name: weights + 1 for name, weights in load_file(best).items()}, best)
    assert "may not have been exact" in killed.start()
    assert "has been replaced or deleted" in killed.run.warnings[-1]


def test_a_callbacks_media_are_there_once(script):
    (fitted := script("hf.py", "media")).resumes_exactly(4)
    texts = [(each["step"], each["text"]) for each in fitted.run.media()]
    assert texts == [(step, str(step)) for step in range(1, fitted.run.step + 1)]
