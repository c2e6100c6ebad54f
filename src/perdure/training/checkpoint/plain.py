"""Weights as an ordinary safetensors file, for other programs to load."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from perdure.errors import BadInput
from perdure.formatting import listing, strict_json

#: What `torch.compile` puts in the path of each module that it wraps.
_COMPILED = "_orig_mod"


def plain_safetensors(weights: Mapping[str, Any], about: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The file, and a warning for what it does not hold as it was. Tied weights are written under each name."""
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
            remarks.setdefault('not tensors, and so in the metadata, under "values"', []).append(name)
        else:
            remarks.setdefault("left out, since they are not tensors", []).append(name)
    if not tensors and not numbers:
        raise BadInput("The run's model holds no tensor, so there is nothing to export.")
    copies = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    metadata = {"format": "pt", **about} | ({"values": strict_json(numbers)} if numbers else {})
    return safetensors.torch.save(copies, metadata), [f"{what}: {listing(names)}" for what, names in remarks.items()]


def _plain_names(weights: Mapping[str, Any]) -> list[str]:
    """So that they load into the model as it is without `torch.compile`."""
    names = [str(name).encode(errors="backslashreplace").decode() for name in weights]
    names = [f"{name}_" if name == "__metadata__" else name for name in names]
    plain = [".".join(part for part in name.split(".") if part != _COMPILED) for name in names]
    return plain if len(set(plain)) == len(plain) else names


def _dense_parts(name: str, value: torch.Tensor, remarks: dict[str, list[str]]) -> Iterator[tuple[str, torch.Tensor]]:
    if value.is_sparse:
        remarks.setdefault("sparse, and so written as NAME.indices, NAME.values and NAME.shape", []).append(name)
        value = value.coalesce()
        yield f"{name}.indices", value.indices()
        yield from _dense_parts(f"{name}.values", value.values(), remarks)
        yield f"{name}.shape", torch.tensor(value.shape)
    elif value.is_complex() and value.dtype is not torch.complex64:
        remarks.setdefault("complex, and so written as pairs of real numbers", []).append(name)
        yield name, torch.view_as_real(value)
    else:
        yield name, value
