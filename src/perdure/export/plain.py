"""Weights as ordinary safetensors files, for other programs to load."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from perdure.errors import BadInput
from perdure.formatting import listing, strict_json
from perdure.store.files import Bytes
from perdure.training.checkpoint.tensor_file import chunks_of

#: The content of each file, in the order in which to write them. The last is the one to load.
Files = dict[Path, Iterable[Bytes]]

#: What `torch.compile` puts in the path of each module that it wraps.
_COMPILED = "_orig_mod"


def json_file(value: Any) -> list[bytes]:
    return [json.dumps(value, indent=2).encode() + b"\n"]


def plain_files(
    weights: Mapping[str, Any], about: Mapping[str, str], path: Path, shard_size: float
) -> tuple[Files, list[str]]:
    """Return the files, and warnings about converted or omitted values. Tied weights are written under each name.

    Weights of more than `shard_size` bytes are split as Hugging Face's libraries split them, with an index.
    """
    tensors: dict[str, torch.Tensor] = {}
    numbers: dict[str, Any] = {}
    remarks: dict[str, list[str]] = {}
    for name, value in zip(_plain_names(weights), weights.values(), strict=True):
        if isinstance(value, np.ndarray | np.generic):
            with contextlib.suppress(TypeError):  # Torch has no type for text, dates or records.
                value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
        if isinstance(value, torch.Tensor):
            tensors.update(_dense_parts(name, value.detach(), remarks))
        elif isinstance(value, int | float | str):
            numbers[name] = value
            remarks.setdefault('stored in the metadata under "values", since they are not tensors', []).append(name)
        else:
            remarks.setdefault("left out, since they are not tensors", []).append(name)
    if not tensors and not numbers:
        raise BadInput("The run's model contains no tensors, so there is nothing to export.")
    metadata = {"format": "pt", **about} | ({"values": strict_json(numbers)} if numbers else {})
    warnings = [f"{what}: {listing(names)}" for what, names in remarks.items()]
    shards = _split({name: value.contiguous() for name, value in tensors.items()}, shard_size)
    if len(shards) == 1:
        return {path: chunks_of(shards[0], metadata)}, warnings
    named = {f"{path.stem}-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files: Files = {path.with_name(file): chunks_of(shard, metadata) for file, shard in named.items()}
    return files | {path.with_name(f"{path.name}.index.json"): json_file(index)}, warnings


def _split(tensors: Mapping[str, torch.Tensor], limit: float) -> list[dict[str, torch.Tensor]]:
    """A larger tensor has a shard of its own."""
    shards: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _plain_names(weights: Mapping[str, Any]) -> list[str]:
    """So that they load into the model as it is without `torch.compile`."""
    names = [str(name).encode(errors="backslashreplace").decode() for name in weights]
    names = [f"{name}_" if name == "__metadata__" else name for name in names]
    plain = [".".join(part for part in name.split(".") if part != _COMPILED) for name in names]
    return plain if len(set(plain)) == len(plain) else names


def _dense_parts(name: str, value: torch.Tensor, remarks: dict[str, list[str]]) -> Iterator[tuple[str, torch.Tensor]]:
    if value.is_sparse:
        remarks.setdefault("written as NAME.indices, NAME.values and NAME.shape, since they are sparse", []).append(
            name
        )
        value = value.coalesce()
        yield f"{name}.indices", value.indices()
        yield from _dense_parts(f"{name}.values", value.values(), remarks)
        yield f"{name}.shape", torch.tensor(value.shape)
    elif value.is_complex() and value.dtype is not torch.complex64:
        remarks.setdefault("written as pairs of real numbers, since they are complex", []).append(name)
        yield name, torch.view_as_real(value)
    else:
        yield name, value
