"""An MCP server's tools as an agent's tools."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from flowgraph.agents.tools import Tool, ToolError, ToolSource
from flowgraph.common.extras import require_extra
from flowgraph.durable.work import Work
from flowgraph.integrations.mcp.connection import Address, Connection, MCPServerError
from flowgraph.runtime.executors import Pretender
from flowgraph.runtime.options import check_number
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job
from flowgraph.steps.approval import require_store
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.values.digests import digest
from flowgraph.values.text import to_json

if TYPE_CHECKING:
    from mcp import types


class MCPServer(ToolSource):
    """A server that `command` starts, or that answers at `url`. It is connected to when an agent first needs it.

    `only` and `approval` take the server's own names for its tools, and `prefix` goes before the names that the model
    sees. `pure` says that none of the tools changes anything. `timeout` is in seconds, to connect and for each call.
    """

    def __init__(
        self,
        command: str | Sequence[str | os.PathLike[str]] | None = None,
        *,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Sequence[str] | None = None,
        prefix: str = "",
        approval: bool | Sequence[str] = False,
        pure: bool = False,
        timeout: float = 120.0,
    ) -> None:
        words = tuple(shlex.split(command) if isinstance(command, str) else map(str, command or ()))
        if bool(words) == bool(url):
            raise ValueError("An MCP server has either a command or a url.")
        if words and words[0].startswith(("http://", "https://")):
            raise ValueError("An MCP server's address is given as url=..., not as its command.")
        if url and not (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname):
            raise ValueError("An MCP server's url starts with http:// or https:// and a host.")
        if (env or cwd) if url else headers:
            raise ValueError("env and cwd go with an MCP server's command, and headers with its url.")
        check_number("timeout", timeout, float, 0.001)
        self._address = Address(words, url, _pairs(env), os.fspath(cwd) if cwd else None, _pairs(headers), timeout)
        self._only = None if only is None else _names("only", only)
        self._approval = approval if isinstance(approval, bool) else _names("approval", approval)
        self._prefix = prefix
        self.pure = pure and not approval

    def __repr__(self) -> str:
        return f"MCPServer({self._address.label!r})"

    @property
    def definition(self) -> str:
        return digest(self._only, self._prefix).hex()  # not the address, which changes with each new key

    def prepare(self, run: Run) -> None:
        if isinstance(run.executor, Pretender):
            return
        require_extra("mcp", "mcp", "An MCP server")
        if self._approval:
            require_store(run)
        address = self._address
        run.redaction.keys.update(address.secrets)
        if address.command:
            program = address.command[0]
            program = str(Path(address.cwd or "", program).absolute()) if os.sep in program else program
            if not shutil.which(program, path=dict(address.env).get("PATH")):
                raise MCPServerError(f"The MCP server's program '{address.label}' was not found.")

    async def tools(self, job: Job) -> list[Tool]:
        if isinstance(job.run.executor, Pretender):
            return []
        connection = job.run.connections.get(self._address, lambda: Connection(self._address))
        offered = {tool.name: tool for tool in await job.wait(connection.tools(), queued=True)}
        guarded = self._approval if isinstance(self._approval, list) else list(offered) * self._approval
        for name in (*(self._only or ()), *guarded):  # a typo in `approval` would leave the real tool unguarded
            if name not in offered:
                near = nearest(name, offered)
                hint = did_you_mean(near, f"It has: {', '.join(offered) or 'none'}.")
                raise MCPServerError(f"The MCP server '{self._address.label}' has no tool '{name}'.{hint}")
        # Sorted, since the list is part of a cached reply's key and a server may give it in any order.
        return [
            _ServerTool(connection, offered[name], self._prefix, name in guarded, self.pure)
            for name in sorted(offered if self._only is None else set(self._only))
        ]


class _ServerTool(Tool):
    def __init__(self, connection: Connection, offered: types.Tool, prefix: str, guarded: bool, pure: bool) -> None:
        self.pure = pure
        self._connection = connection
        self._own_name = offered.name
        self._guarded = guarded
        self.name = prefix + offered.name
        self.description = offered.description or ""
        self.parameters = {"properties": {}} | offered.input_schema  # OpenAI refuses an object without the key

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        return self._guarded

    async def call(self, job: Job, arguments: dict[str, Any], use: Work[Any]) -> str:
        result = await self._connection.call(self._own_name, arguments)
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = to_json(result.structured_content)
        if result.is_error:
            raise ToolError(self._connection.address.without_secrets(text) or "The tool failed.")
        return text


def _text_of(block: types.ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[link: {block.uri}]"
    if block.type == "resource":
        return getattr(block.resource, "text", f"[binary resource left out: {block.resource.uri}]")
    return f"[{block.type} left out]"


def _pairs(mapping: Mapping[str, str] | None) -> tuple[tuple[str, str], ...]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise ValueError("An MCP server's env and headers map names to text.")
    if unset := [name for name, value in (mapping or {}).items() if value is None]:
        raise ValueError(f"'{unset[0]}' has no value for the MCP server.")
    return tuple(sorted((name, str(value)) for name, value in (mapping or {}).items()))


def _names(setting: str, names: Sequence[str]) -> list[str]:
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{setting} is a list of the MCP server's tool names, not {names!r}.")
    return sorted(names)
