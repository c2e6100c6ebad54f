"""Which job has which runs. Submissions are numbered, and each is claimed as an attempt is.

Most are job arrays. The runs that a site's submit limit leaves over make a waiting list, which has no jobs. A job that
has done its own runs takes the next of those, by a submission of its own, so no two jobs take the same.
"""

import os
import time
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from perdure import disk
from perdure.config.grid import Selection
from perdure.config.inputs import Input
from perdure.config.values import Values
from perdure.errors import Damaged
from perdure.processes import Process
from perdure.slurm.shared_disk import CACHE_SECONDS, is_there, last_attempts
from perdure.store import files
from perdure.store.layout import OUTCOME, SCORES, SET_ASIDE, CampaignFolder, RunFolder
from perdure.store.records import FORMAT, Record, Spec

#: The exit status of a job that has done all that it can, though a run has failed.
SOME_FAILED = 3


@dataclass(frozen=True)
class ArrayJob:
    #: The name of its array's folder, and the name that Slurm knows.
    folder: str
    name: str
    index: int


@dataclass(frozen=True, kw_only=True)
class Submission(Record):
    """It is written before sbatch is called, so that its jobs can be found by name whenever its owner is killed."""

    format: int = FORMAT
    name: str
    owner: Process
    time: float
    #: The runs directory. A copy of that directory has no claim to these jobs.
    folder: str
    #: For each job of the array, the ids of its runs.
    packs: list[list[str]]
    #: The name of the job that first tests the setup lines on a node, and the file that it writes if it passes.
    check: str
    checked: str
    #: Whose jobs they are. Format 1 did not say.
    user: int | None = None
    #: Jobs take runs from the waiting lists of their own kind.
    kind: str = ""
    is_waiting_list: bool = False
    #: The job that has taken these runs from a waiting list.
    taken_by: ArrayJob | None = None

    @property
    def is_array(self) -> bool:
        return not self.is_waiting_list and self.taken_by is None


@dataclass(frozen=True, kw_only=True)
class Growth:
    """What a job needs to plan the campaign's further runs, as the command that submitted it would."""

    selection: Selection
    overrides: Values
    #: The most jobs at a time.
    cap: int | None
    #: False if the jobs keep to the runs that they were given.
    adds: bool


@dataclass(frozen=True, kw_only=True)
class JobOptions(Record):
    """What a job needs, as it was at submission. So a later edit of the campaign file changes no queued run."""

    file: str
    text: str
    specs: list[Spec]
    pause_after: int | None
    fill_missing: bool
    #: So that a job need not read the inputs whole to know that they are unchanged.
    inputs: dict[str, Input] = field(default_factory=dict)
    growth: Growth | None = None


class SubmissionFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "submission.json"
        self.options_file = path / "orders.json"
        self.script_file = path / "job.sh"
        #: Holds the array's id, once sbatch has answered.
        self.id_file = path / "id"

    def record(self) -> Submission:
        if (record := Submission.read(self.record_file)) is None:
            raise Damaged(f"{self.record_file} is missing")
        return record

    def options(self) -> JobOptions:
        if (options := JobOptions.read(self.options_file)) is None:
            raise Damaged(f"{self.options_file} is missing")
        return options

    def log(self, index: int) -> Path:
        return self.path / f"{index}.log"

    def ended(self, index: int) -> Path:
        """Made when a job has done all that it can for these runs, or has been freed by a pause."""
        return self.path / f"{index}.ended"

    def held(self, index: int) -> Path:
        """Made before `ended`, with the runs that have to wait for others' results. Any job may take those later."""
        return self.path / f"{index}.held"

    def closed(self, index: int) -> Path:
        """Made when a job will take no more from a waiting list."""
        return self.path / f"{index}.closed"


@dataclass(frozen=True, eq=False)
class Pack:
    """One job's runs."""

    folder: SubmissionFolder
    submission: Submission
    index: int

    @property
    def ids(self) -> list[str]:
        return self.submission.packs[self.index]

    @property
    def has_ended(self) -> bool:
        return disk.exists(self.folder.ended(self.index))

    @property
    def waits_for_room(self) -> bool:
        return self.submission.is_waiting_list

    @property
    def job(self) -> ArrayJob:
        return self.submission.taken_by or ArrayJob(self.folder.path.name, self.submission.name, self.index)

    @property
    def job_folder(self) -> SubmissionFolder:
        return SubmissionFolder(self.folder.path.with_name(self.job.folder))

    @property
    def log(self) -> Path:
        return self.job_folder.log(self.job.index)

    def has_left(self, id: str) -> bool:
        """Whether the pack has ended with this run waiting for others' results."""
        marker = self.folder.held(self.index)
        return self.has_ended and is_there(marker) and id in (files.read_table(marker) or {})

    def end(self, runs: Iterable[RunFolder] = (), held: Collection[str] = ()) -> None:
        """The marker lists the files that show how these runs ended, so another machine knows when it sees them."""
        if held:
            files.write_json(self.folder.held(self.index), dict.fromkeys(held))
        paths = (attempt / name for run in runs for attempt in last_attempts(run) for name in (OUTCOME, SCORES))
        lines = (f"{path.relative_to(self.submission.folder)}\n" for path in paths if disk.exists(path))
        files.write_file(self.folder.ended(self.index), map(os.fsencode, lines))

    def has_hidden_files(self) -> bool:
        """Of one that has ended: whether this machine has yet to see what the job left."""
        marker, campaign = self.folder.ended(self.index), Path(self.submission.folder)
        ended_at, aside = marker.stat().st_mtime, campaign / SET_ASIDE
        if time.time() - ended_at > 2 * CACHE_SECONDS or (disk.exists(aside) and aside.stat().st_mtime >= ended_at):
            return False
        return not all(is_there(campaign / os.fsdecode(line)) for line in marker.read_bytes().splitlines())


class Submissions:
    """A campaign's submissions. Of those that list a run, the one with the highest number applies."""

    def __init__(self, campaign: CampaignFolder) -> None:
        self._campaign = campaign
        self.path = campaign.path / "slurm"
        self.queue_file = self.path / "queue.json"
        self._last = 0
        self.packs: dict[str, Pack] = {}

    def refresh(self, also: str = "") -> None:
        """`also` is the name of one that is known to be there, whatever a cached listing says."""
        numbers = {int(name) for name in [*files.names_in(self.path), also] if name.isdecimal()}
        for number in sorted(number for number in numbers if number > self._last):
            self._take(number)

    def _take(self, number: int) -> None:
        folder, self._last = self._folder(number), number
        try:
            submission = folder.record()
        except Damaged as error:
            # A run has one writer however many jobs have it, so the worst is a job that finds nothing to do.
            warnings.warn(f"{error}, so its jobs are not watched, and their runs are submitted again", stacklevel=2)
            return
        for index in range(len(submission.packs)) if submission.folder == str(self._campaign.path) else ():
            self.packs |= dict.fromkeys(submission.packs[index], Pack(folder, submission, index))

    def _folder(self, number: int) -> SubmissionFolder:
        return SubmissionFolder(self.path / f"{number:04d}")

    def current(self) -> dict[SubmissionFolder, Submission]:
        """The submissions that still apply to some run."""
        return {pack.folder: pack.submission for pack in self.packs.values()}

    def runs_of(self, pack: Pack) -> list[str]:
        """Those that no later submission names."""
        return [id for id in pack.ids if self.packs.get(id) is pack]

    def waiting(self, kind: str) -> Pack | None:
        """The next that a job of this kind can take."""
        return next(
            (pack for pack in self.packs.values() if pack.waits_for_room and pack.submission.kind == kind), None
        )

    def is_free(self, id: str) -> bool:
        """Whether a job may take this run without a driver's word."""
        return id not in self.packs or self.packs[id].has_left(id)

    def following(self) -> SubmissionFolder:
        return self._folder(self._last + 1)

    def claim(self, submission: Submission, options: JobOptions, script: str = "") -> bool:
        """False if another driver or a job has submitted something since the last `refresh`."""
        folder = self.following()
        files.make_folder(self.path)
        try:
            with files.new_folder(folder.path) as path:
                prepared = SubmissionFolder(path)
                files.write_json(prepared.record_file, submission)
                files.write_json(prepared.options_file, options)
                if script:
                    files.write_file(prepared.script_file, [script.encode(errors="surrogateescape")])
        except OSError:
            if not is_there(folder.record_file):
                raise
        self._take(self._last + 1)
        return folder.record().name == submission.name
