"""What `perdure export` writes of one checkpoint or snapshot."""

import math
from collections.abc import Mapping
from pathlib import Path

from perdure.errors import BadInput
from perdure.export.peft_files import adapter_files
from perdure.export.plain import Files, plain_files
from perdure.training.checkpoint.file import read_saved
from perdure.training.checkpoint.snapshots import step_of, unpack, weights_of
from perdure.training.checkpoint.whole import WholeDecoder


def files_to_export(
    source: Path, state: str, about: Mapping[str, str], output: Path, *, trainable: bool, shard_size: int
) -> tuple[Files, list[str]]:
    """Return the files, and warnings about converted or omitted values. `output` is a folder, or one unsplit file."""
    saved, is_file = read_saved(source), output.suffix == ".safetensors"
    weights = weights_of(unpack(decoder := WholeDecoder(saved), step_of(source), only=state), state)
    if trainable:
        if saved.unchanged is None:
            raise BadInput(
                "These weights were saved by an older version of Perdure, which did not record which of them were "
                "trained. Export without --trainable."
            )
        changed = {name: value for name, value in weights.items() if id(value) not in decoder.unchanged}
        if adapters := saved.about.get("adapters", {}).get(state):
            if is_file:
                raise BadInput(f"PEFT's format is a folder, so --output cannot be the file {output}.")
            return adapter_files(adapters, weights, changed, about, output)
        if not changed:
            raise BadInput(f'Training has changed nothing in "{state}", so --trainable leaves nothing to export.')
        weights = changed
    if is_file:
        return plain_files(weights, about, output, math.inf)
    return plain_files(weights, about, output / "model.safetensors", shard_size)
