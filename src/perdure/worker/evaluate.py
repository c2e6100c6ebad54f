"""An attempt at evaluating a window with a function."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perdure.config import yamlfile
from perdure.config.identity import complete
from perdure.config.schema import ConfigType, UntypedConfig
from perdure.config.steering import config_at
from perdure.config.validation import Invalid
from perdure.errors import BadInput, Damaged, Interrupted
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.inbox import Command, read_journal, steered_values
from perdure.store.layout import AttemptFolder, RunFolder, WindowFile
from perdure.store.reads import read_by
from perdure.store.records import Cause, Outcome
from perdure.training.checkpoint.snapshots import WindowSnapshot, read_snapshot
from perdure.training.rng import imports_draw_nothing, seed_globals
from perdure.worker.inputs import InputWatch
from perdure.worker.jobs import EvaluateJob
from perdure.worker.output import note
from perdure.worker.provenance.recorder import Recorder
from perdure.worker.scoring import Scoring, numbers_of
from perdure.worker.signals import ShutdownSignals
from perdure.worker.torch_setup import TorchSetup, load_function
from perdure.worker.usercode import UserCode, config_class
from perdure.worker.work import Failure

#: The fields of a snapshot that come from its run.
Describe = Callable[[WindowFile], dict[str, Any]]


class EvaluateWork(Scoring):
    def __init__(self, job: EvaluateJob, shutdown: ShutdownSignals) -> None:
        super().__init__(job, shutdown)
        self._torch = TorchSetup(job, job.cuda_index)

    def environment(self) -> dict[str, str]:
        return self._torch.environment()

    def do(self, attempt: AttemptFolder, journal: list[Command]) -> Outcome:
        job = self._job
        assert job.evaluation.function is not None
        self.begin(attempt)
        trained = RunFolder(Path(job.trained)) if job.trained else None
        inputs = InputWatch(job, trained.spec().identity.inputs if trained else {})
        main = (trained and trained.spec().identity.function) or job.evaluation.function
        recorder = Recorder(job, trained) if trained else None
        # Every score is durable, so there is nothing to wait for when it is told to stop.
        with (
            UserCode.of(Path(job.root), main, job.pythonpath) as code,
            self._torch.settings(),
            self._shutdown.raising(lambda: True),
        ):
            describe = self._of_external() if trained is None else self._of_run(trained, code)
            evaluate, recorded = load_function(code, job.preload, job.evaluation.function, evaluator=True), None
            for file in self.todo:
                try:
                    about = describe(file)
                except Damaged as error:
                    self._set_aside(file, error)
                    continue
                self.identify(file)
                returned = self._evaluate(evaluate, file, about)
                inputs.check_if_due()
                if (sources := read_by(attempt, Path(job.root)) | (recorded or {}) | code.sources()) != recorded:
                    files.write_json(attempt / layout.SOURCES, recorded := sources)
                if recorder is not None:
                    recorder.add_code(code.contents)
                    recorder.write(self.environment()["device"])
                self.record(file, returned)
        return self.outcome()

    def _evaluate(self, evaluate: Callable[..., Any], file: WindowFile, about: dict[str, Any]) -> Any:
        evaluation = self._job.evaluation
        about |= {"episodes": evaluation.episodes, "seed": evaluation.seed, "device": self._torch.device}
        snapshot: WindowSnapshot[Any] = WindowSnapshot(step=file.step, path=file.path, **about)
        seed_globals(evaluation.seed)  # For each, so that no score depends on which came before it.
        try:
            with imports_draw_nothing():
                values = numbers_of(evaluate(snapshot), evaluation.episodes)
        except BadInput as error:
            raise Failure(f"the evaluator, at step {file.step}: {error}", Cause.CONFIG) from None
        except Exception:
            note(f"perdure: the evaluator raised an exception at step {file.step}")
            raise
        if self._shutdown.poll():
            raise Interrupted  # It may have caught the signal, and returned early.
        return values

    def _of_run(self, run: RunFolder, code: UserCode) -> Describe:
        identity, changes = run.spec().identity, steered_values(read_journal(History(run)))
        function = identity.function and load_function(code, self._job.preload, identity.function)
        kind = ConfigType(config_class(function) if function else None)
        first = complete(identity.config, run.assumed(), kind.fields()[0], {})[0]

        def describe(file: WindowFile) -> dict[str, Any]:
            try:
                config = kind.build(config_at(file.step, first, changes, identity.lineage or []))
            except Invalid as problem:
                raise BadInput(f"The run's config does not fit the code as it is now: {problem}") from None
            about = {"config": config, "fold": identity.fold, "folds": identity.folds, "run_seed": identity.seed}
            return about | {"state": read_snapshot(file.path).state}

        return describe

    def _of_external(self) -> Describe:
        values = yamlfile.load_plain(Path(self._job.config_file)) if self._job.config_file else {}
        return lambda file: {
            "config": UntypedConfig(values),
            "fold": None,
            "folds": None,
            "run_seed": None,
            "state": {},
        }

    def _set_aside(self, file: WindowFile, error: Damaged) -> None:
        """It is then missing, and a replay can make it again."""
        with contextlib.suppress(FileNotFoundError):
            file.path.rename(file.path.with_suffix(".damaged"))
        self.warnings.append(f"the snapshot at step {file.step} is damaged, so it counts as missing: {error}")
        note(f"perdure: warning: {self.warnings[-1]}")
