"""A PEFT model's adapters, as the files that PEFT loads."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perdure.errors import BadInput
from perdure.export.plain import Files, json_file, plain_files
from perdure.formatting import listing
from perdure.training.checkpoint.adapters import Adapter


def adapter_files(
    adapters: list[Adapter],
    weights: Mapping[str, Any],
    changed: Mapping[str, Any],
    about: Mapping[str, str],
    folder: Path,
) -> tuple[Files, list[str]]:
    """As PEFT's `save_pretrained` lays them out, and with whatever else has changed, such as a norm's statistics."""
    for adapter in (each for each in adapters if "problem" in each):
        raise BadInput(
            f'The adapter "{adapter["name"]}" cannot be written in PEFT\'s format: {adapter["problem"]}. Export all '
            "the weights, load them into the model, and call its save_pretrained."
        )
    theirs = {key for adapter in adapters for key in adapter["keys"].values()}
    rest = {key: value for key, value in changed.items() if key not in theirs}
    prefixes = tuple({adapter["prefix"]: None for adapter in adapters})
    files: Files = {}
    warnings: list[str] = []
    if outside := {key: value for key, value in rest.items() if not key.startswith(prefixes)}:
        files, warnings = plain_files(outside, about, folder / "other.safetensors", math.inf)
        warnings.append(
            f"these weights were trained outside the PEFT model, so they are in other.safetensors: {listing(outside)}"
        )
    if beneath := [key for key in rest if key.endswith(".base_layer.weight")]:
        warnings.append(
            "some base weights under an adapter have changed, so they are in the adapter's file. If the adapter was "
            f"merged at this step, loading that file applies it twice. The weights: {listing(beneath, 3)}"
        )
    for adapter in reversed(adapters):
        prefix = adapter["prefix"]
        if gone := [key for key in adapter["keys"].values() if key not in weights]:
            raise BadInput(f"The loop has changed the model's adapters: {listing(gone, 3)} is not in its weights.")
        own = {saved: weights[key] for saved, key in adapter["keys"].items()}
        own |= {adapter["in place of"] + key.removeprefix(prefix): rest[key] for key in rest if key.startswith(prefix)}
        names = [prefix.rstrip(".")] * (len(prefixes) > 1) + [adapter["name"]] * (adapter["name"] != "default")
        place = folder.joinpath(*(re.sub(r"[^\w-]+", "_", name) for name in names))
        written, remarks = plain_files(own, about, place / "adapter_model.safetensors", math.inf)
        files |= {place / "adapter_config.json": json_file(adapter["config"]), **written}
        warnings += remarks
    return files, warnings
