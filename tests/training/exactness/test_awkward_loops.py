"""Each loop is trained straight, and with a SIGKILL. The two end the same, or the user is told why not."""

import json
import re
import shutil

import pytest

from harness import PROGRAMS

SOURCE = (PROGRAMS / "awkward.py").read_text()
LOOPS = re.findall(r"^def ((?:same|told|loud)_\w+)", SOURCE, re.MULTILINE)
LOUD = {
    "optimizer_behind_an_updater": '"update.optimizer" changes in the loop',
    "attribute_of_a_class": '"Noisy.calls" is carried',
    "data_set_with_a_counter": '"data" changes in the loop (in data.reads)',
    "change_of_the_config": "the loop changes run.config",
    "hook_that_cannot_be_rebuilt": '"model._forward_hooks',
    "state_that_does_not_come_back": "did not restore source.count",
    "stateful_data_loader": '"loader" is a StatefulDataLoader',
    "streaming_data_set": '"stream" is a streaming dataset',
    "new_batches": '"data.batches" is a new Batches',
    "new_scheduler_with_a_new_function": '"phase.scheduler" is a new LambdaLR',
    "file_that_a_resume_empties": "the file rows.csv, which is open during the loop, and a resume would empty it",
    "loader_with_a_generator": "Use perdure.Stream(loader) instead",
    "data_frame": "A DataFrame cannot be saved, so keep its data in a list",
    "held_iterator": "at step 12 of 100 while a variable still referred to its iterator",
    "caught_exception": "ended the loop at step 12 of 20, and the function caught it",
    "cudnn_benchmark": "cudnn.benchmark is on",
    "change_of_torchs_settings": "the loop calls torch.set_default_dtype",
}


def trained(project, prefix):
    """The straight run and the killed one of each loop."""
    for name in ("awkward.py", "faults.py"):
        shutil.copy(PROGRAMS / name, project.root)
    project.write("drawn.py", "import torch, numpy\nPROJECTION = torch.randn(4) + numpy.random.rand()")
    loops = [loop for loop in LOOPS if loop.startswith(prefix)]
    grid = f"grid.loop = {json.dumps(loops)}\ngrid.kill = [false, true]"
    project.write("c.toml", f'train = "awkward.py:train"\npreload = ["torch._dynamo"]\ncheckpoints.every = 4\n{grid}')
    project.run("--slots", "2")
    runs = {(run.config["loop"], run.config["kill"]): run for run in project.runs()}
    assert {(kill, run.attempts) for (_, kill), run in runs.items()} == {(False, 1), (True, 2)}
    return {loop: (runs[loop, False], runs[loop, True]) for loop in loops}


def ending(run):
    return run.step, run.digest, run.results, run.metrics()


def test_what_is_given_comes_back_whole_and_raises_no_alarm(project):
    runs = trained(project, "same_")
    assert {loop: pair[0].warnings + pair[1].warnings for loop, pair in runs.items()} == {loop: [] for loop in runs}
    assert [loop for loop, (straight, killed) in runs.items() if ending(straight) != ending(killed)] == []
    assert all(killed.exactness == "confirmed" for _, killed in runs.values() if killed.metrics())
    assert runs["same_bf16_weights_with_fp32_optimizer_state"][1].results == {"dtype": "torch.float32"}
    weights = runs["same_trainer_that_holds_everything"][1].weights()
    assert set(weights) == {"model.weight", "model.bias", "average.weight", "average.bias", "seen"}


def marked_names(loop):
    """Each name in a comment, with its line. A loop's helpers stand between the loop before it and itself."""
    end = SOURCE.index("\n\n\n", SOURCE.index(f"def {loop}("))
    start = SOURCE.index("\n\n\n", SOURCE.index(f"def {LOOPS[LOOPS.index(loop) - 1]}("))
    found = re.compile(r"  # (\w+)$", re.MULTILINE).finditer(SOURCE, start, end)
    return {match[1]: SOURCE.count("\n", 0, match.start()) + 1 for match in found}


def test_what_is_not_given_is_named_with_its_line_before_any_kill(project):
    for loop, (straight, killed) in trained(project, "told_").items():
        told = {re.match(r'(?:the )?"?(\w+)', warning)[1]: warning for warning in straight.warnings}
        assert set(told) == set(marked_names(loop)) != set(), (loop, straight.warnings)
        for name, line in marked_names(loop).items():
            assert re.search(rf"awkward\.py:{line}\b", told[name]), loop
        first_attempt = (killed.folder.parent / "attempts/0001/log.txt").read_text()
        assert all(warning in first_attempt and warning in killed.warnings for warning in told.values()), loop
        assert straight.exactness == "at risk", loop


def test_what_else_a_resume_cannot_repeat_is_told(project):
    runs = trained(project, "loud_")
    assert set(runs) == {f"loud_{name}" for name in LOUD}
    for name, said in LOUD.items():
        straight, killed = runs[f"loud_{name}"]
        assert any(said in warning for warning in killed.warnings), (name, killed.warnings)
        if name != "state_that_does_not_come_back":
            assert [said in warning for warning in straight.warnings] == [True], (name, straight.warnings)
    assert runs["loud_state_that_does_not_come_back"][1].exactness == "differs"


@pytest.mark.parametrize("how", ["exec(SOURCE)", "exec(compile(SOURCE, '<cell 3>', 'exec'))"])
def test_code_without_a_file_is_checked_too(project, how):
    source = "def train(run):\n  total = 0\n  for step in run.steps(3):\n    total += step"
    (warning,) = project.function(f"SOURCE = {source!r}\n{how}").done_inline().warnings
    assert re.match(r'"total" \(created at <[\w ]+>:2, assigned at <[\w ]+>:4\)', warning)


def test_a_search_that_fails_says_so_and_the_run_goes_on(project):
    source = """
        class Touchy:
            @property
            def __class__(self): raise RuntimeError("hands off")
        def train(run):
            touchy = Touchy()
            for step in run.steps(3): run.log(x=id(touchy) > 0)
        """
    run = project.function(source).done_inline()
    assert run.step == 3
    assert [warning.split(" (")[0] for warning in run.warnings] == ["the check for unsaved state failed"]
