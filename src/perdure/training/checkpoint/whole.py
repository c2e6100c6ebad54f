"""Whole tensors from the shards that the ranks have saved."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from perdure.errors import BadInput
from perdure.training.checkpoint.file import Saved, read_followers
from perdure.training.state import shards
from perdure.training.state.codec import SHARDED, Decoder

Node = dict[str, Any]


def tensor_nodes(tree: Any) -> Iterator[Node]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if type(node) is dict and node.get("t") == "tensor":
            yield node
        waiting += [each for each in (node.values() if type(node) is dict else node) if type(each) in (dict, list)]


class Shards:
    """The DTensors of all ranks."""

    def __init__(self, first: Saved) -> None:
        is_spread = first.ranks > 1 and SHARDED in first.state.tree
        self.ranks = [first, *(read_followers(first.path) if is_spread else ())]
        self._unchanged = [set(saved.unchanged or ()) for saved in self.ranks]

    @functools.cached_property
    def _nodes(self) -> list[dict[str, Node]]:
        trees = (saved.state.tree for saved in self.ranks)
        return [{node["key"]: node for node in tensor_nodes(tree) if "shard" in node} for tree in trees]

    def _holders(self, node: Node) -> list[tuple[int, Node]]:
        """One rank of each set of replicas, with its node."""
        mesh, placements = node["shard"]["mesh"], node["shard"]["placements"]
        holders = []
        for rank, place in zip(mesh["ranks"], itertools.product(*map(range, mesh["shape"])), strict=True):
            if not any(at and name == "Replicate" for at, (name, _) in zip(place, placements, strict=True)):
                theirs = self._nodes[rank].get(node["key"]) if rank < len(self.ranks) else None
                if theirs is None or any(theirs["shard"][key] != node["shard"][key] for key in ("shape", "placements")):
                    raise BadInput(
                        f'{self.ranks[0].path} lacks the shard of "{node["key"].rpartition("#")[0]}" from rank '
                        f"{rank}. All ranks must pass the same state to the loop. If the run diverged, only rank 0's "
                        "last state was kept: read the best weights instead."
                    )
                holders.append((rank, theirs))
        return holders

    def whole(self, node: Node) -> torch.Tensor:
        """New, and on the CPU."""
        layout = node["shard"]
        parts = [
            (Decoder(self.ranks[rank].state).stored(theirs), theirs["shard"]) for rank, theirs in self._holders(node)
        ]
        reductions = _reductions(layout)
        tensor = torch.zeros(layout["shape"], dtype=parts[0][0].dtype, device="cpu")
        for part, its_layout in parts:
            for in_whole, in_part in shards.blocks(its_layout):
                (tensor[in_whole].add_ if reductions else tensor[in_whole].copy_)(part[in_part])
        for operation, count in reductions:
            if operation == "avg":
                tensor /= count
        return tensor

    def is_unchanged(self, node: Node) -> bool:
        holders = self._holders(node) if "shard" in node else [(0, node)]
        return all(theirs["name"] in self._unchanged[rank] for rank, theirs in holders)


def _reductions(layout: shards.Layout) -> Sequence[tuple[str, int]]:
    """Of each dimension of the mesh along which the ranks hold terms of a sum, as gradients may."""
    placed = zip(layout["placements"], layout["mesh"]["shape"], strict=True)
    found = [(arguments["reduce_op"], count) for (name, arguments), count in placed if name == "Partial"]
    for operation in (operation for operation, _ in found if operation not in ("sum", "avg")):
        raise BadInput(f'A DTensor that awaits a reduction by "{operation}" cannot be read as a whole tensor.')
    return found


class WholeDecoder(Decoder):
    """Gives rank 0's state on the CPU, with a whole tensor for each DTensor."""

    def __init__(self, first: Saved) -> None:
        super().__init__(first.state, to_cpu=True)
        self.tree = first.state.tree
        self._shards = Shards(first)
        #: By id: the tensors that it has made which were as setup had made them.
        self.unchanged: dict[int, torch.Tensor] = {}

    def part(self, node: Node) -> torch.Tensor:
        tensor = self._shards.whole(node) if "shard" in node else super().part(node)
        if self._shards.is_unchanged(node):
            self.unchanged[id(tensor)] = tensor
        return tensor
