"""How a plan grows without a driver: each job plans the study itself, and finds jobs for the runs that are ready.

A job looks after it has marked its own runs as ended, so the last job to end sees all the results.
"""

import time

from perdure.scheduler.progress import Progress
from perdure.scheduler.tasks import RunOptions
from perdure.slurm.client import SlurmError
from perdure.slurm.queue import SlurmQueue
from perdure.slurm.shared_disk import CACHE_SECONDS, is_there
from perdure.slurm.submissions import Growth, Submissions
from perdure.slurm.submit import Submitter
from perdure.store.records import Spec, State
from perdure.study.source import StudySource
from perdure.study.study import Study

#: The time between a job's looks at the other jobs' runs grows with the time that it has worked, between these.
MIN_SURVEY_SECONDS, MAX_SURVEY_SECONDS = 2.0, 60.0


class JobSource(StudySource):
    """It gives its driver no further run. Its job takes those by a submission, as it would from a waiting list."""

    def __init__(
        self, study: Study, options: RunOptions, growth: Growth, submissions: Submissions, progress: Progress
    ) -> None:
        self._began = time.monotonic()
        self._growth = growth
        self._submissions = submissions
        self._queue = SlurmQueue(study.folder)
        super().__init__(study, options, progress, (), adds=False, stores=not growth.overrides)

    def _survey_seconds(self) -> float:
        return min(MAX_SURVEY_SECONDS, MIN_SURVEY_SECONDS + (time.monotonic() - self._began) / 10)

    def is_given_up(self, id: str) -> bool:
        pack = self._submissions.packs.get(id)
        return super().is_given_up(id) or (pack is not None and pack.has_ended and not pack.has_left(id))

    def knows(self, specs: list[Spec]) -> bool:
        """False if the config class has been edited since they were planned. `perdure fork`'s runs are in no plan."""
        self._look(0)
        return all(spec.is_own_fork or spec.id in self.study.uses for spec in specs)

    def let_go(self) -> set[str]:
        """At the end of a pack: its runs that have not settled, which any job may take when they are ready."""
        left, self.held, self.pruned = {*self.held, *self.pruned}, {}, set()
        return left

    def survey(self) -> None:
        """While its own runs train. They may have passed a rung, or a step at which others branch off."""
        self.submit(self.ready())

    def ready(self, *, is_last_look: bool = False) -> list[Spec]:
        """The runs that may continue and have no job, as of the submissions that are now known."""
        study = self.study
        self._look(CACHE_SECONDS if is_last_look else 0)
        ids = [id for id in study.planner.runs if id in study.selected and self._growth.adds and self._is_ready(id)]
        ids.sort(key=lambda id: not study.readings[id].record.attempts)
        return [study.planner.spec(id) for id in ids]

    def _look(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        self._submissions.refresh()
        while self._has_hidden_files() and time.monotonic() < deadline:
            time.sleep(1)
        super().survey()

    def _has_hidden_files(self) -> bool:
        packs = {self._submissions.packs.get(id) for id in self.study.readings.incomplete()}
        return any([is_there(pack.folder.ended(pack.index)) and pack.has_hidden_files() for pack in packs if pack])  # noqa: C419

    def _is_ready(self, id: str) -> bool:
        reading = self.study.readings[id]
        is_idle = reading.record.state in (State.PENDING, State.INTERRUPTED)
        return is_idle and self.study.may_go_on(id, reading.kept_step) and self._submissions.is_free(id)

    def submit(self, specs: list[Spec]) -> None:
        """Submit as many as `max_jobs` allows. Jobs that finish their own runs take the rest."""
        if not specs:
            return
        try:
            self._queue.ask()
            if self._queue.is_whole:
                submitter = Submitter(self._options, self._queue, self._growth.cap, self._progress, self._growth)
                submitter.top_up([spec for spec in specs if self._has_same_pack(spec.id)])
        except SlurmError as error:
            self._progress.warn_once("Slurm", [f"{error}. The existing jobs will train the remaining runs"])

    def _has_same_pack(self, id: str) -> bool:
        then, now = (submissions.packs.get(id) for submissions in (self._submissions, self._queue.submissions))
        return (then and then.folder.path) == (now and now.folder.path)
