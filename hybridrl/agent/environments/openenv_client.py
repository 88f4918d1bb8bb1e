"""A session with an OpenEnv server, over its WebSocket protocol. Its own client would bring its pins with it."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp

from hybridrl.agent.environments.base import LOOP_ARGS
from hybridrl.agent.environments.servers import NO_TIMEOUT, URL, Servers
from hybridrl.errors import ConfigError, HybridRLError
from hybridrl.runtime import redaction

KEY = f"{LOOP_ARGS}.openenv"
SERVERS = Servers("openenv", KEY)
_LONGEST_PAUSE = 1.0


class Refused(HybridRLError):
    def __init__(self, error: dict[str, Any]) -> None:
        details = "".join(f" {'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.get("errors") or ())
        super().__init__(details.strip() or str(error.get("message")))
        self.code = error.get("code")


class Session:
    """One instance of the environment, which lives as long as the connection."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, action_schema: dict[str, Any]) -> None:
        self._socket, self._turn = socket, asyncio.Lock()
        self.action_schema = action_schema
        self.latest: dict[str, Any] = {}  # With `observation`, `reward` and `done`.

    def require_open(self) -> None:
        if self._socket.closed:
            raise aiohttp.ServerDisconnectedError

    async def ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        # Answers carry no id, so one that is no longer awaited must still be read.
        return await asyncio.shield(self._exchange(kind, data))

    async def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        async with self._turn:
            with contextlib.suppress(ConnectionError):  # A full server says so, and closes, at once.
                await self._socket.send_json({"type": kind, "data": data})
            message = await self._socket.receive()
        if message.type != aiohttp.WSMsgType.TEXT:
            await self._socket.close()
            raise aiohttp.ServerDisconnectedError
        if (answer := message.json())["type"] == "error":
            raise Refused(answer["data"])
        return dict(answer["data"])


@contextlib.asynccontextmanager
async def connect(env: str, python: str | None) -> AsyncIterator[tuple[aiohttp.ClientSession, str, dict[str, Any]]]:
    """A client, the server's address, and the schema of an action."""
    async with contextlib.AsyncExitStack() as stack:
        if "://" in env:
            url, http = env.rstrip("/"), await stack.enter_async_context(aiohttp.ClientSession(timeout=NO_TIMEOUT))
        else:
            server = await asyncio.to_thread(SERVERS.get, python, *_uvicorn(env))
            url, http = URL, await stack.enter_async_context(server.client(f"{KEY}.env"))
        try:
            async with http.get(f"{url}/schema", raise_for_status=True) as response:
                schema = (await response.json())["action"]
        except (aiohttp.ClientError, KeyError) as error:
            if "://" not in env:
                raise
            raise HybridRLError(redaction.hide(f"{KEY}.env: no OpenEnv server answers at {url} ({error}).")) from None
        yield http, url, schema


@contextlib.asynccontextmanager
async def open_session(env: str, python: str | None, options: dict[str, Any]) -> AsyncIterator[Session]:
    """It has been reset with `options`. It waits while the server has no room."""
    async with connect(env, python) as (http, url, schema):
        pause = 0.02
        while True:
            async with http.ws_connect(f"{url}/ws", max_msg_size=0) as socket:
                session = Session(socket, schema)
                try:
                    session.latest = await session.ask("reset", options)
                except Refused as error:
                    if error.code != "CAPACITY_REACHED":
                        raise
                else:
                    yield session
                    return
            await asyncio.sleep((pause := min(2 * pause, _LONGEST_PAUSE)) * random.SystemRandom().random())


def _uvicorn(env: str) -> list[str]:
    """`env` is a folder as `openenv init` makes it, `file.py:app` or `module:app`."""
    source, _, app = env.rpartition(":")
    if (folder := Path(env).expanduser()).is_dir() and (folder / "server/app.py").is_file():
        target = "server.app:app"
    elif source.endswith(".py") and (file := Path(source).expanduser()).is_file():
        folder, target = file.parent, f"{file.stem}:{app}"
    elif source and not source.endswith(".py"):
        folder, target = Path(), env
    else:
        raise ConfigError(f"{KEY}.env: {env} is no URL, folder with server/app.py, existing file.py:app or module:app.")
    # A step may keep the server's event loop from answering pings.
    options = ["--fd", "{fd}", "--log-level=warning", "--ws-ping-timeout=86400", f"--app-dir={folder.absolute()}"]
    return ["-m", "uvicorn", target, *options]
