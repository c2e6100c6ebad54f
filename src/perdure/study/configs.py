"""From the values as they are written to whole configs, which only the user's config class can give."""

import dataclasses
import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from perdure.config import command
from perdure.config.file import CampaignFile
from perdure.config.fingerprints import Sources
from perdure.config.grid import Variant
from perdure.config.scripts import scripts
from perdure.config.settings import Settings
from perdure.config.steering import Steerable
from perdure.config.values import KeyPath, Values, canonical
from perdure.errors import BadInput
from perdure.study.asking import Ask, Resolver
from perdure.study.notes import NONE, NONE_TABLE, place_in_the_file
from perdure.worker.jobs import Reply, ResolveJob

#: An engine imports the user's code again for each question. After this many, a process that stays is quicker.
MAX_IMPORTS = 4


@dataclass(frozen=True)
class ConfigClass:
    """What a function's code says of its config. A command has none, and so has no fields."""

    fields: list[KeyPath] = dataclasses.field(default_factory=list)
    defaults: Values = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Refusal:
    #: Empty if no one key is wrong.
    path: KeyPath
    complaint: str


class Configs:
    def __init__(self, file: CampaignFile, ask: Ask, *, dry_run: bool = False) -> None:
        self.file = file
        self._dry_run = dry_run
        #: In a dry run, what the configs have told `missing_data`.
        self.missing: set[str] = set()
        self._ask = ask
        self._resolvers: dict[str, Resolver] = {}
        self._spellings: dict[str, Values] = {}
        self._asked: Counter[str] = Counter()
        #: True once the engine is training, or has been closed.
        self.is_engine_busy = False
        #: By function.
        self.classes: dict[str | None, ConfigClass] = {None: ConfigClass()}
        self._commands: set[tuple[str, ...]] = set()
        self.sources: Sources = {}
        self.steerable: Steerable = {}

    def resolve(self, variants: Sequence[Variant], evaluator: str | None = None) -> list[Values]:
        """Raises `BadInput` at the first that is refused, or if the evaluator cannot be imported."""
        by_function: dict[str | None, list[Variant]] = defaultdict(list)
        for variant in variants:
            by_function[variant.stage.function].append(variant)
        configs: dict[Variant, Values] = {}
        if evaluator and not variants:
            self._answers(self._job(None, [], evaluator=evaluator), self._ask)
        for function, some in by_function.items():
            job = self._job(function, some if function else [], evaluator=evaluator)
            found = self._answers(job, self._ask) if function or evaluator else []
            for variant, config in zip(some, found if function else self._of_commands(some), strict=False):
                if isinstance(config, Refusal):
                    raise self.error(variant, config)
                configs[variant] = config
        return [configs[variant] for variant in variants]

    def try_each(self, variants: Sequence[Variant]) -> list[Values | Refusal]:
        """For variants of one function."""
        function = variants[0].stage.function if variants else None
        if function is None:
            return list(self._of_commands(variants))
        if function in self.classes and not self.classes[function].fields:
            return list(as_json(variants))
        self._asked[function] += 1
        if self.is_engine_busy or self._asked[function] > MAX_IMPORTS:
            self.stand_by(function)
        resolver = self._resolvers.get(function)
        return self._answers(self._job(function, variants, tolerant=True), resolver.ask if resolver else self._ask)

    def stand_by(self, function: str | None) -> None:
        """From now on `try_each` needs no engine for this function."""
        if function is not None and self.classes[function].fields and function not in self._resolvers:
            self._resolvers[function] = Resolver(self._job(function, []), self.file.settings.resources.threads)

    def as_first_spelled(self, config: Values) -> Values:
        """Configs that differ only in the order of their keys are one run, so they all get the first one's order."""
        return self._spellings.setdefault(canonical(config), config)

    def close(self) -> None:
        while self._resolvers:
            self._resolvers.popitem()[1].close()

    def _job(
        self, function: str | None, variants: Sequence[Variant], *, evaluator: str | None = None, tolerant: bool = False
    ) -> ResolveJob:
        settings = self.file.settings
        return ResolveJob(
            root=str(self.file.root),
            function=function,
            evaluator=evaluator,
            preload=settings.preload,
            pythonpath=settings.pythonpath,
            values=as_json(variants),
            tolerant=tolerant,
            dry_run=self._dry_run,
        )

    def _answers(self, job: ResolveJob, ask: Ask) -> list[Values | Refusal]:
        reply = ask(job)
        if reply.error is not None:
            raise self.file.error(reply.error)
        if job.function is not None and "fields" in reply.resolved:
            self._learn(job.function, reply)
        refusals = {index: Refusal(tuple(path), complaint) for index, path, complaint in reply.resolved["refusals"]}
        return [
            refusals.get(index, config)
            for index, config in enumerate(reply.resolved["configs"] or [None] * len(refusals))
        ]

    def _learn(self, function: str, reply: Reply) -> None:
        answer = reply.resolved
        found = ConfigClass([tuple(path) for path in answer["fields"]], answer["defaults"])
        if canonical(vars(self.classes.setdefault(function, found))) != canonical(vars(found)):
            raise self.file.error(f"the config class of {function} has just been edited. Run the same command again.")
        self.missing.update(answer["missing"])
        self.sources = answer["sources"] | self.sources
        self.steerable = self.steerable | answer["steerable"]

    def error(self, variant: Variant, refusal: Refusal) -> BadInput:
        file, path, complaint = self.file, refusal.path, refusal.complaint
        if not path:
            return file.error(f"the config of {variant.name}: {complaint}")
        table = variant.table_of(path)
        if table == "--set" and complaint.startswith(", which") and (place := place_in_the_file(path[0])):
            return file.error(f'--set has "{path[0]}", but it changes only config values. {place}')
        if table and len(path) == 1 and path[0] in Settings.model_fields and complaint.startswith(", which"):
            return file.error(f'{table} has "{path[0]}", which belongs above the first [table]. Move it up.')
        where = (
            f"{table} has" if table else "[config] lacks" if "no default" in complaint else "the config's default has"
        )
        hint = f" {NONE}." if table and complaint.startswith(" = null") and NONE_TABLE.search(file.text) else ""
        return file.error(f'{where} "{".".join(path)}"{complaint}{hint}')

    def _of_commands(self, variants: Sequence[Variant]) -> list[Values]:
        file, configs = self.file, as_json(variants)
        has_origins = any(each.parent for each in file.settings.experiments.values())
        origin = command.of_origin(None, None) if has_origins else {}
        programs: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for variant, config in zip(variants, configs, strict=True):
            stage = variant.stage
            assert stage.command is not None
            try:
                values = origin | command.placeholders(config, stage.seeds[0], stage.folds[0], stage.fold_count, "", "")
                programs[tuple(stage.command)].add(next(iter(command.substitute(stage.command, values)), ""))
            except BadInput as error:
                raise file.error(str(error)) from None
        for arguments, some in programs.items():
            _check_command(file, arguments, some)
            if arguments not in self._commands:
                self._commands.add(arguments)
                self.sources = self.sources | scripts(list(arguments), file.root)
        return configs


def as_json(variants: Sequence[Variant]) -> list[Values]:
    return [as_stored(variant.values) for variant in variants]


def as_stored(values: Values) -> Values:
    """As they come back from JSON, which has no dates."""
    stored: Values = json.loads(json.dumps(values, default=str))
    return stored


def _check_command(file: CampaignFile, arguments: Sequence[str], programs: set[str]) -> None:
    for program in programs:
        if shutil.which(file.root / program if os.sep in program else program) is None:
            hint = (
                'Write each argument as a separate string, as in ["python", "fit.py"].'
                if " " in program
                else "Check its path, and that it is executable."
            )
            raise file.error(f'"command" begins with "{program}", which is not a program that can be run. {hint}')
    script = next((name for name in arguments[1:2] if name.endswith((".py", ".sh")) and "{" not in name), None)
    if script is not None and not (file.root / script).exists():
        raise file.error(f'"command" names {script}, which does not exist. Its path is relative to the campaign file.')
