"""Hashes of packed state: one for each part, so that a difference has a name, and one for the whole."""

from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from perdure.config.values import canonical
from perdure.training.state.codec import Packed, join


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's memory, without a copy."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def tensor_hash(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())
    data = raw_bytes(tensor)
    for start in range(0, len(data), 1 << 22):  # In pieces, so that the training thread is never kept waiting.
        digest.update(data[start : start + (1 << 22)])
    return digest.hexdigest()


def part_hashes(packed: Packed) -> Iterator[tuple[str, str]]:
    """The path and hash of each tensor and of each plain value."""

    def walk(node: Any, path: str) -> Iterator[tuple[str, str]]:
        items = node if isinstance(node, list) else node.get("items", []) if isinstance(node, dict) else []
        if any(isinstance(item, dict | list) for item in items):
            for index, item in enumerate(items):
                yield from walk(item, join(path, index))
        elif not isinstance(node, dict):
            yield path, xxhash.xxh3_128_hexdigest(canonical(node).encode())
        elif node["t"] == "slot":
            yield from walk(node["value"], path)
            if node["extra"] is not None:
                yield from walk(node["extra"], path)
        elif node["t"] == "sparse":
            yield from walk(node["indices"], join(path, "indices"))
            yield from walk(node["values"], join(path, "values"))
        elif node.get("pairs"):
            for key, value in node["pairs"]:
                yield from walk(value, join(path, key if isinstance(key, str) else canonical(key)))
        else:
            content = node | {"name": tensor_hash(packed.tensors[node["name"]])} if "name" in node else node
            yield path, xxhash.xxh3_128_hexdigest(canonical(content).encode())

    return walk(packed.tree, "")


def state_digest(packed: Packed) -> str:
    """Blind to the order of keys, which loading an optimizer may change."""
    return xxhash.xxh3_128_hexdigest(canonical(sorted(part_hashes(packed))).encode())
