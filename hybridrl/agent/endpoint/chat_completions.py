"""OpenAI's Chat Completions API."""

import secrets
import time
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import Field

from hybridrl.agent.endpoint.question import (
    Items,
    Json,
    Question,
    Request,
    Stop,
    Stops,
    Writer,
    arguments_text,
    image_at,
    log_probs,
    message,
    valid_calls,
)
from hybridrl.agent.policy import Reply
from hybridrl.agent.replies.reading import ToolCall
from hybridrl.agent.template import IMAGES
from hybridrl.data.messages import REASONING, Message


class ChatRequest(Request):
    messages: Items
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Stop | Stops | None = None
    n: int | None = Field(None, ge=1, le=64)
    stream_options: Json | None = None
    seed: int | None = None
    logprobs: bool | None = None
    top_logprobs: Literal[0] | None = None
    named_events: ClassVar[bool] = False

    def question(self, stored: dict[str, list[Json]]) -> Question:
        return self._asking(
            list(map(_message, self.messages)),
            None if self.tool_choice == "none" else self.tools,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stops=list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or [])),
            n=self.n or 1,
            seed=self.seed,
        )

    def writer(self, question: Question, stored: dict[str, list[Json]]) -> Writer:
        return _Writer(question, self)


def _message(given: Json) -> Message:
    rest = {key: value for key, value in given.items() if key != IMAGES}  # There a text would be a file's name.
    rest |= {"role": "system"} if given.get("role") == "developer" else {}
    parts = given["content"] if isinstance(given.get("content"), list) else []
    pictures = [part for part in parts if isinstance(part, dict) and part.get("type") == "image_url"]
    if not pictures:
        return rest
    urls = (url if isinstance(url := part["image_url"], str) else url["url"] for part in pictures)
    return rest | message(rest["role"], map(image_at, urls)) | {"content": [p for p in parts if p not in pictures]}


class _Writer(Writer):
    def __init__(self, question: Question, request: ChatRequest) -> None:
        super().__init__(question)
        self._request = request
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model}
        self._messages: list[Json] = [{"role": "assistant", "content": ""} for _ in range(question.n)]
        for index, empty in enumerate(self._messages):
            self._send(index, dict(empty))

    def _send(self, index: int, delta: Json, **more: Any) -> None:
        choice = {"index": index, "delta": delta, "finish_reason": None} | more
        self.events.append(self._head | {"object": "chat.completion.chunk", "choices": [choice]})

    def _text(self, index: int, kind: str, delta: str) -> None:
        key, own = REASONING if kind == "reasoning" else "content", self._messages[index]
        own[key] = own.get(key, "") + delta
        self._send(index, {key: delta})

    def _call(self, index: int, call_id: str, call: ToolCall) -> None:
        entry = {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}
        own = self._messages[index]
        self._send(index, {"tool_calls": [{"index": len(own.setdefault("tool_calls", []))} | entry]})
        own |= {"content": own["content"] or None, "tool_calls": [*own["tool_calls"], entry]}

    def _close(self, replies: list[Reply], token_text: Callable[[int], str]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            cut = reply.result.finish_reason == "length"
            end: Json = {"finish_reason": "length" if cut else "tool_calls" if valid_calls(reply) else "stop"}
            end |= {"logprobs": {"content": log_probs(reply, token_text)}} if self._request.logprobs else {}
            self._send(index, {}, **end)
            choices.append({"index": index, "message": self._messages[index]} | end)
        given, sampled = replies[0].prompt_length, sum(len(reply.result.token_ids) for reply in replies)
        usage = {"prompt_tokens": given, "completion_tokens": sampled, "total_tokens": given + sampled}
        if (self._request.stream_options or {}).get("include_usage"):
            self.events.append(self._head | {"object": "chat.completion.chunk", "choices": [], "usage": usage})
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage}
