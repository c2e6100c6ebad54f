"""Checkpoints and snapshots on disk: one safetensors file each, with a tree and a checksum in its metadata."""

import json
import struct
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from perdure.config.values import canonical
from perdure.errors import BadInput, Damaged
from perdure.store import files
from perdure.store.checkpoint_header import MAX_HEADER, METADATA_KEY
from perdure.store.records import FORMAT, check_format
from perdure.training.checkpoint.codec import DTYPES, Packed
from perdure.training.checkpoint.digest import raw_bytes, tensor_hash


def write_state(path: Path, packed: Packed, about: dict[str, Any]) -> None:
    """Equal states give equal bytes.

    The library's own writer is not used: it makes files that only their owner can read, hides a full disk behind
    an error of its own, and leaves the order of fsync and rename out of our hands.
    """
    # "files" names further files that belong to this one, and were written before it.
    content = {"format": FORMAT, "files": [], "about": about, "tree": packed.tree}
    content["checksum"] = _checksum(content, packed)
    header: dict[str, Any] = {"__metadata__": {METADATA_KEY: json.dumps(content, separators=(",", ":"))}}
    # Wide types first, so that every tensor is aligned when the file is mapped.
    tensors = sorted(packed.tensors.items(), key=lambda item: -item[1].element_size())
    offset = 0
    for name, tensor in tensors:
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise BadInput("The state holds over 100 MB of Python numbers and text. Keep large data in tensors or arrays.")
    files.write_file(path, [struct.pack("<Q", len(text)) + text, *(raw_bytes(tensor) for _, tensor in tensors)])


def read_state(path: Path) -> tuple[Packed, dict[str, Any]]:
    """The verified content, mapped from the file and not yet copied. Raises `Damaged`."""
    try:
        with safe_open(path, framework="pt") as file:
            content = dict(json.loads(file.metadata()[METADATA_KEY]))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise Damaged(f"{path} cannot be read ({error})") from None
    packed = Packed(content.get("tree"), tensors)
    if content.pop("checksum", None) != _checksum(content, packed):
        raise Damaged(f"{path} does not match its checksum")
    check_format(content["format"], path)
    return packed, content["about"]


def _checksum(content: dict[str, Any], packed: Packed) -> str:
    hashes = {name: tensor_hash(tensor) for name, tensor in packed.tensors.items()}
    return xxhash.xxh3_128_hexdigest(canonical([content, hashes]).encode())
