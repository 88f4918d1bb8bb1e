"""From a supervised example to its tokens, and which of them are trained on."""

import inspect
from typing import Any, NamedTuple

import numpy as np

from hybridrl.config.sections.examples import ExamplesConfig, SFTDataConfig
from hybridrl.data.encoding import in_parts, needs_parts
from hybridrl.data.errors import DataError, column_error, first_line
from hybridrl.data.messages import Message
from hybridrl.data.processor import Processor
from hybridrl.data.supervised.examples import Example, common_length
from hybridrl.data.supervised.masks import assistant_tokens


class Tokens(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray


class _WithParts:
    """The templates of models that see take each message's content as a list of parts."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.has_images = tokenizer, False  # Without any, `<image>` is text.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._tokenizer(*args, **kwargs)

    def apply_chat_template(self, chat: list[Message], **kwargs: Any) -> Any:
        parted = self.has_images or needs_parts(self._tokenizer)
        return self._tokenizer.apply_chat_template(list(map(in_parts, chat)) if parted else chat, **kwargs)


class Encoder:
    def __init__(self, tokenizer: Any, config: ExamplesConfig, processor: Processor | None, seq2seq: bool) -> None:
        self._plain, self._tokenizer = tokenizer, _WithParts(tokenizer) if processor else tokenizer
        self._config, self._processor, self._seq2seq = config, processor, seq2seq
        self._train_on = config.train_on if isinstance(config, SFTDataConfig) else "replies"
        self._vocabulary = len(tokenizer)
        self.has_template = bool(tokenizer.chat_template or config.apply_chat_template_kwargs.get("chat_template"))
        # A row may give the template its variables, but no template of its own, which would be code.
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"tools", "documents"}

    def __call__(self, example: Example) -> list[Tokens]:
        """A sequence for each reply."""
        for name in example.template_kwargs.keys() & self._reserved:
            raise column_error(example.origin, "chat_template_kwargs", f"a row may not set {name}.")
        if self._processor:
            self._tokenizer.has_images = bool(example.images)
        try:
            sequences = self._encode(example, self._config.apply_chat_template_kwargs | example.template_kwargs)
            if self._train_on == "all" and not isinstance(example.replies[0], tuple):
                sequences = [(ids, [True] * len(ids)) for ids, _ in sequences]
            encoded = [Tokens(np.array(ids, np.int32), np.array(trained, bool)) for ids, trained in sequences]
            return [self._with_images(tokens, example) for tokens in encoded]
        except Exception as error:  # A template can raise anything.
            problem = str(error) if isinstance(error, DataError) else f"cannot be tokenised: {first_line(error)}"
            raise example.error(problem) from error

    def _encode(self, example: Example, kwargs: dict[str, Any]) -> list[tuple[list[int], list[bool]]]:
        prompt, replies = example.prompt, example.replies
        apart = self._seq2seq or (isinstance(prompt, list) and not self.has_template)
        if isinstance(prompt, list) and not prompt:  # A whole chat.
            turns = [i for i, message in enumerate(replies[0]) if message["role"] == "assistant"]
            if self._train_on != "last_reply" and not (apart and len(turns) == 1):
                if apart:
                    raise DataError("this model takes one reply to a prompt, so the chat needs train_on=last_reply.")
                return [assistant_tokens(replies[0], self._tokenizer, **kwargs)]
            prompt, replies = replies[0][: turns[-1]], [replies[0][turns[-1] : turns[-1] + 1]]
        if self._seq2seq and (not prompt or self._train_on == "all"):
            raise DataError("an encoder-decoder model needs a prompt, and is trained on the reply alone.")
        if isinstance(replies[0], tuple):
            if not all(0 <= token < self._vocabulary for token in replies[0][0]):
                raise DataError(f"the tokenizer's ids are from 0 to {self._vocabulary - 1}.")
            return replies
        start = self._ids(prompt, kwargs | {"add_generation_prompt": True})
        if apart:  # As the model would write it.
            ends = [self._ids(self._ended(_text(reply)), {}, special=False) for reply in replies]
            return [(start + end, [False] * len(start) + [True] * len(end)) for end in ends]
        rests: list[Any] = [self._ended(reply) if isinstance(reply, str) else reply for reply in replies]
        wholes = [prompt + rest for rest in rests]
        sequences = [self._ids(whole, kwargs) for whole in wholes]
        # Tokens can merge across the prompt's end, and a template may show a turn differently once it is written.
        common = common_length(start, *sequences)
        encoded = []
        for reply, whole, ids in zip(replies, wholes, sequences, strict=True):
            interrupted = isinstance(reply, list) and any(message["role"] != "assistant" for message in reply)
            own = assistant_tokens(whole, self._tokenizer, **kwargs)[1] if interrupted else [True] * len(ids)
            encoded.append((ids, [False] * common + own[common:]))
        return encoded

    def _ended(self, text: str) -> str:
        end = self._tokenizer.eos_token or ""
        return text if text.endswith(end) else text + end

    def _ids(self, content: list[Message] | str, kwargs: dict[str, Any], special: bool = True) -> list[int]:
        if isinstance(content, list) and self.has_template:
            content, special = self._tokenizer.apply_chat_template(content, **kwargs | {"tokenize": False}), False
        elif isinstance(content, list) and kwargs.get("tools"):
            raise DataError("the row has tools, and the tokenizer has no chat template to show them with.")
        return list(self._tokenizer(_text(content), add_special_tokens=special, verbose=False)["input_ids"])

    def _with_images(self, tokens: Tokens, example: Example) -> Tokens:
        """The template writes one placeholder for an image, which here becomes one for each feature."""
        if self._processor is None or not example.images:
            return tokens
        places = np.flatnonzero(tokens.ids == self._plain.convert_tokens_to_ids(self._processor.marker))
        if len(places) != len(example.images):
            raise DataError(f"it has {len(example.images)} images, and {len(places)} after the chat template.")
        if len(places) and not tokens.trained[places[-1] + 1 :].any():
            raise DataError("no reply follows its last image.")
        ids, trained = tokens
        for place, image in reversed(list(zip(places, example.images, strict=True))):
            # The line breaks around Gemma 3's images merge with their neighbours.
            before, after = (
                self._plain.decode(x) for x in (ids[max(0, place - 1) : place], ids[place + 1 : place + 2])
            )
            before, after = (text if set(text) == {"\n"} else "" for text in (before, after))
            start, end = place - bool(before), place + 1 + bool(after)
            own = self._ids(before + self._processor.text(*image.size) + after, {}, special=False)
            ids = np.concatenate([ids[:start], np.array(own, np.int32), ids[end:]])
            trained = np.concatenate([trained[:start], np.zeros(len(own), bool), trained[end:]])
        return Tokens(ids, trained)


def _text(content: list[Message] | str) -> str:
    return content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)
