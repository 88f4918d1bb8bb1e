"""From messages to the token ids that the model is sent."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from hybridrl.data.errors import column_error, first_line
from hybridrl.data.messages import IMAGE, Message
from hybridrl.data.processor import Processor
from hybridrl.data.rows import Row

if TYPE_CHECKING:
    from hybridrl.config.data import DataConfig


def encode_prompts(
    rows: Sequence[Row], tokenizer: Any, config: "DataConfig", processor: Processor | None = None
) -> list[list[int]]:
    encoded: list[list[int]] = []
    # One call of the template takes one list of tools.
    for _, group in groupby(rows, key=lambda row: repr(row.tools)):
        encoded += _encode_or_blame(list(group), tokenizer, config, processor)
    return encoded


def _encode_or_blame(
    rows: list[Row], tokenizer: Any, config: "DataConfig", processor: Processor | None
) -> list[list[int]]:
    try:
        return _encode(rows, tokenizer, config, processor)
    except Exception as error:  # A template can raise anything.
        if len(rows) > 1:
            return [ids for row in rows for ids in _encode_or_blame([row], tokenizer, config, processor)]
        problem = f"cannot be tokenised: {first_line(error)}"
        raise column_error(rows[0].origin, rows[0].prompt_column, problem) from error


def _encode(rows: list[Row], tokenizer: Any, config: "DataConfig", processor: Processor | None) -> list[list[int]]:
    tools, template_kwargs, prefix = rows[0].tools, config.apply_chat_template_kwargs, config.reply_prefix or ""
    # The tokenizer's warning about long inputs would be about prompts that are cut or dropped next.
    quiet = {"verbose": False}
    if config.use_chat_template and (tokenizer.chat_template or template_kwargs.get("chat_template")):
        kwargs = {"add_generation_prompt": not template_kwargs.get("continue_final_message"), "tokenizer_kwargs": quiet}
        kwargs |= template_kwargs | {"tokenize": True, "return_dict": False} | ({"tools": tools} if tools else {})
        if processor:
            texts = [_with_images(row, tokenizer, processor, kwargs) + prefix for row in rows]
            encoded = tokenizer(texts, add_special_tokens=False, **quiet)["input_ids"]
        elif prefix:  # As one text, since tokens may merge across the joint.
            texts = tokenizer.apply_chat_template([row.messages for row in rows], **kwargs | {"tokenize": False})
            encoded = tokenizer([text + prefix for text in texts], add_special_tokens=False, **quiet)["input_ids"]
        else:
            encoded = tokenizer.apply_chat_template([row.messages for row in rows], **kwargs)
    elif tools or any(row.images for row in rows):
        raise ValueError("the row has tools or images, and there is no chat template to show them with.")
    else:
        texts = ["\n\n".join(message["content"] for message in row.messages) + prefix for row in rows]
        encoded = tokenizer(texts, **quiet)["input_ids"]
    if not all(encoded):
        raise ValueError("it gives no tokens.")
    return encoded


def _with_images(row: Row, tokenizer: Any, processor: Processor, kwargs: dict[str, Any]) -> str:
    """The template's text, in which each image has as many placeholders as it will have features."""
    text = tokenizer.apply_chat_template(list(map(in_parts, row.messages)), **kwargs | {"tokenize": False})
    first, *rest = text.split(token := tokenizer.convert_ids_to_tokens(processor.token_id))
    if len(rest) != len(row.images):
        raise ValueError(f"it has {len(row.images)} images, and {token} {len(rest)} times after the chat template.")
    pairs = zip(row.images, rest, strict=True)
    return first + "".join(processor.text(*image.size, tokenizer) + after for image, after in pairs)


def in_parts(message: Message) -> Message:
    pieces = [piece for piece in re.split(f"({IMAGE})", message["content"]) if piece] or [""]
    return message | {"content": [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]}


def truncate(ids: list[int], length: int, side: str) -> list[int]:
    """Keep `length` of more than `length` tokens. `side` is the part that goes."""
    head = {"left": 0, "middle": length // 2, "right": length}[side]
    return ids[:head] + ids[len(ids) - (length - head) :]
