"""The same call inside a campaign: in its function, and as its command."""

import shutil
import sys
from pathlib import Path

import pytest

import perdure

# To print one of Lightning's own warnings, pytest's main process would import all of Lightning.
pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

FUNCTION = """
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
            self.get_run = lambda: run

        def training_step(self, batch):
            happen(self.global_step + 1, self.get_run())
            perdure.log(own=self.global_step)
            return self.layers(batch).square().mean()

        def validation_step(self, batch):
            self.log("val_loss", abs(self.current_epoch - 1.0))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_end(self):
            self.has_ended = True

    def train(run):
        model, loader = Net(run), torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=4, shuffle=True)
        trainer = lightning.Trainer(max_epochs=6, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        perdure.fit(trainer, model, loader, loader) if PERDURE else trainer.fit(model, loader, loader)
        return {"weight": model.layers[1].weight.sum().item(), "steps": trainer.global_step, "ended": model.has_ended}
    """


def campaign(project, top="", *, plain=False):
    toml = f'preload = ["lightning"]\ngoal = "min val_loss"\n{top}\n[checkpoints]\nevery = 2'
    return project.function(FUNCTION.replace("PERDURE", str(not plain)), toml)


def test_a_function_is_retried_from_its_checkpoint(project, no_alarm):
    campaign(project).run(faults={5: "nap", 8: "SIGKILL"})
    run = project.only()
    assert (run.state, run.attempts, run.warnings) == ("done", 2, [])
    assert [row["own"] for row in run.metrics()] == list(range(18))
    (plain,) = campaign(project, plain=True).inline(dir=project.root / "plain")
    assert run.results == plain.results


def test_a_fork_goes_on_from_the_middle_of_an_epoch(project, no_alarm):
    parent = campaign(project).done_inline()
    project.cli("fork", "c.toml", parent.id, "--at", "8")
    fork = next(run for run in project.runs(all=True) if run.id != parent.id)
    assert (fork.state, fork.digest, fork.metrics()) == ("done", parent.digest, parent.metrics())


def test_patience_ends_the_trainer_through_its_own_hooks(project):
    run = campaign(project, "patience = 2").done_inline()
    assert (run.step, run.results["steps"], run.results["ended"]) == (12, 12, True)


def test_the_example_is_exact_as_a_command(project, no_alarm):
    shutil.copy(Path(perdure.__file__).parent / "examples/transformers/train.py", project.root)
    project.write("c.toml", f'command = ["{sys.executable}", "train.py", "--epochs", "1"]\ngoal = "min eval_loss"')
    project.run()
    run = project.only()
    assert (run.state, run.step, run.warnings) == ("done", 64, [])
    assert run.digest is not None
    assert run.value("eval_loss") < 2.3  # Guessing would give the logarithm of ten.


def test_anything_but_a_trainer_is_refused(project):
    (run,) = project.function("def train(run):\n    perdure.fit(torch.nn.Linear(1, 1))").inline()
    assert "takes a Lightning or Hugging Face Trainer as its first argument, not a Linear" in run.error


def test_an_operation_without_a_deterministic_kernel_fails_the_trainer_once(project):
    campaign(project).edit("train.py", "max_epochs=6,", "max_epochs=6, deterministic=True,")
    project.edit("train.py", "perdure.log(own=self.global_step)", "batch.put_(torch.tensor([0]), torch.ones(1))")
    assert "put_ has no deterministic kernel" in project.run(status=1).stderr
    assert (project.only().cause, project.only().attempts) == ("config", 1)
