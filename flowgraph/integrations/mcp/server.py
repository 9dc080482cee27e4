"""A flow as a tool for MCP clients."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, Protocol, TextIO

from flowgraph.agents.tools import FlowTool, ToolError, by_wire_name
from flowgraph.common.extras import require_extra
from flowgraph.runs.result import RunError
from flowgraph.runtime.options import Options

if TYPE_CHECKING:
    from mcp.server import Server


class Offered(Protocol):
    """A flow, an agent or a pattern."""

    def as_tool(self) -> FlowTool: ...


def serve_mcp(flow: Offered | Callable[[], Offered], port: int | None = None, **options: Any) -> None:
    """Offer a flow as one tool, over stdio until the client hangs up, or at http://127.0.0.1:`port`/mcp.

    Each call is a run of its own with `options`. Give a function that builds the flow if building it may print.
    """
    require_extra("mcp", "mcp", "Serving a flow over MCP")
    if Options.of(options).run_id:
        raise ValueError("Each call is a run of its own, so a served flow takes no run_id.")

    def build() -> Server[Any]:
        return _server(flow if hasattr(flow, "as_tool") else flow(), options)

    if port is None:
        with _private_stdout() as protocol:
            asyncio.run(_over_stdio(build(), protocol))
    else:
        import uvicorn

        uvicorn.run(build().streamable_http_app(), host="127.0.0.1", port=port, log_level="warning")


def _server(flow: Any, options: dict[str, Any]) -> Server[Any]:
    from mcp import MCPError, types
    from mcp.server import Server

    [(name, tool)] = by_wire_name([flow.as_tool()]).items()
    program = flow.as_tool().program

    async def list_tools(_: Any, __: Any) -> types.ListToolsResult:
        offered = types.Tool(name=name, description=tool.description, input_schema=tool.parameters)
        return types.ListToolsResult(tools=[offered])

    async def answer(arguments: dict[str, Any]) -> str:
        try:
            result = await program.run(tool.check(arguments)["request"], Options.of(options))
            result.raise_for_status()
        except RunError as error:
            # The reader is a model, so the exception's text goes to the server's log alone.
            print(error, file=sys.stderr)
            where = f" at the step '{error.step}'" if error.step else ""
            raise ToolError(f"The run failed{where} with {type(error.cause or error).__name__}.") from None
        if result.status != "completed":
            raise ToolError(f"The run {result.run_id} is {result.status}, and has no output.")
        return str(result)

    async def call_tool(_: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name != name:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool '{call.name}'. The tool is '{name}'.")
        try:
            text, failed = await answer(call.arguments or {}), False
        except ToolError as error:
            text, failed = str(error), True
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=failed)

    return Server(name, on_list_tools=list_tools, on_call_tool=call_tool)


async def _over_stdio(server: Server[Any], protocol: TextIO) -> None:
    import anyio
    from mcp.server.stdio import stdio_server

    async with stdio_server(stdout=anyio.wrap_file(protocol)) as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


@contextmanager
def _private_stdout() -> Iterator[TextIO]:
    """The real standard output. Meanwhile all else that is written there, by child processes too, goes to stderr."""
    with open(os.dup(1), "w", encoding="utf-8", newline="\n") as protocol:
        os.dup2(2, 1)
        try:
            sys.stdout.flush()
            with redirect_stdout(sys.stderr):
                yield protocol
        finally:
            os.dup2(protocol.fileno(), 1)
