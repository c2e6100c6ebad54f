"""`perdure export`."""

import contextlib
import json
import re
import warnings
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from perdure import disk
from perdure.config.steering import config_at
from perdure.config.values import merge
from perdure.errors import BadInput
from perdure.formatting import strict_json
from perdure.results.record import RunRecord, stored
from perdure.store import files
from perdure.store.history import History
from perdure.store.inbox import read_journal, steered_values
from perdure.store.records import State

#: What an earlier export may have left in a folder, where a loader could take it for this one's.
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def export_weights(
    run: RunRecord,
    output: Path | None,
    *,
    best: bool,
    pin: str | None,
    state: str,
    force: bool,
    trainable: bool,
    shard_size: str,
) -> tuple[Path, Path, int]:
    """The file to load, the config, and the weights' step. `output` is a folder, or a .safetensors file."""
    folder, spec = stored(run).folder, stored(run).spec
    if folder is None or spec is None:
        raise BadInput(f"{run.name} has not begun, so it has no weights.")
    if output is not None and output.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise BadInput(
            f"{output} has the extension of a pickle file, but Perdure exports safetensors. Pass a folder, or a file "
            "that ends in .safetensors."
        )
    if best and pin is not None:
        raise BadInput("Pass either --best or --pin, not both.")
    which = pin or ("best" if best else "last")
    limit = _bytes_of(shard_size)
    label = re.sub(r"[^\w-]+", "_", which if state == "model" else f"{which}-{state}")[:80]
    output = output or Path(f"{folder.path.name[:-8]}-{label}{'-trainable' * trainable}")
    is_file = output.suffix == ".safetensors"
    # Not config.json, which transformers would take for a model's own.
    config = output.with_suffix(".json") if is_file else output / "model.json"

    from perdure.export.contents import files_to_export
    from perdure.export.plain import json_file
    from perdure.training.checkpoint.snapshots import step_of, stored_file  # Only these need torch.

    history, identity = History(folder), spec.identity
    step = step_of(source := stored_file(history, run.name, best=best, pin=pin))
    about = {"run": run.id, "name": run.name, "seed": run.seed, "fold": run.fold}
    metadata = {key: str(value) for key, value in (about | {"weights": which, "state": state, "step": step}).items()}
    contents, remarks = files_to_export(source, state, metadata, output, trainable=trainable, shard_size=limit)
    weights = list(contents)[-1]
    first, changes = merge(identity.config, run.config), steered_values(read_journal(history))
    values = config_at(step, first, changes, identity.lineage or [])
    contents = {config: json_file(json.loads(strict_json(values))), **contents}
    try:
        beside = files.names_in(output) if not is_file and _WEIGHTS.fullmatch(weights.name) else []
        earlier = [output / name for name in beside if _WEIGHTS.fullmatch(name)]
        if not force and (there := [path for path in (weights, *contents, *earlier) if disk.exists(path)]):
            raise BadInput(f"{there[0]} already exists. Pass --force to replace it, or another --output.")
        # An index must never lead to shards of two exports, so the old one goes first and the new one comes last.
        for path in (path for path in earlier if path.name.endswith(".index.json")):
            path.unlink()
        for path, content in contents.items():
            files.make_folder(path.absolute().parent)
            files.write_file(path, content)
        for path in set(earlier) - set(contents):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"{weights} cannot be written: {error.strerror}.") from None
    for remark in remarks:
        warnings.warn(f"some entries are {remark}", stacklevel=2)
    if run.stale:
        warnings.warn(f"{run.name} is stale: its code or data has changed since it was trained", stacklevel=2)
    if run.state != State.DONE:
        warnings.warn(f"{run.name} is {run.state}, so these are its weights as of its newest checkpoint", stacklevel=2)
    return weights, config, step


def _bytes_of(size: str) -> int:
    """A bare number would be bytes, which is never what is meant."""
    with contextlib.suppress(ValidationError):
        if size.strip()[-1:] in ("b", "B") and (count := TypeAdapter(ByteSize).validate_python(size)) > 0:
            return int(count)
    raise BadInput(f'--shard-size is "{size[:80]}", but it should be a size with its unit, such as 2GB or 500MB.')
