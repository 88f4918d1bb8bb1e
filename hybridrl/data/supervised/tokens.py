"""From a supervised example to its tokens, and which of them are trained on."""

import inspect
from typing import Any, NamedTuple

import numpy as np

from hybridrl.config.sections.examples import ExamplesConfig, SFTDataConfig
from hybridrl.data.chat.template import chat_template
from hybridrl.data.classifier_text import classifier_tokens
from hybridrl.data.errors import DataError, column_error, first_line
from hybridrl.data.messages import REASONING, Message, common_length
from hybridrl.data.processor import Processor
from hybridrl.data.supervised.examples import Example
from hybridrl.data.supervised.masks import assistant_tokens
from hybridrl.data.supervised.spans import is_trained


class Tokens(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray


class Encoder:
    def __init__(self, tokenizer: Any, config: ExamplesConfig, processor: Processor | None, seq2seq: bool) -> None:
        self._tokenizer = tokenizer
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
        try:
            sequences = self._encode(example, self._config.apply_chat_template_kwargs | example.template_kwargs)
            if self._train_on == "all" and not isinstance(example.replies[0], tuple):
                if any(map(_leaves_out, example.replies)):
                    raise DataError("a turn has the weight 0, but train_on=all trains on every token.")
                sequences = [(ids, [True] * len(ids)) for ids, _ in sequences]
            encoded = [Tokens(np.array(ids, np.int32), np.array(trained, bool)) for ids, trained in sequences]
            return [self._with_images(tokens, example) for tokens in encoded]
        except Exception as error:  # A template can raise anything.
            problem = str(error) if isinstance(error, DataError) else f"cannot be tokenised: {first_line(error)}"
            raise example.error(problem) from error

    def _encode(self, example: Example, kwargs: dict[str, Any]) -> list[tuple[list[int], list[bool]]]:
        prompt, replies, images = example.prompt, example.replies, bool(example.images)
        apart = self._seq2seq or (isinstance(prompt, list) and not self.has_template)
        if isinstance(prompt, list) and not prompt:  # A whole chat.
            turns = [i for i, message in enumerate(replies[0]) if message["role"] == "assistant"]
            if self._train_on != "last_reply" and not (apart and len(turns) == 1):
                if apart:
                    raise DataError("this model takes one reply to a prompt, so the chat needs train_on=last_reply.")
                return [assistant_tokens(replies[0], self._tokenizer, kwargs, images=images)]
            prompt, replies = replies[0][: turns[-1]], [replies[0][turns[-1] : turns[-1] + 1]]
        if self._seq2seq and (not prompt or self._train_on == "all"):
            raise DataError("an encoder-decoder model needs a prompt, and is trained on the reply alone.")
        if isinstance(replies[0], tuple):
            if not all(0 <= token < self._vocabulary for token in replies[0][0]):
                raise DataError(f"the tokenizer's ids are from 0 to {self._vocabulary - 1}.")
            return replies
        start = self._ids(prompt, kwargs, images=images)
        if apart:  # As the model would write it.
            ends = [self._ids(self._ended(_text(reply, trained=True)), {}, special=False) for reply in replies]
            own = [[not _leaves_out(reply)] * len(end) for reply, end in zip(replies, ends, strict=True)]
            return [(start + end, [False] * len(start) + mask) for end, mask in zip(ends, own, strict=True)]
        encoded = [self._continued(prompt, reply, kwargs, images) for reply in replies]
        # Tokens can merge across the prompt's end, and a template may show a turn differently once it is written.
        common = common_length(start, *(ids for ids, _ in encoded))
        return [(ids, [False] * common + mask[common:]) for ids, mask in encoded]

    def _continued(self, prompt: Any, reply: Any, kwargs: dict[str, Any], images: bool) -> tuple[list[int], list[bool]]:
        if isinstance(reply, str):
            ids = self._ids(prompt + self._ended(reply), kwargs)
            return ids, [True] * len(ids)
        ids, mask = assistant_tokens(prompt + reply, self._tokenizer, kwargs, len(prompt), images)
        if any(mask) and all(map(is_trained, reply)):  # As in TRL, so is what closes the text, but no next opening.
            rest = mask[::-1].index(True)
            if self._tokenizer.decode(ids[len(ids) - rest :]).strip() in ("", self._tokenizer.eos_token):
                mask[len(ids) - rest :] = [True] * rest
        return ids, mask

    def _ended(self, text: str) -> str:
        end = self._tokenizer.eos_token or ""
        return text if text.endswith(end) else text + end

    def _ids(
        self, content: list[Message] | str, kwargs: dict[str, Any], special: bool = True, images: bool = False
    ) -> list[int]:
        """A chat is a prompt."""
        if isinstance(content, list) and self.has_template:
            content, special = chat_template(self._tokenizer, kwargs).render(content, True, images, **kwargs), False
        elif isinstance(content, list) and kwargs.get("tools"):
            raise DataError("the row has tools, and the tokenizer has no chat template to show them with.")
        return list(self._tokenizer(_text(content), add_special_tokens=special, verbose=False)["input_ids"])

    def _with_images(self, tokens: Tokens, example: Example) -> Tokens:
        """The template writes one placeholder for an image, which here becomes one for each feature."""
        if self._processor is None or not example.images:
            return tokens
        places = np.flatnonzero(tokens.ids == self._tokenizer.convert_tokens_to_ids(self._processor.marker))
        if len(places) != len(example.images):
            raise DataError(f"it has {len(example.images)} images, and {len(places)} after the chat template.")
        if len(places) and not tokens.trained[places[-1] + 1 :].any():
            raise DataError("no reply follows its last image.")
        ids, trained = tokens
        for place, image in reversed(list(zip(places, example.images, strict=True))):
            # The line breaks around Gemma 3's images merge with their neighbours.
            before, after = (
                self._tokenizer.decode(x) for x in (ids[max(0, place - 1) : place], ids[place + 1 : place + 2])
            )
            before, after = (text if set(text) == {"\n"} else "" for text in (before, after))
            start, end = place - bool(before), place + 1 + bool(after)
            own = self._ids(before + self._processor.text(*image.size) + after, {}, special=False)
            ids = np.concatenate([ids[:start], np.array(own, np.int32), ids[end:]])
            trained = np.concatenate([trained[:start], np.zeros(len(own), bool), trained[end:]])
        return Tokens(ids, trained)


class ClassifierEncoder(Encoder):
    """For a reward model. A placeholder follows the text, and the state before it gives the score."""

    def __init__(self, tokenizer: Any, config: ExamplesConfig, pad: int | None) -> None:
        super().__init__(tokenizer, config, None, False)
        self._pad = pad

    def _encode(self, example: Example, kwargs: dict[str, Any]) -> list[tuple[list[int], list[bool]]]:
        texts = (classifier_tokens(self._tokenizer, example.prompt, reply, self._pad, "") for reply in example.replies)
        room = self._config.max_length - 1 if self._config.truncation == "right" else None  # The placeholder stays.
        return [([*ids[:room], 0], [False] * len(ids[:room]) + [True]) for ids in texts]


def _leaves_out(reply: list[Message] | str) -> bool:
    return isinstance(reply, list) and any(m["role"] == "assistant" and not is_trained(m) for m in reply)


def _text(content: list[Message] | str, trained: bool = False) -> str:
    if isinstance(content, str):
        return content
    if any("tool_calls" in message or (trained and REASONING in message) for message in content):
        raise DataError("a message has tool calls or reasoning, and there is no chat template to show them with.")
    return "\n\n".join(message["content"] for message in content)
