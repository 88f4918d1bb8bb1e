"""OpenAI's Responses API."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from hybridrl.agent.endpoint.question import (
    Items,
    Json,
    Question,
    Request,
    Writer,
    arguments_text,
    function,
    image_at,
    log_probs,
    message,
    with_one_system_message,
)
from hybridrl.agent.policy import Reply
from hybridrl.agent.replies.reading import ToolCall
from hybridrl.data.messages import REASONING, Message, tool_call

# OpenAI's servers would run these tools.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")
# A custom tool takes free text. Chat templates know only functions.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input."}},
    "required": ["input"],
}
_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}


class _Text(BaseModel):
    format: dict[Literal["type"], Literal["text"]] | None = None


class ResponsesRequest(Request):
    input: str | Items
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: None = None
    background: Literal[False] | None = None
    store: bool | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    text: _Text | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[str] | None = None
    top_logprobs: Literal[0] | None = None

    def items(self, stored: dict[str, list[Json]]) -> list[Json]:
        """The whole conversation, with what the request only refers to."""

        def kept(name: str) -> list[Json]:
            if name not in stored:
                raise ValueError(f"nothing is stored as {name!r} for this key.")
            return stored[name]

        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        own = [kept(item["id"])[0] if item.get("type") == "item_reference" else item for item in given]
        return [*(kept(self.previous_response_id) if self.previous_response_id else ()), *own]

    def offered(self) -> Iterator[Json]:
        for tool in self.tools or [] if self.tool_choice != "none" else []:
            if tool["type"] == "namespace":
                yield from (inner | {"namespace": tool["name"]} for inner in tool["tools"])
            elif tool["type"] in ("function", "custom"):
                yield tool
            elif not tool["type"].startswith(_HOSTED):
                raise ValueError(f"the policy does not know the tool {tool['type']}. Offer it as a function.")

    def question(self, stored: dict[str, list[Json]]) -> Question:
        messages = [{"role": "system", "content": self.instructions or ""}]
        for own, group in itertools.groupby(self.items(stored), _is_assistants):
            items = list(group)
            messages += [_turn(items)] if own else map(_message, items)
        tools = [
            function(
                tool["name"],
                tool.get("description"),
                _FREE_TEXT if tool["type"] == "custom" else tool.get("parameters"),
            )
            for tool in self.offered()
        ]
        if len({tool["function"]["name"] for tool in tools}) < len(tools):
            raise ValueError("two tools have the same name.")
        return self._asking(with_one_system_message(messages), tools, max_tokens=self.max_output_tokens)

    def writer(self, question: Question, stored: dict[str, list[Json]]) -> Writer:
        return _Writer(question, self, stored)


def _is_assistants(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", *_CALLS)


def _parts(content: Any) -> Iterator[str | bytes]:
    for part in [{"text": content}] if isinstance(content, str) else content or ():
        if "text" not in part and not part.get("image_url"):
            raise ValueError(f"a part of the type {part.get('type')} must be text, or an image as base64 data.")
        yield str(part["text"]) if "text" in part else image_at(part["image_url"])


def _message(item: Json) -> Message:
    if item.get("type") in [f"{kind}_output" for kind in _CALLS]:
        return message("tool", _parts(item["output"])) | {"tool_call_id": item["call_id"]}
    if "role" not in item:
        raise ValueError(f"an item of the type {item.get('type')} has no place in a chat.")
    return message(item["role"], _parts(item["content"]))


def _turn(items: list[Json]) -> Message:
    """A reply's reasoning, its text and each of its calls are items of their own."""
    thoughts = [item.get("content") or item.get("summary") for item in items if item.get("type") == "reasoning"]
    calls = [
        {"id": item["call_id"]} | tool_call(item["name"], item.get("arguments", {"input": item.get("input")}))
        for item in items
        if item.get("type") in _CALLS
    ]
    turn = message("assistant", (part for item in items if "role" in item for part in _parts(item["content"])), "")
    return turn | {
        REASONING: "".join(str(part) for thought in thoughts for part in _parts(thought)),
        "tool_calls": calls,
    }


class _Writer(Writer):
    def __init__(self, question: Question, request: ResponsesRequest, stored: dict[str, list[Json]]) -> None:
        super().__init__(question)
        self._request, self._stored, self._numbers = request, stored, itertools.count()
        self._output: list[Json] = []
        self._open: Json | None = None  # The part of the last item that is still growing.
        echoed = request.model_dump(include={"model", "instructions", "previous_response_id", "max_output_tokens"})
        self._head = echoed | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "parallel_tool_calls": True,
            "tool_choice": request.tool_choice or "auto",
            "tools": request.tools or [],
        }
        for kind in ("created", "in_progress"):
            self._send(kind, response=self._head | {"status": "in_progress", "output": []})

    def _send(self, kind: str, **fields: Any) -> None:
        self.events.append({"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields)

    def _send_within(self, kind: str, **fields: Any) -> None:
        self._send(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _begin(self, prefix: str, item: Json) -> None:
        self._end()
        item = {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress"} | item
        self._send("output_item.added", output_index=len(self._output), item=dict(item))
        self._output.append(item)

    def _end(self) -> None:
        if part := self._open:
            self._send_within(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            self._send_within("content_part.done", content_index=0, part=part)
        if self._output:
            self._output[-1]["status"] = "completed"
            self._send("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])
        self._open = None

    def _text(self, index: int, kind: str, delta: str) -> None:
        part_type = "reasoning_text" if kind == "reasoning" else "output_text"
        if not self._open or self._open["type"] != part_type:
            if kind == "reasoning":
                self._begin("rs", {"type": "reasoning", "summary": [], "content": []})
            else:
                self._begin("msg", {"type": "message", "role": "assistant", "content": []})
            self._open = {"type": part_type, "text": ""} | ({"annotations": []} if kind == "text" else {})
            self._output[-1]["content"] = [self._open]
            self._send_within("content_part.added", content_index=0, part=dict(self._open))
        self._open["text"] += delta
        self._send_within(f"{part_type}.delta", content_index=0, delta=delta, logprobs=[])

    def _call(self, index: int, call_id: str, call: ToolCall) -> None:
        tool = next((tool for tool in self._request.offered() if tool["name"] == call.name), {})
        kind = "custom_tool_call" if tool.get("type") == "custom" else "function_call"
        key, named = _CALLS[kind], {"name": call.name} | {k: tool[k] for k in ("namespace",) if k in tool}
        text = arguments_text(call) if kind == "function_call" else str(call.arguments.get("input", ""))
        self._begin("fc", {"type": kind, "call_id": call_id, key: ""} | named)
        self._output[-1][key] = text
        self._send_within(f"{kind}_{key}.delta", delta=text)
        self._send_within(f"{kind}_{key}.done", name=call.name, **{key: text})

    def _close(self, replies: list[Reply], token_text: Callable[[int], str]) -> Json:
        [reply], request = replies, self._request
        if not self._output:  # An empty reply is still a turn, which the next request must bring back.
            self._text(0, "text", "")
        self._end()
        texts = [item["content"][0] for item in self._output if item["type"] == "message"]
        if texts and "message.output_text.logprobs" in (request.include or ()):
            texts[0]["logprobs"] = log_probs(reply, token_text)
        given, sampled, cut = reply.prompt_length, len(reply.result.token_ids), reply.result.finish_reason == "length"
        usage = {"input_tokens": given, "output_tokens": sampled, "total_tokens": given + sampled}
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        response: Json = self._head | {"status": "completed", "output": self._output, "usage": usage | details}
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if cut else {}
        self._send(response["status"], response=response)
        if request.store is not False:
            self._stored[response["id"]] = [*request.items(self._stored), *self._output]
            self._stored |= {item["id"]: [item] for item in self._output}
        return response
