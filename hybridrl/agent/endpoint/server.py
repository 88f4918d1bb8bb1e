"""The endpoint's server. A key decides whose model answers, and so which episode a call belongs to."""

import asyncio
import functools
import hashlib
import json
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable

import jinja2
from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import ValidationError

from hybridrl.agent.endpoint.anthropic_messages import MessagesRequest
from hybridrl.agent.endpoint.chat_completions import ChatRequest
from hybridrl.agent.endpoint.conversation import Conversation
from hybridrl.agent.endpoint.question import MODEL, UNTRAINED, Json, Question, Request
from hybridrl.agent.endpoint.responses import ResponsesRequest
from hybridrl.agent.episode import EpisodeOver
from hybridrl.errors import ConfigError
from hybridrl.reward.chat_client import Access

_STREAM_SECONDS = 0.02  # Tokens that come within this time go out together.

# The client hears of its own malformed request. aiohttp would also log a traceback.
_SERVER_LOG = logging.Logger(__name__, logging.CRITICAL)

Host = Callable[[], Conversation]
"""The conversation that a request with a certain key belongs to."""
Handler = Callable[[web.Request, Request, Conversation, Question], Awaitable[web.StreamResponse]]


class Endpoint:
    def __init__(self, host: str, max_request_mb: float) -> None:
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        reachable = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{reachable}:{self._socket.getsockname()[1]}/v1"
        self._hosts: dict[bytes, Host] = {}  # By a key's hash, so that the time of a look-up tells nothing.
        app = web.Application(client_max_size=int(max_request_mb * 2**20))
        routes: dict[str, tuple[type[Request], Handler]] = {
            "/v1/chat/completions": (ChatRequest, _answer),
            "/v1/responses": (ResponsesRequest, _answer),
        }
        for prefix in ("/v1", "/v1/v1"):  # Anthropic's clients add a /v1 of their own to the address.
            routes[f"{prefix}/messages"] = MessagesRequest, _answer
            routes[f"{prefix}/messages/count_tokens"] = MessagesRequest, _count
        app.add_routes([web.post(path, functools.partial(self._serve, *route)) for path, route in routes.items()])
        app.add_routes([web.get("/v1/models", self._models)])
        self._runner = web.AppRunner(
            app, access_log=None, logger=_SERVER_LOG, shutdown_timeout=0.1, handler_cancellation=True
        )

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=4096).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    def admit(self, host: Host) -> Access:
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._hosts[_hash(key)] = host
        return Access(self.url, key, MODEL)

    def revoke(self, access: Access) -> None:
        self._hosts.pop(_hash(access.api_key), None)

    def _host_for(self, request: web.Request) -> Host | None:
        keys = request.headers.get("Authorization", "").removeprefix("Bearer "), request.headers.get("x-api-key", "")
        return next(filter(None, (self._hosts.get(_hash(key)) for key in keys)), None)

    async def _models(self, request: web.Request) -> web.Response:
        if not self._host_for(request):
            return _unknown_key(Request)
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "hybridrl"} for name in (MODEL, UNTRAINED)]
        return web.json_response({"object": "list", "data": models})

    async def _serve(self, api: type[Request], handle: Handler, http: web.Request) -> web.StreamResponse:
        if not (host := self._host_for(http)):
            return _unknown_key(api)
        try:
            request = api.model_validate_json(await http.read())
            conversation = host()
            return await handle(http, request, conversation, request.question(conversation.stored))
        except Exception as error:
            status, code, message = _explained(error)
            return web.json_response(api.error(status, code, message), status=status)


async def _count(_: web.Request, __: Request, conversation: Conversation, question: Question) -> web.StreamResponse:
    return web.json_response({"input_tokens": conversation.policy.count_tokens(question.messages, question.tools)})


async def _answer(
    http: web.Request, request: Request, conversation: Conversation, question: Question
) -> web.StreamResponse:
    writer, token_text = request.writer(question, conversation.stored), conversation.policy.token_text
    repeated = http.headers.get("x-stainless-retry-count", "0") != "0"  # From the SDKs of OpenAI and Anthropic.
    if not request.stream:
        return web.json_response(writer.finish(await conversation.ask(question, repeated, None), token_text))
    stream, opening = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), len(writer.events)

    async def send(events: list[Json]) -> None:
        lines = (
            f"event: {event.get('type', 'error')}\n" * request.named_events + f"data: {json.dumps(event)}\n\n"
            for event in events
        )
        text, events[:] = "".join(lines), []
        await stream.prepare(http)
        await stream.write(text.encode())

    asking = asyncio.ensure_future(conversation.ask(question, repeated, writer.show))
    try:
        while not (await asyncio.wait([asking], timeout=_STREAM_SECONDS))[0]:
            if len(writer.events) > (0 if stream.prepared else opening):  # Until then, an error can have its status.
                await send(writer.events)
        if stream.prepared and (error := asking.exception()):
            await send([request.error(*_explained(error))])
            return stream
        writer.finish(asking.result(), token_text)
        await send(writer.events)
        if not request.named_events:
            await stream.write(b"data: [DONE]\n\n")
        return stream
    finally:
        asking.cancel()


def _explained(error: BaseException) -> tuple[int, str, str]:
    """A status, a code and a message."""
    if isinstance(error, web.RequestPayloadError | HttpProcessingError):
        return 400, "invalid_request", "The body is corrupt: it does not match its Content-Encoding."
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return 413, "request_too_large", "The request is larger than rollout.agent.max_request_mb."
    if isinstance(error, ValidationError):
        first = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
        return 400, "invalid_request", f"{'.'.join(map(str, first['loc'])) or 'The body'}: {first['msg']}."
    if isinstance(error, EpisodeOver):
        return 400, "context_length_exceeded", str(error)
    if isinstance(error, KeyError):
        return 400, "invalid_request", f"The request cannot be used: {error} is missing."
    if isinstance(error, ValueError | LookupError | TypeError | AttributeError | ConfigError | jinja2.TemplateError):
        return 400, "invalid_request", f"The request cannot be used: {error}"
    return 500, "server_error", str(error)


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _unknown_key(api: type[Request]) -> web.Response:
    return web.json_response(
        api.error(401, "invalid_api_key", "The key is unknown, or its episode has ended."), status=401
    )
