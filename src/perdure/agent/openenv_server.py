"""The tuning environment as an OpenEnv server."""

import functools
import socket
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import mcp_types as mcp
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, ConcurrencyConfig, EnvironmentMetadata, Observation, State
from pydantic import ConfigDict
from starlette.exceptions import HTTPException

import perdure
from perdure.access import is_loopback
from perdure.agent.episode import TOOLS, Answer, Episode
from perdure.agent.gate import MAX_MESSAGE_BYTES, RequestFilter
from perdure.agent.tasks import MAX_ACTIONS, TASKS, TuningTask, task_named
from perdure.agent.training import Setup
from perdure.errors import BadInput

NAME = "perdure_tuning"
MIN_TOKEN_LENGTH = 16
#: A client that made its session over HTTP, and whose WebSocket is gone, loses the session after this long.
ABANDONED_SECONDS = 30


class ToolObservation(mcp.CallToolObservation):  # type: ignore[misc]
    """A tool's answer: under `result`, and also key by key, since `MCPToolClient.call_tool` returns all of this."""

    model_config = ConfigDict(extra="allow")


def _observed(tool: str, answer: Answer, metadata: dict[str, Any]) -> Observation:
    return ToolObservation(**{"reward": 0.0} | answer, tool_name=tool, result=answer, metadata=metadata)


def _described(task: TuningTask) -> dict[str, Any]:
    """Under the names that clients of vibhor-5/openenv-hack look for in a reset's metadata."""
    return {
        "status": "ready",
        "task_id": task.name,
        "task_name": task.name,
        "task_description": task.describe(),
        "difficulty": task.difficulty,
        "model_type": task.model,
        "dataset": task.data,
        "max_epochs": task.epochs,
        "max_steps": MAX_ACTIONS,
        "target_metric": "val_accuracy",
        "target_value": task.target,
        "available_tools": [tool.name for tool in TOOLS],
    }


class TuningEnvironment(Environment):  # type: ignore[misc]
    """One for each session. OpenEnv also makes one for every plain HTTP request, so only a tool call starts work."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, setup: Setup, default_task: str, patience: float) -> None:
        super().__init__()
        self._setup = setup
        self._default_task = default_task
        self._patience = patience
        self._episode: Episode | None = None
        self._episode_id: str | None = None

    def reset(self, seed: int | None = None, episode_id: str | None = None, **options: Any) -> Observation:
        names = [options.pop(key) for key in ("task", "task_id") if key in options]
        name, *others = [name for name in names if name is not None] or [self._default_task]
        try:
            if options:
                raise BadInput(f'reset takes seed, episode_id and task or task_id, not "{next(iter(options)):.80}".')
            if others and others != [name]:
                raise BadInput("task and task_id are synonyms, but were given different values. Pass only one.")
            episode = Episode(self._setup, task_named(name), seed, patience=self._patience)
        except BadInput as error:
            raise _Refused(str(error)) from None
        self.close()
        self._episode, self._episode_id = episode, episode_id or episode.id
        about = {"task": name, "instructions": episode.instructions, "target": episode.task.target}
        return _observed("reset", about | episode.status(), _described(episode.task))

    def step(self, action: Action, timeout_s: float | None = None, **options: Any) -> Observation:
        if isinstance(action, mcp.ListToolsAction):
            tools = [mcp.Tool(name=t.name, description=t.description, input_schema=t.schema) for t in TOOLS]
            return mcp.ListToolsObservation(tools=tools)
        try:
            if self._episode is None:
                raise BadInput("Call reset first. All calls of an episode must use one session on the WebSocket /ws.")
            answer = self._episode.call(action.tool_name, action.arguments)
        except BadInput as refusal:
            known = any(tool.name == action.tool_name for tool in TOOLS)
            kind = mcp.ToolErrorType.INVALID_ARGS if known else mcp.ToolErrorType.TOOL_NOT_FOUND
            return ToolObservation(
                tool_name=action.tool_name,
                error=mcp.ToolError(error_type=kind, message=str(refusal)),
                metadata={"error": str(refusal)},  # Some clients look only here when there is no result.
                reward=0.0,
                done=bool(self._episode and self._episode.done),
            )
        return _observed(action.tool_name, answer, {k: answer[k] for k in ("grade", "auto_submitted") if k in answer})

    @property
    def state(self) -> State:
        episode = self._episode
        if episode is None:
            return State()
        about = {"task": episode.task.name, "campaign": episode.campaign_file}
        return State(episode_id=self._episode_id, step_count=len(episode.actions), **about)

    def get_metadata(self) -> EnvironmentMetadata:
        description = f"Tune an image classifier while it trains. Pass task= to reset: {', '.join(TASKS)}."
        return EnvironmentMetadata(name=NAME, description=description, version=perdure.__version__)

    def close(self) -> None:
        if self._episode is not None:
            self._episode.close()


class _Refused(HTTPException):
    """Status 422 over HTTP, and its message alone over a WebSocket."""

    def __init__(self, message: str) -> None:
        super().__init__(422, message)

    def __str__(self) -> str:
        return self.detail


def serve(setup: Setup, task: str, host: str, port: int, token: str | None, max_episodes: int, patience: float) -> None:
    if token is None and not is_loopback(host):
        raise BadInput(
            f"Anyone who can reach {host} could start training on this machine. Set PERDURE_TOKEN to a secret first."
        )
    if token is not None and len(token) < MIN_TOKEN_LENGTH:
        raise BadInput(f"PERDURE_TOKEN needs at least {MIN_TOKEN_LENGTH} characters.")
    app = create_fastapi_app(
        functools.partial(TuningEnvironment, setup, task_named(task).name, patience),
        mcp.CallToolAction,
        ToolObservation,
        concurrency_config=ConcurrencyConfig(max_concurrent_envs=max_episodes, session_timeout=ABANDONED_SECONDS),
        env_name=NAME,
    )
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BadInput(
            f"Cannot listen on {host} port {port}: {error.strerror}. Pass another --host or --port."
        ) from None
    shown = f"[{host}]" if ":" in host else host
    print(f"Serving on http://{shown}:{listener.getsockname()[1]}, with episodes in {setup.folder}", file=sys.stderr)
    config = uvicorn.Config(RequestFilter(app, token), log_level="warning", ws_max_size=MAX_MESSAGE_BYTES)
    uvicorn.Server(config).run([listener])
