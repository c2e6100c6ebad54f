"""A run's metrics and config, in the form that TensorBoard and W&B accept."""

import json
from collections.abc import Container, Mapping
from typing import Any

from perdure.config.values import flatten
from perdure.results.record import RunRecord, is_complete
from perdure.store.media import Medium


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """A command's rows may hold anything."""
    plain = {name: value for name, value in values.items() if name != "step" and isinstance(value, int | float)}
    return {name: value for name, value in plain.items() if isinstance(value, float) or abs(value) < 2**63}


def media_tag(medium: Medium, metrics: Container[str]) -> str:
    """Neither dashboard can show a number and a medium under one name."""
    return f"{medium.name}/{medium.kind}" if medium.name in metrics else medium.name


def settings(run: RunRecord) -> dict[str, bool | int | float | str]:
    """The run's config by dotted name, with its experiment, seed and fold."""
    own = {"run.experiment": run.experiment, "run.seed": run.seed} | (
        {} if run.fold is None else {"run.fold": run.fold}
    )
    values = {".".join(path): value for path, value in flatten(run.config)} | own
    return {
        name: value if isinstance(value, int | float | str) else json.dumps(value) for name, value in values.items()
    }


def summary(run: RunRecord) -> dict[str, float]:
    results = numbers({"/".join(path): value for path, value in flatten(run.results or {})})
    evaluated = run.evaluation["metrics"] if run.evaluation and is_complete(run) else {}
    means = {f"window/{name}": figures["mean"] for name, figures in evaluated.items()}
    return {f"results/{name}": value for name, value in results.items()} | means
