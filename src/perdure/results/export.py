"""`perdure export`."""

import json
import re
import warnings
from pathlib import Path

from perdure.config.steering import config_at
from perdure.config.values import merge
from perdure.errors import BadInput
from perdure.formatting import strict_json
from perdure.results.record import RunRecord, stored
from perdure.store import files
from perdure.store.history import History
from perdure.store.inbox import read_journal, steered_values
from perdure.store.records import State


def export_weights(
    run: RunRecord, output: Path | None, *, best: bool, pin: str | None, state: str, force: bool
) -> tuple[Path, Path, int]:
    """The two files that it has written, and the weights' step. `output` is a folder, or a .safetensors file."""
    folder, spec = stored(run).folder, stored(run).spec
    if folder is None or spec is None:
        raise BadInput(f"{run.name} has not begun, so it has no weights.")
    if output is not None and output.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise BadInput(f"{output} would be a pickle. Name a folder, or a file that ends in .safetensors.")
    if best and pin is not None:
        raise BadInput("Give either --best or --pin.")
    which = pin or ("best" if best else "last")
    label = re.sub(r"[^\w-]+", "_", which if state == "model" else f"{which}-{state}")[:80]
    output = output or Path(f"{folder.path.name[:-8]}-{label}")
    weights = output if output.suffix == ".safetensors" else output / "model.safetensors"
    config = weights.with_suffix(".json")  # Not config.json, which transformers would take for a model's own.
    if not force and (there := [path for path in (weights, config) if path.exists()]):
        raise BadInput(f"{there[0]} is already there. Pass --force to replace it, or another --output.")

    from perdure.training.checkpoint.plain import plain_safetensors  # Only these need torch.
    from perdure.training.checkpoint.snapshots import stored_snapshot, weights_of

    history, identity = History(folder), spec.identity
    snapshot = stored_snapshot(history, run.name, best=best, pin=pin)
    about = {"run": run.id, "name": run.name, "seed": run.seed, "fold": run.fold}
    about |= {"weights": which, "state": state, "step": snapshot.step}
    metadata = {key: str(value) for key, value in about.items()}
    content, remarks = plain_safetensors(weights_of(snapshot, state), metadata)
    first, changes = merge(identity.config, run.config), steered_values(read_journal(history))
    values = config_at(snapshot.step, first, changes, identity.lineage or [])
    try:
        files.make_folder(weights.absolute().parent)
        files.write_file(config, [json.dumps(json.loads(strict_json(values)), indent=2).encode() + b"\n"])
        files.write_file(weights, [content])
    except OSError as error:
        raise BadInput(f"{weights} cannot be written: {error.strerror}.") from None
    for remark in remarks:
        warnings.warn(f"some entries are {remark}", stacklevel=2)
    if run.stale:
        warnings.warn(f"{run.name} is stale: its code or data has changed since it was trained", stacklevel=2)
    if run.state != State.DONE:
        warnings.warn(f"{run.name} is {run.state}, so these are its weights as of its newest checkpoint", stacklevel=2)
    return weights, config, snapshot.step
