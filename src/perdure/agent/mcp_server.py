"""A toolbox as an MCP server on standard input and output."""

import asyncio
import contextlib
import functools
import time
from typing import Any

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

import perdure
from perdure.agent.toolbox import Toolbox
from perdure.errors import BadInput, Damaged
from perdure.formatting import strict_json


def serve_stdio(toolbox: Toolbox) -> None:
    """Serves until the client disconnects."""
    server: Server[Any, Any] = Server("perdure", perdure.__version__, toolbox.instructions)
    # Models send several calls at once and mean them in order. This lock is first come, first served.
    turn = asyncio.Lock()

    @server.list_tools()  # type: ignore[no-untyped-call, untyped-decorator]
    async def list_tools() -> list[types.Tool]:
        return [types.Tool(name=t.name, description=t.description, inputSchema=t.schema) for t in toolbox.tools]

    # The toolbox does the checking, since its refusals say which values are allowed.
    @server.call_tool(validate_input=False)  # type: ignore[untyped-decorator]
    async def call_tool(name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        arrived = time.monotonic()
        try:
            async with turn:
                call = functools.partial(toolbox.call, name, arguments, time.monotonic() - arrived)
                answer, failed = await anyio.to_thread.run_sync(call, abandon_on_cancel=True), False
        except (BadInput, Damaged, OSError) as error:
            answer, failed = {"error": str(error)}, True
        return types.CallToolResult(content=[types.TextContent(type="text", text=strict_json(answer))], isError=failed)

    async def serve() -> None:
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    with contextlib.closing(toolbox):
        anyio.run(serve)
