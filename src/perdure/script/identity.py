"""Which run a script is, by its file and its arguments, and the plan that lists all the runs of that script."""

import inspect
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from perdure.config.experiments import DEFAULT_EXPERIMENT
from perdure.config.identity import Identity
from perdure.errors import BadInput, Damaged
from perdure.results.index import read_plan
from perdure.store import files
from perdure.store.layout import CampaignFolder
from perdure.store.plan import OF_A_SCRIPT, Plan, PlannedRun, PlannedVariant
from perdure.store.records import Spec
from perdure.study.planner import save_plan

#: Runs that differ only in this argument are one group in a report. It is part of their ids, and must never change.
_SEED = re.compile(r"((?:^|\0)(?:--seed[\0=]|seed=))(0|[1-9]\d{0,8})(?=\0|$)")
MAX_NAME = 120


@dataclass(frozen=True)
class Script:
    path: Path
    arguments: list[str]
    folder: CampaignFolder

    @classmethod
    def of_this_process(cls) -> Self:
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__") != "__main__":
            frame = frame.f_back
        main = frame.f_globals if frame else vars(sys.modules["__main__"])
        if not os.path.isfile(main.get("__file__", "")) or "__IPYTHON__" in sys.modules["builtins"].__dict__:
            raise BadInput(
                "Perdure identifies a run by its script, and a notebook or an interactive prompt has none. Put the "
                'loop in a function, and call perdure.run_campaign({{"train": train}}, dir="runs/study").'
            )
        path = Path(main["__file__"]).resolve()
        named = path.parent if path.name == "__main__.py" else path
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or path.parent.name == "bin"
        beside = Path.cwd() if is_installed else named.parent
        module = getattr(main.get("__spec__"), "name", "").removesuffix(".__main__")
        return cls(
            path, _arguments({Path(main["__file__"]).name, module}), CampaignFolder.of_file(beside / f"{named.stem}.py")
        )

    def register(self) -> Spec:
        """Its run's spec, once the plan has it. Scripts with other arguments may be doing the same."""
        files.make_folder(self.folder.path)
        with FileLock(self.folder.path / ".plan.lock"):
            earlier = read_plan(self.folder)
            if earlier is not None and not earlier.is_of_a_script:
                raise BadInput(
                    f"{self.folder.path} already contains the runs of {os.path.basename(earlier.file[-1])}. "
                    "Set PERDURE_DIR to another folder for the runs of this script."
                )
            identity, specs = self._identity(), self._stored_specs()
            if (id := identity.hashed()) not in specs:
                name = _name(identity)
                name += f",{id[:6]}" if any(spec.name == name for spec in specs.values()) else ""
                specs[id] = Spec(id=id, name=name, experiment=DEFAULT_EXPERIMENT, identity=identity, goal=None)
            if id not in self.folder.runs():
                self.folder.create(specs[id])
            save_plan(self.folder, self._plan(list(specs.values())), {})
            return specs[id]

    @property
    def id(self) -> str:
        return self._identity().hashed()

    def plan_stored_runs(self) -> None:
        """After some have been pulled. It leaves the plan of a campaign file alone."""
        with FileLock(self.folder.path / ".plan.lock"):
            if (earlier := read_plan(self.folder)) is None or earlier.is_of_a_script:
                save_plan(self.folder, self._plan(list(self._stored_specs().values())), {})

    def _identity(self) -> Identity:
        joined = "\0".join(argument.replace("{seed}", "{{seed}}") for argument in self.arguments)
        found = _SEED.search(joined)
        arguments = _SEED.sub(r"\1{seed}", joined, count=1).split("\0") if self.arguments else []
        unset = dict.fromkeys(("function", "fold", "folds", "patience", "stopping_goal"))
        seed = int(found[2]) if found else 0
        return Identity(command=[self.path.name], config={"args": arguments}, seed=seed, inputs={}, **unset)

    def _stored_specs(self) -> dict[str, Spec]:
        specs = {}
        for id, run in self.folder.runs().items():
            try:
                specs[id] = run.spec()
            except Damaged:
                continue
        return {id: spec for id, spec in specs.items() if spec.identity.command == [self.path.name]}

    def _plan(self, specs: list[Spec]) -> Plan:
        variants: dict[tuple[str, ...], PlannedVariant] = {}
        for spec in sorted(specs, key=lambda spec: (spec.identity.config["args"], spec.identity.seed)):
            config, name = spec.identity.config, re.sub(rf",?seed={spec.identity.seed}$", "", spec.name)
            new = PlannedVariant(
                name=name or DEFAULT_EXPERIMENT,
                experiment=spec.experiment,
                groups=[],
                config=config,
                folds=None,
                runs=[],
            )
            runs = variants.setdefault(tuple(config["args"]), new).runs
            runs.append(PlannedRun(spec.id, spec.name, None, spec.identity.seed))
        return Plan(
            file=[os.path.relpath(self.path, self.folder.path), str(self.path)],
            file_digest=OF_A_SCRIPT,
            function=None,
            command=[self.path.name],
            goal=None,
            patience=None,
            inputs={},
            sources={},
            variants=list(variants.values()),
        )


def shown(path: Path) -> str:
    """As the user would type it here."""
    return min(os.path.relpath(path), str(path), key=len)


def _arguments(names: set[str]) -> list[str]:
    """As they were typed, since a script may take some out of `sys.argv`."""
    words = sys.orig_argv
    place = next((n for n, word in enumerate(words) if n and word and os.path.basename(word) in names), None)
    return sys.argv[1:] if place is None else words[place + 1 :]


def _name(identity: Identity) -> str:
    """`--lr 0.1 --amp` gives "lr=0.1,amp"."""
    parts: list[str] = []
    takes_value = False
    for argument in identity.config["args"]:
        is_flag = bool(re.match(r"--?[^\d.]", argument))
        if takes_value and not is_flag:
            parts[-1] += f"={argument}"
        else:
            parts.append(argument.lstrip("-"))
        takes_value = is_flag and "=" not in argument
    name = ",".join(part for part in parts if part != "seed={seed}")
    name = re.sub(r"\s|[^\x20-\ud7ff]", "_", name if len(name) <= MAX_NAME else name[:MAX_NAME] + "...")
    seed = f"seed={identity.seed}" if "seed={seed}" in parts else ""
    return ",".join(filter(None, [name, seed])) or DEFAULT_EXPERIMENT
