"""What a driver asks of a worker, and what it hears back. Both travel as JSON."""

from dataclasses import dataclass, field
from typing import Any, TypeGuard

from perdure.config.inputs import Input
from perdure.config.values import Values
from perdure.config.window import Evaluation
from perdure.store.records import Record, Rung
from perdure.worker.rendezvous import Rendezvous


@dataclass(frozen=True, kw_only=True)
class ResolveJob(Record):
    """Import the training function and the evaluator, and validate each of `values` against the config."""

    kind: str = "resolve"
    root: str
    #: None for another trainer's checkpoints.
    function: str | None
    evaluator: str | None = None
    preload: list[str]
    pythonpath: list[str] = field(default_factory=list)
    values: list[Values]
    #: Whether to keep validating after a config is refused.
    tolerant: bool = False
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class AttemptJob(Record):
    kind: str
    root: str
    #: The folder of the run, the replay or the evaluation.
    run: str
    #: The attempt to claim. The claim fails if the run has moved on since the driver looked.
    number: int
    token: str
    preload: list[str]
    pythonpath: list[str] = field(default_factory=list)
    threads: int
    #: The ids of its GPUs: see `devices.py`.
    gpus: list[str]
    deterministic: bool
    #: The inputs as the driver has read them, which saves reading them again.
    inputs: dict[str, Input] = field(default_factory=dict)
    #: For its provenance: the driver's command line, and the campaign file as the driver read it, with its path from
    #: the root.
    typed: list[str] = field(default_factory=list)
    campaign_file: str | None = None
    campaign_text: str = ""


@dataclass(frozen=True, kw_only=True)
class TrainJob(AttemptJob):
    kind: str = "train"
    every: int | float
    keep: int
    require: list[str]
    processes: int = 1
    #: Machines that share the processes evenly.
    nodes: int = 1
    #: With several, the engine gives each the same job, with its number and the way to the others. Rank 0 is on node 0.
    node: int = 0
    rendezvous: Rendezvous | None = None
    #: Seconds for which another node may be out of reach before it counts as lost.
    takeover: float = 30.0
    #: Whether one process will do, if the group cannot form.
    fallback: bool = False
    #: Whether it may resume from a checkpoint of another number of processes.
    reshard: bool = False
    #: Its window's snapshots are saved.
    evaluation: Evaluation | None = None
    pause_after: int | None = None
    #: For a trial, those that it has yet to pass.
    rungs: list[Rung] = field(default_factory=list)
    #: Steps at which other runs branch off. Their checkpoints are kept.
    branch_steps: list[int] = field(default_factory=list)
    #: Where its parent is, if not beside it.
    campaign: str | None = None
    #: Set by `perdure verify`: the arguments of a `Probe`.
    probe: dict[str, Any] | None = None
    #: Set by `perdure reproduce`: the step at which the attempt saves and ends.
    halt_at: int | None = None

    @property
    def processes_per_node(self) -> int:
        return self.processes // self.nodes


@dataclass(frozen=True, kw_only=True)
class EvaluateJob(AttemptJob):
    kind: str = "evaluate"
    name: str
    evaluation: Evaluation
    #: The step, path and digest of each that is still to do.
    snapshots: list[Any]
    #: Episodes that earlier attempts did.
    completed: int
    #: The folder of the run that saved them. None if another trainer did.
    trained: str | None = None
    #: That trainer's YAML.
    config_file: str | None = None
    cuda: bool = False
    #: With --cuda N: the evaluator sees `numbered_gpus`, and its own is number N among them.
    cuda_index: int | None = None
    numbered_gpus: list[str] = field(default_factory=list)


Job = ResolveJob | TrainJob | EvaluateJob


@dataclass(frozen=True, kw_only=True)
class Reply(Record):
    """All that matters about an attempt is in the store. This is for what could not be written there."""

    error: str | None = None
    out_of_room: bool = False
    #: The shutdown signal that the worker saw.
    signal: int | None = None
    #: A `ResolveJob`'s answer.
    resolved: dict[str, Any] = field(default_factory=dict)
    #: The fingerprints of the Python files that the worker has seen, which a fork server passes on to the next.
    parsed: dict[str, str] = field(default_factory=dict)


def spans_nodes(job: Job) -> TypeGuard[TrainJob]:
    return isinstance(job, TrainJob) and job.nodes > 1


def parse_job(data: dict[str, Any]) -> Job:
    kinds: dict[str, type[Job]] = {"resolve": ResolveJob, "train": TrainJob, "evaluate": EvaluateJob}
    return kinds[data["kind"]].parse(data)
