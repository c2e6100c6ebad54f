"""Connections between the nodes of a run. Each end proves that it knows the run's secret before it is listened to.

Rank 0 sends a random challenge. The other end answers with its own, the number of the channel that it wants, and an
HMAC. Rank 0 then sends an HMAC too. All three have fixed sizes, so nothing that a stranger sends is ever parsed.
"""

import contextlib
import hmac
import ipaddress
import os
import selectors
import socket
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import psutil

from perdure.worker.work import Failure

CONNECT_SECONDS = 5.0
HANDSHAKE_SECONDS = 20.0
#: Connections that may be in the handshake at once. A new one pushes out the oldest, so silent ones block nobody.
MAX_UNPROVEN = 256

_CHALLENGE, _CHANNEL, _PROOF = 32, 4, 32
_ANSWER = _CHALLENGE + _CHANNEL + _PROOF


def _plain(address: str) -> str:
    """A socket that takes both kinds of address shows an IPv4 one as IPv6."""
    return address.removeprefix("::ffff:")


def _proof(secret: str, role: str, words: bytes, server: Any, client: Any) -> bytes:
    """It covers both ends' addresses, so that it is of no use to someone who passes it on from the middle."""
    ends = " ".join(f"{_plain(host)} {port}" for host, port, *_ in (server, client))
    return hmac.digest(secret.encode(), f"{role} {ends} ".encode() + words, "sha256")


def _interfaces() -> dict[str, str]:
    """This machine's addresses, each with the name of its interface."""
    return {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6) and "%" not in address.address
    }


def own_addresses() -> list[str]:
    """Where other nodes may reach this one, the likeliest first: that of its host name, and loopback last."""
    interfaces, chosen = _interfaces(), os.environ.get("GLOO_SOCKET_IFNAME")
    addresses = [address for address, name in interfaces.items() if not chosen or name in chosen.split(",")]
    if not addresses:
        raise Failure(f"GLOO_SOCKET_IFNAME is {chosen}, and {socket.gethostname()} has no address on such an interface")
    named = set()
    with contextlib.suppress(OSError, UnicodeError):
        named = {found[4][0] for found in socket.getaddrinfo(socket.gethostname(), None)}
    return sorted(addresses, key=lambda each: (ipaddress.ip_address(each).is_loopback, each not in named, ":" in each))


def interface_of(connection: socket.socket) -> str:
    """The interface at this end, which has thus been shown to reach the other node."""
    # All of 127.0.0.0/8 is loopback, though only one of its addresses is listed.
    return _interfaces().get(_plain(connection.getsockname()[0]), "lo")


def break_after_silence(connection: socket.socket, seconds: float) -> None:
    """The two kernels ask each other, so a node that is only busy or suspended does not count as silent."""
    seconds = min(max(seconds, 2), 3600)
    interval = max(1, int(seconds / 5))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"KEEPIDLE": interval, "KEEPINTVL": interval, "USER_TIMEOUT": int(seconds * 1000)}
    for name, value in options.items():
        if (option := getattr(socket, f"TCP_{name}", None)) is not None:
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _ready_for_use(connection: socket.socket) -> socket.socket:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Every step waits for a short message.
    return connection


@dataclass
class _Handshake:
    challenge: bytes
    answer: bytes = b""


class Listener:
    """It takes one connection for each of `channels`, and is open only while the group forms."""

    def __init__(self, secret: str, channels: Collection[int]) -> None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._server = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=1024)
        self._server.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._secret = secret
        self._channels = channels
        self._unproven: dict[socket.socket, _Handshake] = {}
        self._proven: dict[int, socket.socket] = {}
        self.port: int = self._server.getsockname()[1]

    def missing(self) -> list[int]:
        return [channel for channel in self._channels if channel not in self._proven]

    def take(self, channel: int) -> socket.socket:
        return self._proven.pop(channel)

    def serve(self, seconds: float) -> None:
        """Deal with all that has arrived. If nothing has, it waits for `seconds` at most."""
        ready = {key.fileobj for key, _ in self._selector.select(seconds)}
        for connection in [each for each in self._unproven if each in ready]:
            try:
                self._hear(connection)
            except OSError:
                self._forget(connection).close()
        if self._server in ready:
            with contextlib.suppress(ConnectionError, BlockingIOError):
                self._greet(self._server.accept()[0])

    def _greet(self, connection: socket.socket) -> None:
        if len(self._unproven) >= MAX_UNPROVEN:
            self._forget(next(iter(self._unproven))).close()
        connection.setblocking(False)
        self._unproven[connection] = _Handshake(os.urandom(_CHALLENGE))
        self._selector.register(connection, selectors.EVENT_READ)
        connection.sendall(self._unproven[connection].challenge)

    def _hear(self, connection: socket.socket) -> None:
        handshake = self._unproven[connection]
        if not (part := connection.recv(_ANSWER - len(handshake.answer))):
            raise ConnectionError
        handshake.answer += part
        if len(handshake.answer) < _ANSWER:
            return
        words, proof = handshake.challenge + handshake.answer[:-_PROOF], handshake.answer[-_PROOF:]
        ends, channel = (connection.getsockname(), connection.getpeername()), int.from_bytes(words[-_CHANNEL:])
        if not hmac.compare_digest(proof, _proof(self._secret, "node", words, *ends)) or channel not in self.missing():
            raise ConnectionError
        connection.sendall(_proof(self._secret, "rank 0", words, *ends))
        self._proven[channel] = _ready_for_use(self._forget(connection))

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._unproven[connection]
        self._selector.unregister(connection)
        return connection

    def close(self) -> None:
        """With every connection that has not been taken."""
        self._selector.close()
        for each in (self._server, *self._unproven, *self._proven.values()):
            each.close()


def connect(addresses: list[str], port: int, secret: str, channel: int) -> socket.socket:
    """To the first of the addresses at which rank 0 answers. Raises `Failure`."""
    problems = {}
    for address in addresses * 2:
        with contextlib.ExitStack() as stack:
            try:
                connection = stack.enter_context(socket.create_connection((address, port), CONNECT_SECONDS))
                _introduce(connection, secret, channel)
            except OSError as error:
                problems[address] = error.strerror or str(error)
            else:
                stack.pop_all()
                return _ready_for_use(connection)
    tried = "; ".join(f"{address}: {problem}" for address, problem in problems.items())
    raise Failure(
        f"{socket.gethostname()} cannot reach rank 0 on port {port} ({tried}). The nodes must be able to connect to "
        "each other on any port. Set GLOO_SOCKET_IFNAME to choose the network"
    )


def _introduce(connection: socket.socket, secret: str, channel: int) -> None:
    connection.settimeout(HANDSHAKE_SECONDS)
    challenge, request = _receive(connection, _CHALLENGE), os.urandom(_CHALLENGE) + channel.to_bytes(_CHANNEL)
    words, ends = challenge + request, (connection.getpeername(), connection.getsockname())
    connection.sendall(request + _proof(secret, "node", words, *ends))
    if not hmac.compare_digest(_receive(connection, _PROOF), _proof(secret, "rank 0", words, *ends)):
        raise ConnectionError("the process at that address does not know the run's secret")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionError("the connection was closed")
        data += part
    return data
