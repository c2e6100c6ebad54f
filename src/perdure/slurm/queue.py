"""Where a campaign's runs stand in Slurm's queue."""

import contextlib
import dataclasses
import time
from collections import defaultdict

from perdure.errors import Damaged
from perdure.results.record import RunRecord, is_complete, stored
from perdure.slurm import client
from perdure.slurm.check import Check
from perdure.slurm.client import SlurmError, SlurmJob, SlurmJobs
from perdure.slurm.shared_disk import CACHE_SECONDS, is_there
from perdure.slurm.submissions import SOME_FAILED, Pack, Submissions
from perdure.store import files
from perdure.store.inbox import Inbox, hold_step
from perdure.store.layout import CampaignFolder
from perdure.store.records import State

#: Sites dislike frequent polling, so all readers of a folder share one answer for this long.
FRESH_SECONDS = 5.0
#: How long a driver on another host may take from recording a submission to sbatch's answer.
SUBMITTING_SECONDS = 2 * client.COMMAND_SECONDS

BEING_SUBMITTED = SlurmJob("", "PENDING", "being submitted")
#: For a run on a waiting list, while there is a job that can take it.
WAITS_FOR_ROOM = SlurmJob("", "PENDING", "the site's submit limit")
#: For a job that has ended, until this machine sees its last files.
NOT_SEEN_YET = SlurmJob("", "COMPLETING", "its files have not reached this machine yet")
#: The state given to the jobs that Slurm has dropped because their check failed.
REFUSED = "REFUSED"


class SlurmQueue:
    def __init__(self, folder: CampaignFolder) -> None:
        self._folder = folder
        self.submissions = Submissions(folder)
        self._jobs: SlurmJobs = {}
        #: What `being_submitted` gave before the last answer.
        self._submitting: set[str] = set()
        #: As of the last answer: the kinds of the jobs that will still look at the waiting lists.
        self._open_kinds: set[str] | None = None
        #: When the wait for each job's last files began, and the exit statuses of the jobs that have failed.
        self._hidden_since: dict[Pack, float] = {}
        self._statuses: dict[str, int | None] = {}
        #: For a reader: when it last read the submissions, and whether it has had an answer since.
        self._read_at, self._answered = -FRESH_SECONDS, False

    def ask(self) -> None:
        """Raises `SlurmError`."""
        self.submissions.refresh()
        self._submitting = self.being_submitted()
        answers = [client.jobs(names, user) for user, names in self._submitted().items()]
        self._jobs, self._open_kinds = {name: jobs for answer in answers for name, jobs in answer.items()}, None
        with contextlib.suppress(OSError):  # A reader may have no right to write.
            files.write_json(self.submissions.queue_file, self._jobs, durable=False)

    def being_submitted(self) -> set[str]:
        """The names of the submissions whose owners may not have had sbatch's answer yet. Slurm is not asked."""
        return {
            submission.name
            for folder, submission in self.submissions.current().items()
            if submission.is_array
            and abs(time.time() - submission.time) < SUBMITTING_SECONDS
            and not is_there(folder.id_file)
            and submission.owner.is_alive() is not False
        }

    def _submitted(self) -> dict[int | None, set[str]]:
        """By user: the names of the arrays that sbatch has answered for, and of their checks."""
        names: dict[int | None, set[str]] = defaultdict(set)
        for submission in self.submissions.current().values():
            if not submission.is_waiting_list and submission.name not in self._submitting:
                names[submission.user] |= {(submission.taken_by or submission).name, submission.check}
        return names

    @property
    def is_whole(self) -> bool:
        """Whether the last answer left out no array that was still being submitted."""
        return not self._submitting

    def is_answered(self, pack: Pack) -> bool:
        """Whether the last answer covers it."""
        return pack.waits_for_room or pack.job.name in self._jobs

    def job(self, pack: Pack) -> SlurmJob | None:
        """As of the last answer. None if Slurm does not know it."""
        if pack.waits_for_room:
            return WAITS_FOR_ROOM if self.has_open_job(pack.submission.kind) else None
        if pack.submission.name in self._submitting:
            return BEING_SUBMITTED
        job = self._jobs.get(pack.job.name, {}).get(str(pack.job.index))
        if problem := self._failed_check(pack, job):
            return SlurmJob(job.id if job else "", REFUSED, problem)
        return job

    def live_job(self, pack: Pack) -> SlurmJob | None:
        """A job counts as live until its last files are visible here, or its runs would seem to need another job."""
        job = self.job(pack)
        if pack.waits_for_room or (_is_active(job) and not pack.has_ended):
            return job
        if pack.has_hidden_files() if is_there(pack.folder.ended(pack.index)) else self._has_done_all(job):
            since = self._hidden_since.setdefault(pack, time.monotonic())
            return NOT_SEEN_YET if time.monotonic() - since < CACHE_SECONDS else None
        return None

    def _has_done_all(self, job: SlurmJob | None) -> bool:
        if job is None or job.state != "FAILED":
            return job is not None and job.state == "COMPLETED"
        if job.id not in self._statuses:
            self._statuses[job.id] = client.exit_status(job.id)
        return self._statuses[job.id] == SOME_FAILED

    def live_jobs(self) -> list[SlurmJob]:
        """Without the checks."""
        named = (jobs for jobs in self._jobs.values() if "N/A" not in jobs)
        return [job for jobs in named for job in jobs.values() if job.is_live]

    def has_open_job(self, kind: str) -> bool:
        """Whether a job of this kind will still look at the waiting lists."""
        if self._open_kinds is None:
            self._open_kinds = {
                pack.submission.kind
                for pack in set(self.submissions.packs.values())
                if not pack.waits_for_room
                and _is_active(self.job(pack))
                and not is_there(pack.job_folder.closed(pack.job.index))
            }
        return kind in self._open_kinds

    def _failed_check(self, pack: Pack, job: SlurmJob | None) -> str | None:
        submission = pack.submission
        if submission.check not in self._jobs or not submission.is_array:
            return None
        known = self._jobs[submission.check].get("N/A")
        # Without Slurm's word, only a job that was submitted and has never started can have been refused.
        if known is None and (_is_active(job) or is_there(pack.log) or not files.size_of(pack.folder.id_file)):
            return None
        return Check(self.submissions.path, submission.check, submission.checked).problem(known)

    def with_job(self, run: RunRecord) -> RunRecord:
        """A run that waits for its job is `queued`."""
        if is_complete(run) or stored(run).is_held or (job := self._look_up(run.id)) is None:
            return run
        if job.state == REFUSED:
            return dataclasses.replace(run, error=job.reason)
        waits = run.state in (State.PENDING, State.INTERRUPTED) or (run.state, job.state) == ("failed", "PENDING")
        return dataclasses.replace(run, state=State.QUEUED.value if waits else run.state, job=job._asdict())

    def _look_up(self, id: str) -> SlurmJob | None:
        """For a reader: a run's job, if it is live or was refused. Slurm is not asked if the files can tell."""
        stale = time.monotonic() - self._read_at >= FRESH_SECONDS
        with contextlib.suppress(Damaged):
            if stale:
                self.submissions.refresh()
                self._read_at, self._answered = time.monotonic(), False
            pack = self.submissions.packs.get(id)
            if pack is None or pack.has_ended:
                return None
            if not self._answered:
                self._answered = True
                self._ask_unless_cached()
            job = self.job(pack)
            return job if job and job.is_live else None
        return None

    def _ask_unless_cached(self) -> None:
        cache, self._submitting, self._open_kinds = self.submissions.queue_file, self.being_submitted(), None
        with contextlib.suppress(OSError, Damaged, AttributeError, TypeError):
            if abs(time.time() - cache.stat().st_mtime) < FRESH_SECONDS:
                known = files.read_json(cache).items()
                self._jobs = {name: {index: SlurmJob(*job) for index, job in jobs.items()} for name, jobs in known}
                # However new the file is, its question may have been asked before the latest submission.
                if all(names <= self._jobs.keys() for names in self._submitted().values()):
                    return
        with contextlib.suppress(SlurmError):  # Such as on a machine that only shares the disk.
            self._jobs = {}
            self.ask()

    def free(self, id: str) -> None:
        """After a run has been paused: cancel the waiting jobs that have nothing left to do. Running ones end."""
        if (job := self._look_up(id)) is None or job.state != "PENDING":
            return
        held = {id for id, run in self._folder.runs().items() if hold_step(Inbox(run).commands()) == 0}
        waiting = {}
        for pack in set(self.submissions.packs.values()):
            job = self.live_job(pack)
            is_idle = job and job.id and job.state == "PENDING" and held.issuperset(pack.ids)
            if job and is_idle and not self.submissions.waiting(pack.submission.kind):
                waiting[job.id] = pack
        for pack in waiting.values():
            pack.end()
        with contextlib.suppress(SlurmError):  # Such a job would end as soon as it started.
            client.cancel(list(waiting))


def _is_active(job: SlurmJob | None) -> bool:
    return job is not None and job.is_live and job.state != REFUSED


def describe_job(run_state: str, id: str, state: str, reason: str) -> str:
    if reason == WAITS_FOR_ROOM.reason:
        return f"waits for a job to become free, because of {reason}"
    if state == "PENDING":
        ours = {
            "None": "",
            "Dependency": ": the node check or an earlier job array must finish first",
            "JobArrayTaskLimit": ": max_jobs is reached",
        }
        return f"job {id} waits{ours.get(reason, f': {reason}')}"
    return f"job {id}" + (" has not started it yet" if run_state == State.QUEUED else "")
