"""Runs in vLLM's HTTP server, whose own check of the key leaves out the routes that replace the weights."""

import os
import secrets
from typing import Any


class RequireKey:
    """ASGI middleware that asks for `VLLM_API_KEY` on every route."""

    def __init__(self, app: Any) -> None:
        self._app, self._expected = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] != "http" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"Set HYBRIDRL_ROLLOUT_API_KEY to this server's key."})
