"""Adapting a checkpoint to another number of ranks: DTensors are split again, and other state stays with its rank."""

import copy
import re

import torch

from perdure.config.values import canonical
from perdure.formatting import listing
from perdure.training.checkpoint.file import Saved, read_followers
from perdure.training.checkpoint.whole import Node, Shards, tensor_nodes
from perdure.training.state import shards
from perdure.training.state.codec import SHARDED, Decoder, Packed
from perdure.training.state.digest import part_hash, parts
from perdure.training.state.restore import Misfit

#: The names of tensors that are laid out as their parameters are, and which setup does not make.
_FOLLOWS_A_PARAMETER = re.compile(r"/state/\d+/|/\(gradients?\)")


def resharded(first: Saved, own: Saved, set_up: Packed) -> Packed:
    """`own` is this rank's part, or rank 0's if it had none. What setup has made shows the new layouts."""
    if SHARDED not in own.state.tree and SHARDED not in set_up.tree:
        return own.state
    state, all_ranks = Packed(copy.deepcopy(own.state.tree), dict(own.state.tensors)), Shards(first)
    made = {path: node for path, node in parts(set_up, hidden=True) if type(node) is dict and node["t"] == "tensor"}
    layouts: dict[int, shards.Layout | None] = {}
    by_old_layout: dict[str, shards.Layout | None] = {}
    for path, node in parts(state, hidden=True):
        if path in made and type(node) is dict and node["t"] == "tensor":
            layouts[id(node)] = made[path].get("shard")
            if "shard" in node or "shard" in made[path]:
                by_old_layout.setdefault(_old_layout(node, state), layouts[id(node)])
    for number, node in enumerate(tensor_nodes(state.tree)):
        old = _old_layout(node, state)
        if id(node) in layouts:
            layout = layouts[id(node)]
        elif "shard" in node and SHARDED in set_up.tree and old not in by_old_layout:
            raise Misfit(
                f'the setup created no tensor like "{node["name"]}", so Perdure cannot tell how to shard it now'
            )
        else:
            layout = by_old_layout.get(old) if "shard" in node or _FOLLOWS_A_PARAMETER.search(node["name"]) else None
        if "shard" in node or layout is not None:
            tensor = all_ranks.whole(node) if "shard" in node else Decoder(own.state).stored(node)
            _replace(node, state, f"{node['name']} ({number})", tensor, layout)
    return state


def _old_layout(node: Node, state: Packed) -> str:
    if "shard" not in node:
        return canonical(list(state.tensors[node["name"]].shape))
    return canonical([node["shard"][key] for key in ("shape", "mesh", "placements")])


def _replace(node: Node, state: Packed, name: str, tensor: torch.Tensor, layout: shards.Layout | None) -> None:
    key = node.pop("key", f"{node['name']}#1")
    node.pop("shard", None)
    if layout is not None:
        if list(tensor.shape) != layout["shape"] or any(kind == "Partial" for kind, _ in layout["placements"]):
            raise Misfit(f'"{node["name"]}" cannot be sharded in the way that the setup now shards it')
        whole, tensor = tensor, tensor.new_empty([shards.count(ranges) for ranges in layout["ranges"]])
        for in_whole, in_part in shards.blocks(layout):
            tensor[in_part] = whole[in_whole]
        node |= {"shard": layout, "key": key}
    node["name"], state.tensors[name] = name, torch.view_as_real(tensor) if tensor.is_complex() else tensor


def describe_change(first: Saved, ranks: int, step: int) -> str:
    """The warning for a resharded run. It lists any state that differed between ranks and so cannot be carried over."""
    text = (
        f"the run was resharded at step {step}, from {first.ranks} to {ranks} processes. The state is the same, but "
        "later steps will not match, bit for bit, a run that kept its number of processes"
    )
    ours, differing = _unsharded_parts(first.state), dict[str, None]()
    for saved in read_followers(first.path) if first.ranks > 1 else ():
        theirs = _unsharded_parts(saved.state)
        differing |= dict.fromkeys(path for path in ours | theirs if ours.get(path) != theirs.get(path))
    if names := [path.replace("/", ".") for path in differing if not path.startswith("(")]:
        fate = "new ranks start with rank 0's values" if ranks > first.ranks else "the removed ranks' values are lost"
        text += f". Each rank had its own {listing(names, 4)}, and {fate}"
    return text


def _unsharded_parts(state: Packed) -> dict[str, str]:
    found = (pair for pair in parts(state) if not (type(pair[1]) is dict and "shard" in pair[1]))
    return {path: part_hash(state, node) for path, node in found}
