"""The files through which an evaluator command is told what to do, and answers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure.config import yamlfile
from perdure.config.values import Values
from perdure.errors import BadInput, counted
from perdure.store import files
from perdure.store.layout import AttemptFolder, WindowFile

MAX_SUMMARY_BYTES = 100_000_000


def model_name(file: WindowFile) -> str:
    return f"ep{file.step:06d}"


class Exchange:
    """All of it lies in the attempt's own folder, so that no earlier summary can pass for this one's."""

    def __init__(self, attempt: AttemptFolder, todo: list[WindowFile]) -> None:
        self._attempt = attempt
        self._todo = todo
        self._named = {name: file for file in todo for name in (model_name(file), str(file.path))}
        self.output = attempt / "output"
        self.progress = attempt / "progress.json"

    def prepare(self, name: str, config: Values, episodes: int, seed: int, *, cuda: bool) -> list[str]:
        """Write the command's files, and give its arguments."""
        overlay = {
            "cuda": cuda,
            "use_eval": True,
            "model_dir": None,
            "n_eval_rollout_threads": 1,
            "eval_episodes": episodes,
            "eval_seed": seed,
            "eval_reset_mode": "full_random",
            "eval_deterministic": True,
            "progress_file": str(self.progress),
        }
        models = [{"name": model_name(file), "checkpoint": str(file.path), "overrides": {}} for file in self._todo]
        listed: Values = {"name": name.replace("/", "_"), "output_root": str(self.output), "models": models}
        paths = {"config_file": self._attempt / "config.yaml", "models_file": self._attempt / "models.yaml"}
        for path, content in zip(paths.values(), (config | overlay, listed), strict=True):
            files.write_file(path, [yamlfile.dump(content)])
        self.output.mkdir()
        paths |= {"output_root": self.output, "progress_file": self.progress}
        return [part for flag, path in paths.items() for part in (f"--{flag}", str(path))]

    def episodes_into_checkpoint(self) -> int | None:
        try:
            with self.progress.open("rb") as file:
                return max(0, int(json.loads(file.read(1 << 16))["completed_episodes"]))
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return None  # It is absent, or being written.

    def summaries(self) -> list[Path]:
        return sorted(self.output.glob("*/summary.json"))

    def records(self, *, ended: bool) -> Iterator[tuple[WindowFile, dict[str, Any]]]:
        """Each record with its checkpoint. Records without names go by their order, and so only once all are there."""
        records = [record for path in self.summaries() for record in _models_in(path)]
        matched = [self._match(record) for record in records]
        if ended and records and not any(matched):
            if len(records) != len(self._todo):
                raise BadInput(
                    f"its summary has {counted(len(records), 'record')} for {counted(len(self._todo), 'checkpoint')}, "
                    'and none has the "name" or the "checkpoint" that it was given'
                )
            matched = list(self._todo)
        return ((file, record) for file, record in zip(matched, records, strict=True) if file is not None)

    def _match(self, record: dict[str, Any]) -> WindowFile | None:
        labels = (record.get(key) for key in ("name", "checkpoint", "model", "model_name"))
        return next((self._named[label] for label in labels if isinstance(label, str) and label in self._named), None)


def _models_in(path: Path) -> list[dict[str, Any]]:
    if files.size_of(path) > MAX_SUMMARY_BYTES:
        raise BadInput(f"{path} is over 100 MB, which is the limit")
    try:
        summary = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read: {error}") from None
    models = summary.get("models") if isinstance(summary, dict) else None
    if not isinstance(models, list) or not all(isinstance(record, dict) for record in models):
        raise BadInput(f'{path} has no "models" list of records')
    return models
