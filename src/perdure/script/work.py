"""An attempt whose loop a script drives, between the script's first call to Perdure and its exit."""

import contextlib
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from perdure import opened
from perdure.config.fingerprints import EDITED, Source, Sources
from perdure.config.schema import ConfigType
from perdure.errors import Damaged, Diverged, Interrupted
from perdure.script.inputs import Inputs
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.inbox import Command, read_journal
from perdure.store.layout import AttemptFolder, RunFolder
from perdure.store.media import Entry
from perdure.store.provenance import Launch
from perdure.store.records import Cause, Heartbeat, Outcome, Program, State
from perdure.training.checkpoint.resume import Checkpoint
from perdure.training.device_generators import is_started
from perdure.training.loop import CALLED_TWICE, Phase
from perdure.training.rng import imports_draw_nothing
from perdure.training.run import Run
from perdure.worker.attempt import Attempt
from perdure.worker.jobs import TrainJob
from perdure.worker.loop_work import LoopWork
from perdure.worker.provenance.recorder import Recorder
from perdure.worker.signals import ShutdownSignals
from perdure.worker.torch_setup import describe_machine
from perdure.worker.usercode import UserCode
from perdure.worker.work import Failure, plain_results

#: The time of a process's start is known no better than this.
START_SLACK_SECONDS = 2.0


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _started_device() -> str:
    return next(filter(is_started, ("cuda", "xpu")), "cpu")


def _first_start(run: RunFolder) -> float:
    for attempt in run.attempts():
        with contextlib.suppress(Damaged):
            return attempt.start().time
    return math.inf


def _launch_of(script: Path) -> Launch:
    module = getattr(sys.modules["__main__"].__spec__, "name", "").removesuffix(".__main__")
    return Launch(
        threads=torch.get_num_threads(),
        gpus=torch.cuda.device_count(),
        script=["-m", module] if module not in ("", "__main__") else [str(script)],
        cwd=os.path.relpath(opened.first_folder, script.parent),
    )


class ScriptWork(LoopWork):
    """It seeds nothing and changes none of torch's settings, so the script gives the numbers that it always did."""

    def __init__(self, job: TrainJob, shutdown: ShutdownSignals, script: Path | None) -> None:
        """`script` is None for a command, whose worker records its sources."""
        run = RunFolder(Path(job.run))
        super().__init__(job, run, run.spec(), shutdown)
        self._script = script
        self._shielded = contextlib.ExitStack()
        self._code = UserCode(Path(job.root), "")
        self._known: Sources = {}
        self._inputs = Inputs(Path(job.root), _first_start(run), time.time())
        self._has_ended = False
        self._looked_at = psutil.Process().create_time() + START_SLACK_SECONDS

    def environment(self) -> dict[str, str]:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return describe_machine(_started_device(), torch.get_num_threads(), is_deterministic)

    @property
    def resume(self) -> Checkpoint | None:
        return self._loop.resume if self._loop else None

    @property
    def phase(self) -> Phase:
        return self._loop.phase if self._loop else Phase.SETUP

    def start(self, attempt: AttemptFolder, journal: list[Command]) -> Run[Any]:
        self._take_up(attempt)
        self._recorder = Recorder(self._job, self._run, self._spec.identity.inputs, of_program=self._script is None)
        if self._script is not None:
            self._recorder.launch = _launch_of(self._script)
        self._sources()
        self._record_provenance(durable=False)
        loop = self._make_loop(journal, ConfigType(None), cuda=device().type == "cuda")
        if _started_device() != "cpu" and not torch.are_deterministic_algorithms_enabled():
            text = (
                "some GPU kernels give different results each time they run, so a resume may not be exact. Call "
                "torch.use_deterministic_algorithms(True) at the start of the script"
            )
            loop.exactness.findings.add(text, "deterministic")
        self._shielded.enter_context(imports_draw_nothing(lambda: self.phase is Phase.LOOP))
        return self._make_run(loop, device())

    def first_row(self) -> dict[str, Any]:
        """What has been logged before the loop."""
        return dict(self._loop.saver.log.exact.open) if self._loop else {}

    def first_media(self) -> dict[str, Entry]:
        return self._loop.saver.log.media.before_loop() if self._loop else {}

    def give_up(self) -> Outcome:
        """Before its loop has begun."""
        with contextlib.suppress(Interrupted):
            self.finish(Interrupted())
        return Outcome(state=State.INTERRUPTED, cause=Cause.CONFIG, step=self.report().step)

    def finish(self, error: BaseException | None) -> Outcome:
        """`error` is what the script has ended with."""
        if (loop := self._loop) is None:
            raise error or Interrupted
        self._shielded.close()
        try:
            if isinstance(error, Diverged):
                results = None if error.results is None else plain_results(error.results)
                digest = loop.finish(alone=True)
            elif failure := loop.failure or error or self._caught(loop.exactness.raised_at, loop.step):
                raise failure
            elif loop.phase is Phase.SETUP and self._shutdown.poll():
                raise Interrupted
            else:
                for name in self._inputs.replaced(self._run.attempts()[:-1]):
                    text = (
                        f"the script read {name}, which was written while this run was interrupted, perhaps by "
                        "another run"
                    )
                    loop.exactness.findings.add(f"{text}. Give each run its own files", name)
                results, digest = {} if self._script else None, loop.finish()
        finally:
            with contextlib.suppress(OSError):
                loop.saver.log.flush()
            loop.close()
        self._has_ended = True
        self._record_sources()
        return self._outcome(loop, digest, results, None if error is None else str(error))

    @staticmethod
    def _caught(place: str | None, step: int) -> Failure | None:
        text = f"an exception from {place} ended the loop in step {step}, so the run is not done"
        return None if place is None else Failure(f"{text}. To stop early on purpose, use break")

    def _record_sources(self) -> None:
        if self._script is not None:
            super()._record_sources()
        else:
            self._record_provenance()

    def _record_provenance(self, *, durable: bool = True) -> None:
        assert self._recorder is not None
        if self._script is None and os.path.isfile(main := getattr(sys.modules["__main__"], "__file__", "")):
            self._code.imported(Path(main).absolute(), {})
        self._recorder.add_code(self._code.contents)
        self._recorder.add_reads(opened.read, opened.written, self._inputs.first_start)
        self._recorder.write(self.environment()["device"], durable=durable)

    def _sources(self) -> Sources:
        """They are read after Python has read them, so one that has been edited in between equals no later version."""
        if self._script is None:
            return {}
        root, since, self._looked_at = self._script.parent, self._looked_at, time.time()
        new = self._code.imported(self._script, self._known)
        for name, source in new.items():
            is_edited = since < os.stat(root / str(source["path"])).st_mtime <= self._looked_at
            self._known[name] = Source(path=source["path"], fingerprint=EDITED) if is_edited else source
        self._known |= self._inputs.variables(new)
        # What only the code after the loop reads is read again at each start.
        ended = self._loop.ended_at if self._loop else math.inf
        return self._known | (self._inputs.read_back(ended) if self._has_ended else {}) | self._inputs.files(ended)

    def read_files(self) -> Sources:
        """For a command's worker."""
        return self._inputs.files()


class CommandAttempt(Attempt):
    """The program's part in an attempt that a campaign's worker has claimed, and will end."""

    heartbeat_file = layout.PROGRAM_HEARTBEAT
    _work: ScriptWork

    def claim(self) -> bool:
        try:
            (self.folder / self.heartbeat_file).touch(exist_ok=False)
        except FileExistsError:
            raise Failure(
                f"a second program of this command has called Perdure. {CALLED_TWICE}", Cause.CONFIG
            ) from None
        history, start = History(self.run), self.folder.start()
        try:
            resumed, self._warnings = self._work.open(history)
            if resumed != start.resumed:
                raise Damaged(f"the checkpoint at step {start.resumed} could not be read")
        except Damaged as error:
            self._damage = error
        self._journal = read_journal(history)
        self._environment = self._work.environment()
        files.write_json(self.folder / layout.PROGRAM, Program(environment=self._environment))
        return True

    def _output(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _report(self) -> Heartbeat:
        return self._work.report()

    def _record(self, outcome: Outcome) -> None:
        told = Program(environment=self._environment, outcome=outcome, sources=self._work.read_files())
        files.write_json(self.folder / layout.PROGRAM, told)
