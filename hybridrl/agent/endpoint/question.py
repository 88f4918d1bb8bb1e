"""What the APIs share: a request in the policy's terms, and the way in which an answer is put together."""

import base64
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field

from hybridrl.agent.policy import Reply, before_stops
from hybridrl.agent.replies.reading import ToolCall
from hybridrl.agent.template import IMAGES
from hybridrl.data.messages import Message

MODEL, UNTRAINED = "policy", "untrained"
Json = dict[str, Any]
Items = Annotated[list[Json], Field(min_length=1, max_length=10_000)]
Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[list[Stop], Field(max_length=64)]


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: list[Json] | None
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    n: int = 1
    train: bool = True
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None


class Request(BaseModel):
    """Other fields are ignored. What would constrain the tokens, and so make the log-probs wrong, is refused."""

    model: str = MODEL
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, ge=0, le=1)
    named_events: ClassVar[bool] = True  # Whether each event of a stream has its type on a line of its own.

    def question(self, stored: dict[str, list[Json]]) -> Question:
        """`stored` holds what earlier answers have left for later requests to refer to."""
        raise NotImplementedError

    def writer(self, question: Question, stored: dict[str, list[Json]]) -> "Writer":
        raise NotImplementedError

    @staticmethod
    def error(status: int, code: str, message: str) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def _asking(self, messages: list[Message], tools: list[Json] | None, **more: Any) -> Question:
        if messages and messages[-1].get("role") == "assistant":
            raise ValueError("the last message is the assistant's, but a reply cannot be begun for the policy.")
        temperature = 0.0 if self.top_p == 0 else self.temperature
        sampling: Json = {"temperature": temperature, "top_p": self.top_p or None, "train": self.model != UNTRAINED}
        return Question(messages, tools or None, **sampling, **more)


class Writer:
    """It builds an answer piece by piece, and leaves in `events` what a stream sends of each."""

    def __init__(self, question: Question) -> None:
        self._stops = question.stops
        self._sent = [{"reasoning": "", "text": ""} for _ in range(question.n)]
        self.events: list[Json] = []

    def show(self, index: int, reasoning: str, text: str) -> None:
        """A reply so far. Its last characters wait, if they could begin a stop string."""
        sure = len(text) + 1 - max(map(len, self._stops), default=1)
        self._grow(index, reasoning=reasoning, text=before_stops(text, self._stops)[: max(0, sure)])

    def finish(self, replies: list[Reply], token_text: Callable[[int], str]) -> Json:
        for index, reply in enumerate(replies):
            self._grow(index, reasoning=reply.reasoning, text=reply.before(self._stops))
            for number, call in enumerate(valid_calls(reply)):
                # A template may show the id, so it must be the same in every run.
                self._call(index, f"call_{reply.prompt_length}_{number}", call)
        return self._close(replies, token_text)

    def _grow(self, index: int, **parts: str) -> None:
        for kind, whole in parts.items():
            if whole.startswith(sent := self._sent[index][kind]) and whole != sent:
                self._sent[index][kind] = whole
                self._text(index, kind, whole[len(sent) :])

    def _text(self, index: int, kind: str, delta: str) -> None:
        raise NotImplementedError

    def _call(self, index: int, call_id: str, call: ToolCall) -> None:
        raise NotImplementedError

    def _close(self, replies: list[Reply], token_text: Callable[[int], str]) -> Json:
        raise NotImplementedError


def valid_calls(reply: Reply) -> list[ToolCall]:
    return [call for call in reply.tool_calls if not call.error]


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def log_probs(reply: Reply, token_text: Callable[[int], str]) -> list[Json]:
    """In OpenAI's form, for every token that was sampled."""
    tokens = zip(map(token_text, reply.result.token_ids), reply.result.log_probs, strict=True)
    return [
        {"token": text, "logprob": value, "bytes": list(text.encode()), "top_logprobs": []} for text, value in tokens
    ]


def function(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool's schema, as chat templates take it."""
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def message(role: str, parts: Iterable[str | bytes], joint: str = "\n") -> Message:
    """From texts, and the files of images."""
    parts = list(parts)
    images = [part for part in parts if isinstance(part, bytes)]
    text = joint.join(part for part in parts if not isinstance(part, bytes))
    return {"role": role, "content": text} | ({IMAGES: images} if images else {})


def image_at(url: str) -> bytes:
    """The endpoint opens no file and no connection that a request names."""
    head, found, data = url.partition(";base64,")
    if not (found and head.startswith("data:")):
        raise ValueError("an image must be sent as base64 data, not as an address.")
    return base64.b64decode(data)


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Agents send several, also under the role `developer` and in mid-conversation. Many templates take one, first."""
    roles = ("system", "developer")
    leading = list(itertools.takewhile(lambda m: m["role"] in roles, messages))
    text = "\n\n".join(filter(None, (m["content"] for m in leading)))
    rest = [m | {"role": "user"} if m["role"] in roles else m for m in messages[len(leading) :]]
    return [{"role": "system", "content": text}] * bool(text) + rest
