"""A conversation's new turns as tokens, without tokenising again what the policy wrote."""

import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hybridrl.agent.replies.reader import ReplyReader
from hybridrl.agent.replies.reading import Tools
from hybridrl.config import Config
from hybridrl.data.chat.template import ARGUMENT, REPLY, SAID, USER, chat_template
from hybridrl.data.chat.thoughts import split_thought
from hybridrl.data.chat.turns import holds, turns_of
from hybridrl.data.encoding import encode_within, expanded
from hybridrl.data.images import upright_size
from hybridrl.data.messages import Message, common_length, tool_call
from hybridrl.data.processor import Processor
from hybridrl.errors import ConfigError

IMAGES = "images"  # A message may hold the files of images under this key.


def images_of(messages: Sequence[Message]) -> tuple[bytes, ...]:
    return tuple(image for message in messages for image in message.get(IMAGES) or ())


class Template:
    def __init__(
        self,
        tokenizer: Any,
        kwargs: Mapping[str, Any],
        limit: int = sys.maxsize,
        processor: Processor | None = None,
        tool_format: str | None = None,
    ) -> None:
        """Of a text with far more than `limit` tokens, only enough are made to show that."""
        self.tokenizer, self._limit, self.processor = tokenizer, limit, processor
        self._more = {name: kwargs[name] for name in ("tools", "documents") if name in kwargs}
        self._chat = chat_template(tokenizer, kwargs)
        self._turns, self.replies = turns_of(self._chat), ReplyReader(self._chat, tool_format)
        self.reasons, self.shows_calls = self._chat.reasons, self._chat.call_form is not None
        control = set(self.replies.control.values())
        self._control_text = _any_of(control)
        # A prompt may explain the tags of calls and of thinking. A tool has no reason to write them.
        self._special_text = _any_of(
            control | {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        )

    @classmethod
    def of_run(cls, config: Config, tokenizer: Any, processor: Processor | None = None) -> "Template":
        data, name = config.data, config.actor_rollout_ref.rollout.multi_turn.format
        limit = data.max_prompt_length + data.max_response_length
        return cls(tokenizer, data.apply_chat_template_kwargs, limit, processor, name)

    def render(self, messages: Sequence[Message], tools: Tools, prompt: bool = True) -> str:
        if not self._chat.source:
            raise ConfigError("An agent needs a chat template: set actor_rollout_ref.model.custom_chat_template.")
        more: dict[str, Any] = self._more | ({"tools": tools} if tools else {})
        try:
            text = self._chat.render([self._shown(message) for message in messages], prompt, **more)
        except ValueError as error:
            raise ConfigError(
                f"An agent's chat is lost: {error} Set actor_rollout_ref.model.custom_chat_template."
            ) from None
        if not (images := images_of(messages)):
            return text
        if self.processor is None:
            raise ConfigError("A message has an image, and this model has no vision tower.")
        try:
            return expanded(text, list(map(upright_size, images)), self.processor)
        except ValueError as error:
            raise ConfigError(f"The chat template does not show a conversation's images: {error}") from None

    def _shown(self, message: Message) -> Message:
        """A tool or a user that writes a control token must not end a turn with it. A zero-width space breaks it."""
        tags = self._special_text if message["role"] == "tool" else self._control_text
        shown = {key: value for key, value in message.items() if key != IMAGES}
        shown["content"] = tags.sub(lambda tag: f"{tag[0][0]}\u200b{tag[0][1:]}", message["content"])
        if images := message.get(IMAGES):  # They come before the text.
            shown["content"] = [{"type": "image"}] * len(images) + [{"type": "text", "text": shown["content"]}]
        return shown

    def encode(self, text: str) -> list[int]:
        def ids(part: str) -> list[int]:
            return self.tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]

        return list(encode_within(ids, text, self._limit))

    def follow(self, ids: list[int], reply: Message, messages: Sequence[Message], tools: Tools) -> list[int]:
        """`ids`, which end in `reply`, and then `messages` and the opening of the next reply."""
        stand_in = self._stand_in(reply, messages)
        mark = ARGUMENT if "tool_calls" in stand_in else SAID
        _, found, rest = self.render([USER, stand_in, *messages], tools).partition(mark)
        if not found:
            raise ConfigError("The chat template leaves out the assistant's earlier turns.")
        before, closer, after = self._turns.closing(rest, stand_in)
        written = self.tokenizer.decode(ids[-len(closer) - 1 :])
        stands_in = ids[-1] in self.replies.control and closer in self._turns.terminators & {
            *self.replies.control.values()
        }
        if closer and (written.endswith(closer) or stands_in):
            # The policy has ended its turn itself. What follows a token is tokenised as it is there.
            return ids + self.encode(closer + after)[len(self.encode(closer)) :]
        return ids + self.encode(before + closer + after)

    def _stand_in(self, reply: Message, messages: Sequence[Message]) -> Message:
        """A turn that can be found in the template's text, and that has a call for each result, as some demand."""
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", messages))
        if not (results and self.shows_calls):
            return REPLY
        made: list[Any] = reply.get("tool_calls", [])
        calls: list[Any] = []
        for i, result in enumerate(results if self._turns.takes_parallel_calls else results[:1]):
            call: Any = made[i] if len(made) == len(results) else {"id": result.get("tool_call_id"), "function": result}
            calls.append(call | tool_call(call["function"].get("name") or "unknown", {}))
        calls[-1]["function"]["arguments"] = {"text": ARGUMENT}
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def rewrites(self, history: Sequence[Message], turn: int, tools: Tools) -> bool:
        """Whether the template shows the reply `history[turn]`, or what precedes it, otherwise once more follows."""
        now, prompt = self.render(history, tools), self.render(history[:turn], tools)
        if not now.startswith(prompt) or not holds(now[len(prompt) :], split_thought(history[turn])[0]):
            return True
        then = self.render(history[: turn + 1], tools, prompt=False)[len(prompt) :]
        end = self._turns.end_of(then, history[turn])[0]
        return common_length(then, now[len(prompt) :]) < end


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens))) or "$^")
