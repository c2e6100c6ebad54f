"""`perdure ui`: the report's page, live. It reads the store, and writes only commands and its cache of curves."""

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
from perdure.report import page, runs
from perdure.report.campaigns import Campaigns
from perdure.report.details import Details, key_of
from perdure.report.groups import Choices
from perdure.report.media import ROOM_BYTES, media_of
from perdure.report.table import row_of
from perdure.report.views import Views
from perdure.results.record import is_complete, stored
from perdure.store.inbox import MAX_COMMAND_BYTES, whoever
from perdure.store.media import IMAGE_NAME, read_image

USUAL_PORT = 8470
HOSTS = ("127.0.0.1", "localhost", "::1")
#: How long a change waits for a running worker's answer. It is durable either way.
ANSWER_SECONDS = 5.0
#: Reading the campaign may take at most this share of the time, however many pages are open.
TIME_SHARE = 0.25
#: Finished runs seldom change, so they are read only once in this many refreshes.
FINISHED_PAUSES = 5
#: Runs and groups that one page can draw together.
MAX_SHOWN = 100

_HEADERS = {"X-Frame-Options": "DENY", "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def refusal(method: str, headers: Headers, token: str) -> tuple[int, str] | None:
    host = headers.get("host", "")  # On any port, for an SSH tunnel.
    foreign = any(origin != f"http://{host}" for origin in headers.getlist("origin"))
    if foreign or access.host_of(f"//{host}") not in HOSTS:
        return 403, "The Host header must be this machine, and the Origin header must be this page."
    if method in ("GET", "HEAD"):
        return None
    if not access.has_token(headers, token):
        return 401, "Changes need the token. Open the address that perdure ui printed."
    if not access.fits(headers, MAX_COMMAND_BYTES):
        return 413, f"A change needs a Content-Length of at most {MAX_COMMAND_BYTES:,} bytes."
    return None


class Dashboard:
    def __init__(self, load: Callable[[], list[Campaign]], choices: Choices, token: str) -> None:
        self._load = load
        self._token = token
        self._views, self._details = Views(choices), Details(choices)
        self._campaign_lock, self._run_lock = threading.Lock(), threading.Lock()
        self._latest = self._read()
        #: By the ranking that was asked for, the views of the latest reading.
        self._answers: dict[str | None, str] = {}
        #: When to read the runs again, and when the finished ones too.
        self._due = self._all_due = 0.0
        routes = [
            Route("/", self._page),
            Route("/api/campaign", self._campaign),
            Route("/api/details", self._some),
            Route("/api/runs/{id}", self._run),
            Route("/api/runs/{id}/media/{name}", self._image),
            Route("/api/runs/{id}/{command}", self._change, methods=["POST"]),
        ]
        self._app = Starlette(routes=routes, exception_handlers=dict.fromkeys((BadInput, Damaged, OSError), _error))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = refusal(scope["method"], Headers(scope=scope), self._token)
        await (self._app if refused is None else JSONResponse({"error": refused[1]}, refused[0]))(scope, receive, send)

    def _page(self, request: Request) -> Response:
        return Response(page.render("Dashboard", None), media_type="text/html", headers=_HEADERS)

    def _read(self) -> Campaigns:
        """It reads a run only when that is asked for."""
        return Campaigns([index_of(campaign) for campaign in self._load()])

    def _campaign(self, request: Request) -> Response:
        asked = request.query_params.get("rank")
        with self._campaign_lock:
            if (began := time.monotonic()) >= self._due:
                before, self._latest, self._answers = self._latest, self._read(), {}
                for index, earlier in (
                    zip(self._latest.indexes, before.indexes, strict=True) if began < self._all_due else ()
                ):
                    index.known = {run.id: run for run in earlier if is_complete(run)}
            if asked not in self._answers:
                self._answers[asked] = page.compact(self._views.live(self._latest, asked))
            if began >= self._due:
                pause = (time.monotonic() - began) / TIME_SHARE
                self._due = began + max(0.5, pause)
                self._all_due = self._all_due if began < self._all_due else began + FINISHED_PAUSES * pause
            return _unless_known(request, self._answers[asked])

    def _some(self, request: Request) -> Response:
        """The details of the runs and groups that the page is showing."""
        keys, campaigns = request.query_params.get("keys", "").split(",")[:MAX_SHOWN], self._latest
        with self._campaign_lock:
            groups = [members for members in campaigns.members if key_of(members) in keys]
        records = [run for run in campaigns.runs if run.id in keys] + [run for each in groups for run in each.runs]
        with self._run_lock:
            return _unless_known(
                request, page.compact(self._details.of(records, groups, request.query_params.get("metric")))
            )

    def _run(self, request: Request) -> Response:
        """For the page of one run, with its log and its finest curves."""
        campaigns = self._read()
        run = campaigns.read_again(request.path_params["id"])
        steerable, folder = campaigns.indexes[campaigns.locate(run.id)[0]].steerable, stored(run).folder
        live = {"log": runs.log_tail(folder) if folder else "", "controls": runs.controls(run, steerable)}
        with self._run_lock:
            found = self._details.of([run], [], None)["runs"].get(run.id) or runs.details(run, None)
        if "curves" in found:
            found |= media_of(stored(run).history(), ROOM_BYTES, f"api/runs/{run.id}/media")[0]
        return _unless_known(request, page.compact(row_of(run) | found | live | {"held": stored(run).is_held}))

    def _image(self, request: Request) -> Response:
        """It is named by its content, so the browser may keep it."""
        folder, name = stored(self._latest.read_again(request.path_params["id"])).folder, request.path_params["name"]
        if not (folder and IMAGE_NAME.fullmatch(name) and (png := read_image(folder.media / name))):
            return JSONResponse({"error": "The run has no such image."}, 404, _HEADERS)
        return Response(png, media_type="image/png", headers=_HEADERS | {"Cache-Control": "private, max-age=86400"})

    async def _change(self, request: Request) -> Response:
        id, command = request.path_params["id"], request.path_params["command"]
        step = await run_in_threadpool(self._send, id, command, await request.body())
        self._due = 0.0
        return JSONResponse({"step": step}, headers=_HEADERS)

    def _send(self, id: str, command: str, body: bytes) -> int | None:
        number, id = self._latest.locate(id)
        campaign, by = self._load()[number], f"{whoever()} (dashboard)"
        if command == "steer":
            return campaign.steer(id, _typed_values(body), by=by, wait=ANSWER_SECONDS)
        if command == "pause":
            return campaign.pause(id, by=by, wait=ANSWER_SECONDS)
        if command == "resume":
            return campaign.resume(id, by=by)
        raise BadInput("The dashboard can only steer, pause and resume a run.")


def _typed_values(body: bytes) -> dict[str, Any]:
    """From the text of each field, read as on the command line."""
    try:
        return parse_assignments([f"{name}={text}" for name, text in json.loads(body).items()])
    except (ValueError, AttributeError, RecursionError):
        raise BadInput('A change must be a JSON object of strings, such as {"lr": "0.01"}.') from None


def _unless_known(request: Request, text: str) -> Response:
    headers = _HEADERS | {"ETag": f'"{text_digest(text.encode())}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(text, media_type="application/json", headers=headers)


def _error(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": printable(str(error))}, 400 if isinstance(error, BadInput) else 500, _HEADERS)


def listen(port: int | None) -> socket.socket:
    """Without a `port`, uses the default port, or any free port if that is taken."""
    try:
        return socket.create_server((HOSTS[0], USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(0)
        raise BadInput(f"Cannot listen on port {port or USUAL_PORT}: {error.strerror}. Pass another --port.") from None


def serve(dashboard: Dashboard, listener: socket.socket) -> None:
    settings: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "warning", "timeout_graceful_shutdown": 2}
    uvicorn.Server(uvicorn.Config(dashboard, interface="asgi3", limit_concurrency=200, **settings)).run([listener])
