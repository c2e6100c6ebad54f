"""Exported weights, for a run to start from."""

from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import perdure


def _file(path: Path) -> Path:
    return path / "model.safetensors" if path.is_dir() else path


def check_weights(path: Path, build: Callable[[], torch.nn.Module]) -> None:
    """Reads only the file's header. Raises `BadInput`."""
    try:
        with safetensors.safe_open(_file(path), "pt") as file:
            found = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise perdure.BadInput(
            f'"start_from" must be weights written by perdure export, but {path} is not: {error}'
        ) from None
    with torch.device("meta"):
        wanted = {name: list(tensor.shape) for name, tensor in build().state_dict().items()}
    for name in wanted | found:
        if found.get(name) != wanted.get(name):
            raise perdure.BadInput(
                f'"start_from" has weights for another model size: {name} is {found.get(name, "missing")} in {path}, '
                f"and {wanted.get(name, 'missing')} in this model"
            )


def load_weights(model: torch.nn.Module, path: Path) -> None:
    model.load_state_dict(safetensors.torch.load_file(_file(path)))
