"""The keys of a campaign file. The comment on each is its description in campaign.schema.json."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, PlainValidator, model_validator

from perdure.config.goal import Goal
from perdure.config.mirror import Mirror
from perdure.config.search import Search
from perdure.config.seeds import Seed, Seeds, SeedsOrRange
from perdure.config.slurm import Slurm
from perdure.config.space import DISTRIBUTION, read_space
from perdure.config.text import Duration, DurationText, PositiveDuration, Text, matching, parse_duration, positive
from perdure.config.values import distinct, flatten, with_nones
from perdure.config.window import MAX_EPISODES, Evaluation

MAX_PROCESSES = 256
MAX_CORES = 100_000


class Ray(BaseModel, frozen=True):
    #: The head's "host:port", or "auto". By default $RAY_ADDRESS, or else a cluster on this machine.
    address: Text | None = None
    #: Ray's custom resources, which each attempt asks for.
    resources: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = {}
    #: The names of the driver's environment variables that attempts get.
    env: list[Annotated[str, matching(r"\w+", 'a name alone, such as "HF_HOME"')]] = []


def _interval(value: Any) -> int | float:
    """An integer is a number of steps, and a float is seconds."""
    if isinstance(value, str):
        return positive(parse_duration(value))
    if type(value) not in (int, float) or not 1 <= value < math.inf or value % 1:
        raise ValueError('it should be a number of steps, or a duration such as "5m"')
    return int(value)


def _experiment_folds(value: Any) -> int | list[int]:
    if type(value) is int and value >= 1:
        return value
    if isinstance(value, list) and all(type(fold) is int and fold >= 0 for fold in value):
        return distinct(value)
    raise ValueError("it should be a count such as 5, or some of the campaign's folds such as [0, 1]")


def _window(share: float) -> float:
    if not 0 < share <= 1:
        raise ValueError("it should be the last share of the steps: above 0 and at most 1, such as 0.1")
    return share


def _gpus(share: float) -> float:
    if share < 0 or 0 < share < 0.01 or (share > 1 and share % 1):
        raise ValueError("it should be a whole number of GPUs, or a fraction of one GPU from 0.01")
    return share


def _function(text: str) -> str:
    place, _, name = text.strip().rpartition(":")
    is_module = all(part.isidentifier() for part in place.split("."))
    if not name.isidentifier() or not (place.endswith(".py") or is_module):
        raise ValueError('it should look like "train.py:train" or "package.module:function"')
    return f"{Path(place).as_posix() if place.endswith('.py') else place}:{name}"


FunctionName = Annotated[Text, AfterValidator(_function)]
ValuesTable = Annotated[dict[str, Any], AfterValidator(lambda table: {k: with_nones(v) for k, v in table.items()})]


CommandLine = Annotated[list[Text], Field(min_length=1)]
GoalText = Annotated[str, AfterValidator(lambda text: str(Goal.parse(text)))]


def _fork_steps(value: Any) -> list[int]:
    steps = value if isinstance(value, list) else [value]
    if not all(type(step) is int and step >= 1 for step in steps):
        raise ValueError("it should be a step from 1, or a list of steps such as [1000, 2000]")
    return distinct(steps)


class Fork(BaseModel, frozen=True):
    #: The experiment to branch off from.
    source: str = Field(alias="from")
    #: Its steps at which a branch begins.
    at: Annotated[list[int], PlainValidator(_fork_steps, json_schema_input_type=int | list[int])]
    #: How many further steps each branch takes.
    steps: int = Field(ge=1)


class Experiment(BaseModel, frozen=True):
    #: Labels for --groups.
    groups: list[str] = []
    #: Its own values. One that is also an axis of [grid] fixes that axis.
    config: ValuesTable = {}
    #: Further axes, or other values for the campaign's.
    grid: ValuesTable = {}
    #: In place of the campaign's.
    seeds: Seeds | None = None
    #: A list of some of the campaign's folds, or a count of its own.
    folds: Annotated[
        int | list[int] | None, PlainValidator(_experiment_folds, json_schema_input_type=int | list[int])
    ] = None
    #: In place of the campaign's function or command.
    train: FunctionName | None = None
    #: In place of the campaign's function or command.
    command: CommandLine | None = None
    #: In place of the campaign's.
    goal: GoalText | None = None
    #: The experiment whose runs must be done first. run.parent is then that of the same seed and fold.
    after: str | None = None
    #: Go on from the whole state of another experiment's runs.
    fork: Fork | None = None
    #: A search of its own, or further settings and other keys for the campaign's.
    search: Search | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.train is not None and self.command is not None:
            raise ValueError('it has both "train" and "command". Keep one')
        if self.fork is not None and self.after is not None:
            raise ValueError('it has both "after" and "fork". Keep one')
        if self.fork is not None and (self.train or self.command):
            raise ValueError(
                'a fork goes on with its parent\'s own code. For other code, use "after" in place of "fork"'
            )
        return self

    @property
    def parent(self) -> str | None:
        return self.fork.source if self.fork else self.after


class Checkpoints(BaseModel, frozen=True):
    #: A number of steps, or a duration. By default "5m".
    every: Annotated[int | float, PlainValidator(_interval, json_schema_input_type=int | DurationText)] = 300.0
    #: With 1, a damaged checkpoint has none to fall back to.
    keep: int = Field(default=2, ge=1)


class Resources(BaseModel, frozen=True):
    #: For each process.
    threads: int = Field(default=1, ge=1, le=4096)
    #: GPUs for each run, or a fraction of one.
    gpus: Annotated[float, Field(allow_inf_nan=False), AfterValidator(_gpus)] = 0
    #: Torch's deterministic algorithms. Without them, runs on a GPU are not exact.
    deterministic: bool = True
    #: Of each run, under torch.distributed.
    processes: int = Field(default=1, ge=1, le=MAX_PROCESSES)
    #: Machines over which a run's processes are spread evenly, on Slurm and Ray.
    nodes: int = Field(default=1, ge=1, le=MAX_PROCESSES)
    #: Cores for each run, its loaders' workers included. By default threads times processes. It changes no result.
    cores: int | None = Field(default=None, ge=1, le=MAX_CORES)
    #: Whether one process will do, if they cannot form a group.
    fallback: bool = False
    #: Whether a run may go on from a checkpoint of another number of processes. Its later bits then differ.
    reshard: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.processes > 1 and self.gpus not in (0, self.processes):
            raise ValueError(
                f'each of its {self.processes} processes needs a GPU of its own. Set "gpus" to that, or to 0'
            )
        if self.processes % self.nodes:
            multiple = math.ceil(self.processes / self.nodes) * self.nodes
            raise ValueError(
                f'"processes" is {self.processes}, which cannot be spread evenly over {self.nodes} nodes. It counts '
                f'those of all nodes together, so set it to a multiple of "nodes", such as {multiple}'
            )
        if self.cores is not None and self.cores < self.threads * self.processes:
            raise ValueError(
                f'"cores" is for the whole run, so it must be at least {self.threads * self.processes}, which is '
                '"threads" times "processes"'
            )
        return self

    @property
    def cores_per_node(self) -> int:
        return math.ceil((self.cores or self.threads * self.processes) / self.nodes)

    @property
    def gpus_per_node(self) -> float:
        return self.gpus / self.nodes


class WindowTable(BaseModel, frozen=True):
    #: The last share of the steps. By default 0.1.
    window: Annotated[float, AfterValidator(_window)] = 0.1
    #: Steps between snapshots, counted back from the last. By default, whatever gives at most 50.
    every: int | None = Field(default=None, ge=1)
    #: For each snapshot.
    episodes: int = Field(default=8, ge=1, le=MAX_EPISODES)
    #: The evaluator's own, the same for every run.
    seed: Seed = 30_000

    def evaluation(self, command: list[str] | None = None) -> Evaluation:
        return Evaluation(**vars(self), command=command)


class Evaluate(WindowTable, frozen=True):
    #: Such as "train.py:evaluate". It is given a snapshot.
    function: FunctionName


class Thermal(BaseModel, frozen=True):
    #: Pause at this many degrees Celsius.
    pause_at: float = Field(default=93, gt=0, le=200)
    #: Go on at or below this.
    resume_at: float = Field(default=85, gt=0, le=200)
    #: Between readings.
    poll_seconds: float = Field(default=2, ge=0.01, le=3600)
    #: Cool readings in a row that end a pause.
    safe_readings: int = Field(default=3, ge=1)
    #: Failed readings in a row that begin one.
    query_failures: int = Field(default=2, ge=1)
    #: A program that prints the temperature, in place of NVML.
    sensor: Annotated[list[Text], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.resume_at >= self.pause_at:
            both = f"resume_at is {self.resume_at:g} and pause_at {self.pause_at:g}"
            raise ValueError(f"it must resume below where it pauses, and {both}")
        return self


class Settings(BaseModel, frozen=True):
    #: "file.py:function" or "package.module:function".
    train: FunctionName | None = None
    #: In place of train: a program and its arguments, with placeholders such as {lr}, {seed} and {folder}.
    command: CommandLine | None = None
    #: A run for each. By default [0]. { min = 3, max = 20 } adds seeds until one group is shown to be best.
    seeds: SeedsOrRange = [0]
    #: A count: 5 gives folds 0 to 4.
    folds: int | None = Field(default=None, ge=1)
    #: "max METRIC" or "min METRIC". It keeps the best weights, and ranks the runs.
    goal: GoalText | None = None
    #: End the loop once this many logged values of the goal in a row have not beaten the best.
    patience: int | None = Field(default=None, ge=1)
    #: Files and folders whose content is part of each run's identity.
    inputs: list[Text] = []
    #: Files that a run must leave in its folder to count as done.
    require: list[Text] = []
    #: Modules to import once for all runs.
    preload: list[Text] = []
    #: The working directory of runs, which other paths are relative to. By default, this file's folder.
    root: Text = "."
    #: Further folders that the functions import from.
    pythonpath: list[Text] = []
    #: Further tries after a failure.
    retries: int = Field(default=1, ge=0)
    #: How long a run may go without progress.
    timeout: PositiveDuration | None = None
    #: How long a slot idles after each run.
    cooldown: Duration = 0.0
    #: How long another driver's worker may be silent before its run is taken over. By default "30s".
    takeover: PositiveDuration = 30.0
    #: Values that all runs share.
    config: ValuesTable = {}
    #: A list of values for each key. Every combination is run.
    grid: ValuesTable = {}
    #: Propose settings from a space, for every experiment.
    search: Search | None = None
    #: Named variants. With any, only those are run.
    experiments: dict[str, Experiment] = {}
    #: How often a run is saved, and how many saves stay.
    checkpoints: Checkpoints = Checkpoints()
    #: What each run gets.
    resources: Resources = Resources()
    #: Judge each run by its final window.
    evaluate: Evaluate | None = None
    #: Pause the runs on a GPU that is too hot.
    thermal: Thermal | None = None
    #: For --engine slurm.
    slurm: Slurm = Slurm()
    #: For --engine ray.
    ray: Ray = Ray()
    #: Copies on the Hugging Face Hub, in an object store such as S3, in TensorBoard and in W&B.
    mirror: Mirror = Mirror()

    @model_validator(mode="after")
    def _agree(self) -> Self:
        experiments = self.experiments.values() or [Experiment()]
        if not (self.train or self.command or all(each.train or each.command or each.fork for each in experiments)):
            raise ValueError('nothing to run. Add train = "train.py:train", or a command, above the first [table]')
        if self.train is not None and self.command is not None:
            raise ValueError('it has both "train" and "command". Keep one')
        if self.patience is not None and not (self.goal or all(each.goal or each.fork for each in experiments)):
            raise ValueError('"patience" needs a goal to judge by, such as goal = "max val/accuracy"')
        if self.resources.processes > 1 and (self.command or any(each.command for each in experiments)):
            raise ValueError(
                'a command starts its own processes, as with torchrun. Remove "processes" from [resources]'
            )
        for name in self.require:
            if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
                raise ValueError(f'"require" has "{name}", but it should be a path inside the run\'s folder')
        for name, experiment in self.experiments.items():
            if not name.strip():
                raise ValueError("an experiment has an empty name. Name it, as in [experiments.wide]")
            if isinstance(experiment.folds, list) and max(experiment.folds) >= (self.folds or 0):
                have = f"folds 0 to {self.folds - 1}" if self.folds else "no folds. Add a count, such as folds = 5"
                raise ValueError(
                    f'[experiments.{name}] "folds" has {max(experiment.folds)}, but the campaign has {have}'
                )
        grids = {"grid": self.grid} | {f"experiments.{name}.grid": e.grid for name, e in self.experiments.items()}
        for table, grid in grids.items():
            for path, axis in flatten(grid):
                try:
                    if not isinstance(axis, list) and len(path) == 1 and path[0] in Settings.model_fields:
                        raise ValueError("it should be a list, or else belongs above the first [table]")
                    if not isinstance(axis, list) and path[-1] in ("low", "high"):
                        raise ValueError("a grid runs the values that it lists. A range belongs in [search.space]")
                    if not isinstance(axis, list):
                        raise ValueError("it should be a list of values, such as [1, 2]")
                    if len(path) > 1 and DISTRIBUTION.fullmatch(path[-1]) and len(axis) > 1:
                        raise ValueError(
                            "that is a range to draw from, and a grid runs each value that it lists. Give the range "
                            "in [search.space], or list the values, as in "
                            f"{path[-2]} = {json.dumps(axis, default=str)[:80]}"
                        )
                    distinct(axis)
                except ValueError as error:
                    raise ValueError(f'[{table}] has "{".".join(path)}", but {error}') from None
        searches = {"search": self.search} | {
            f"experiments.{name}.search": e.search for name, e in self.experiments.items()
        }
        for table, search in searches.items():
            read_space(search.space if search else {}, f"[{table}.space]")
        return self

    @property
    def functions(self) -> list[str]:
        """The campaign's training function, and those of its experiments."""
        return list(dict.fromkeys(filter(None, [self.train, *(each.train for each in self.experiments.values())])))

    @property
    def evaluation(self) -> Evaluation | None:
        return self.evaluate.evaluation() if self.evaluate else None
