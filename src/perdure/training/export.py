"""Weights as a plain safetensors file, for a program that knows nothing of Perdure."""

from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from perdure.errors import BadInput


def plain_safetensors(weights: Mapping[str, Any], about: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The file, and the names of the entries that it cannot hold. Tied weights are written under each name."""
    dense = {name: value for name, value in weights.items() if torch.is_tensor(value) and not value.is_sparse}
    if not dense:
        raise BadInput("The run's model holds no tensor, so there is nothing to export.")
    copies = {name: value.clone(memory_format=torch.contiguous_format) for name, value in dense.items()}
    return safetensors.torch.save(copies, {"format": "pt", **about}), [name for name in weights if name not in dense]
