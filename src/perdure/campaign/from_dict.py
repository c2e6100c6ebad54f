"""A campaign that is given as a dict. It becomes a campaign file in its runs directory, beside its functions' code."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from perdure.campaign.carry.imports import own_folders
from perdure.campaign.carry.modules import carry
from perdure.campaign.session import folder_for
from perdure.config.file import MAX_BYTES, CampaignFile, parse_campaign
from perdure.config.identity import text_digest
from perdure.config.values import MAX_DEPTH, KeyPath, Values, merge, nest, to_plain, too_deep
from perdure.errors import BadInput
from perdure.formatting import listing
from perdure.scheduler.progress import Progress
from perdure.store import files
from perdure.store.layout import FROM_PYTHON

_DIGESTS = "digests.json"
_SHOWN = "the campaign"


@contextlib.contextmanager
def campaign_of(
    keys: Mapping[str, Any], dir: str | os.PathLike[str] | None, progress: Progress, *, dry_run: bool
) -> Iterator[CampaignFile]:
    """A dry run has its files in scratch space."""
    if dir is None:
        raise BadInput('A campaign given as a dict needs a runs directory. Pass one, as in dir="runs/study".')
    keys, functions = dict(keys), {}
    if callable(keys.get("train")):
        functions["train"] = keys["train"]
    experiments = keys.get("experiments")
    for name, table in experiments.items() if isinstance(experiments, Mapping) else ():
        if isinstance(table, Mapping) and callable(table.get("train")):
            functions[_key_of(name)] = table["train"]
    if callable(keys.get("evaluate")):
        keys["evaluate"] = {"function": keys["evaluate"]}
    if isinstance(keys.get("evaluate"), Mapping) and callable(keys["evaluate"].get("function")):
        functions["evaluate"] = keys["evaluate"]["function"]
    stem = Path(dir).resolve().name
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()) if dry_run else dir).resolve() / FROM_PYTHON
        # The keys are checked first, since carrying may take a while.
        folder_for(_file(keys, dict.fromkeys(functions, "module:function"), home, stem), dir)
        carried = carry(functions)
        file = _file(keys, carried.references, home, stem)
        before = files.read_table(Path(dir, FROM_PYTHON, _DIGESTS)) or {}
        if changed := [name for name, digest in carried.digests.items() if before.get(name, digest) != digest]:
            progress.say(f"note: changed since the last call: {listing(changed)}")
        for warning in carried.warnings:
            progress.say(f"warning: {warning}")
        try:
            files.make_folder(home)
            files.sweep(home, shared=True)
            for name, chunks in carried.files.items():
                files.write_file(home / name, chunks)
            files.write_file(file.path, [file.text.encode()])
            files.write_json(home / _DIGESTS, carried.digests)
        except OSError as error:
            raise BadInput(f"{home} cannot be written: {error.strerror}.") from None
        yield file


def _key_of(experiment: object) -> str:
    """It may become a part of a name in the carried code."""
    return f"train_{text_digest(str(experiment).encode(errors='replace'))[:8]}"


def _file(keys: Mapping[str, Any], references: Mapping[str, str], home: Path, stem: str) -> CampaignFile:
    keys = dict(keys)
    if "train" in references:
        keys["train"] = references["train"]
    if "evaluate" in references:
        keys["evaluate"] = {**keys["evaluate"], "function": references["evaluate"]}
    if any(key not in ("train", "evaluate") for key in references):
        keys["experiments"] = {
            name: {**table, "train": references[_key_of(name)]} if _key_of(name) in references else table
            for name, table in keys["experiments"].items()
        }
    try:
        values = _tables(to_plain(keys, _other))
    except RecursionError:
        values = None
    if values is None or too_deep(values):
        raise BadInput(f"{_SHOWN} is nested more than {MAX_DEPTH} deep, which is the limit.")
    root, given = values.get("root", "."), values.get("pythonpath", [])
    if isinstance(root, str) and isinstance(given, list):
        root = Path(root).resolve()
        values["root"] = os.path.relpath(root, home)
        own = [home] if references else []
        values["pythonpath"] = given + [os.path.relpath(folder, root) for folder in (*own, *own_folders())]
    text = "".join(["# Written by perdure.run_campaign. The next call replaces this file.\n", *toml_lines(values)])
    if len(raw := text.encode(errors="backslashreplace")) > MAX_BYTES:
        raise BadInput(f'{_SHOWN} is over 10 MB, the limit. Keep data in files listed under "inputs".')
    return parse_campaign(home / f"{stem}.toml", raw, shown=_SHOWN)


def _other(value: Any, path: KeyPath) -> Any:
    if isinstance(value, range):
        return list(value[: MAX_BYTES // 2])
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    what = getattr(value, "__qualname__", None) or f"a {type(value).__name__}"
    fix = "Use a string that names the choice, and look it up inside the function"
    if len(path) == 1 and callable(value):
        fix = 'Only "train" and "evaluate" take a function'
    elif isinstance(value, Iterator | set | frozenset):
        fix = "Use a list"
    elif path[-1] == "config":
        fix = "Use a dict of its values"
    raise BadInput(f'{_SHOWN}: "{".".join(path)}" has {what}, which is not plain data. {fix}.')


def _tables(table: Values) -> Values:
    """A key of Perdure's own that is None is left out, and a config's key such as "optimizer.lr" names a table."""
    made = {}
    for key, value in table.items():
        if key in ("config", "grid", "space") and isinstance(value, dict):
            made[key] = merge(*(nest(tuple(name.split(".")), each) for name, each in value.items()))
        elif key == "experiments" and isinstance(value, dict):
            made[key] = {name: _tables(each) if isinstance(each, dict) else each for name, each in value.items()}
        elif value is not None:
            made[key] = _tables(value) if isinstance(value, dict) else value
    return made


def toml_lines(values: Values) -> list[str]:
    return [f"{_key(key)} = {_toml(value)}\n" for key, value in values.items()]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml(key)


def _toml(value: Any) -> str:
    """Tables are written inline. A TOML library would move them after the other keys, and their order counts."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_toml(each)}' for key, each in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(float(value))
    return "{ none = true }" if value is None else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
