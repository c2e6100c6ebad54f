"""Every path in a runs directory."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from perdure import disk
from perdure.config.fingerprints import Source, Sources
from perdure.config.identity import ID_LENGTH
from perdure.config.values import Values
from perdure.errors import Damaged
from perdure.store import files
from perdure.store.records import Cause, Heartbeat, Outcome, Program, Spec, Start, State

_RUN_NAME = re.compile(rf".*-([0-9a-f]{{{ID_LENGTH}}})")
_CHECKPOINT_NAME = re.compile(r"(\d+)(\.final)?\.safetensors")
_WINDOW_NAME = re.compile(r"(\d+)-([0-9a-f]+)\.safetensors")
_RANK_NAME = re.compile(r"\.rank(\d+)\.safetensors$")
_SAVED_NAME = re.compile(r"(.*?)(-[0-9a-f]{32}|\.rank\d+)?\.safetensors")


@dataclass(frozen=True)
class CheckpointFile:
    path: Path
    step: int
    #: The state at the loop's end. Nothing resumes from it, since code after the loop needs the loop's variables.
    final: bool


@dataclass(frozen=True)
class WindowFile:
    path: Path
    step: int
    #: None for another trainer's checkpoint, whose name does not say.
    digest: str | None


def stem_of(path: Path) -> str:
    """What the files of one checkpoint or snapshot have in common. Ranks write theirs before its digest is known."""
    match = _SAVED_NAME.fullmatch(path.name)
    return match[1] if match else path.name


def rank_file(path: Path, rank: int) -> Path:
    """Rank 0's file is `path` itself. It is written last, so without it the others count for nothing."""
    return path.with_name(f"{stem_of(path)}.rank{rank}.safetensors") if rank else path


def rank_of(path: Path) -> int:
    match = _RANK_NAME.search(path.name)
    return int(match[1]) if match else 0


def saved_in(folder: Path | str) -> dict[str, list[Path]]:
    """The files of each checkpoint or snapshot in it, by their stem, in the order of their ranks."""
    found: dict[str, list[Path]] = {}
    paths = (Path(folder, name) for name in files.names_in(folder) if name.endswith(".safetensors"))
    for path in sorted(paths, key=rank_of):
        found.setdefault(stem_of(path), []).append(path)
    return found


def frozen_folder(saved: Path) -> Path:
    """The `frozen` folder of the run that this checkpoint or snapshot belongs to."""
    return saved.absolute().parents[3] / FROZEN


class AttemptFolder:
    """Written by one worker, ever. If that dies before it has written an outcome, its driver adds one."""

    def __init__(self, path: Path, number: int) -> None:
        self.path = path
        self.number = number
        self._outcome: Outcome | None = None

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def start(self) -> Start:
        # Here and below as text, since joining paths takes a fifth of the time of a status.
        start = Start.read(f"{self.path}/{START}")
        if start is None:
            raise Damaged(f"{self / START} is missing")
        return start

    def outcome(self) -> Outcome | None:
        """Once there is one, it never changes. One that is damaged still shows that the attempt has ended."""
        try:
            self._outcome = self._outcome or Outcome.read(f"{self.path}/{OUTCOME}")
        except Damaged:
            beat = self.heartbeat() or Heartbeat()
            lost = f"{OUTCOME} of attempt {self.number} is damaged, so that attempt counts as interrupted"
            return Outcome(state=State.INTERRUPTED, cause=Cause.DAMAGE, steps=beat.steps, warnings=[lost])
        return self._outcome

    def sources(self, *, expected: bool = False) -> Sources:
        """If they were `expected` and are lost, they never equal the present code."""
        found = files.read_table(f"{self.path}/{SOURCES}")
        if found is None and expected:
            return {f"unknown code ({SOURCES} is lost)": Source(path="", fingerprint="lost")}
        return found or {}

    def program(self) -> Program | None:
        with contextlib.suppress(Damaged):
            return Program.read(self / PROGRAM)
        return None

    def heartbeat(self, *, of_program: bool = False) -> Heartbeat | None:
        try:
            return Heartbeat.read(self / (PROGRAM_HEARTBEAT if of_program else HEARTBEAT))
        except (Damaged, OSError):
            return None  # It is not written durably, and NFS may lose it in mid-replacement.

    def cooling(self) -> bytes | None:
        try:
            return (self / COOLING).read_bytes()
        except OSError:
            return None

    def checkpoint(self, step: int, *, final: bool = False) -> CheckpointFile:
        return CheckpointFile(self / CHECKPOINTS / f"{step:09d}{'.final' if final else ''}.safetensors", step, final)

    def checkpoints(self) -> list[CheckpointFile]:
        matches = filter(None, map(_CHECKPOINT_NAME.fullmatch, files.names_in(f"{self.path}/{CHECKPOINTS}")))
        found = [CheckpointFile(self / f"{CHECKPOINTS}/{m[0]}", int(m[1]), bool(m[2])) for m in matches]
        return sorted(found, key=lambda checkpoint: (checkpoint.step, checkpoint.final))

    def snapshot(self, key: str) -> Path:
        return self / SNAPSHOTS / f"{key}.safetensors"

    def saved_files(self) -> list[list[Path]]:
        """The files of each of its checkpoints and snapshots."""
        return [paths for kind in (CHECKPOINTS, SNAPSHOTS) for paths in saved_in(f"{self.path}/{kind}").values()]

    def window_file(self, step: int, digest: str) -> Path:
        return self / WINDOW / f"{step:09d}-{digest}.safetensors"

    def window(self) -> list[WindowFile]:
        folder = self / WINDOW
        matches = filter(None, map(_WINDOW_NAME.fullmatch, files.names_in(folder)))
        return [WindowFile(folder / match[0], int(match[1]), match[2]) for match in matches]


#: The campaign file and the code that `run_campaign` writes for a dict.
FROM_PYTHON = "from-python"
SPEC = "spec.json"
ATTEMPTS = "attempts"
START = "start.json"
OUTCOME = "outcome.json"
HEARTBEAT = "heartbeat"
JOURNAL = "journal.jsonl"
SOURCES = "sources.json"
PROVENANCE = "provenance.json"
LOG = "log.txt"
#: What the attempt has found about exactness, if anything.
EXACTNESS = "exactness.json"
#: The small values of the state as setup made it, which a fork compares with its own.
SET_UP = "setup.json"
METRICS = "metrics.jsonl"
SYSTEM_METRICS = "system.jsonl"
#: Rows that a function logged outside `run.steps`.
LOOSE_METRICS = "loose.jsonl"
#: A line for each image, text and histogram of the loop; and for those logged outside one.
MEDIA_INDEX = "media.jsonl"
LOOSE_MEDIA_INDEX = "loose-media.jsonl"
#: In a run's folder, the images that it has logged.
MEDIA = "media"
#: The hashes of every step's state, under `perdure verify`.
TRACE = "trace.jsonl"
COMMAND_CONFIG = "config.json"
#: These three are written by a command that uses `perdure.loop`, as are its rows and checkpoints.
PROGRAM = "program.json"
PROGRAM_HEARTBEAT = "program-heartbeat"
PROGRAM_PROVENANCE = "program-provenance.json"
CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
WINDOW = "window"
SCORES = "scores.jsonl"
#: The `pid` of an evaluator command, and its `return_code` once it has exited.
PROCESS = "process.json"
#: A driver keeps changing it while it has the worker suspended for heat, instead of the heartbeat.
COOLING = "cooling"
#: The runs that the attempt has read through `perdure.load`.
READS = "reads.jsonl"
#: What its driver has learned about a trial's rungs since the attempt began.
RUNGS = "rungs.json"
#: The step that it had reached at some times.
CLOCK = "clock.jsonl"
#: In a campaign's folder: what makes reading faster, and may be deleted at any time.
CACHE = "cache"
#: In a campaign's folder: the name of each id's folder, and whether that run has begun.
LABELS = "labels"
#: In a run's folder, its tensors that have never changed. In a campaign's, a hard link to each of its runs' files.
FROZEN = "frozen"
#: In a campaign's folder: the copies of the user's source files.
SOURCE = "source"
#: In a campaign's folder: the runs and evaluations that were replaced.
SET_ASIDE = "set-aside"


class RunFolder:
    """Also the folder of an evaluation or a replay, which have attempts in the same way."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def output(self) -> Path:
        return self.path / "output"

    @property
    def frozen(self) -> Path:
        return self.path / FROZEN

    @property
    def media(self) -> Path:
        return self.path / MEDIA

    @property
    def shared_frozen(self) -> Path:
        """The campaign's `frozen` folder."""
        return self.campaign / FROZEN

    @property
    def campaign(self) -> Path:
        return self.path.parents[2 if self.is_replay else 0]

    @property
    def inbox(self) -> Path:
        return self.path / "inbox"

    @property
    def assumed_file(self) -> Path:
        """The values that the run is taken to have had, for config fields that were added after it."""
        return self.path / "assumed.json"

    @property
    def accepted_file(self) -> Path:
        """The later code under which the user accepted the run's result."""
        return self.path / "accepted.json"

    @property
    def attempts_folder(self) -> Path:
        return self.path / ATTEMPTS

    @property
    def spec_file(self) -> Path:
        return self.path / SPEC

    @property
    def begun_file(self) -> Path:
        """A marker outside the run's folder, so that the loss of that folder can be detected."""
        return self.path.parent / LABELS / f"{self.path.name}.begun"

    def mark_begun(self) -> None:
        with contextlib.suppress(OSError):
            self.begun_file.touch()

    def has_lost_its_attempts(self) -> bool:
        """For a run without attempts: whether it once had some. Copies made with git or zip may lack empty folders."""
        if not disk.exists(self.spec_file):
            return False
        was_deleted = not disk.exists(self.attempts_folder) and (
            disk.exists(self.output) or not disk.exists(self.inbox)
        )
        return was_deleted or (disk.exists(self.begun_file) and not self.attempts())

    @property
    def replay_file(self) -> Path:
        return self.path / "replay.json"

    @property
    def is_replay(self) -> bool:
        return self.path.parent.name == "replays" and not _RUN_NAME.fullmatch(self.path.name)

    @property
    def evaluator_file(self) -> Path:
        """For people: what an evaluation's id is a hash of."""
        return self.path / "evaluator.json"

    def evaluation(self, id: str) -> "RunFolder":
        return RunFolder(self.path / "evaluations" / id)

    def evaluations(self) -> list["RunFolder"]:
        return [self.evaluation(id) for id in sorted(files.names_in(self.path / "evaluations"))]

    def replay(self, id: str) -> "RunFolder":
        return RunFolder(self.path / "replays" / id)

    def replays(self) -> list["RunFolder"]:
        return [self.replay(id) for id in sorted(files.names_in(self.path / "replays"))]

    def create(self, fill: Callable[["RunFolder"], None]) -> None:
        """Create the folder atomically, unless another driver has just done so."""
        files.make_folder(self.path.parent)
        try:
            with files.new_folder(self.path) as prepared:
                RunFolder(prepared).attempts_folder.mkdir()
                fill(RunFolder(prepared))
        except OSError:
            if not disk.is_folder(self.path):
                raise

    def spec(self) -> Spec:
        spec = Spec.read(f"{self.path}/{SPEC}")
        if spec is None:
            raise Damaged(f"{self.spec_file} is missing")
        return spec

    def assumed(self) -> Values:
        return files.read_table(self.assumed_file) or {}

    def attempt(self, number: int) -> AttemptFolder:
        return AttemptFolder(self.path / f"{ATTEMPTS}/{number:04d}", number)

    def attempts(self, after: int = -1) -> list[AttemptFolder]:
        numbers = sorted(int(name) for name in files.names_in(f"{self.path}/{ATTEMPTS}") if name.isdecimal())
        return [self.attempt(number) for number in numbers if number > after]

    def latest_outcome(self) -> Outcome | None:
        return next((attempt.outcome() for attempt in self.attempts()[-1:]), None)


def log_files(run: RunFolder) -> dict[str, Path]:
    """The log files by title: those of the run's attempts, then of its replays and its evaluations."""
    folders = {"": run} | {f"replay {replay.path.name}, ": replay for replay in run.replays()}
    folders |= {f"evaluation {evaluation.path.name}, ": evaluation for evaluation in run.evaluations()}
    return {f"{title}attempt {a.number}": a / LOG for title, folder in folders.items() for a in folder.attempts()}


def _how_far(run: RunFolder) -> tuple[bool, int]:
    outcome = run.latest_outcome()
    return outcome is not None and outcome.state.finished, len(run.attempts())


class CampaignFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.plan_file = self.path / "plan.json"

    @classmethod
    def of_file(cls, file: Path, chosen: Path | None = None) -> "CampaignFolder":
        if chosen is None and file.suffix == ".py" and (named := os.environ.get("PERDURE_DIR")):
            chosen = Path(named).expanduser()
        if chosen is None and (home := file.absolute().parent).name == FROM_PYTHON:
            chosen = home.parent
        return cls(chosen or file.parent / "runs" / file.stem)

    def runs(self) -> dict[str, RunFolder]:
        """By id. A run has a folder from its first attempt on; the label before the id is only for people."""
        found: dict[str, RunFolder] = {}
        for match in filter(None, map(_RUN_NAME.fullmatch, sorted(files.names_in(self.path), reverse=True))):
            run, twin = RunFolder(self.path / match[0]), found.get(match[1])
            # Format 1 could give one id two folders.
            found[match[1]] = run if twin is None else max(run, twin, key=_how_far)
        return found

    def place(self, name: str, id: str) -> RunFolder:
        """Where a run is made that `runs` did not list. One id can have several names, and the first is kept."""
        with contextlib.suppress(OSError, ValueError), open(f"{self.path}/{LABELS}/{id}") as file:
            label = file.read(256)
            if re.fullmatch(rf"[\w.=@]+-{id}", label):
                return RunFolder(self.path / label)
        return self.named(name, id)

    def named(self, name: str, id: str) -> RunFolder:
        label = re.sub(r"[^A-Za-z0-9.=@]+", "_", name)[:80].strip("._") or "run"
        return RunFolder(self.path / f"{label}-{id}")

    def create(self, spec: Spec, fill: Callable[[RunFolder], None] = lambda run: None) -> RunFolder:
        def fill_run(prepared: RunFolder) -> None:
            prepared.output.mkdir()
            files.write_json(prepared.spec_file, spec)
            fill(prepared)

        files.make_folder(labels := self.path / LABELS)
        with contextlib.suppress(FileExistsError), open(labels / spec.id, "x") as file:
            file.write(self.named(spec.name, spec.id).path.name)
        run = self.place(spec.name, spec.id)
        run.begun_file.unlink(missing_ok=True)
        run.create(fill_run)
        return run

    def was_set_aside(self, id: str) -> bool:
        """It stays true after `delete`, so that a mirror does not bring the run back."""
        is_there = any(f"-{id}." in name for name in files.names_in(self.path / SET_ASIDE))
        return is_there or disk.exists(self.path / LABELS / f"{id}.deleted")

    def set_aside(self, run: RunFolder) -> Path:
        """Move a run or an evaluation out of the campaign, whole."""
        target = self.path / SET_ASIDE / f"{run.path.name}.{time.strftime('%Y%m%d-%H%M%S')}.{os.urandom(2).hex()}"
        files.make_folder(target.parent)
        run.begun_file.unlink(missing_ok=True)
        os.rename(run.path, target)
        files.sync(target.parent)
        files.sync(run.path.parent)
        return target

    def delete(self, set_aside: Path) -> None:
        """Delete something that was set aside. It is renamed first, so that a kill never leaves half a run."""
        if match := _RUN_NAME.fullmatch(set_aside.name.rsplit(".", 2)[0]):
            files.make_folder(self.path / LABELS)
            files.write_file(self.path / LABELS / f"{match[1]}.deleted", [])
        with files.scratch_folder(set_aside.parent) as scratch, contextlib.suppress(FileNotFoundError):
            os.rename(set_aside, scratch / "deleted")
