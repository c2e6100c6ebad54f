"""Where a campaign's tasks are done: on this machine, on Ray, or by Slurm's jobs."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass

from perdure.campaign.session import Planned
from perdure.config.file import CampaignFile
from perdure.engines.devices import slots_for
from perdure.engines.local import server_setup
from perdure.engines.ray import cluster
from perdure.errors import BadInput
from perdure.formatting import listing, suggest
from perdure.results.record import RunRecord
from perdure.scheduler.driver import work
from perdure.scheduler.policy import RetryPolicy, rules_of
from perdure.scheduler.progress import Progress
from perdure.scheduler.tasks import RunOptions, Task, TrainTask, window_task
from perdure.slurm import client
from perdure.slurm.monitor import SlurmMonitor
from perdure.slurm.submit import try_out
from perdure.store.layout import CampaignFolder

MAX_SLOTS = 400


class Here:
    def __init__(self, file: CampaignFile, asked: int | None) -> None:
        self._slots = slots_for(file, asked)[:MAX_SLOTS]
        self.at_once: int | None = len(self._slots)

    def do(
        self, options: RunOptions, plans: Planned, tasks: list[Task], policy: RetryPolicy, progress: Progress
    ) -> None:
        work(options, tasks, plans.engine, self._slots, policy, progress, plans.signals)


class OnSlurm:
    def __init__(self, file: CampaignFile, folder: CampaignFolder, asked: int | None, *, detach: bool) -> None:
        client.require_commands()
        try_out(file, folder)
        self.at_once = asked or file.settings.slurm.max_jobs
        self._detach = detach

    def do(
        self, options: RunOptions, plans: Planned, tasks: list[Task], policy: RetryPolicy, progress: Progress
    ) -> None:
        plans.engine.close()
        SlurmMonitor(options, plans, policy, self.at_once, progress).attend(tasks, detach=self._detach)
        if plans.signals.number is not None:
            progress.say("The jobs go on. perdure pause saves the runs and frees their jobs.")


class OnRay:
    def __init__(self, file: CampaignFile, asked: int | None) -> None:
        self._address = file.settings.ray.address or os.environ.get("RAY_ADDRESS") or None
        self._address = None if self._address == "local" else self._address
        self.at_once = asked
        try:
            if file.settings.thermal is not None:
                raise BadInput("[thermal] cannot watch the GPUs of Ray's nodes. Remove it, or use another engine.")
            cluster.check_address(self._address)
        except BadInput as error:
            raise file.error(str(error)) from None

    def do(
        self, options: RunOptions, plans: Planned, tasks: list[Task], policy: RetryPolicy, progress: Progress
    ) -> None:
        plans.engine.close()
        file = options.file
        # On this machine's own cluster, attempts get all that they would get without Ray.
        names = file.settings.ray.env if self._address else set(os.environ) - {"CUDA_VISIBLE_DEVICES"}
        variables = {name: os.environ[name] for name in names if name in os.environ}
        if not tasks:
            return
        if unset := [name for name in names if name not in variables]:
            progress.say(f'note: [ray] "env" has {listing(unset)}, which this process does not')
        with cluster.connected(self._address):
            from perdure.engines.ray.engine import RayEngine

            with contextlib.closing(RayEngine(file.settings, server_setup(file), variables)) as engine:
                room = sum(engine.room().values())
                count = self.at_once or min(MAX_SLOTS, room)
                if not room and not (self.at_once and self._address):
                    raise file.error(
                        "no node of the Ray cluster has what one run asks for in [resources] and [ray]. Lower that, "
                        "or pass --slots if the cluster grows on demand."
                    )
                engine.check_nodes(options.folder.path, file.path, plans.signals.check)
                work(options, tasks, engine, [[] for _ in range(count)], policy, progress, plans.signals)


Placement = Here | OnSlurm | OnRay
ENGINES = ("local", "slurm", "ray")


@dataclass(frozen=True)
class Where:
    """The flags that say so."""

    engine: str
    slots: int | None
    inline: bool
    detach: bool

    def __post_init__(self) -> None:
        check_slots(self.slots)
        if self.engine not in ENGINES:
            raise BadInput(f'--engine cannot be "{self.engine}". {suggest(self.engine, ENGINES)}')
        if self.inline and self.engine != "local":
            raise BadInput(f"--inline trains in this process, so it cannot go with --engine {self.engine}.")
        if self.detach and self.engine != "slurm":
            raise BadInput("--detach needs --engine slurm. Elsewhere runs end with their driver: use nohup or tmux.")

    def placement(self, file: CampaignFile, folder: CampaignFolder) -> Placement:
        if self.engine == "slurm":
            return OnSlurm(file, folder, self.slots, detach=self.detach)
        return OnRay(file, self.slots) if self.engine == "ray" else Here(file, 1 if self.inline else self.slots)


def check_slots(slots: int | None, flag: str = "--slots") -> None:
    if slots is not None and not (isinstance(slots, int) and 1 <= slots <= MAX_SLOTS):
        raise BadInput(f"{flag} must be from 1 to {MAX_SLOTS}, not {slots!r}.")


def drive(
    file: CampaignFile,
    folder: CampaignFolder,
    plans: Planned,
    placement: Placement,
    progress: Progress,
    *,
    now: Iterable[RunRecord] | None = None,
    take_over: bool = False,
    pause_after: int | None = None,
    train: bool = True,
    fill_missing: bool = False,
) -> None:
    """Train the chosen runs that are not finished, and evaluate those that are done. `now` saves reading them again."""
    settings, specs = file.settings, plans.specs()
    options = RunOptions(file, folder, plans.chosen.evaluation, fill_missing, pause_after)
    tasks: list[Task] = []
    for run in (runs := list(plans.campaign(folder) if now is None else now)):
        if train and not run._finished:
            tasks.append(TrainTask(options, specs[run.id], run._run))
            if run.stale and run.checkpoints:
                progress.event("warning", run.name, "its code has changed since it began; it goes on with the new code")
        elif (
            run._run
            and run._finished
            and not run._complete
            and (task := window_task(options, run.id, run.name, run._run))
        ):
            tasks.append(task)
    progress.begin(len(runs), len(runs) - len(tasks))
    placement.do(options, plans, tasks, rules_of(settings, take_over=take_over), progress)
    if plans.signals.number is not None and not (after := plans.campaign(folder)).complete:
        progress.say(f"{after._states}. Run the same command to go on.")
        plans.signals.check()
