"""Tensors that are still as setup made them, such as a base model's. Checkpoints and snapshots only name them."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import xxhash

from perdure.errors import Damaged
from perdure.store import files, frozen
from perdure.store.layout import RunFolder
from perdure.training.checkpoint.tensor_file import chunks_of, read_tensors
from perdure.training.state.codec import Packed
from perdure.training.state.digest import all_hashes, hash_of, tensor_hash

#: A tensor of this size has a file of its own, and less than this in all stays in the checkpoint. Smaller tensors share
#: a file with those of their type and shape, so that one which differs between runs keeps few others from being shared.
OWN_FILE_BYTES = 1 << 20
MIN_FILE_BYTES = 1 << 14


class Frozen:
    def __init__(self, run: RunFolder, set_up: Packed) -> None:
        """`set_up` is the state before the loop, and before any restore."""
        self._run = run
        self._first = dict(all_hashes(set_up))
        self._hashes = set(self._first.values())
        self._durable: set[str] = set()

    def add(self, hashes: Iterable[str]) -> None:
        """Add the hashes that were frozen in the checkpoint being resumed. An unseeded setup does not recreate them."""
        self._hashes.update(hashes)

    def unchanged(self, state: Packed) -> list[str]:
        return [name for name in state.tensors if self._is_unchanged(name, hash_of(state, name))]

    def _is_unchanged(self, name: str, digest: str) -> bool:
        if name in self._first:
            return self._first[name] == digest
        return digest in self._hashes and digest in self._first_by_key.get(_key_in_state_dict(name), ())

    @functools.cached_property
    def _first_by_key(self) -> dict[str, set[str]]:
        """A script's model is "model" in its snapshots, whatever its variable is called."""
        found = defaultdict(set)
        for name, digest in self._first.items():
            found[_key_in_state_dict(name)].add(digest)
        return found

    def files_for(self, state: Packed) -> dict[str, dict[str, str]]:
        """For each frozen file, the names of its tensors, each with its hash, which is its key in the file."""
        groups: dict[object, dict[str, str]] = defaultdict(dict)
        group_of: dict[str, object] = {}
        sizes: dict[object, int] = defaultdict(int)
        for name, tensor in state.tensors.items():
            if (digest := hash_of(state, name)) in self._hashes:
                if digest not in group_of:
                    alike = name.partition("/")[0], tensor.dtype, tensor.shape
                    group_of[digest] = digest if tensor.nbytes >= OWN_FILE_BYTES else alike
                    sizes[group_of[digest]] += tensor.nbytes
                groups[group_of[digest]][name] = digest
        if sum(sizes.values()) < OWN_FILE_BYTES:
            return {}
        return {_file_name(names.values()): names for group, names in groups.items() if sizes[group] >= MIN_FILE_BYTES}

    def store(self, state: Packed, by_file: Mapping[str, Mapping[str, str]]) -> None:
        """A file that is already there is read once in each attempt, since no checkpoint is of use without it."""
        for file, names in by_file.items():
            if file not in self._durable:
                tensors = {digest: state.tensors[name] for name, digest in names.items()}
                self._store(self._run.frozen / file, dict(sorted(tensors.items())))
                self._durable.add(file)

    def _store(self, path: Path, tensors: dict[str, torch.Tensor]) -> None:
        shared = self._run.shared_frozen / path.name
        if not frozen.link(shared, path) and not files.size_of(path):
            files.write_file(path, chunks_of(tensors, {}))
            if not frozen.share(path, shared):
                return
        with contextlib.suppress(Damaged):
            if read_frozen(path).keys() == tensors.keys():
                frozen.link(path, shared)
                return
        # In place, which repairs it for all the runs that share it.
        with open(path, "r+b") as file:
            file.writelines(chunks_of(tensors, {}))
            file.truncate()
            file.flush()
            os.fsync(file.fileno())


def _key_in_state_dict(name: str) -> str:
    return name.rpartition("/")[2]


def _file_name(hashes: Iterable[str]) -> str:
    return f"{xxhash.xxh3_128_hexdigest(' '.join(sorted(set(hashes))).encode())}.safetensors"


def read_frozen(path: Path) -> dict[str, torch.Tensor]:
    """Verified, and by their hashes. Raises `Damaged`."""
    tensors = read_tensors(path)[0]
    if _file_name(tensors) != path.name or any(tensor_hash(tensor) != name for name, tensor in tensors.items()):
        raise Damaged(f"{path} does not match its checksum")
    return tensors
