"""Anthropic's Messages API."""

import base64
import secrets
from collections.abc import Callable, Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from hybridrl.agent.endpoint.question import (
    Items,
    Json,
    Question,
    Request,
    Stops,
    Writer,
    arguments_text,
    function,
    message,
    valid_calls,
    with_one_system_message,
)
from hybridrl.agent.policy import Reply
from hybridrl.agent.replies.reading import ToolCall
from hybridrl.data.messages import REASONING, Message, tool_call

_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 413: "request_too_large"}
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search")  # Anthropic's servers would run these tools.
# Claude Code puts this among its instructions, with a checksum that would make every request a new history.
_BILLING = "x-anthropic-billing-header"
_NO_THREADS = "threads are not kept, so send the whole history."


class _ToolChoice(BaseModel):
    type: Literal["auto", "none"]


class _OutputConfig(BaseModel):
    format: None = None


class MessagesRequest(Request):
    messages: Items
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops | None = None
    thread: Json | None = None

    def question(self, stored: dict[str, list[Json]]) -> Question:
        if self.thread:
            raise ValueError(_NO_THREADS)
        texts = [block["text"] for block in _blocks(self.system) if not block["text"].startswith(_BILLING)]
        messages = [message("system", texts, "\n\n"), *(m for given in self.messages for m in _messages(given))]
        offered = [] if self.tool_choice and self.tool_choice.type == "none" else self.tools or []
        tools = [_tool(tool) for tool in offered if not str(tool.get("type")).startswith(_HOSTED)]
        stops = list(filter(None, self.stop_sequences or []))
        return self._asking(with_one_system_message(messages), tools, max_tokens=self.max_tokens, stops=stops)

    def writer(self, question: Question, stored: dict[str, list[Json]]) -> Writer:
        return _Writer(question, self.model)

    @staticmethod
    def error(status: int, code: str, message: str) -> Json:
        # At this code, the SDK's tool runner goes over to sending whole histories.
        more = {"details": {"error_code": "thread_unsupported_request"}} if message.endswith(_NO_THREADS) else {}
        return {"type": "error", "error": {"type": _ERRORS.get(status, "api_error"), "message": message} | more}


def _tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise ValueError(f"the tool {tool.get('name')} needs an input_schema, since the policy does not know it.")
    return function(tool["name"], tool.get("description"), tool["input_schema"])


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def _part(block: Json) -> str | bytes:
    if block["type"] == "text":
        return str(block["text"])
    if block["type"] in ("image", "document") and block["source"]["type"] == "text":
        return str(block["source"]["data"])
    if block["type"] == "image" and block["source"]["type"] == "base64":
        return base64.b64decode(block["source"]["data"])
    raise ValueError(f"a block of the type {block['type']} must be text, or an image as base64 data.")


def _messages(given: Json) -> Iterator[Message]:
    blocks = _blocks(given["content"])

    def of(kind: str) -> list[Json]:
        return [block for block in blocks if block["type"] == kind]

    if given["role"] == "assistant":
        calls = [{"id": block["id"]} | tool_call(block["name"], block["input"]) for block in of("tool_use")]
        reasoning = "".join(block["thinking"] for block in of("thinking"))
        yield message("assistant", map(_part, of("text")), "") | {REASONING: reasoning, "tool_calls": calls}
        return
    for block in of("tool_result"):
        yield message("tool", map(_part, _blocks(block.get("content")))) | {"tool_call_id": block["tool_use_id"]}
    if rest := [block for block in blocks if block["type"] != "tool_result"]:
        yield message(given["role"], map(_part, rest))


class _Writer(Writer):
    def __init__(self, question: Question, model: str) -> None:
        super().__init__(question)
        self._content: list[Json] = []
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        self._send("message_start", message=self._head | empty | {"usage": {"input_tokens": 0, "output_tokens": 0}})

    def _send(self, kind: str, **fields: Any) -> None:
        self.events.append({"type": kind} | fields)

    def _begin(self, block: Json) -> None:
        self._end()
        self._send("content_block_start", index=len(self._content), content_block=dict(block))
        self._content.append(block)

    def _delta(self, kind: str, **fields: str) -> None:
        self._send("content_block_delta", index=len(self._content) - 1, delta={"type": kind} | fields)

    def _end(self) -> None:
        if self._content:
            if self._content[-1]["type"] == "thinking":  # Clients drop a thought that has no signature.
                self._content[-1]["signature"] = "unsigned"
                self._delta("signature_delta", signature="unsigned")
            self._send("content_block_stop", index=len(self._content) - 1)

    def _text(self, index: int, kind: str, delta: str) -> None:
        key = "thinking" if kind == "reasoning" else "text"
        if not self._content or self._content[-1]["type"] != key:
            self._begin({"type": key, key: ""} | ({"signature": ""} if key == "thinking" else {}))
        self._content[-1][key] += delta
        self._delta(f"{key}_delta", **{key: delta})

    def _call(self, index: int, call_id: str, call: ToolCall) -> None:
        self._begin({"type": "tool_use", "id": call_id, "name": call.name, "input": {}})
        self._content[-1]["input"] = call.arguments
        self._delta("input_json_delta", partial_json=arguments_text(call))

    def _close(self, replies: list[Reply], token_text: Callable[[int], str]) -> Json:
        [reply] = replies
        self._end()
        met = min((stop for stop in self._stops if stop in reply.text), key=reply.text.index, default=None)
        reason = "tool_use" if valid_calls(reply) else "stop_sequence" if met else "end_turn"
        reason = "max_tokens" if reply.result.finish_reason == "length" else reason
        end = {"stop_reason": reason, "stop_sequence": met if reason == "stop_sequence" else None}
        usage = {"input_tokens": reply.prompt_length, "output_tokens": len(reply.result.token_ids)}
        self._send("message_delta", delta=end, usage=usage)
        self._send("message_stop")
        return self._head | {"content": self._content, "usage": usage} | end
