"""Where a campaign's tasks run: on this machine, on Ray, or by Slurm's jobs."""

import contextlib
import dataclasses
import os
from dataclasses import dataclass

from perdure.config.file import CampaignFile
from perdure.config.settings import Resources
from perdure.engines.devices import slots_for
from perdure.engines.engine import Engine
from perdure.engines.local import server_setup
from perdure.engines.ray import cluster
from perdure.errors import BadInput
from perdure.formatting import listing, suggest
from perdure.results.index import RunIndex
from perdure.scheduler.driver import run_tasks
from perdure.scheduler.policy import RetryPolicy
from perdure.scheduler.progress import Progress
from perdure.scheduler.signals import DriverSignals
from perdure.scheduler.tasks import RunOptions, Task
from perdure.slurm import client
from perdure.slurm.monitor import SlurmMonitor
from perdure.slurm.submit import try_out
from perdure.store.layout import CampaignFolder
from perdure.store.records import Spec
from perdure.study.source import StudySource

MAX_SLOTS = 400


@dataclass(frozen=True)
class Workload:
    """The tasks for a backend, and everything that it needs to run them."""

    tasks: list[Task]
    #: Supplies more tasks, if the plan can grow.
    source: StudySource | None
    options: RunOptions
    policy: RetryPolicy
    specs: dict[str, Spec]
    index: RunIndex
    #: The local engine that was used for planning. Cluster backends close it.
    engine: Engine
    progress: Progress
    signals: DriverSignals

    def run_on(self, engine: Engine, slots: list[list[str]]) -> None:
        run_tasks(self.options, self.tasks, engine, slots, self.policy, self.progress, self.signals, self.source)


def require_one_node(file: CampaignFile, remedy: str) -> None:
    if (nodes := file.settings.resources.nodes) > 1:
        raise file.error(
            f'[resources] has "nodes" = {nodes}, but this command would train on this machine only. {remedy}, or '
            'remove "nodes" to run all the processes here.'
        )


class LocalBackend:
    def __init__(self, file: CampaignFile, asked: int | None, *, trains: bool = True) -> None:
        """Evaluations need only one process, so with `trains=False` a multi-node campaign is accepted."""
        if trains:
            require_one_node(file, "Pass --engine slurm or --engine ray")
        elif (resources := file.settings.resources).nodes > 1:
            one = Resources(threads=resources.threads, gpus=min(resources.gpus, 1))
            file = dataclasses.replace(file, settings=file.settings.model_copy(update={"resources": one}))
        self._slots = slots_for(file, asked)[:MAX_SLOTS]
        self.at_once: int | None = len(self._slots)

    def run(self, work: Workload) -> None:
        work.run_on(work.engine, self._slots)


class SlurmBackend:
    def __init__(self, file: CampaignFile, folder: CampaignFolder, asked: int | None, *, detach: bool) -> None:
        if file.settings.thermal is not None and file.settings.resources.nodes > 1:
            raise file.error(
                '[thermal] can watch the GPUs of one node only. Remove [thermal], or remove "nodes" from [resources].'
            )
        client.require_commands()
        try_out(file, folder)
        self.at_once = asked or file.settings.slurm.max_jobs
        self._detach = detach

    def run(self, work: Workload) -> None:
        work.engine.close()
        monitor = SlurmMonitor(
            work.options, work.specs, work.index, work.policy, self.at_once, work.progress, work.signals, work.source
        )
        monitor.watch(work.tasks, detach=self._detach)
        if work.signals.number is not None:
            work.progress.say("The Slurm jobs keep running. To save the runs and end their jobs, use perdure pause.")


class RayBackend:
    def __init__(self, file: CampaignFile, asked: int | None) -> None:
        self._address = file.settings.ray.address or os.environ.get("RAY_ADDRESS") or None
        self._address = None if self._address == "local" else self._address
        self.at_once = asked
        try:
            if file.settings.thermal is not None:
                raise BadInput("[thermal] cannot watch the GPUs of Ray's nodes. Remove it, or use another engine.")
            cluster.check_address(self._address)
            if self._address is None and (nodes := file.settings.resources.nodes) > 1:
                raise BadInput(f'[resources] has "nodes" = {nodes}, which needs a cluster. Set "address" under [ray].')
        except BadInput as error:
            raise file.error(str(error)) from None

    def run(self, work: Workload) -> None:
        work.engine.close()
        file = work.options.file
        names = file.settings.ray.env if self._address else cluster.inherited_variables()
        variables = {name: os.environ[name] for name in names if name in os.environ}
        if not work.tasks:
            return
        if unset := [name for name in names if name not in variables]:
            work.progress.say(f'note: [ray] "env" has {listing(unset)}, which is not set in this environment')
        with cluster.connected(self._address):
            from perdure.engines.ray.engine import RayEngine, runs_that_fit

            with contextlib.closing(RayEngine(file.settings, server_setup(file), variables)) as engine:
                fits, nodes = engine.room().values(), file.settings.resources.nodes
                room = runs_that_fit(fits, nodes)
                count = self.at_once or min(MAX_SLOTS, room)
                if not room and not (self.at_once and self._address):
                    lack = "no node of the Ray cluster has what one run asks for"
                    if nodes > 1:
                        lack = f"the Ray cluster has {len(fits)} of the {nodes} nodes that one run asks for"
                    raise file.error(
                        f"{lack} in [resources] and [ray]. Ask for less, or pass --slots if the cluster grows on "
                        "demand."
                    )
                engine.check_nodes(work.options.folder.path, file.path, work.signals.check)
                work.run_on(engine, [[] for _ in range(count)])


Backend = LocalBackend | SlurmBackend | RayBackend
ENGINES = ("local", "slurm", "ray")


@dataclass(frozen=True)
class EngineFlags:
    """The flags that choose a backend."""

    engine: str
    slots: int | None
    inline: bool
    detach: bool

    def __post_init__(self) -> None:
        check_slots(self.slots)
        if self.engine not in ENGINES:
            raise BadInput(f'--engine cannot be "{self.engine}". {suggest(self.engine, ENGINES)}')
        if self.inline and self.engine != "local":
            raise BadInput(f"--inline trains in this process, so it cannot be combined with --engine {self.engine}.")
        if self.detach and self.engine != "slurm":
            raise BadInput(
                "--detach needs --engine slurm. With other engines, the runs stop when perdure run exits, so use "
                "nohup or tmux."
            )

    def backend(self, file: CampaignFile, folder: CampaignFolder) -> Backend:
        if self.engine == "slurm":
            return SlurmBackend(file, folder, self.slots, detach=self.detach)
        return (
            RayBackend(file, self.slots)
            if self.engine == "ray"
            else LocalBackend(file, 1 if self.inline else self.slots)
        )


def check_slots(slots: int | None, flag: str = "--slots") -> None:
    if slots is not None and not (isinstance(slots, int) and 1 <= slots <= MAX_SLOTS):
        raise BadInput(f"{flag} must be from 1 to {MAX_SLOTS}, not {slots!r}.")
