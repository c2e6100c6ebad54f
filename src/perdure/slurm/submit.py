"""Handing runs to Slurm, once each."""

import bisect
import math
import os
import re
import shutil
import time
from collections.abc import Sequence

from perdure.config.file import CampaignFile
from perdure.config.slurm import parse_minutes
from perdure.formatting import counted, listing
from perdure.processes import Process
from perdure.scheduler.progress import Progress
from perdure.scheduler.tasks import RunOptions
from perdure.slurm import client
from perdure.slurm.check import Check
from perdure.slurm.client import NoRoom, SlurmError
from perdure.slurm.gpus import gpu_request
from perdure.slurm.queue import SlurmQueue
from perdure.slurm.script import Script, check_name, check_script, job_kind, job_script, output_option
from perdure.slurm.shared_disk import is_there
from perdure.slurm.submissions import Growth, JobOptions, Submission, Submissions
from perdure.store import files
from perdure.store.layout import CampaignFolder
from perdure.store.records import Spec


def _job_name(file: CampaignFile) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', file.path.stem)[:40]}-{os.urandom(5).hex()}"


def _draft(file: CampaignFile, folder: CampaignFolder, runs: int, cap: int | None) -> Script:
    """The script of the first array that would be submitted."""
    (submissions := Submissions(folder)).refresh()
    count = min(-(-runs // file.settings.slurm.pack), client.MAX_ARRAY)
    return job_script(file, _job_name(file), submissions.following().path, max(count, 1), cap)


def show_draft(file: CampaignFile, folder: CampaignFolder, runs: int, cap: int | None, progress: Progress) -> None:
    print(f"\n{_draft(file, folder, runs, cap or file.settings.slurm.max_jobs)}", end="", flush=True)
    if shutil.which("sbatch"):
        try_out(file, folder)
    else:
        progress.say("note: sbatch is not on the PATH, so Slurm was not asked whether it would accept this job")


def _test(script: Script) -> None:
    client.submit(str(script), [*script.options, "--test-only"])


def try_out(file: CampaignFile, folder: CampaignFolder) -> None:
    """Have Slurm say whether it would take such a job."""
    if "\\" in str(folder.path):
        raise file.error(f"Slurm cannot write logs in {folder.path}: the path has a backslash. Pass another --dir.")
    script, asked = _draft(file, folder, 1, None), file.settings.slurm
    try:
        try:
            _test(script)
        except NoRoom as error:
            # A full queue empties in time, but some sites close an account with a limit of 0.
            if error.is_personal and not client.has_jobs():
                _test(script)
        limits = client.time_limits(asked.partition or os.environ.get("SBATCH_PARTITION"))
    except SlurmError as error:
        raise file.error(
            f"Slurm would not accept this campaign's jobs. Check [slurm] and [resources]. {error}."
        ) from None
    exempt = any(option.startswith(("--qos", "--reservation", "--time", "--partition")) for option in asked.options)
    too_short = [limit[:1].isdigit() and parse_minutes(limit) < (asked.time or 0) for limit in limits.values()]
    if limits and all(too_short) and not exempt:
        allowed = listing(f"{name} allows {limit}" for name, limit in limits.items())
        raise file.error(
            f'[slurm] has a "time" that is too long: {allowed}. Lower it. A job that needs more time requeues itself.'
        )


class Submitter:
    def __init__(
        self, options: RunOptions, queue: SlurmQueue, cap: int | None, progress: Progress, growth: Growth | None = None
    ) -> None:
        self._growth = growth
        self._options = options
        self._queue = queue
        self._cap = cap
        self._progress = progress
        self._limit = client.array_limit()
        self._each = options.file.settings.slurm.pack
        self._kind = job_kind(options.file)
        marker = check_name(options.file, options.folder.path)
        self._check = Check(queue.submissions.path, f"check-{_job_name(options.file)}", marker)
        self._check_id: str | None = None
        self._check_has_left = False
        #: Whether the site's submit limit ended the last `submit`.
        self.is_full = False
        #: Whether the node check may then have had a place in the queue.
        self.waits_for_check = False
        request, needed = gpu_request(options.file), math.ceil(options.file.settings.resources.gpus_per_node)
        if request.gpus > needed > 0:
            asked = counted(request.gpus, "GPU")
            progress.say(f'note: {request.written} asks for {asked}, but "gpus" in [resources] needs only {needed}')

    def submit(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        """In as many arrays as the site needs and has room for. The rest go on a waiting list, if a job can take them.

        Returns those that it got into arrays before another driver or a job made a submission.
        """
        if self.waits_for_check:  # Before asking for room, or its place might seem to be another job's.
            self._check_has_left = (check := client.own_job(self._check.name)) is None or not check.is_live
        live = self._queue.live_jobs()
        earlier = {job.id.partition("_")[0] for job in live}
        chained = self._cap is not None and len(live) + self._jobs_for(specs) > self._cap
        placed, most, self.is_full = 0, self._limit, False
        while placed < len(specs) and not self.is_full:
            wanted = min(most, self._jobs_for(specs[placed:]))
            if count := self._room_for(wanted):
                chosen = specs[placed : placed + count * self._each]
                try:
                    # Slurm caps each array by itself, so under a cap they go one after another.
                    id = self._submit_array(chosen, earlier if chained else set())
                except NoRoom:  # The check, or another of the user's jobs, has taken a place since.
                    most = count // 2
                    continue
                if id is None:
                    return specs[:placed]
                earlier.add(id)
                placed += len(chosen)
            self.is_full = not count or count < wanted
        self.waits_for_check = self.is_full and self._check_id is not None and not self._check_has_left
        if self.is_full and (placed or self._queue.has_open_job(self._kind)):
            self.is_full = self._list(specs[placed:])
        return specs[:placed]

    def top_up(self, waiting: Sequence[Spec]) -> None:
        """Give runs of a waiting list jobs of their own, if there is room by now and they would not exceed the cap."""
        was_full = self.is_full
        self.submit(waiting[: self.under_cap()])
        self.is_full = was_full

    def under_cap(self) -> int | None:
        """How many more runs can have jobs at once. None without a cap."""
        return None if self._cap is None else max(0, self._cap - len(self._queue.live_jobs())) * self._each

    def _jobs_for(self, specs: Sequence[Spec]) -> int:
        return -(-len(specs) // self._each)

    def _room_for(self, wanted: int) -> int:
        """Slurm is asked, since the limit may be a QOS's, an account's or a group's, and other jobs count too."""

        def is_too_many(count: int) -> bool:
            try:
                _test(job_script(self._options.file, self._check.name, self._check.folder, count, self._cap))
            except NoRoom:
                return True
            return False

        if not wanted or not is_too_many(wanted):
            return wanted
        if wanted == 1 or is_too_many(1):
            return 0
        room = 1 + bisect.bisect_left(range(2, wanted), True, key=is_too_many)
        needs_check = self._check_id is None and not is_there(self._check.marker)
        return max(1, room - needs_check)

    def _describe(self, specs: Sequence[Spec], *, waiting: bool = False) -> tuple[Submission, JobOptions]:
        file = self._options.file
        return Submission(
            name=_job_name(file),
            owner=Process.current(),
            time=time.time(),
            folder=str(self._options.folder.path),
            packs=[[spec.id for spec in specs[at : at + self._each]] for at in range(0, len(specs), self._each)],
            check=self._check.name,
            checked=self._check.marker_name,
            user=os.getuid(),
            kind=self._kind,
            is_waiting_list=waiting,
        ), JobOptions(
            file=str(file.path),
            text=file.text,
            specs=list(specs),
            pause_after=self._options.pause_after,
            fill_missing=self._options.fill_missing,
            inputs=self._options.inputs,
            growth=self._growth,
        )

    def _list(self, specs: Sequence[Spec]) -> bool:
        """False if another submission came first."""
        packs = self._queue.submissions.packs

        def is_listed(spec: Spec) -> bool:
            pack = packs.get(spec.id)
            return pack is not None and pack.waits_for_room and self._queue.live_job(pack) is not None

        if not (new := [spec for spec in specs if not is_listed(spec)]):
            return True
        if claimed := self._queue.submissions.claim(*self._describe(new, waiting=True)):
            how = "the site's submit limit is reached, so the submitted jobs will take these after their own runs"
            self._progress.event("queued", counted(len(new), "run"), how)
        return claimed

    def _submit_array(self, specs: Sequence[Spec], after: set[str]) -> str | None:
        submissions, (submission, options) = self._queue.submissions, self._describe(specs)
        place = submissions.following()
        script = job_script(self._options.file, submission.name, place.path, len(submission.packs), self._cap)
        if not submissions.claim(submission, options, str(script)):
            return None
        id = ""
        try:
            needs = [f"afterany:{':'.join(sorted(after))}"] if after else []
            needs += [f"afterok:{check}"] if (check := self._checked_by()) else []
            waits = [f"--dependency={','.join(needs)}", "--kill-on-invalid-dep=yes"] if needs else []
            id = client.submit(str(script), [*script.options, output_option(place.path), *waits])
        finally:
            files.write_file(place.id_file, [id.encode()])
        jobs = counted(len(submission.packs), "job")
        self._progress.event("submitted", counted(len(specs), "run"), f"as {jobs} of the array {id}")
        return id

    def _checked_by(self) -> str | None:
        """The id of a job that tests the setup lines and the runs directory on a node, unless one has passed."""
        if self._check_id is not None or is_there(self._check.marker):
            return self._live_check()
        script = check_script(self._options.file, self._check.name, self._check.log, self._check.marker)
        files.write_file(self._check.log.with_suffix(".sh"), [str(script).encode(errors="surrogateescape")])
        self._check_id = client.submit(str(script), script.options)
        return self._check_id

    def _live_check(self) -> str | None:
        """Nothing may be made to wait for one that has ended, since Slurm forgets it."""
        if self._check_id is None or is_there(self._check.marker):
            return None
        job = client.own_job(self._check.name)
        problem = "the node check was cancelled" if job and job.state == "CANCELLED" else self._check.problem(job)
        if problem:
            raise self._options.file.error(f"{problem}.")
        return self._check_id if job and job.is_live else None
