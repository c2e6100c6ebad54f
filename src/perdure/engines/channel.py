"""JSON messages over a socket, between a driver and its fork server."""

import contextlib
import json
import socket
from typing import Any


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._partial: list[bytes] = []

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: dict[str, Any]) -> None:
        """If the other side has gone, `receive` says so."""
        with contextlib.suppress(ConnectionError):
            self.connection.sendall(json.dumps(message, default=vars).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """The messages that one read completes, or None once the other side has gone."""
        try:
            data = self.connection.recv(1 << 20)
        except ConnectionError:
            return None
        if not data:
            return None
        self._partial.append(data)
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._partial).split(b"\n")
        self._partial = [rest]
        return [json.loads(line) for line in lines]
