"""One connection to an MCP server, shared by all the steps that use it."""

from __future__ import annotations

import asyncio
import contextvars
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from flowgraph.agents.tools import ToolError
from flowgraph.common.errors import StepError, describe
from flowgraph.common.secrets import secrets_in, without_secrets
from flowgraph.runtime.executors import on_thread

if TYPE_CHECKING:
    from mcp import Client, types

_SHORTEST_SECRET = 8  # masking "1" or "true" would garble every message


class MCPServerError(StepError):
    """An MCP server cannot be reached, or broke off."""


@dataclass(frozen=True, repr=False)
class Address:
    """Servers with equal addresses share a connection. Keys hide in any part of one, so only `label` is shown."""

    command: tuple[str, ...]
    url: str | None
    env: tuple[tuple[str, str], ...]
    cwd: str | None
    headers: tuple[tuple[str, str], ...]
    timeout: float

    @property
    def label(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2] if self.url else Path(self.command[0]).name

    @property
    def secrets(self) -> list[str]:
        url = urlsplit(self.url or "")
        tokens = [value.rpartition(" ")[2] for _, value in self.headers]  # what follows "Bearer"
        hidden = [url.password or "", *tokens, *(value for _, value in parse_qsl(url.query))]
        return [*secrets_in(dict(self.env)), *(value for value in hidden if len(value) >= _SHORTEST_SECRET)]

    def without_secrets(self, text: str) -> str:
        return without_secrets(text.replace(self.url, self.label) if self.url else text, self.secrets)


@dataclass
class _Session:
    client: Client
    tools: list[types.Tool]
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Connection:
    """Connects when first used, and again after the server has gone, so that one crash costs no later item.

    The SDK's cancel scopes must be left by the task that entered them, so each session lives in a task of its own.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._opening: asyncio.Future[_Session | str] | None = None  # the session, or why there is none
        self._keepers: set[asyncio.Task[None]] = set()
        self._closing = False
        self._last_status = ""

    async def tools(self) -> list[types.Tool]:
        return (await self._session()).tools

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        from mcp import MCPError, types

        session = await self._session()
        try:
            return await session.client.call_tool(name, arguments)
        except MCPError as error:
            cause = self.address.without_secrets(str(error))
            if error.code == types.INVALID_PARAMS:
                raise ToolError(cause) from None
            if error.code == types.CONNECTION_CLOSED:
                session.over.set()
        # The call is not sent again: it may have had its effect.
        raise MCPServerError(f"The MCP server '{self.address.label}' gave no result for '{name}': {cause}")

    async def aclose(self) -> None:
        self._closing = True
        if self._opening and self._opening.done():
            if isinstance(session := self._opening.result(), _Session):
                session.over.set()
        else:
            for keeper in self._keepers:
                keeper.cancel()
        if self._keepers:
            await asyncio.wait(self._keepers)

    async def _session(self) -> _Session:
        if self._closing:
            raise MCPServerError(f"The run that used the MCP server '{self.address.label}' has ended.")
        if self._opening is None or (self._opening.done() and _is_over(self._opening.result())):
            self._opening = asyncio.get_running_loop().create_future()
            # In an empty context, because the session belongs to no one step.
            keeper = asyncio.create_task(self._keep(self._opening), context=contextvars.Context())
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.discard)
        session = await asyncio.shield(self._opening)
        if isinstance(session, str):
            raise MCPServerError(f"Cannot connect to the MCP server '{self.address.label}': {session}")
        return session

    async def _keep(self, opening: asyncio.Future[_Session | str]) -> None:
        cause, self._last_status = "the run has ended", ""
        try:
            await on_thread(import_module, "mcp")  # it takes long enough to hold up other steps
            async with asyncio.timeout(self.address.timeout) as limit, AsyncExitStack() as stack:
                client = await self._connect(stack)
                session = _Session(client, await _all_tools(client))
                limit.reschedule(None)
                opening.set_result(session)
                try:
                    await session.over.wait()
                finally:
                    session.over.set()
        except TimeoutError:
            cause = f"no answer within {self.address.timeout:g} s"
        except Exception as error:  # once connected, the calls in flight report it
            cause = self.address.without_secrets(describe(_first_of(error))) + self._last_status
        finally:
            if not opening.done():
                opening.set_result(cause)

    async def _connect(self, stack: AsyncExitStack) -> Client:
        import httpx2
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        address = self.address
        if address.url:
            http = httpx2.AsyncClient(
                headers=address.headers,
                timeout=httpx2.Timeout(address.timeout, read=None),
                event_hooks={"response": [self._note_status]},
            )
            transport = streamable_http_client(address.url, http_client=await stack.enter_async_context(http))
        else:
            program, *args = address.command
            started = StdioServerParameters(command=program, args=args, env=dict(address.env), cwd=address.cwd)
            transport = stdio_client(started, sys.__stderr__ or sys.stderr)  # a notebook's has no file to inherit
        return await stack.enter_async_context(Client(transport, read_timeout_seconds=address.timeout))

    async def _note_status(self, response: Any) -> None:
        """The SDK's error leaves it out, and it is what tells a wrong key from a wrong path."""
        self._last_status = f" (HTTP {response.status_code})" if response.status_code >= 300 else ""


def _is_over(session: _Session | str) -> bool:
    return isinstance(session, str) or session.over.is_set()


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _all_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools
