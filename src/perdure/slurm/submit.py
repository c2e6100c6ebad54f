"""Handing runs to Slurm, once each."""

import os
import re
import shutil
import time
from collections.abc import Sequence

from perdure.config.file import CampaignFile
from perdure.config.settings import parse_minutes
from perdure.formatting import counted, listing
from perdure.processes import Process
from perdure.scheduler.progress import Progress
from perdure.scheduler.tasks import RunOptions
from perdure.slurm import client
from perdure.slurm.client import SlurmError
from perdure.slurm.queue import SlurmQueue
from perdure.slurm.script import Script, check_name, check_script, job_script, output_option
from perdure.slurm.submissions import JobOptions, Submission, Submissions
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
        progress.say("note: there is no sbatch here, so Slurm has not been asked whether it would take this")


def try_out(file: CampaignFile, folder: CampaignFolder) -> None:
    """Have Slurm say whether it would take such a job."""
    if "\\" in str(folder.path):
        raise file.error(f"Slurm cannot name its logs in {folder.path}, which has a backslash. Pass another --dir.")
    script, asked = _draft(file, folder, 1, None), file.settings.slurm
    try:
        client.submit(str(script), [*script.options, "--test-only"])
        limits = client.time_limits(asked.partition or os.environ.get("SBATCH_PARTITION"))
    except SlurmError as error:
        raise file.error(f"Slurm would not take its jobs. Check [slurm] and [resources]. {error}.") from None
    exempt = any(option.startswith(("--qos", "--reservation", "--time", "--partition")) for option in asked.options)
    too_short = [limit[:1].isdigit() and parse_minutes(limit) < (asked.time or 0) for limit in limits.values()]
    if limits and all(too_short) and not exempt:
        allowed = listing(f"{name} allows {limit}" for name, limit in limits.items())
        raise file.error(f'[slurm] has a "time" that is too long: {allowed}. Lower it: a longer run requeues itself.')


class Submitter:
    def __init__(self, options: RunOptions, queue: SlurmQueue, cap: int | None, progress: Progress) -> None:
        self._options = options
        self._queue = queue
        self._cap = cap
        self._progress = progress
        self._limit = client.array_limit()
        self._check = f"check-{_job_name(options.file)}"
        self._check_id: str | None = None

    def submit(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        """In as many arrays as the site needs. Returns those that it got in before another driver submitted any."""
        each, live = self._options.file.settings.slurm.pack, self._queue.live_ids()
        earlier = {id.partition("_")[0] for id in live}
        chained = self._cap is not None and len(live) + -(-len(specs) // each) > self._cap
        for first in range(0, len(specs), each * self._limit):
            # Slurm caps each array by itself, so under a cap they go one after another.
            id = self._submit_array(specs[first : first + each * self._limit], earlier if chained else set())
            if id is None:
                return specs[:first]
            earlier.add(id)
        return specs

    def _submit_array(self, specs: Sequence[Spec], after: set[str]) -> str | None:
        file, folder, submissions = self._options.file, self._options.folder, self._queue.submissions
        each = file.settings.slurm.pack
        submission = Submission(
            name=_job_name(file),
            owner=Process.current(),
            time=time.time(),
            folder=str(folder.path),
            packs=[[spec.id for spec in specs[at : at + each]] for at in range(0, len(specs), each)],
            check=self._check,
            checked=check_name(file, folder.path),
        )
        options = JobOptions(
            file=str(file.path),
            text=file.text,
            specs=list(specs),
            pause_after=self._options.pause_after,
            fill_missing=self._options.fill_missing,
            inputs=self._options.inputs,
        )
        place = submissions.following()
        script = job_script(file, submission.name, place.path, len(submission.packs), self._cap)
        if not submissions.claim(submission, options, str(script)):
            return None
        id = ""
        try:
            needs = [f"afterany:{':'.join(sorted(after))}"] if after else []
            needs += [f"afterok:{check}"] if (check := self._checked_by(submission)) else []
            waits = [f"--dependency={','.join(needs)}", "--kill-on-invalid-dep=yes"] if needs else []
            id = client.submit(str(script), [*script.options, output_option(place.path), *waits])
        finally:
            files.write_file(place.id_file, [id.encode()])
        jobs = counted(len(submission.packs), "job")
        self._progress.event("submitted", counted(len(specs), "run"), f"as {jobs} of the array {id}")
        return id

    def _checked_by(self, submission: Submission) -> str | None:
        """The id of a job that tries the set-up and the folder on a node, unless one has already passed."""
        marker, log = self._queue.submissions.path / submission.checked, self._queue.submissions.check_log(submission)
        if marker.exists():
            return None
        if self._check_id is None:
            script = check_script(self._options.file, self._check, log, marker)
            files.write_file(log.with_suffix(".sh"), [str(script).encode(errors="surrogateescape")])
            self._check_id = client.submit(str(script), script.options)
        return self._check_id
