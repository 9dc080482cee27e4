"""An MCP server written with the official SDK: `python mcp_shop.py LOG [PORT]`. It logs its start and its effects."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop", log_level="CRITICAL")


def log(line):
    with Path(sys.argv[1]).open("a") as file:
        print(line, file=file)


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def order(thing: str) -> str:
    if thing == "unicorn":
        raise ToolError("out of stock")
    log(f"ordered {thing}")
    return f"{thing} is on its way"


@server.tool()
def variable(name: str) -> str:
    return "set" if name in os.environ else "unset"


@server.tool()
def photo() -> Image:
    return Image(data=b"not really", format="png")


@server.tool()
async def hang() -> str:
    log("hanging")
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    os._exit(1)


def with_key(app):
    async def guarded(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer the-right-key") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})
        else:
            await app(scope, receive, send)

    return guarded


if __name__ == "__main__":
    log(f"started {os.getpid()}")
    if len(sys.argv) > 2:
        import uvicorn

        uvicorn.run(with_key(server.streamable_http_app()), host="127.0.0.1", port=int(sys.argv[2]), log_level="error")
    else:
        server.run()
