"""Environments that are served by another Python, whose packages need not agree with ours."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import aiohttp

from hybridrl.errors import ConfigError, HybridRLError, install_command
from hybridrl.runtime.processes import ChildProcess

URL = "http://localhost"  # Of each, through its own socket.
NO_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30)  # An episode has a limit of its own.
_GRACE_SECONDS = 10  # To remove its containers and end its sessions.
_LOG_CHARACTERS = 2000
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "UV_PYTHON_DOWNLOADS": "never",
}


class Server:
    """It listens on a Unix socket that only this user can reach. `{fd}` in its arguments is that socket."""

    def __init__(self, python: str, arguments: Sequence[str]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="hybridrl-env-"))
        self._socket, self._log = str(folder / "socket"), folder / "log"
        # Its environment's programs come first, as if that were active.
        env = _QUIET | os.environ | {"PATH": os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])}
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("wb") as log:
            listener.bind(self._socket)
            listener.listen(1024)  # So requests wait while it starts, and fail if it exits.
            command = [python, *(str(listener.fileno()) if word == "{fd}" else word for word in arguments)]
            self._child = ChildProcess(
                command, str(folder), _GRACE_SECONDS, env=env, pass_fds=[listener.fileno()], stdout=log, stderr=log
            )

    @property
    def alive(self) -> bool:
        return self._child.exit_code() is None

    @contextlib.asynccontextmanager
    async def client(self, key: str) -> AsyncIterator[aiohttp.ClientSession]:
        try:
            async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(self._socket), timeout=NO_TIMEOUT) as http:
                yield http
        except aiohttp.ClientError as error:
            log = self._log.read_text(errors="replace")[-_LOG_CHARACTERS:] if self._log.exists() else ""
            raise HybridRLError(f"{key}: the environment's server failed ({error}). Its log ends:\n{log}") from None

    def close(self) -> None:
        if self.alive:
            os.kill(self._child.pid, signal.SIGTERM)
        self._child.close(_GRACE_SECONDS)


class Servers:
    """Those of one package in this process. Each starts when it is first asked for, and again if it has died."""

    def __init__(self, package: str, key: str) -> None:
        self._package, self._key, self._lock = package, key, threading.Lock()
        self._running: dict[tuple[str | None, ...], Server] = {}

    def get(self, python: str | None, *arguments: str) -> Server:
        with self._lock:
            if (server := self._running.get((python, *arguments))) and server.alive:
                return server
            if server:
                server.close()
            server = self._running[python, *arguments] = Server(self._interpreter(python), arguments)
            return server

    def _interpreter(self, python: str | None) -> str:
        if not (found := shutil.which(os.path.expanduser(python or sys.executable))):
            raise ConfigError(f"{self._key}.python: there is no program {python}.")
        probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({self._package!r}))"
        if subprocess.run([found, "-c", probe]).returncode:
            raise ConfigError(
                f"{found} has no {self._package}. Name a Python that has it in {self._key}.python; or, if its versions "
                f"of mcp and openai suit you, run: {install_command(self._package)}"
            )
        return os.path.abspath(found)

    def close(self) -> None:
        with self._lock:
            while self._running:
                self._running.popitem()[1].close()
