"""`perdure ui`: the report's page, live. It reads the store, and writes only commands to inboxes."""

import errno
import json
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from perdure import access
from perdure.campaign.api import Campaign, index_of
from perdure.config.identity import text_digest
from perdure.config.values import parse_assignments
from perdure.errors import BadInput, Damaged
from perdure.formatting import printable
from perdure.report import page
from perdure.report.groups import Choices
from perdure.report.views import Views
from perdure.store.inbox import MAX_COMMAND_BYTES, whoever

USUAL_PORT = 8470
HOSTS = ("127.0.0.1", "localhost", "::1")
#: How long a change waits for a running worker's answer. It is durable either way.
ANSWER_SECONDS = 5.0
#: Reading the campaign may take at most this share of the time, however many pages are open.
TIME_SHARE = 0.25

_HEADERS = {"X-Frame-Options": "DENY", "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def refusal(method: str, headers: Headers, token: str) -> tuple[int, str] | None:
    host = headers.get("host", "")  # On any port, for an SSH tunnel.
    foreign = any(origin != f"http://{host}" for origin in headers.getlist("origin"))
    if foreign or access.host_of(f"//{host}") not in HOSTS:
        return 403, "The Host must be this machine, and the Origin this page."
    if method in ("GET", "HEAD"):
        return None
    if not access.has_token(headers, token):
        return 401, "Changes need the token. Open the address that perdure ui printed."
    if not access.fits(headers, MAX_COMMAND_BYTES):
        return 413, f"A change needs a Content-Length of at most {MAX_COMMAND_BYTES:,} bytes."
    return None


class Dashboard:
    def __init__(self, load: Callable[[], Campaign], choices: Choices, token: str) -> None:
        self._load = load
        self._token = token
        self._views = Views(choices)
        self._campaign_lock, self._run_lock = threading.Lock(), threading.Lock()
        self._latest = ""
        self._due = 0.0
        routes = [
            Route("/", self._page),
            Route("/api/campaign", self._campaign),
            Route("/api/runs/{id}", self._run),
            Route("/api/runs/{id}/{command}", self._change, methods=["POST"]),
        ]
        self._app = Starlette(routes=routes, exception_handlers=dict.fromkeys((BadInput, Damaged, OSError), _error))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = refusal(scope["method"], Headers(scope=scope), self._token)
        await (self._app if refused is None else JSONResponse({"error": refused[1]}, refused[0]))(scope, receive, send)

    def _page(self, request: Request) -> Response:
        return Response(page.render("Dashboard", None), media_type="text/html", headers=_HEADERS)

    def _campaign(self, request: Request) -> Response:
        with self._campaign_lock:
            if (began := time.monotonic()) >= self._due:
                self._latest = page.compact(self._views.campaign(index_of(self._load())))
                self._due = began + max(0.5, (time.monotonic() - began) / TIME_SHARE)
            return _unless_known(request, self._latest)

    def _run(self, request: Request) -> Response:
        campaign = index_of(self._load())
        with self._run_lock:
            return _unless_known(request, page.compact(self._views.run(campaign, campaign[request.path_params["id"]])))

    async def _change(self, request: Request) -> Response:
        id, command = request.path_params["id"], request.path_params["command"]
        step = await run_in_threadpool(self._send, id, command, await request.body())
        self._due = 0.0
        return JSONResponse({"step": step}, headers=_HEADERS)

    def _send(self, id: str, command: str, body: bytes) -> int | None:
        campaign, by = self._load(), f"{whoever()} (dashboard)"
        if command == "steer":
            return campaign.steer(id, _typed_values(body), by=by, wait=ANSWER_SECONDS)
        if command == "pause":
            return campaign.pause(id, by=by, wait=ANSWER_SECONDS)
        if command == "resume":
            return campaign.resume(id, by=by)
        raise BadInput("The dashboard can steer, pause and resume.")


def _typed_values(body: bytes) -> dict[str, Any]:
    """From the text of each field, read as on the command line."""
    try:
        return parse_assignments([f"{name}={text}" for name, text in json.loads(body).items()])
    except (ValueError, AttributeError, RecursionError):
        raise BadInput('A change is a JSON object of texts, such as {"lr": "0.01"}.') from None


def _unless_known(request: Request, text: str) -> Response:
    headers = _HEADERS | {"ETag": f'"{text_digest(text.encode())}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(text, media_type="application/json", headers=headers)


def _error(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": printable(str(error))}, 400 if isinstance(error, BadInput) else 500, _HEADERS)


def listen(port: int | None) -> socket.socket:
    """Without a `port`, the usual one, or any if that is taken."""
    try:
        return socket.create_server((HOSTS[0], USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(0)
        raise BadInput(f"Cannot listen on port {port or USUAL_PORT}: {error.strerror}. Pass another --port.") from None


def serve(dashboard: Dashboard, listener: socket.socket) -> None:
    settings: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "warning", "timeout_graceful_shutdown": 2}
    uvicorn.Server(uvicorn.Config(dashboard, interface="asgi3", limit_concurrency=200, **settings)).run([listener])
