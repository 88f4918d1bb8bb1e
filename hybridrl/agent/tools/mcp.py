"""The tools of an MCP server, through the official client."""

import asyncio
import base64
import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from hybridrl.agent.tools.base import BaseTool, ToolResponse, tool_schema
from hybridrl.errors import ConfigError, import_extra
from hybridrl.runtime.threads import LoopThread

_KEYS = {"command", "args", "env", "url", "tools"}


class McpServer:
    """One connection, on a thread of its own. It is made again, and a local server restarted, if it breaks."""

    def __init__(self, entry: Any, folder: Path, timeout: float, where: str) -> None:
        self._mcp = import_extra("mcp", "mcp")
        if not isinstance(entry, dict) or entry.keys() - _KEYS or ("command" in entry) == ("url" in entry):
            raise ConfigError(f"{where}: mcp takes a url, or a command with args and env; `tools` picks some by name.")
        self._target = entry.get("url") or self._mcp.StdioServerParameters(
            command=sys.executable if entry["command"] == "python" else entry["command"],
            args=list(map(str, entry.get("args") or ())),
            env={name: str(value) for name, value in (entry.get("env") or {}).items()},
            cwd=folder,
        )
        self._thread = LoopThread("mcp")
        self._connection: Any = None
        self._holding: Future[None] | None = None
        try:
            listed = self._thread.submit(asyncio.wait_for(self._list(), max(60, timeout))).result()
        except Exception as error:
            self.close()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise ConfigError(f"{where}: the MCP server does not answer ({error or type(error).__name__}).") from None
        self._tools = [tool for tool in listed if tool.name in entry.get("tools", [tool.name])]
        if missing := set(entry.get("tools", ())) - {tool.name for tool in listed}:
            self.close()
            raise ConfigError(f"{where}: the MCP server has no tool {min(missing)}, but {[t.name for t in listed]}.")

    async def _client(self) -> Any:
        if self._holding is None or self._holding.done():
            connected = self._connection = asyncio.get_running_loop().create_future()

            async def hold() -> None:  # The client must be entered and left by one task.
                try:
                    async with self._mcp.Client(self._target) as client:
                        connected.set_result(client)
                        await asyncio.Event().wait()
                except Exception as error:
                    if not connected.done():
                        connected.set_exception(error)

            self._holding = self._thread.submit(hold())
        return await asyncio.shield(self._connection)

    async def _list(self) -> list[Any]:
        client = await self._client()
        tools = list((page := await client.list_tools()).tools)
        while page.next_cursor:
            tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
        return tools

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        client, holding = await self._client(), self._holding
        try:
            return await client.call_tool(name, arguments)
        except self._mcp.MCPError as error:
            if holding and error.code == self._mcp.types.CONNECTION_CLOSED:
                holding.cancel()
            raise

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResponse:
        result = await asyncio.wrap_future(self._thread.submit(self._call(name, arguments)))
        images = [base64.b64decode(part.data) for part in result.content if part.type == "image"]
        text = "\n".join(
            getattr(part, "text", f"({part.type} left out)") for part in result.content if part.type != "image"
        )
        if result.is_error:
            raise RuntimeError(text)
        return ToolResponse(text=text, image=images)

    def makers(self) -> list[Callable[[], BaseTool]]:
        return [functools.partial(McpTool, self, tool) for tool in self._tools]

    def close(self) -> None:
        self._thread.close(wait=False)


class McpTool(BaseTool):
    def __init__(self, server: McpServer, tool: Any) -> None:
        super().__init__({}, tool_schema(tool.name, tool.description or "", tool.input_schema))
        self._server = server

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        return await self._server.call(self.name, parameters), 0.0, {}
