import warm
from perdure.campaign.verify import kill_points


def verdict(project, *flags, status):
    done = project.cli("verify", "c.toml", *flags, status=status)
    assert not (project.root / "runs").exists()
    return done.stdout + done.stderr


def test_the_classify_recipe_is_exact(project):
    project.cli("init", "digits")
    (project.root / "digits.toml").rename(project.file)
    flags = ["--steps", "3", "--set", "model=deep_cnn", "augmentation=true", "dropout=0.1"]
    assert "is exact: killed and resumed from steps 1, 2" in verdict(
        project,
        "mlp_augmented,learning_rate=0.01,fold=2",
        *flags,
        status=0,
    )


def test_a_forgotten_optimizer_is_found_as_untracked_state(project):
    project.f().edit("f.py", "optimizer=optimizer, ", "")
    said = verdict(project, "--steps", "3", status=1)
    assert "first differs at step 2, after a resume from step 1, in its state: model." in said
    assert '- "optimizer" (created at f.py:' in said


def test_code_after_the_loop_that_needs_more_steps_is_explained(project):
    source = """
        def train(run):
            for step in run.steps(9, model=torch.nn.Linear(1, 1)):
                if step == 5:
                    validated = 1.0
            return {"validated": validated}
        """
    assert "such as a first validation, raise --steps" in verdict(project.function(source), "--steps", "2", status=1)


def test_a_total_that_only_the_results_show_is_found(project):
    source = (
        "def train(run):\n    total = sum(step for step in run.steps(2))\n    return {'total': total, 'in': run.folder}"
    )
    said = verdict(project.function(source), status=1)
    assert "in its results: total." in said
    assert "- the sum over run.steps (train.py:5) would include only the steps since the last resume" in said


def test_state_that_no_search_can_find_is_still_called_untracked(project):
    source = """
        import os
        def train(run):
            for step in run.steps(2):
                os.environ["DOTS"] = os.environ.get("DOTS", "") + "."
                run.log(dots=len(os.environ["DOTS"]))
        """
    assert "in its metrics: dots.\nThis looks like untracked state" in verdict(project.function(source), status=1)


FILES = """
    import time, numpy
    def train(run):
        model, average, clock = torch.nn.Linear(1, 1), torch.zeros(1), dict()
        optimizer = torch.optim.Adam(model.parameters())
        for step in run.steps(2, model=model, optimizer=optimizer, {given}):
            model(torch.ones(1)).backward()
            optimizer.step()
            average.lerp_(model.bias.data, 0.1)
            {more}
        torch.save(dict(model=model.state_dict(), optimizer=optimizer.state_dict()), run.folder / "last.pt")
        numpy.savez(run.folder / "bias.npz", model.bias.data)
        torch.save(average, run.folder / "average.pt")
        (run.folder / "train.log").write_text(str(time.time()))
    """


def test_an_average_that_is_only_written_to_a_file_is_found(project):
    said = verdict(project.function(FILES.format(given="", more="")), status=1)
    assert "in its files: average.pt." in said
    assert '- "average" (created at train.py:' in said


def test_parts_that_are_not_meant_to_be_exact_can_be_left_out(project):
    more = "clock['now'] = time.time(); run.log({'time/now': time.time()}); (run.folder / f'{time.time()}.txt').touch()"
    project.function(FILES.format(given="average=average, clock=clock", more=more))
    said = verdict(project, "--ignore", "clock.now", "--ignore", "time", "--ignore", "*.txt", status=0)
    assert "Not compared: clock.now, time, *.txt." in said


def test_an_unseeded_generator_is_found_as_nondeterminism(project):
    project.environment[warm.COLD] = "1"  # As users have it: each attempt in a new interpreter.
    source = "import os\ndef train(run):\n    for step in run.steps(2): run.log(noise=int.from_bytes(os.urandom(6)))"
    said = verdict(project.function(source), status=1)
    assert "first differs at step 1, in its metrics: noise." in said
    assert "looks like nondeterminism" in said


def test_a_failing_run_shows_its_traceback(project):
    assert "ZeroDivisionError" in verdict(project.function("def train(run): 1 / 0"), status=1)


def test_a_run_that_is_completed_once_has_nothing_to_verify(project):
    assert "does not loop over run.steps" in verdict(project.function("def train(run): ..."), status=2)
    project.write("c.toml", 'command = ["true"]')
    assert "nothing to verify" in verdict(project, status=2)


def test_kills_leave_a_step_to_redo():
    assert [kill_points(steps) for steps in (1, 2, 65)] == [[], [1], [21, 43, 64]]
