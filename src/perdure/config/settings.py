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
    #: The Ray head's "host:port", or "auto". The default is $RAY_ADDRESS, or else a cluster on this machine.
    address: Text | None = None
    #: Custom Ray resources that each attempt requests.
    resources: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = {}
    #: The names of the environment variables to pass from the driver to the workers.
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
        raise ValueError("it should be a fraction of the steps, above 0 and at most 1, such as 0.1")
    return share


def _gpus(share: float) -> float:
    if share < 0 or 0 < share < 0.01 or (share > 1 and share % 1):
        raise ValueError("it should be a whole number of GPUs, or a fraction of one GPU from 0.01")
    return share


def _function(text: str) -> str:
    place, _, name = text.strip().rpartition(":")
    is_module = all(part.isidentifier() for part in place.split("."))
    if not name.isidentifier() or not (place.endswith(".py") or is_module):
        raise ValueError(
            'it should look like "train.py:train" or "package.module:function". To run a whole script, use "command"'
        )
    return f"{Path(place).as_posix() if place.endswith('.py') else place}:{name}"


FunctionName = Annotated[Text, AfterValidator(_function)]
ValuesTable = Annotated[dict[str, Any], AfterValidator(lambda table: {k: with_nones(v) for k, v in table.items()})]


CommandLine = Annotated[list[Text], Field(min_length=1)]
GoalText = Annotated[str, AfterValidator(lambda text: str(Goal.parse(text)))]


def _fork_steps(value: Any) -> list[int]:
    steps = value if isinstance(value, list) else [value]
    if not all(type(step) is int and step >= 1 for step in steps):
        raise ValueError("it should be a step of at least 1, or a list of steps such as [1000, 2000]")
    return distinct(steps)


class Fork(BaseModel, frozen=True):
    #: The name of the parent experiment.
    source: str = Field(alias="from")
    #: The parent's steps to fork at. Each one gives a separate fork.
    at: Annotated[list[int], PlainValidator(_fork_steps, json_schema_input_type=int | list[int])]
    #: How many more steps each fork trains.
    steps: int = Field(ge=1)


class Experiment(BaseModel, frozen=True):
    #: Tags for selecting this experiment with --groups.
    groups: list[str] = []
    #: Config values for this experiment. A key that is also in [grid] gets only this value.
    config: ValuesTable = {}
    #: More grid keys for this experiment, or other values for the keys in [grid].
    grid: ValuesTable = {}
    #: The seeds to use instead of the campaign's.
    seeds: Seeds | None = None
    #: A list of some of the campaign's folds, or this experiment's own number of folds.
    folds: Annotated[
        int | list[int] | None, PlainValidator(_experiment_folds, json_schema_input_type=int | list[int])
    ] = None
    #: The training function to use instead of the campaign's function or command.
    train: FunctionName | None = None
    #: The program to run instead of the campaign's function or command.
    command: CommandLine | None = None
    #: The goal to use instead of the campaign's.
    goal: GoalText | None = None
    #: The experiment that must finish first. run.parent is its run with the same seed and fold.
    after: str | None = None
    #: Continue from the whole state of another experiment's runs, at some of their steps.
    fork: Fork | None = None
    #: A search for this experiment alone, or changes to the campaign's [search].
    search: Search | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.train is not None and self.command is not None:
            raise ValueError('it has both "train" and "command". Keep one')
        if self.fork is not None and self.after is not None:
            raise ValueError('it has both "after" and "fork". Keep one')
        if self.fork is not None and (self.train or self.command):
            raise ValueError('a fork always runs its parent\'s code. To run other code, use "after" instead of "fork"')
        return self

    @property
    def parent(self) -> str | None:
        return self.fork.source if self.fork else self.after


class Checkpoints(BaseModel, frozen=True):
    #: How often to save a checkpoint, as a number of steps or a duration. The default is "5m".
    every: Annotated[int | float, PlainValidator(_interval, json_schema_input_type=int | DurationText)] = 300.0
    #: How many checkpoints to keep. With 1, there is no fallback if that checkpoint is damaged.
    keep: int = Field(default=2, ge=1)


class Resources(BaseModel, frozen=True):
    #: The number of CPU threads for each process.
    threads: int = Field(default=1, ge=1, le=4096)
    #: The number of GPUs for each run, or a fraction of one GPU.
    gpus: Annotated[float, Field(allow_inf_nan=False), AfterValidator(_gpus)] = 0
    #: Whether to use torch's deterministic algorithms. Without them, runs on a GPU are not exact.
    deterministic: bool = True
    #: The number of processes for each run, under torch.distributed.
    processes: int = Field(default=1, ge=1, le=MAX_PROCESSES)
    #: The number of machines that a run's processes are spread evenly over, on Slurm and Ray.
    nodes: int = Field(default=1, ge=1, le=MAX_PROCESSES)
    #: CPU cores for each run, including loader workers. The default is threads times processes. It changes no result.
    cores: int | None = Field(default=None, ge=1, le=MAX_CORES)
    #: Whether to train in one process if the processes cannot form a process group.
    fallback: bool = False
    #: Whether a run may resume with a different number of processes. It is then no longer exact.
    reshard: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.processes > 1 and self.gpus not in (0, self.processes):
            raise ValueError(
                f'each of its {self.processes} processes needs a GPU of its own. Set "gpus" to {self.processes}, or '
                "to 0"
            )
        if self.processes % self.nodes:
            multiple = math.ceil(self.processes / self.nodes) * self.nodes
            raise ValueError(
                f'"processes" is {self.processes}, which cannot be spread evenly over {self.nodes} nodes. It is the '
                f'total for all nodes, so set it to a multiple of "nodes", such as {multiple}'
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
    #: The size of the final window, as a fraction of the run's steps. The default is 0.1.
    window: Annotated[float, AfterValidator(_window)] = 0.1
    #: The steps between snapshots, counted back from the last step. The default gives at most 50 snapshots.
    every: int | None = Field(default=None, ge=1)
    #: How many scores to ask the evaluator for, for each snapshot.
    episodes: int = Field(default=8, ge=1, le=MAX_EPISODES)
    #: The evaluator's random seed, which is the same for every run.
    seed: Seed = 30_000

    def evaluation(self, command: list[str] | None = None) -> Evaluation:
        return Evaluation(**vars(self), command=command)


class Evaluate(WindowTable, frozen=True):
    #: The function that scores a snapshot, such as "train.py:evaluate".
    function: FunctionName


class Thermal(BaseModel, frozen=True):
    #: Pause when the GPU reaches this temperature, in degrees Celsius.
    pause_at: float = Field(default=93, gt=0, le=200)
    #: Resume when the GPU is at or below this temperature.
    resume_at: float = Field(default=85, gt=0, le=200)
    #: The seconds between temperature readings.
    poll_seconds: float = Field(default=2, ge=0.01, le=3600)
    #: How many cool readings in a row end a pause.
    safe_readings: int = Field(default=3, ge=1)
    #: How many failed readings in a row start a pause.
    query_failures: int = Field(default=2, ge=1)
    #: A program that prints the temperature, to use instead of NVML.
    sensor: Annotated[list[Text], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.resume_at >= self.pause_at:
            both = f"resume_at is {self.resume_at:g} and pause_at {self.pause_at:g}"
            raise ValueError(f"the temperature for resuming must be below the one for pausing, but {both}")
        return self


class Settings(BaseModel, frozen=True):
    #: The training function, as "file.py:function" or "package.module:function".
    train: FunctionName | None = None
    #: A program and its arguments to run instead of train, with placeholders such as {lr}, {seed} and {folder}.
    command: CommandLine | None = None
    #: The seeds to train. The default is [0]. { min = 3, max = 20 } adds seeds until one group is shown to be best.
    seeds: SeedsOrRange = [0]
    #: The number of cross-validation folds: 5 gives folds 0 to 4.
    folds: int | None = Field(default=None, ge=1)
    #: "max METRIC" or "min METRIC". Perdure keeps each run's best weights by this metric, and ranks the runs by it.
    goal: GoalText | None = None
    #: Early stopping: end the loop once this many logged values of the goal in a row have not beaten the best.
    patience: int | None = Field(default=None, ge=1)
    #: Data files and folders whose content is part of each run's id. If they change, new runs are trained.
    inputs: list[Text] = []
    #: Files that a run must write to its output folder to count as done.
    require: list[Text] = []
    #: Modules to import once for all runs, so that each run starts sooner.
    preload: list[Text] = []
    #: The working directory of the runs. Other paths are relative to it. The default is this file's folder.
    root: Text = "."
    #: More folders that the training function and the evaluator can import from.
    pythonpath: list[Text] = []
    #: How many times to retry a run that fails.
    retries: int = Field(default=1, ge=0)
    #: How long a run may go without progress before Perdure kills it and counts a failure.
    timeout: PositiveDuration | None = None
    #: How long a slot stays idle after each run.
    cooldown: Duration = 0.0
    #: How long another driver's worker may be silent before its run is taken over. The default is "30s".
    takeover: PositiveDuration = 30.0
    #: Config values that all runs share.
    config: ValuesTable = {}
    #: A list of values for each config key. Every combination is trained.
    grid: ValuesTable = {}
    #: A hyperparameter search, which is run for every experiment.
    search: Search | None = None
    #: Named variants of the config. If there are any, only they are trained.
    experiments: dict[str, Experiment] = {}
    #: How often to save checkpoints, and how many to keep.
    checkpoints: Checkpoints = Checkpoints()
    #: The threads, GPUs and processes for each run.
    resources: Resources = Resources()
    #: Score each run on snapshots from its last steps, the final window.
    evaluate: Evaluate | None = None
    #: Pause the runs on a GPU that is too hot.
    thermal: Thermal | None = None
    #: Settings for --engine slurm.
    slurm: Slurm = Slurm()
    #: Settings for --engine ray.
    ray: Ray = Ray()
    #: Copies of the runs on the Hugging Face Hub, in an object store such as S3, in TensorBoard and in W&B.
    mirror: Mirror = Mirror()

    @model_validator(mode="after")
    def _agree(self) -> Self:
        experiments = self.experiments.values() or [Experiment()]
        if not (self.train or self.command or all(each.train or each.command or each.fork for each in experiments)):
            raise ValueError('nothing to run. Add train = "train.py:train", or a command, above the first [table]')
        if self.train is not None and self.command is not None:
            raise ValueError('it has both "train" and "command". Keep one')
        if self.patience is not None and not (self.goal or all(each.goal or each.fork for each in experiments)):
            raise ValueError('"patience" needs a goal to watch. Add one, such as goal = "max val/accuracy"')
        if self.resources.processes > 1 and (self.command or any(each.command for each in experiments)):
            raise ValueError(
                'a command starts its own processes, as with torchrun. Remove "processes" from [resources]'
            )
        for name in self.require:
            if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
                raise ValueError(f'"require" has "{name}", but it should be a path inside the run\'s output folder')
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
                        raise ValueError(
                            "it should be a list. If you mean the campaign's key, move it above the first [table]"
                        )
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
