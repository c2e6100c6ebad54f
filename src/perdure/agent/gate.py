"""Access control for the OpenEnv server."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure import access

MAX_MESSAGE_BYTES = 1 << 16


def refusal(headers: Headers, token: str | None) -> tuple[int, str] | None:
    addresses = [f"//{headers.get('host', '')}", *headers.getlist("origin")]
    if token is not None and not access.has_token(headers, token):
        return 401, "Send the server's token in the header Authorization: Bearer TOKEN."
    if token is None and not all(access.is_loopback(access.host_of(address)) for address in addresses):
        return 403, "Without a token, the Host and the Origin must be this machine."
    if not access.fits(headers, MAX_MESSAGE_BYTES):
        return 413, f"A request needs a Content-Length of at most {MAX_MESSAGE_BYTES:,} bytes."
    return None


class RequestFilter:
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
