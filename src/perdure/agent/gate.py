"""Who may reach a server."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_MESSAGE_BYTES = 1 << 16


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def refusal(headers: Headers, token: str | None) -> tuple[int, str] | None:
    if token is not None:
        if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {token}".encode()):
            return 401, "Send the server's token in the header Authorization: Bearer TOKEN."
    else:
        # A web page can make a browser call loopback, directly or under a name that it has pointed there.
        addresses = [f"//{headers.get('host', '')}", *headers.getlist("origin")]
        try:
            local = all(is_loopback(urlsplit(address).hostname) for address in addresses)
        except ValueError:
            local = False
        if not local:
            return 403, "Without a token, the Host and the Origin must be this machine."
    length = headers.get("content-length", "0")
    if "transfer-encoding" in headers or not length.isdecimal() or int(length[:12]) > MAX_MESSAGE_BYTES:
        return 413, f"A request needs a Content-Length of at most {MAX_MESSAGE_BYTES:,} bytes."
    return None


class Gate:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = None if scope["type"] == "lifespan" else refusal(Headers(scope=scope), self._token)
        if refused is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await JSONResponse({"error": refused[1]}, refused[0])(scope, receive, send)
