"""Checkpoints and snapshots on disk: a safetensors file for each rank, with a tree and a checksum in its metadata.

A tensor that is already stored is only named, under "elsewhere": by its holder, and then with its name there.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash

from perdure.config.values import canonical
from perdure.errors import BadInput, Damaged
from perdure.store import files, layout
from perdure.store.checkpoint_header import METADATA_KEY
from perdure.store.records import FORMAT, check_format
from perdure.training.checkpoint.frozen import Frozen, read_frozen
from perdure.training.checkpoint.tensor_file import HeaderTooLarge, chunks_of, read_tensors
from perdure.training.state.codec import Packed, without_collections
from perdure.training.state.copies import TIED_BYTES
from perdure.training.state.digest import all_hashes, hash_of, parts

#: Where the digest, and a checkpoint of format 1, have the other ranks' state. No keyword argument can have this name.
RANKS = "(ranks)"
#: The holders that are no files of frozen tensors.
_THIS_FILE, _RANK_0 = "this file", "rank 0"


def identity_of(state: Packed) -> str:
    """A hash of one rank's state. Rank 0's file lists these, so a file from another checkpoint is detected."""
    return xxhash.xxh3_128_hexdigest(canonical([state.tree, all_hashes(state)]).encode())


class Draft:
    """One rank's file, once it is settled which tensors it holds. Equal states and setups give equal bytes."""

    def __init__(self, state: Packed, frozen: Frozen | None = None, of_rank_0: Mapping[str, str] | None = None) -> None:
        """`of_rank_0` is the `held` of rank 0's draft."""
        self._state = state
        self._frozen = frozen
        self._frozen_files = frozen.files_for(state) if frozen else {}
        self._elsewhere = dict(self._frozen_files)
        self.tensors: dict[str, torch.Tensor] = {}
        #: The name of each tensor that it holds, by its hash.
        self.held: dict[str, str] = {}
        placed = {name for names in self._frozen_files.values() for name in names}
        for name, tensor in (item for item in state.tensors.items() if item[0] not in placed):
            digest = hash_of(state, name)
            if of_rank_0 and digest in of_rank_0:
                self._elsewhere.setdefault(_RANK_0, {})[name] = of_rank_0[digest]
            elif digest in self.held and tensor.nbytes >= TIED_BYTES:
                self._elsewhere.setdefault(_THIS_FILE, {})[name] = self.held[digest]
            else:
                self.tensors[name] = tensor
                self.held.setdefault(digest, name)

    def write(
        self,
        path: Path,
        about: dict[str, Any],
        ranks: Sequence[str] = (),
        await_ranks: Callable[[], None] | None = None,
    ) -> None:
        """`ranks` are the others' identities. They write meanwhile, and this file gets its name only after theirs."""
        state = self._state
        content = {"format": FORMAT, "files": sorted(self._frozen_files), "about": about, "tree": state.tree}
        unchanged = self._frozen.unchanged(state) if self._frozen else None
        content |= {"elsewhere": self._elsewhere, "ranks": list(ranks), "unchanged": unchanged}
        content["checksum"] = _checksum(content, state)
        try:
            chunks = chunks_of(self.tensors, {METADATA_KEY: json.dumps(content, separators=(",", ":"))})
        except HeaderTooLarge:
            raise BadInput(
                f'The state contains over 100 MB of Python numbers and text, most of it in "{_largest_part(state)}". '
                "Keep large data in a few tensors or arrays."
            ) from None
        if self._frozen is not None:
            self._frozen.store(state, self._frozen_files)

        def then_wait() -> Iterator[files.Bytes]:
            yield from chunks
            if await_ranks is not None:
                await_ranks()

        files.write_file(path, then_wait())


def _largest_part(packed: Packed) -> str:
    sizes: Counter[str] = Counter()
    for path, node in parts(packed, hidden=True):
        sizes[path.partition("/")[0]] += len(path) + len(str(node))
    return sizes.most_common(1)[0][0]


def _checksum(content: dict[str, Any], packed: Packed) -> str:
    return xxhash.xxh3_128_hexdigest(canonical([content, all_hashes(packed)]).encode())


@dataclass(frozen=True)
class Saved:
    """One rank's part of a checkpoint or a snapshot: verified, mapped from its files, and not yet copied."""

    #: Rank 0's file.
    path: Path
    state: Packed
    #: Perdure's own part of the state: the best score, the pins, the last logged values.
    about: dict[str, Any]
    #: How many ranks saved it.
    ranks: int
    #: The names of the tensors that were as setup had made them. None in format 1.
    unchanged: list[str] | None = None
    #: The hashes of those that are in files of frozen tensors.
    frozen: list[str] = field(default_factory=list)
    #: What is wrong with such files, if that was allowed. The state then has only the hashes of their tensors.
    lacks: list[str] = field(default_factory=list)


@without_collections()
def read_saved(path: Path, rank: int = 0, *, may_lack_frozen: bool = False) -> Saved:
    """Raises `Damaged`."""
    first = _open(path)
    if rank == 0 or not first.content.get("ranks"):
        saved = _verified(path, first, first, may_lack_frozen)
        together = _each_ranks(saved.state)
        ranks = len(together) + len(first.content.get("ranks", ()))
        return Saved(path, together[rank], saved.about, ranks, saved.unchanged, saved.frozen, saved.lacks)
    return _read_follower(path, first, rank, may_lack_frozen)


def read_followers(path: Path, *, may_lack_frozen: bool = False) -> Iterator[Saved]:
    """Read the parts of ranks 1 and up, given rank 0's verified file. In format 1 that file contains them all."""
    first = _open(path)
    for rank in range(1, 1 + len(first.content.get("ranks", ()))):
        with without_collections():
            saved = _read_follower(path, first, rank, may_lack_frozen)
        yield saved
    together = _each_ranks(Packed(first.content["tree"], first.tensors))
    yield from (Saved(path, state, {}, len(together)) for state in together[1:])


@dataclass(frozen=True)
class _File:
    path: Path
    tensors: dict[str, torch.Tensor]
    content: dict[str, Any]


def _open(path: Path) -> _File:
    tensors, metadata = read_tensors(path)
    try:
        return _File(path, tensors, dict(json.loads(metadata[METADATA_KEY])))
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} cannot be read ({error})") from None


def _read_follower(path: Path, first: _File, rank: int, may_lack_frozen: bool) -> Saved:
    file = layout.rank_file(path, rank)
    try:
        saved = _verified(path, _open(file), first, may_lack_frozen)
    except Damaged as error:
        raise Damaged(f"the shard of rank {rank}: {error}") from None
    if identity_of(saved.state) != first.content["ranks"][rank - 1]:
        raise Damaged(f"the shard of rank {rank}: {file} belongs to another checkpoint")
    return saved


def _verified(path: Path, file: _File, first: _File, may_lack_frozen: bool) -> Saved:
    content = dict(file.content)
    state, frozen, lacks = Packed(content.get("tree"), dict(file.tensors)), [], []
    try:
        for holder, names in content.get("elsewhere", {}).items():
            if holder in (_THIS_FILE, _RANK_0):
                held = (file if holder == _THIS_FILE else first).tensors
            else:
                state.hashes.update(names)
                frozen += names.values()
                try:
                    held = read_frozen(layout.frozen_folder(path) / Path(holder).name)
                except Damaged as error:
                    lacks.append(str(error))
                    continue
            state.tensors.update({name: held[there] for name, there in names.items()})
        is_whole = content.pop("checksum", None) == _checksum(content, state)
    except (AttributeError, LookupError, TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise Damaged(f"{file.path} does not match its checksum")
    check_format(content["format"], path)
    if lacks and not may_lack_frozen:
        raise Damaged(
            f"{lacks[0]}. That file contains weights that training has not changed. Copy it from another run of the "
            "campaign, or train a run that has the same weights, which repairs the file"
        )
    ranks = 1 + len(first.content.get("ranks", ()))
    return Saved(path, state, content["about"], ranks, content.get("unchanged"), frozen, lacks)


def _each_ranks(state: Packed) -> list[Packed]:
    pairs = state.tree.get("pairs", []) if isinstance(state.tree, dict) else []
    others = [tree for name, ranks in pairs if name == RANKS for _, tree in ranks["pairs"]]
    if not others:
        return [state]
    own = state.tree | {"pairs": [pair for pair in pairs if pair[0] != RANKS]}
    return [Packed(tree, state.tensors, state.hashes) for tree in (own, *others)]
