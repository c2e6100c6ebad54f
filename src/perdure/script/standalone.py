"""What a script started without a campaign does with its stored run: resume, train from scratch, or skip it."""

import os
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from perdure import opened
from perdure.config.file import from_flags
from perdure.config.settings import Checkpoints
from perdure.errors import BadInput, Damaged, Diverged
from perdure.formatting import listing
from perdure.results.index import RunIndex, read_plan
from perdure.results.record import RunRecord, is_finished, stored
from perdure.results.stale import accept
from perdure.scheduler.policy import RetryPolicy
from perdure.script.identity import Script, shown
from perdure.script.inputs import changed_variables, emptied
from perdure.store import files
from perdure.store.exactness import Exactness
from perdure.store.layout import RunFolder
from perdure.store.mirrors import STORE_VARIABLE
from perdure.store.records import State
from perdure.training.checkpoint.resume import Checkpoint
from perdure.training.found.set_up import describe
from perdure.training.found.state import ITEMS, FoundState
from perdure.worker.jobs import TrainJob
from perdure.worker.output import note

if TYPE_CHECKING:
    from perdure.script.mirror import ScriptMirror

CHOICES = (
    "Set PERDURE_STALE=accept to continue from the checkpoint, or PERDURE_STALE=rerun to set the run aside and train "
    "from scratch"
)


class StandaloneRun:
    def __init__(self, script: Script) -> None:
        """All bad input is refused before anything is written."""
        self.script = script
        every = os.environ.get("PERDURE_EVERY", "").strip()
        given = {"every": int(every) if every.isdecimal() else every or None}
        self._checkpoints = from_flags(Checkpoints, given, {"every": "PERDURE_EVERY"})
        self._choice = _option("PERDURE_STALE", "accept", "rerun")
        is_forced = _option("PERDURE_FORCE", "0", "1") == "1"
        opened.pass_over(script.folder.path)
        self.mirror = _mirror_of(script)
        self._read()
        self._wait_until_free()
        if self.mirror is not None:
            self.mirror.refuse_to_repeat(self.record)
        if is_forced:
            self.start_from_scratch("PERDURE_FORCE is set")
        elif self.record.stale:
            change = f"{listing(stored(self.record).unaccepted, 4)} has changed since the script was last run"
            if self.accepts(change):
                accept(self.folder, stored(self.record).changes)
            else:
                self.start_from_scratch(change)
        self._check_variables()
        if stored(self.record).is_held:
            raise BadInput(
                f"This run is paused at step {self.record.step}. Use perdure resume {self._named}, and then run the "
                "script again."
            )
        if is_finished(self.record) and self.record.steps is None:
            self.start_from_scratch("the script finished last time without using perdure.loop")
        if self.mirror is not None:
            self.mirror.begin()

    def _check_variables(self) -> None:
        """Check the environment variables. Many do not affect training, so a change never blocks an unfinished run."""
        recorded = list(stored(self.record).history().sources()) if self.folder.attempts() else []
        if not (names := changed_variables(recorded[-1]) if recorded else []):
            return
        change = f"{listing(names, 4)} in the environment has changed since the script was last run"
        if not is_finished(self.record):
            if self.record.checkpoints:
                note(f"perdure: note: {change}. If that affects training, set PERDURE_FORCE=1 to train from scratch")
        elif not self.accepts(change):
            self.start_from_scratch(change)

    def _read(self) -> None:
        try:
            self.spec = self.script.register()
        except OSError as error:
            problem = f"{self.script.folder.path} cannot be written ({error.strerror})"
            raise BadInput(f"The runs directory {problem}. Set PERDURE_DIR to another folder.") from None
        index = RunIndex(self.script.folder, read_plan(self.script.folder), also=[self.spec.id])
        self.folder: RunFolder = index.run_folders[self.spec.id]
        self.record: RunRecord = index.on_disk(self.spec.id)
        if stored(self.record).has_lost_spec:
            files.write_json(self.folder.spec_file, self.spec)

    @property
    def _named(self) -> str:
        return shlex.join([shown(self.script.path), self.spec.name])

    def _wait_until_free(self) -> None:
        """Only silence shows that an owner on another host is dead, as after Slurm has requeued a job."""
        if self.record.state == State.RUNNING:
            attempt = self.folder.attempts()[-1]
            owner, beat = attempt.start().owner, attempt.heartbeat()
            who, deadline = f"process {owner.pid} on {owner.host}", time.monotonic() + RetryPolicy.takeover
            if owner.is_alive() is None:
                note(f"perdure: waiting to see whether {who} is still training this run")
            while owner.is_alive() is None and attempt.heartbeat() == beat:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.5)
            raise BadInput(f"This run is being trained by {who}. Wait for it, or use perdure pause {self._named}.")

    def accepts(self, change: str, fix: str = "") -> bool:
        """Whether to continue in spite of a change. If there is progress to lose, the user must decide."""
        choice, record = self._choice, self.record
        if choice is None and not is_finished(record) and record.checkpoints:
            found = f"This run has reached step {stored(record).history().resume_step()}, but {change}"
            if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
                raise BadInput(f"{found}. {fix}{CHOICES}.")
            while choice is None:
                note(
                    f"perdure: {found}. {fix}\nContinue from the checkpoint (accept), or set the run aside and train "
                    "from scratch (rerun)? [a/r]"
                )
                if not (line := sys.stdin.readline()):
                    raise BadInput(f"{CHOICES}.")
                choice = next((each for each in ("accept", "rerun") if line.strip().lower() in (each, each[0])), None)
            self._choice = choice
        return choice == "accept"

    def change_in_set_up(self, state: FoundState, saved: Checkpoint) -> str | None:
        """The change in the setup's data that requires training from scratch, or None if it can resume from `saved`."""
        names, fix = state.differences(saved.state), "If the value is random, seed it. "
        if ITEMS in names:
            fix = (
                f"If the script has its own code for resuming, remove that code: {state.called} needs the same items "
                "at every start. "
            )
            if not state.has_items:
                raise BadInput(f"The loop has no items this time. {fix}")
        elif names:
            fix += f'If it cannot affect the result, pass ignore="{names[0]}" to {state.called}. '
        if names := names or state.other_beginning(saved.state):
            if not self.accepts(describe(names), fix):
                return describe(names)
            state.accepts_other_data = True
        if paths := [shown(Path(path)) for path in emptied()]:
            note(
                f"perdure: note: starting the script again emptied {listing(paths, 4)}. To keep the earlier lines, "
                'open the file with mode "a"'
            )
        if renamed := state.renamed(saved.state):
            text = "contains the date or time, so files from earlier starts of the script are under a different name"
            note(f"perdure: note: {listing(renamed, 4)} {text}")
        return None

    def start_from_scratch(self, why: str) -> None:
        if self.folder.attempts():
            moved = self.script.folder.set_aside(self.folder)
            note(f"perdure: {why}, so the run trains from scratch. The old run is now in {shown(moved)}")
            self._read()

    def final(self) -> Checkpoint | None:
        """The final checkpoint, or None if the run has not finished."""
        if not is_finished(self.record):
            return None
        if self.record.state == State.DIVERGED:
            raise Diverged(
                f"This run has already diverged: {self.record.error}. Set PERDURE_FORCE=1 to train it from scratch."
            )
        try:
            for file in (file for file in stored(self.record).history().checkpoints() if file.final):
                return Checkpoint.read(file)
            raise Damaged("its final checkpoint is missing")
        except Damaged as error:
            raise BadInput(
                f"This run has finished, but {error}. Restore the file, or set PERDURE_FORCE=1 to train from scratch."
            ) from None

    def exactness_remark(self) -> str:
        """A remark for the last line if the run may not be exact, since the warning may be from an earlier attempt."""
        self._read()
        if self.record.resumes and self.record.exactness in (Exactness.AT_RISK, Exactness.DIFFERS):
            return f", but a resume may not have been exact: see perdure status {shlex.quote(shown(self.script.path))}"
        return ""

    def job(self) -> TrainJob:
        return TrainJob(
            root=str(self.script.path.parent),
            run=str(self.folder.path),
            number=max((attempt.number for attempt in self.folder.attempts()), default=0) + 1,
            token=os.urandom(8).hex(),
            preload=[],
            threads=0,
            gpus=[],
            deterministic=False,
            every=self._checkpoints.every,
            keep=self._checkpoints.keep,
            require=[],
        )


def _mirror_of(script: Script) -> "ScriptMirror | None":
    if not os.environ.get(STORE_VARIABLE, "").strip():
        return None
    from perdure.script.mirror import ScriptMirror

    return ScriptMirror(script, pull=_option("PERDURE_PULL", "0", "1") != "0")


def _option(name: str, *choices: str) -> str | None:
    if (value := os.environ.get(name, "").strip().lower()) and value not in choices:
        raise BadInput(f'{name} is "{value[:80]}", but it should be {" or ".join(choices)}.')
    return value or None
