"""Where a campaign's runs stand in Slurm's queue."""

import contextlib
import dataclasses
import time

from perdure.errors import Damaged
from perdure.results.record import RunRecord, is_complete
from perdure.slurm import client
from perdure.slurm.client import SlurmError, SlurmJob, SlurmJobs
from perdure.slurm.submissions import Pack, Submission, Submissions
from perdure.store import files
from perdure.store.files import last_line
from perdure.store.inbox import Inbox, hold_step
from perdure.store.layout import CampaignFolder
from perdure.store.records import State

#: Sites dislike frequent polling, so all readers of a folder share one answer for this long.
FRESH_SECONDS = 5.0
#: How long a driver on another host may take from recording a submission to sbatch's answer.
SUBMITTING_SECONDS = 2 * client.COMMAND_SECONDS

BEING_SUBMITTED = SlurmJob("", "PENDING", "being submitted")
#: The state given to the jobs that Slurm has dropped because their check failed.
REFUSED = "REFUSED"


class SlurmQueue:
    def __init__(self, folder: CampaignFolder) -> None:
        self._folder = folder
        self.submissions = Submissions(folder)
        self._jobs: SlurmJobs = {}
        #: What `being_submitted` gave before the last answer.
        self._submitting: set[str] = set()
        #: For a reader: when it last read the submissions, and whether it has had an answer since.
        self._read_at, self._answered = -FRESH_SECONDS, False

    def ask(self) -> None:
        """Raises `SlurmError`."""
        self.submissions.refresh()
        self._submitting = self.being_submitted()
        self._jobs = client.jobs(self._submitted())
        with contextlib.suppress(OSError):  # A reader may have no right to write.
            files.write_json(self.submissions.queue_file, self._jobs, durable=False)

    def being_submitted(self) -> set[str]:
        """The names of the submissions whose owners may not have had sbatch's answer yet. Slurm is not asked."""
        return {
            submission.name
            for folder, submission in self.submissions.current().items()
            if abs(time.time() - submission.time) < SUBMITTING_SECONDS
            and not folder.id_file.exists()
            and submission.owner.is_alive() is not False
        }

    def _submitted(self) -> set[str]:
        """The names of the arrays that sbatch has answered for, and of their checks."""
        found = [each for each in self.submissions.current().values() if each.name not in self._submitting]
        return {name for submission in found for name in (submission.name, submission.check)}

    @property
    def is_whole(self) -> bool:
        """Whether the last answer left out no array that was still being submitted."""
        return not self._submitting

    def job(self, pack: Pack) -> SlurmJob | None:
        """As of the last answer. None if Slurm does not know it."""
        submission = pack.submission
        if submission.name in self._submitting:
            return BEING_SUBMITTED
        job = self._jobs.get(submission.name, {}).get(str(pack.index))
        if problem := self._failed_check(submission):
            return SlurmJob(job.id if job else "", REFUSED, problem)
        return job

    def live_job(self, pack: Pack) -> SlurmJob | None:
        job = self.job(pack)
        return job if job and job.is_live and job.state != REFUSED and not pack.has_ended else None

    def live_ids(self) -> list[str]:
        named = (jobs for name, jobs in self._jobs.items() if "N/A" not in jobs)
        return [job.id for jobs in named for job in jobs.values() if job.is_live]

    def _failed_check(self, submission: Submission) -> str | None:
        check = self._jobs.get(submission.check, {}).get("N/A")
        if check is None or check.is_live or check.state in ("COMPLETED", "CANCELLED"):
            return None
        if (log := self.submissions.check_log(submission)).exists():
            return f"a job cannot start on the nodes: {last_line(log) or 'a set-up line failed'} (see {log})"
        return (
            f"the nodes cannot see or write to {submission.folder}. Keep the campaign and its runs on a file system "
            "that they share"
        )

    def with_job(self, run: RunRecord) -> RunRecord:
        """A run that waits for its job is `queued`."""
        if is_complete(run) or run.state == State.PAUSED or (job := self._look_up(run.id)) is None:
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
        cache, self._submitting = self.submissions.queue_file, self.being_submitted()
        with contextlib.suppress(OSError, Damaged, AttributeError, TypeError):
            if abs(time.time() - cache.stat().st_mtime) < FRESH_SECONDS:
                known = files.read_json(cache).items()
                self._jobs = {name: {index: SlurmJob(*job) for index, job in jobs.items()} for name, jobs in known}
                # However new the file is, its question may have been asked before the latest submission.
                if self._submitted() <= self._jobs.keys():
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
            if job and job.id and job.state == "PENDING" and held.issuperset(pack.ids):
                waiting[job.id] = pack
        for pack in waiting.values():
            files.write_file(pack.folder.ended(pack.index), [])
        with contextlib.suppress(SlurmError):  # Such a job would end as soon as it started.
            client.cancel(list(waiting))


def describe_job(run_state: str, id: str, state: str, reason: str) -> str:
    if state == "PENDING":
        ours = {
            "None": "",
            "Dependency": ": for the check of the nodes, or earlier arrays",
            "JobArrayTaskLimit": ": max_jobs",
        }
        return f"job {id} waits{ours.get(reason, f': {reason}')}"
    return f"job {id}" + (" will get to it" if run_state == State.QUEUED else "")
