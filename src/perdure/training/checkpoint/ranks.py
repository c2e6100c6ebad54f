"""Saving with several ranks. Each writes its own file in the background, and rank 0 commits last.

1. At a boundary rank 0 orders the others to "take" a copy, which they hold while training continues.
2. When its own writer comes to that checkpoint or snapshot, it tells them to "write".
3. Each answers with its state's identity, and again once its file is durable.
4. Rank 0's file, which lists those identities, then gets its name.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.errors import BadInput
from perdure.store import files, layout
from perdure.training.checkpoint.file import RANKS, Draft, identity_of
from perdure.training.checkpoint.frozen import Frozen
from perdure.training.distributed import Link, Message, RankLost
from perdure.training.state.codec import Packed
from perdure.training.state.digest import all_hashes

PIN_RULE = "With sharded weights, all ranks must call run.pin, at the same point of a step."
#: How long the others get to reach a `run.pin`, and to answer once the attempt has gone wrong.
PIN_SECONDS = 300.0
LAST_SECONDS = 15.0
#: Stands for the weights that a rank had when it left its loop by `break` or an exception.
LEFT = "(on leaving)"
_WRITE = "write"


class Followers:
    """The other ranks, as rank 0 sees them. A run of one process has none."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = list(links)
        #: Gives what all ranks must agree on: the config and the pins.
        self.shared: Callable[[], Message] = dict
        self._told: Message = {}
        #: Whether the loop has been left in mid-step. They then take no orders until the function has returned.
        self.have_left = False
        #: Whether they may be stuck, or gone.
        self.are_doubtful = False
        self._dropped: list[str] = []

    def tell(self, what: str, **details: Any) -> None:
        """Each message also carries whatever has changed of what they share."""
        if self.links:
            before, self._told = self._told, self.shared()
            news = {name: value for name, value in self._told.items() if before.get(name) != value}
            if self._dropped:
                news["dropped"], self._dropped = self._dropped, []
            for link in self.links:
                link.send(what, **details, **news)

    def take(self, what: str, path: Path, *, described: bool = False, pin: bool = False) -> "Parts | None":
        """`what` is the "state", the "weights", or the state at the loop's "end". The digest needs it `described`."""
        if not self.links:
            return None
        has_left = self.have_left and what == "weights"
        if not has_left:
            self.tell("take", of=what, file=str(path), described=described, pin=pin)
        order = {"file": str(path), "copy": LEFT if has_left else str(path), "described": described}
        return Parts(self, self.links, order, PIN_SECONDS if pin else math.inf)

    def drop(self, parts: "Parts") -> None:
        """Of a snapshot that has been replaced before it was written."""
        self._dropped.append(parts.order["copy"])

    def describe(self, own: Packed) -> Packed:
        """The state of all ranks at this boundary, for its digest."""
        self.tell("describe")
        return together(own, [link.receive() for link in self.links])


@dataclass(frozen=True)
class Parts:
    """The other ranks' copies of one checkpoint or snapshot. Its methods are for rank 0's writer."""

    followers: Followers
    links: list[Link]
    order: Message
    seconds: float

    def start(self, held: dict[str, str]) -> list[Message]:
        """`held` are the tensors that they need not write."""
        for link in self.links:
            with contextlib.suppress(RankLost):  # It may have written its file before it ended.
                link.send(_WRITE, topic=_WRITE, held=held, **self.order)
        began = doubted = time.monotonic()

        def check() -> None:
            nonlocal doubted
            now = time.monotonic()
            doubted = doubted if self.followers.are_doubtful else now
            if now - doubted > LAST_SECONDS:
                raise RankLost
            if now - began > self.seconds:
                raise BadInput(PIN_RULE)

        return [self._answer(link, check) for link in self.links]

    def wait(self) -> None:
        for link in self.links:
            self._answer(link, None)

    def _answer(self, link: Link, check: Callable[[], None] | None) -> Message:
        message = link.receive(self.order["file"], check)
        if message["what"] == "failed":
            text = f"rank {1 + self.links.index(link)}: {message['text']}"
            raise OSError(message["number"], text, message["file"]) if message["number"] else BadInput(text)
        return message


def description(state: Packed) -> Message:
    return {"tree": state.tree, "hashes": all_hashes(state)}


def together(own: Packed, others: Sequence[Message]) -> Packed:
    """All ranks' state as format 1 stored it, which is what the digest is of. It has only hashes of their tensors."""
    if not others:
        return own
    hashes, trees, uncompared = dict(all_hashes(own)), [], list(own.tree.get("uncompared", ()))
    for rank, theirs in enumerate(others, 1):
        prefix = f"{RANKS}/{rank}/"
        hashes |= {prefix + name: digest for name, digest in theirs["hashes"].items()}
        trees.append([rank, _renamed(theirs["tree"], theirs["hashes"], prefix)])
        # The variables of `perdure.loop` are the attributes of an object whose own path is empty.
        uncompared += [prefix + gap + path for path in theirs["tree"].get("uncompared", ()) for gap in ("", "/")]
    pairs = [*own.tree["pairs"], [RANKS, {"t": "dict", "pairs": trees}]]
    return Packed(own.tree | {"pairs": pairs, "uncompared": uncompared}, own.tensors, hashes)


def _renamed(node: Any, names: Collection[str], prefix: str) -> Any:
    if isinstance(node, list):
        return [_renamed(item, names, prefix) for item in node]
    if not isinstance(node, dict):
        return node
    renamed = {key: _renamed(value, names, prefix) for key, value in node.items()}
    return renamed | {"name": prefix + node["name"]} if node.get("name") in names else renamed


@dataclass
class _Copy:
    state: Packed
    described: bool


@dataclass
class PartWriter:
    """A follower's side. Its threads answer rank 0 whatever the loop is doing, even waiting in a collective."""

    link: Link
    rank: int
    frozen: Frozen
    _copies: dict[str, _Copy] = field(default_factory=dict)
    _change: threading.Condition = field(default_factory=threading.Condition)
    _writing: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        threading.Thread(target=self._listen, name="perdure-orders", daemon=True).start()

    def hold(self, name: str, state: Packed, *, described: bool = False) -> None:
        with self._change:
            self._copies[name] = _Copy(state, described)
            self._change.notify_all()

    def drop(self, names: Collection[str]) -> None:
        with self._change:
            for name in set(names) - {LEFT}:
                self._copies.pop(name, None)

    def flush(self) -> None:
        """Write all that it holds without being told, since an exception may be about to end this process."""
        for name, copy in list(self._copies.items()):
            self._write({"file": name, "copy": name, "described": copy.described, "held": {}})
        with self._writing:
            pass

    def _listen(self) -> None:
        with contextlib.suppress(RankLost):
            while True:
                order = self.link.receive(_WRITE)
                threading.Thread(target=self._obey, args=[order], name="perdure-checkpoints", daemon=True).start()

    def _obey(self, order: Message) -> None:
        with self._change:
            self._change.wait_for(lambda: order["copy"] in self._copies)
        self._write(order)

    def _write(self, order: Message) -> None:
        topic, path = order["file"], layout.rank_file(Path(order["file"]), self.rank)
        with self._writing, contextlib.suppress(RankLost):
            copy = self._copies.get(LEFT) if order["copy"] == LEFT else self._copies.pop(order["copy"], None)
            if copy is None:
                return
            try:
                more = description(copy.state) if order["described"] else {}
                self.link.send("begun", topic=topic, identity=identity_of(copy.state), **more)
                if path.parent.name == layout.WINDOW:
                    files.make_folder(path.parent)
                Draft(copy.state, self.frozen, order["held"]).write(path, {})
            except OSError as error:
                self.link.send("failed", topic=topic, number=error.errno, text=error.strerror, file=str(path))
            except Exception as error:
                self.link.send("failed", topic=topic, number=None, text=str(error))
            else:
                self.link.send("written", topic=topic)
