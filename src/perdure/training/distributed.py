"""What the processes of one run say to each other. Rank 0 decides all that happens at a boundary, and the rest follow.

They talk over sockets of their own, so the user's process group carries nothing but the user's collectives.
"""

import json
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from perdure.training.checkpoint.file import RANKS
from perdure.training.state.codec import Packed
from perdure.training.state.digest import raw_bytes, tensor_hash

Message = dict[str, Any]


class RankLost(Exception):
    """The process at the other end has ended."""


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Link:
    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)

    def send(self, what: str, **details: Any) -> None:
        self._write(json.dumps({"what": what, **details}, default=vars).encode())

    def receive(self) -> Message:
        return dict(json.loads(self._read()))

    def send_state(self, state: Packed, lost: Sequence[str] = ()) -> None:
        """Only the tensors that differ from rank 0's travel. `lost` is what this rank's restore did not bring back."""
        self.send("state", tree=state.tree, hashes=_hashes(state), lost=lost)
        for name in self.receive()["names"]:
            tensor = state.tensors[name]
            self.send("tensor", dtype=str(tensor.dtype).removeprefix("torch."), shape=list(tensor.shape))
            self._write(raw_bytes(tensor))

    def receive_state(self, known: dict[str, str]) -> tuple[Packed, list[str]]:
        """The state without the tensors whose hashes are `known`, and what was lost."""
        offer = self.receive()
        names = [name for name, digest in offer["hashes"].items() if known.get(name) != digest]
        self.send("wanted", names=names)
        tensors = {}
        for name in names:
            about = self.receive()
            tensors[name] = torch.empty(about["shape"], dtype=getattr(torch, about["dtype"]), device="cpu")
            raw_bytes(tensors[name])[:] = self._read()
        return Packed(offer["tree"], tensors), offer["lost"]

    def _write(self, data: bytes | memoryview) -> None:
        try:
            self.connection.send_bytes(data)
        except OSError:
            raise RankLost from None

    def _read(self) -> bytes:
        try:
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            raise RankLost from None


class Followers:
    """The other ranks, as rank 0 sees them. A run of one process has none."""

    def __init__(
        self, links: Sequence[Link], shared: Callable[[], Message], on_lost: Callable[[list[str], int], None]
    ) -> None:
        """`shared` gives what all ranks must agree on: the config and the pins."""
        self.links = list(links)
        self._shared = shared
        self._on_lost = on_lost
        self._told: Message = {}

    def tell(self, what: str, **details: Any) -> None:
        """Each message also carries whatever has changed of what they share."""
        if self.links:
            before, self._told = self._told, self._shared()
            news = {name: value for name, value in self._told.items() if before.get(name) != value}
            for link in self.links:
                link.send(what, **details, **news)

    def gather(self, own: Packed) -> Packed:
        """The state of all ranks, once they have been told to send it. A tensor that they share is held once."""
        if not self.links:
            return own
        known, tensors, trees = _hashes(own), dict(own.tensors), []
        for rank, link in enumerate(self.links, 1):
            (theirs, lost), prefix = link.receive_state(known), f"{RANKS}/{rank}/"
            self._on_lost(lost, rank)
            tensors |= {prefix + name: tensor for name, tensor in theirs.tensors.items()}
            trees.append([rank, _renamed(theirs.tree, theirs.tensors, prefix)])
        return Packed(own.tree | {"pairs": [*own.tree["pairs"], [RANKS, {"t": "dict", "pairs": trees}]]}, tensors)


def _hashes(state: Packed) -> dict[str, str]:
    return {name: tensor_hash(tensor) for name, tensor in state.tensors.items()}


def _renamed(node: Any, names: Collection[str], prefix: str) -> Any:
    if isinstance(node, list):
        return [_renamed(item, names, prefix) for item in node]
    if not isinstance(node, dict):
        return node
    renamed = {key: _renamed(value, names, prefix) for key, value in node.items()}
    return renamed | {"name": prefix + node["name"]} if node.get("name") in names else renamed
