"""A conversation's new turns as tokens, without tokenising again what the policy wrote."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hybridrl.data.encoding import encode_within, expanded, needs_parts
from hybridrl.data.images import upright_size
from hybridrl.data.messages import Message
from hybridrl.data.processor import Processor
from hybridrl.data.supervised.masks import REPLY_MARK
from hybridrl.errors import ConfigError

Tools = Sequence[Mapping[str, Any]] | None
IMAGES = "images"  # A message may hold the files of images under this key.


def images_of(messages: Sequence[Message]) -> tuple[bytes, ...]:
    return tuple(image for message in messages for image in message.get(IMAGES) or ())


class Template:
    def __init__(
        self, tokenizer: Any, kwargs: Mapping[str, Any], limit: int = sys.maxsize, processor: Processor | None = None
    ) -> None:
        """Of a text with far more than `limit` tokens, only enough are made to show that."""
        self.tokenizer, self._kwargs, self._limit = tokenizer, dict(kwargs), limit
        self.processor = processor
        self._kwargs.pop("continue_final_message", None)
        added = tokenizer.added_tokens_decoder
        # Some tokenizers mark the tags of tool calls and of thinking as special, but they are part of the text.
        control = {i: t.content for i, t in added.items() if t.special and not re.search("tool|think", t.content)}
        self._control = set(control)
        self._control_text = re.compile("|".join(map(re.escape, control.values())) or "$^")

    def render(self, messages: Sequence[Message], tools: Tools) -> str:
        if not (self.tokenizer.chat_template or self._kwargs.get("chat_template")):
            raise ConfigError("An agent needs a chat template: set actor_rollout_ref.model.custom_chat_template.")
        options = (
            self._kwargs | {"tokenize": False, "add_generation_prompt": True} | ({"tools": tools} if tools else {})
        )
        text = str(self.tokenizer.apply_chat_template([self._shown(message) for message in messages], **options))
        if not (images := images_of(messages)):
            return text
        if self.processor is None:
            raise ConfigError("A message has an image, and this model has no vision tower.")
        try:
            return expanded(text, list(map(upright_size, images)), self.processor)
        except ValueError as error:
            raise ConfigError(f"The chat template does not show a conversation's images: {error}") from None

    def _shown(self, message: Message) -> Message:
        """A message's `images` come before its text."""
        shown, images = self._as_text({k: v for k, v in message.items() if k != IMAGES}), message.get(IMAGES) or ()
        if images or (self.processor and needs_parts(self.tokenizer)):
            shown["content"] = [{"type": "image"}] * len(images) + [{"type": "text", "text": shown["content"]}]
        return shown

    def _as_text(self, message: Message) -> Message:
        """A tool or a user that writes a control token must not end a turn with it. A zero-width space breaks it."""
        return message | {"content": self._control_text.sub(lambda m: f"{m[0][0]}\u200b{m[0][1:]}", message["content"])}

    def encode(self, text: str) -> list[int]:
        def ids(part: str) -> list[int]:
            return self.tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]

        return list(encode_within(ids, text, self._limit))

    def decode(self, ids: Sequence[int]) -> str:
        """A reply's text."""
        return str(self.tokenizer.decode([token for token in ids if token not in self._control]))

    def follow(self, ids: list[int], reply: Message, messages: Sequence[Message], tools: Tools) -> list[int]:
        """`ids`, which end in `reply`, and then `messages` and the opening of the next reply."""
        stand_in = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": REPLY_MARK}]
        _, found, rest = self.render([*stand_in, *messages], tools).partition(REPLY_MARK)
        if not found or (messages and rest == self.render(stand_in, tools).partition(REPLY_MARK)[2]):
            roles = " or ".join(sorted({message["role"] for message in (reply, *messages)}))
            raise ConfigError(
                f"The chat template leaves out messages of the role {roles}. Set "
                "actor_rollout_ref.model.custom_chat_template."
            )
        glue = self.encode(rest)
        closing = next((i for i, token in enumerate(glue) if self.tokenizer.decode([token]).strip()), None)
        if closing is not None and ids[-1] in self._control and glue[closing] in self._control:
            glue = glue[closing + 1 :]  # The policy has ended its turn itself.
        return ids + glue

    def rerender(self, ids: list[int], messages: Sequence[Message], tools: Tools) -> list[int]:
        """The template's tokens for the whole history, which begin with `ids` if their text has stayed the same."""
        text, known = self.render(messages, tools), self.tokenizer.decode(ids)
        return ids + self.encode(text[len(known) :]) if text.startswith(known) else self.encode(text)
