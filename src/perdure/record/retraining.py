"""Training a run again in scratch space, each of its steps with the code that first trained it."""

import contextlib
import dataclasses
import math
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from perdure import processes
from perdure.campaign.verify import NEVER, script_arguments
from perdure.config.identity import Identity
from perdure.engines.local import FreshEngine
from perdure.record.checkout import ScratchCheckout
from perdure.record.stored import Span
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.store import files, layout
from perdure.store.history import History
from perdure.store.layout import CampaignFolder, RunFolder
from perdure.store.provenance import Provenance
from perdure.store.records import Cause, State
from perdure.store.replays import hand_journal_on
from perdure.worker.jobs import TrainJob

REPORT_SECONDS = 30.0


class Unfinished(Exception):
    """The training failed, so there is nothing to compare."""


def distinct(spans: list[Span], *, every_resume: bool) -> list[tuple[Span, float]]:
    """The spans at which the code or the launch settings change, each with its last step. Skips exact resumes."""
    found: list[tuple[Span, float]] = []
    for span in spans:
        is_same = bool(found) and not every_resume and _adds_nothing(found[-1][0].provenance, span.provenance)
        found.append((found.pop()[0] if is_same else span, span.made.last))
    return found


def _adds_nothing(before: Provenance, now: Provenance) -> bool:
    code = {name: digest for name, digest in now.files.items() if name != now.campaign_file}
    return before.launch == now.launch and code.items() <= before.files.items()


@dataclass
class Retraining:
    original: History
    spans: list[tuple[Span, float]]
    checkout: ScratchCheckout
    scratch: CampaignFolder
    gpus: list[str]
    signals: DriverSignals
    progress: Progress

    def train(self, limit: float) -> History:
        """Trains to the end, or to a checkpoint at step `limit`. Raises `Unfinished`."""
        spec = self.original.run.spec()

        def fill(prepared: RunFolder) -> None:
            files.write_json(prepared.assumed_file, self.original.run.assumed())
            hand_journal_on(self.original, prepared)

        run = self.scratch.create(dataclasses.replace(spec, identity=self._identity(spec.identity)), fill)
        step = 0
        while step < limit:
            span, last = next(each for each in self.spans if step < each[1] or each is self.spans[-1])
            self.checkout.put_code(span)
            attempt = run.attempt(len(run.attempts()) + 1)
            self._do(self._job(span, run, attempt.number, min(last, limit)), span)
            if (outcome := attempt.outcome()) is not None and outcome.state.finished:
                break
            is_planned = outcome and outcome.state is State.INTERRUPTED and outcome.cause in (Cause.PAUSE, Cause.FORK)
            if not is_planned or step == (step := History(run).resume_step()):
                tail = files.tail(attempt / layout.LOG, 3000).decode(errors="replace").rstrip()
                raise Unfinished(tail or "The process exited without any output.")
        return History(run)

    def _identity(self, identity: Identity) -> Identity:
        """The inputs have been compared already, and the worker would refuse changed ones."""
        identity, moved = dataclasses.replace(identity, inputs={}), self.checkout.moved
        if (script := self.spans[0][0].provenance.launch.script) is not None:
            words = [sys.executable, *map(moved, [*script, *script_arguments(identity.config, identity.seed)])]
            config = {f"word{number}": word for number, word in enumerate(words)}
            return dataclasses.replace(identity, command=[f"{{{name}}}" for name in config], config=config)
        if identity.command is not None:
            program, *arguments = map(moved, identity.command)
            is_gone = os.sep in program and not (self.checkout.root / program).exists()
            program = sys.executable if is_gone and Path(program).name.startswith("python") else program
            return dataclasses.replace(identity, command=[program, *arguments])
        place, _, name = str(identity.function).rpartition(":")
        return dataclasses.replace(identity, function=f"{moved(place)}:{name}")

    def _job(self, span: Span, run: RunFolder, number: int, halt_at: float) -> TrainJob:
        launch = span.provenance.launch
        (folder := self.checkout.place(launch.cwd)).mkdir(parents=True, exist_ok=True)
        return TrainJob(
            root=str(folder),
            run=str(run.path),
            campaign=str(self.original.run.campaign),
            number=number,
            token=os.urandom(8).hex(),
            preload=launch.preload,
            pythonpath=[str(self.checkout.place(each)) for each in (*launch.pythonpath, *self._import_paths(span))],
            threads=launch.threads,
            gpus=self.gpus,
            deterministic=launch.deterministic,
            processes=launch.processes,
            reshard=True,
            every=NEVER,
            keep=1,
            require=[],
            halt_at=None if halt_at == math.inf else int(halt_at),
        )

    def _import_paths(self, span: Span) -> list[str]:
        """Import paths to the user's files that scratch space lacks, such as those of an editable install."""
        return [each for each in span.provenance.import_paths if each != "."]

    def _do(self, job: TrainJob, span: Span) -> None:
        variables = {}
        if self.original.run.spec().identity.command is not None and (paths := self._import_paths(span)):
            folders = [*(str(self.checkout.place(each)) for each in paths), os.environ.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        with processes.variables_set(variables), contextlib.closing(FreshEngine(job.threads)) as engine:
            engine.start("reproduce", job)
            reported = time.monotonic()
            while not (ended := engine.wait(0.2)):
                self.signals.check()
                beat = RunFolder(Path(job.run)).attempt(job.number).heartbeat()
                if beat and beat.steps and time.monotonic() > reported + REPORT_SECONDS:
                    reported = time.monotonic()
                    self.progress.say(f"step {beat.step:,} of {job.halt_at or beat.steps:,}")
            self.signals.check()
        if (reply := ended[0].reply) is not None and reply.error:
            raise Unfinished(reply.error)
